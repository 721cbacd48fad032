"""`python -m sparsemill` is the command line."""

from ._commands import main

main()
