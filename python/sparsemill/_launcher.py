"""The script through which the program starts itself. Python runs it isolated, so it finds only this package."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    from sparsemill._commands import DRIVEN, run

    is_driven = sys.argv[1:2] == [DRIVEN]
    run(None, sys.argv[1 + is_driven :], is_driven)
