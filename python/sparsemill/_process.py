"""Runs a command in a child process, shows its progress, and turns its end into a result or an exception.

A job has a process of its own so that its signals, its memory and its children are not the caller's.
"""

import collections
import json
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ._commands import DRIVEN, LAUNCHER
from ._errors import Error, InputError, Interrupted, RunError

EVENT_MARK = "\x1e"
BAR_CHARS = 30
KEPT_LINES = 20
BAD_INPUT_STATUS = 2
EXIT_SECONDS = 60


class Event(NamedTuple):
    level: str
    message: str
    share: float | None


class Child:
    """It stops by itself, and saves first, when this process is gone."""

    def __init__(self, arguments: list[str], environment: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [*LAUNCHER, DRIVEN, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            encoding="utf-8",
            errors="replace",
            # The terminal's Ctrl-C reaches Python alone, which decides what follows.
            start_new_session=True,
        )
        self.error = ""
        self.other_lines = collections.deque[str](maxlen=KEPT_LINES)

    def events(self) -> Iterator[Event]:
        for line in self.process.stdout or ():
            other, _, record = line.partition(EVENT_MARK)
            if not record:
                self.other_lines.append(other)
            elif (event := Event(**json.loads(record))).level == "ERROR":
                self.error = event.message
            else:
                yield event

    def end(self) -> int:
        """Ends it if it is still running, and returns its status."""
        self.process.terminate()
        try:
            return self.process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
        finally:
            for pipe in filter(None, [self.process.stdin, self.process.stdout]):
                pipe.close()

    def failure(self) -> Error:
        status = self.process.returncode
        message = self.error or "".join(self.other_lines).strip() or f"the process ended with status {status}"
        return InputError(message) if status == BAD_INPUT_STATUS else RunError(message)


class Display:
    """Lines on stderr, with a bar below them in a terminal or a notebook."""

    def __init__(self, is_shown: bool) -> None:
        self.is_shown, self.bar_chars = is_shown and sys.stderr is not None, 0
        self.has_bar = self.is_shown and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))

    def show(self, event: Event) -> None:
        if event.share is None and self.is_shown:
            self.write(event.message + "\n")
        elif event.share is not None and self.has_bar:
            bar = f"[{'=' * round(BAR_CHARS * event.share):<{BAR_CHARS}}] {event.message}"
            self.write(bar)
            self.bar_chars = len(bar)
        elif event.level == "WARN":
            warnings.warn(event.message.removeprefix("warning: "), stacklevel=5)

    def write(self, text: str) -> None:
        # A notebook knows the carriage return, but not the codes that erase a line.
        erase = f"\r{' ' * self.bar_chars}\r" if self.bar_chars else ""
        self.bar_chars = 0
        if erase or text:
            print(erase + text, end="", file=sys.stderr, flush=True)


def run(arguments: list[str], is_shown: bool) -> str:
    """Returns the command's last result. The first Ctrl-C has it save and stop, and a second ends it at once."""
    child, display, result, is_interrupted = Child(arguments), Display(is_shown), "", False
    try:
        while child.process.returncode is None:
            try:
                for event in child.events():
                    result = event.message if event.level == "RESULT" else result
                    display.show(event)
                child.process.wait()
            except KeyboardInterrupt:
                is_interrupted = True
                child.process.send_signal(signal.SIGINT)
    finally:
        status = child.end()
        display.write("")
    if is_interrupted:
        raise Interrupted(child.error or "interrupted")
    if status != 0:
        raise child.failure()
    return result
