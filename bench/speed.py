"""Training speed against PyTorch's best, P. Contenders take turns, and ratios are taken within a round."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import common

TWO_THREADS = "local, 2 threads"
CLUSTER = ["cluster.servers=1", "cluster.workers=2", "train.threads=1"]
JOBS = {
    "local, 1 thread": ["train.threads=1"],
    TWO_THREADS: ["train.threads=2"],
    "asp, cache": [*CLUSTER, "cluster.cache.policy=lru"],
    "asp": CLUSTER,
    "bsp": [*CLUSTER, "cluster.consistency=bsp"],
    "hybrid, cache": [*CLUSTER, "cluster.mode=hybrid", "cluster.cache.policy=lru"],
    "allreduce": [*CLUSTER[1:], "cluster.mode=allreduce"],
}


def thinned(ratings: Path, stride: int) -> Path:
    """Every `stride`-th rating and the first of each user and item, so that the tables keep their size."""
    path = ratings if stride == 1 else ratings.with_name(f"ratings-thinned-{stride}.csv")
    if not path.exists():
        users: set[str] = set()
        items: set[str] = set()
        with ratings.open() as lines, path.with_suffix(".partial").open("w") as out:
            for number, line in enumerate(lines):
                user, item, _ = line.split(",", 2)
                if number % stride == 0 or user not in users or item not in items:
                    users.add(user)
                    items.add(item)
                    out.write(line)
        path.with_suffix(".partial").rename(path)
    return path


def pytorch_speed(python: str) -> float:
    script = Path(__file__).with_name("pytorch_trainer.py")
    return max(
        float(subprocess.check_output([python, script, style, threads, "2"]))
        for style in ("modules", "indexed", "compiled")
        for threads in ("1", "2")
    )


def sparsemill_speed(binary: Path, data: Path, settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as run:
        command = common.train_command(binary, data, Path(run), [*settings, "train.epochs=1", "eval.every=0"])
        environment = os.environ | {"SPARSEMILL_CACHE": str(data.parent / "cache")}
        outcome = subprocess.run(command, env=environment, capture_output=True, text=True)
        if outcome.returncode != 0:
            sys.exit(outcome.stderr)
        return float(common.metrics(Path(run))[0]["samples_per_second"])


def main() -> None:
    parser = common.timing_parser(__doc__)
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--thin", type=int, default=1, help="train on one rating in this many, for a shorter run")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    data = thinned(common.ratings(args.binary, args.folder), args.thin)
    rounds = []
    for _ in range(args.rounds):
        speeds = {"P": pytorch_speed(args.python)}
        for name in sorted({*args.only, TWO_THREADS}, key=list(JOBS).index):
            speeds[name] = sparsemill_speed(args.binary, data, JOBS[name])
        print({name: round(speed) for name, speed in speeds.items()}, file=sys.stderr)
        rounds.append(speeds)
    print(f"| Trainer | M samples/s | In P (range) | Of {TWO_THREADS} |\n|---|---|---|---|")
    for name in rounds[0]:
        speed = median(speeds[name] for speeds in rounds) / 1e6
        in_p = sorted(speeds[name] / speeds["P"] for speeds in rounds)
        share = median(speeds[name] / speeds[TWO_THREADS] for speeds in rounds)
        print(f"| {name} | {speed:.2f} | {median(in_p):.1f} ({in_p[0]:.1f}–{in_p[-1]:.1f}) | {share:.0%} |")


if __name__ == "__main__":
    main()
