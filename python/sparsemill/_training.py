"""`train` and `tune`."""

import contextlib
import os
from pathlib import Path

from . import _native, _process
from ._errors import InputError
from ._inputs import Data, Frames, Location, Settings
from ._model import Model


def train(
    data: Data | None = None,
    settings: Settings | None = None,
    *,
    out: Location | None = None,
    config: Location | None = None,
    resume: bool = False,
    progress: bool = True,
) -> Model:
    """Trains a model as `sparsemill train` does, and loads it.

    Args:
        data: A path, a name such as "ml-1m", or a pandas, Polars or Arrow table. A table is copied into the run folder,
            so that the run can be resumed and evaluated later.
        settings: Values by their dotted keys, such as {"model.kind": "mf"}. `data.test`, `data.validation`,
            `data.edges` and `data.nodes` may be tables too.
        out: The run folder. By default it is a new one under runs/.
        config: A job file, which `settings` override.
        resume: Whether to go on from the last checkpoint in `out`.
        progress: Whether to show the job's lines and its progress on stderr.

    Raises:
        InputError: The settings or the data were bad.
        RunError: The job failed.
        Interrupted: Ctrl-C stopped the job, after it had saved a checkpoint.
    """
    return run_job(["train"], data, settings, out, config, resume, progress)


def tune(
    data: Data | None = None,
    settings: Settings | None = None,
    *,
    budget: str | float | None = None,
    out: Location | None = None,
    config: Location | None = None,
    resume: bool = False,
    progress: bool = True,
) -> Model:
    """Searches for the best model and settings as `sparsemill tune` does, and loads the winner.

    `budget` is the time for all of it, in seconds or as in "3m", which is the default. The keys in `settings` are
    fixed, and the rest are searched. The other arguments are those of `train`.
    """
    budget = budget if isinstance(budget, str | None) else f"{round(1000 * budget)}ms"
    command = ["tune"] if budget is None else ["tune", f"--budget={budget}"]
    return run_job(command, data, settings, out, config, resume, progress)


def run_job(
    command: list[str],
    data: Data | None,
    settings: Settings | None,
    out: Location | None,
    config: Location | None,
    resume: bool,
    progress: bool,
) -> Model:
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run to go on with")
    is_new = out is None or not os.path.lexists(out)
    run = Path(_native.create_run_folder() if out is None else out).absolute()
    _native.check_run_folder(run)
    frames = Frames(run / _native.FRAMES_FOLDER)
    try:
        flags = frames.flags(data, settings) + ([] if config is None else [f"--config={os.fspath(config)}"])
        _process.run([*command, f"--out={run}", *flags, *["--resume"] * resume], progress)
    finally:
        remove_unused(run, frames, is_new)
    return Model(run)


def remove_unused(run: Path, frames: Frames, is_new: bool) -> None:
    """A job that was refused leaves nothing behind."""
    stored = [run / "config.yaml", run / "tune.json", run / "model/model.json"]
    named = b"".join(path.read_bytes() for path in stored if path.is_file())
    for path in frames.written:
        if path.name.encode() not in named:
            path.unlink(missing_ok=True)
    for folder in [frames.folder, *[run] * is_new]:
        with contextlib.suppress(OSError):
            folder.rmdir()
