"""What the benchmarks share: the release binary, synthetic data of MovieLens-25M's shape, and watching a job."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS = 3600
# MovieLens-25M's shape, and a positive with its negatives.
INTERACTIONS, USERS, ITEMS, GROUP = 25_000_095, 162_541, 59_047, 5
# A table is one's own, so NCF's published protocol has to be asked for.
NCF_PROTOCOL = ["model.kind=neumf", "data={holdout: last, min_rating: none}", "eval.negatives=99"]
Round = dict[str, float]
# The rows that every family has on the scoreboard.
BEST, TWO_THREADS = "PyTorch at its best", "Local, 2 threads"
BF16 = "train.precision=bf16"
# Without it, a job that asks for bf16 trains in f32.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/sparsemill")
    arguments.add_argument("--folder", type=Path, default=ROOT / "target/bench", help="where data is kept")
    return arguments


def bf16_job(settings: list[str]) -> dict[str, list[str]]:
    """The scoreboard's job in bf16, by the name of its row, if the processor can run it."""
    return {f"{TWO_THREADS}, bf16": [*settings, BF16]} if HAS_BF16 else {}


def ratings(args: argparse.Namespace) -> Path:
    path: Path = args.folder / "ratings.csv"
    if not path.exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([args.binary, "data", "synth", "ml-25m", "--out", path], check=True)
    return path


def pytorch(script: str, *arguments: object) -> Round:
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    figures: Round = json.loads(subprocess.check_output(command, timeout=DEADLINE_SECONDS))
    return figures


def printed(command: Sequence[object]) -> list[float]:
    """The numbers in the last line that another trainer prints."""
    lines = subprocess.check_output(list(map(str, command)), timeout=DEADLINE_SECONDS).splitlines()
    return [float(word) for word in lines[-1].split()]


def spread(values: Sequence[float], digits: int = 2, middle: Callable[[Sequence[float]], float] = median) -> str:
    extremes = f" ({min(values):.{digits}f}–{max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{middle(values):.{digits}f}{extremes}"


def print_table(head: list[str], rows: list[list[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]) + "\n", flush=True)


class Job:
    """A running `sparsemill train`. Memory and CPU time are read from Linux's /proc while it is waited for."""

    def __init__(self, command: list[str], run: Path, cache: Path) -> None:
        self.run, self.started, self.said = run, time.time(), run.with_name("said")
        self.peak_megabytes: dict[str, float] = {}
        self.cpu_seconds: dict[str, float] = {}
        with self.said.open("w") as said:
            environment = os.environ | {"SPARSEMILL_CACHE": str(cache)}
            self.process = subprocess.Popen(command, env=environment, stdout=said, stderr=said)

    def seconds(self) -> float:
        return time.time() - self.started

    def metrics(self) -> list[dict[str, Any]]:
        path = self.run / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def kept(self) -> dict[str, Any]:
        """The figures of the epoch whose weights a finished job has saved."""
        epoch = json.loads((self.run / "model/model.json").read_text())["kept_epoch"]
        return next(line for line in self.metrics() if line["epoch"] == epoch)

    def logs(self) -> str:
        return "".join(log.read_text() for log in self.run.glob("logs/*.log"))

    def wait_until(self, is_done: Callable[[], bool], interval: float = 0.05) -> float:
        """Returns the seconds since the job's start."""
        while True:
            has_ended = self.process.poll() is not None
            self.read_usage()
            if is_done():
                return self.seconds()
            if has_ended or self.seconds() > DEADLINE_SECONDS:
                raise SystemExit(f"{self.process.args!r} failed:\n{self.said.read_text()}")
            time.sleep(interval)

    def wait_for_first_step(self) -> float:
        return self.wait_until(lambda: "the first step is done" in self.logs())

    def finish(self) -> float:
        return self.wait_until(lambda: self.process.poll() == 0, interval=0.1)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(DEADLINE_SECONDS)

    def read_usage(self) -> None:
        pids = {"train": self.process.pid}
        with suppress(FileNotFoundError):
            listed = json.loads((self.run / "cluster.json").read_text())
            pids |= {f"{process['role']} {process['rank']}": process["pid"] for process in listed}
        for name, pid in pids.items():
            # A process may end at any moment.
            with suppress(OSError, IndexError):
                kibibytes = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
                self.peak_megabytes[name] = int(kibibytes) * 1024 / 1e6
                user, system = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
                self.cpu_seconds[name] = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def train(
    args: argparse.Namespace, data: Path, settings: Sequence[str], config: str = "", is_cold: bool = False
) -> Iterator[Job]:
    """A job of NCF on the CPU. `config` is a file in configs/, and a cold job has to read its data afresh."""
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        run, cache = Path(scratch, "run"), Path(scratch if is_cold else args.folder, "cache")
        command = [str(args.binary), "train", f"--data={data}", f"--out={run}"]
        command += [f"--config={ROOT / 'configs' / config}"] if config else [f"--set={key}" for key in NCF_PROTOCOL]
        job = Job(command + [f"--set={setting}" for setting in ["train.device=cpu", *settings]], run, cache)
        try:
            yield job
        finally:
            job.stop()
