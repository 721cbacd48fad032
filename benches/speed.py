"""The scoreboard's measures of NCF's speed. Each function is one round, and gives samples a second."""

import argparse
import json
import subprocess
import time
from itertools import zip_longest
from pathlib import Path

import common
import limits
from common import BEST, GROUP, INTERACTIONS, TWO_THREADS, USERS, Round
from limits import Cost

ONE_THREAD = "Local, 1 thread"
LOCAL = {ONE_THREAD: ["train.threads=1"], TWO_THREADS: ["train.threads=2"]}
CLUSTER = ["cluster.workers=2", "train.threads=1"]
CACHE = "cluster.cache.policy=lru"
MODES = LOCAL | {
    "`ps`, `asp`": CLUSTER,
    "`ps`, `bsp`": [*CLUSTER, "cluster.consistency=bsp"],
    "`allreduce`": [*CLUSTER, "cluster.mode=allreduce"],
    "`pipeline` with a cache": [*CLUSTER, "cluster={mode: pipeline, micro_batches: 1}", CACHE],
}
# A cache saves less while its rows are young, so these are measured in the second epoch.
CACHED_MODES = {
    "`ps`, `asp` with a cache": [*CLUSTER, CACHE],
    "`hybrid` with a cache": [*CLUSTER, "cluster.mode=hybrid", CACHE],
}
WIDE = ["model={factors: 64, layers: [256, 256, 128, 64]}", "train.batch_size=8192"]
# Six operations for each weight. The user's half of the first layer is computed once in five samples.
DEFAULT_COST = Cost(6 * (64 * 32 * 0.6 + 32 * 16 + 16 * 8 + 16), 1.2 * limits.row_bytes(40, 3))
WIDE_COST = Cost(6 * (256 * 256 * 0.6 + 256 * 128 + 128 * 64 + 128), 1.2 * limits.row_bytes(192, 3))


def profiles(job: common.Job) -> list[tuple[float, float, float]]:
    """Each worker's seconds in the passes that begin the epochs, its seconds in steps, and its samples."""
    workers = [json.loads(path.read_text()) for path in sorted(job.run.glob("profile/worker-*.json"))]
    return [(worker["seconds"][0], sum(worker["seconds"][1:]), worker["samples"]) for worker in workers]


def sparsemill(args: argparse.Namespace, settings: list[str], copies: int = 1, epoch: int = 1) -> float:
    """Stops the job some seconds into an epoch. The pass that begins the epoch is spread over all of it."""
    data = common.ratings(args) if copies == 1 else tenfold(common.ratings(args))
    with common.train(args, data, [*settings, "debug.profile=true", "eval.every=0", "checkpoint.every=never"]) as job:
        job.wait_for_first_step()
        job.wait_until(lambda: len(job.metrics()) == epoch - 1)
        before = profiles(job) if epoch > 1 else []
        time.sleep(args.seconds)
        job.stop()
        after = profiles(job)
        if not after or len(job.metrics()) == epoch:
            raise SystemExit(f"the job must run, but for less than an epoch:\n{job.said.read_text()}")
    epoch_samples, rate = copies * (INTERACTIONS - USERS) * GROUP / len(after), 0.0
    for ends, starts in zip_longest(after, before, fillvalue=(0.0, 0.0, 0.0)):
        first_pass, steps, samples = (end - start for end, start in zip(ends, starts, strict=True))
        rate += 1 / (first_pass / epoch_samples + steps / samples)
    return rate


def tenfold(ratings: Path) -> Path:
    """Ten copies, each with its own users and items."""
    path = ratings.with_name("ratings-tenfold.csv")
    if not path.exists():
        pairs = subprocess.check_output(["cut", "-d,", "-f1,2", ratings]).split(b"\n", 1)[1]
        with path.with_suffix(".partial").open("wb") as out:
            out.write(b"user,item\n")
            for digit in range(10):
                out.write(pairs.replace(b",", b"%d," % digit).replace(b"\n", b"%d\n" % digit))
        path.with_suffix(".partial").rename(path)
    return path


def pytorch(*flags: str) -> Round:
    styles = common.pytorch("pytorch_trainer.py", *flags)
    return styles | {BEST: max(styles.values())}


def default_model(args: argparse.Namespace) -> Round:
    figures = pytorch() | {name: sparsemill(args, settings) for name, settings in MODES.items()}
    figures |= {name: sparsemill(args, settings, epoch=2) for name, settings in CACHED_MODES.items()}
    return figures | limits.of(args, DEFAULT_COST)


def wide_model(args: argparse.Namespace) -> Round:
    figures, jobs = pytorch("--wide", "--batch=8192", "--threads=2"), LOCAL | common.bf16_job(LOCAL[TWO_THREADS])
    figures |= {name: sparsemill(args, [*WIDE, *settings]) for name, settings in jobs.items()}
    return figures | limits.of(args, WIDE_COST)


def scale(args: argparse.Namespace) -> Round:
    sizes = {"": 1, ", tenfold": 10}
    return {name + size: sparsemill(args, LOCAL[name], copies) for name in LOCAL for size, copies in sizes.items()}


def pipeline(args: argparse.Namespace) -> Round:
    job = [*WIDE, "train.threads=1", CACHE, "cluster={mode: pipeline, workers: 1, stages: [{layers: 1}, {}]}"]
    return {f"Micro-batches: {count}": sparsemill(args, [*job, f"cluster.micro_batches={count}"]) for count in (1, 4)}
