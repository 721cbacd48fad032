"""The four commands that the package installs."""

import os
import sys
from typing import NoReturn

from . import _native

LAUNCHER = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(os.path.abspath(__file__)), "_launcher.py")]
# Tells the launcher that a Python program reads the command's output.
DRIVEN = "--driven"


def run(subcommand: str | None, arguments: list[str], is_driven: bool = False) -> NoReturn:
    _native.main(subcommand, ["sparsemill", *arguments], LAUNCHER, is_driven)


def main() -> NoReturn:
    run(None, sys.argv[1:])


def scheduler() -> NoReturn:
    run("scheduler", sys.argv[1:])


def server() -> NoReturn:
    run("server", sys.argv[1:])


def worker() -> NoReturn:
    run("worker", sys.argv[1:])
