"""The scoreboard's measures of training speed. Each function is one round, and gives samples a second."""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path

import common
from common import GROUP, INTERACTIONS, USERS, Round

BEST, FMA_LIMIT = "PyTorch at its best", "The FMA limit"
ONE_THREAD, TWO_THREADS = "Local, 1 thread", "Local, 2 threads"
LOCAL = {ONE_THREAD: ["train.threads=1"], TWO_THREADS: ["train.threads=2"]}
CLUSTER = ["cluster.workers=2", "train.threads=1"]
CACHE = "cluster.cache.policy=lru"
MODES = LOCAL | {
    "`ps`, `asp` with a cache": [*CLUSTER, CACHE],
    "`ps`, `asp`": CLUSTER,
    "`ps`, `bsp`": [*CLUSTER, "cluster.consistency=bsp"],
    "`hybrid` with a cache": [*CLUSTER, "cluster.mode=hybrid", CACHE],
    "`allreduce`": [*CLUSTER, "cluster.mode=allreduce"],
    "`pipeline` with a cache": [*CLUSTER, "cluster={mode: pipeline, micro_batches: 1}", CACHE],
}
WIDE = ["model={factors: 64, layers: [256, 256, 128, 64]}", "train.batch_size=8192"]
# Six operations for each weight. The user's half of the first layer is computed once in five samples.
DEFAULT_FLOPS = 6 * (64 * 32 * 0.6 + 32 * 16 + 16 * 8 + 16)
WIDE_FLOPS = 6 * (256 * 256 * 0.6 + 256 * 128 + 128 * 64 + 128)


def sparsemill(args: argparse.Namespace, settings: list[str], copies: int = 1) -> float:
    """Stops the job after some seconds. The pass that begins an epoch is spread over the whole epoch."""
    data = common.ratings(args) if copies == 1 else tenfold(common.ratings(args))
    with common.train(args, data, [*settings, "debug.profile=true"]) as job:
        job.wait_for_first_step()
        time.sleep(args.seconds)
        job.stop()
        workers = [json.loads(path.read_text()) for path in job.run.glob("profile/worker-*.json")]
        if not workers or job.metrics():
            raise SystemExit(f"the job must run, but for less than an epoch:\n{job.said.read_text()}")
    epoch_samples = copies * (INTERACTIONS - USERS) * GROUP / len(workers)
    phases = [(worker["seconds"][0], sum(worker["seconds"][1:]), worker["samples"]) for worker in workers]
    return float(sum(1 / (first_pass / epoch_samples + steps / samples) for first_pass, steps, samples in phases))


def fma_flops(args: argparse.Namespace) -> float:
    found = re.search(r"([0-9.]+) GFLOP/s", subprocess.check_output([args.binary, "doctor"], text=True))
    if not found:
        raise SystemExit("`sparsemill doctor` did not give the FMA limit")
    return float(found[1]) * 1e9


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


def against_pytorch(args: argparse.Namespace, flops: float, jobs: dict[str, list[str]], *flags: str) -> Round:
    # Noise only lowers a peak, so it is the best of several.
    limits = [fma_flops(args)]
    peers, ours = common.pytorch("pytorch_trainer.py", *flags), {}
    for name, settings in jobs.items():
        ours[name] = sparsemill(args, settings)
        limits.append(fma_flops(args))
    return peers | {BEST: max(peers.values())} | ours | {FMA_LIMIT: max(limits) / flops}


def default_model(args: argparse.Namespace) -> Round:
    return against_pytorch(args, DEFAULT_FLOPS, MODES)


def wide_model(args: argparse.Namespace) -> Round:
    jobs = {name: [*WIDE, *settings] for name, settings in LOCAL.items()}
    return against_pytorch(args, WIDE_FLOPS, jobs, "--wide", "--batch=8192", "--threads=2")


def scale(args: argparse.Namespace) -> Round:
    sizes = {"": 1, ", tenfold": 10}
    return {name + size: sparsemill(args, LOCAL[name], copies) for name in LOCAL for size, copies in sizes.items()}


def pipeline(args: argparse.Namespace) -> Round:
    job = [*WIDE, "train.threads=1", CACHE, "cluster={mode: pipeline, workers: 1, stages: [{layers: 1}, {}]}"]
    return {f"Micro-batches: {count}": sparsemill(args, [*job, f"cluster.micro_batches={count}"]) for count in (1, 4)}
