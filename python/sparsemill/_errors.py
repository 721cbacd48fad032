"""What the package raises. Each message names the cause, and where there is one the fix."""


class Error(Exception):
    """Anything that went wrong in sparsemill."""


class InputError(Error, ValueError):
    """The arguments, the settings or the data were bad."""


class RunError(Error, RuntimeError):
    """The work itself failed, as when a disk is full or a server is lost."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a job. The message says what was saved, and `resume=True` goes on from there."""
