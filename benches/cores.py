"""How a step's work would divide among many cores, measured on few. All the data is synthetic.

Each thread does what it would on a core of its own, but they take turns and are timed. That leaves out what
it costs to wake threads and to move memory between cores, so the speed-up is a bound and not a measurement.
"""

import argparse
import json
import os
import re
import time
from pathlib import Path

import clicks
import common
import graphs

TIMES = re.compile(r"the steps took ([\d.]+) s, their threads ([\d.]+) s, and the slowest of those ([\d.]+) s")
THREADS = (1, 4, 16, 64)
OWN_TABLE = ["data={holdout: none, validation: none, min_rating: none}", "eval=null"]
SMALL_CACHE = "cluster={workers: 1, cache: {policy: lru, capacity: 10%}}"


def jobs(args: argparse.Namespace) -> dict[str, tuple[Path, list[str], str]]:
    ratings, log = common.ratings(args), clicks.log(args, 3)
    return {
        "neumf": (ratings, [], ""),
        "neumf, batch 16384": (ratings, ["train.batch_size=16384"], ""),
        "neumf, cached": (ratings, ["cluster={workers: 1, cache: {policy: lru}}", "train.batch_size=16384"], ""),
        "neumf, cache of a tenth": (ratings, [SMALL_CACHE, "train.batch_size=16384"], ""),
        "neumf, no cache": (ratings, ["cluster.workers=1", "train.batch_size=16384"], ""),
        "wide neumf": (ratings, ["model={factors: 64, layers: [256, 256, 128, 64]}", "train.batch_size=8192"], ""),
        "pooled": (ratings, [*OWN_TABLE, "model.kind=pooled"], ""),
        "sasrec": (ratings, [*OWN_TABLE, "model.kind=sasrec"], ""),
        "fm": (log, [*clicks.EVERY_ROW, *clicks.FM], "criteo.yaml"),
        "dlrm": (log, clicks.EVERY_ROW, "criteo.yaml"),
        "sage": (graphs.synthetic(args, 0.1), [*graphs.UNMEASURED, "cluster=null"], "ogbn-products.yaml"),
    }


def measure(args: argparse.Namespace, data: Path, settings: list[str], config: str) -> list[float]:
    """Microseconds a sample: in all, outside the threads' phases, and with a core for each thread."""
    with common.train(args, data, settings, config) as job:
        job.wait_for_first_step()
        time.sleep(args.seconds)
        job.stop()
        whole, threads, slowest = map(sum, zip(*(map(float, it) for it in TIMES.findall(job.logs())), strict=True))
        position = json.loads(max(job.run.glob("checkpoints/0*/manifest.json")).read_text())["checkpoint"]["position"]
        samples = sum(it["samples"] for it in [*job.metrics(), *position["tallies"]])
    return [1e6 * seconds / samples for seconds in (whole, whole - threads, whole - threads + slowest)]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", help="the jobs to run")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args, rows = parser.parse_args(), []
    os.environ["SPARSEMILL_THREADS_TAKE_TURNS"] = "1"
    for name, (data, settings, config) in jobs(args).items():
        if name in (args.only or [name]):
            runs = [[*settings, f"train.threads={count}"] for count in THREADS]
            rounds = [[measure(args, data, run, config) for run in runs] for _ in range(args.rounds)]
            # Noise only adds time, so each figure is the least of the rounds.
            found = [list(map(min, zip(*of_count, strict=True))) for of_count in zip(*rounds, strict=True)]
            alone = found[0][0]
            work = [f"{whole / alone:.2f}" for whole, _, _ in found[1:]]
            serial = f"{100 * found[2][1] / alone:.1f}%"
            rows.append([name, *work, serial, *(f"{alone / at_once:.1f}" for _, _, at_once in found[1:])])
    head = ["Job", "Work at 4 threads", "16", "64", "Serial at 16", "Speed-up at most, 4", "16", "64"]
    common.print_table(head, rows)


if __name__ == "__main__":
    main()
