"""How long a checkpoint stalls training at MovieLens-25M's shape, beside writing as many bytes plainly."""

import argparse
import os
import re
import time
from pathlib import Path

import common

SAVED = re.compile(r"stood still for ([0-9.]+) s")
CHECKPOINTS = 5
JOBS = {
    "Local": [],
    "2 servers, 2 workers, `bsp`": ["cluster={servers: 2, workers: 2, consistency: bsp}"],
    "1 server, 2 workers, `asp` with a cache": ["cluster={workers: 2, cache: {policy: lru}}"],
}


def plain_write_seconds(path: Path, size: int) -> float:
    content = os.urandom(size)
    started = time.time()
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return time.time() - started


def measure(args: argparse.Namespace, settings: list[str]) -> list[str]:
    with common.train(args, common.ratings(args), [*settings, "checkpoint.every=1000 steps"]) as job:
        signalled = job.wait_until(lambda: len(SAVED.findall(job.logs())) >= CHECKPOINTS, interval=0.2)
        job.stop()
        stopping = job.seconds() - signalled
        stalls = [float(seconds) for seconds in SAVED.findall(job.logs())[:CHECKPOINTS]]
        size = sum(file.stat().st_size for file in max(job.run.glob("checkpoints/0*")).iterdir())
        plain = plain_write_seconds(job.run / "plain", size)
        return [f"{size / 1e6:.0f}", common.spread(stalls), f"{stopping:.2f}", f"{plain:.2f}"]


def main() -> None:
    args = common.parser(__doc__).parse_args()
    head = ["Job", "MB", "Training stands still, s", "From SIGTERM to exit, s", "A plain write, s"]
    common.print_table(head, [[name, *measure(args, settings)] for name, settings in JOBS.items()])


if __name__ == "__main__":
    main()
