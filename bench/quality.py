"""Quality and traffic of each mode and cache policy, after 20 epochs on a given split."""

import subprocess
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import common

POLICIES = ["lru", "lfu", "lfuopt", "lookahead"]
TWO = ["cluster.servers=2", "cluster.workers=2"]
FOUR = ["cluster.servers=1", "cluster.workers=4"]
JOBS = {
    "local": [],
    "2 servers, 2 workers, asp": TWO,
    "2 servers, 2 workers, bsp": [*TWO, "cluster.consistency=bsp"],
    "hybrid, 2 ranks, lfuopt at bound 3": ["cluster={mode: hybrid, workers: 2, cache: {policy: lfuopt, bound: 3}}"],
    "4 workers, no cache": FOUR,
    **{f"4 workers, {policy}": [*FOUR, f"cluster.cache.policy={policy}"] for policy in POLICIES},
    "4 workers, no capacity": [*FOUR, "cluster.cache={policy: lru, capacity: 1}"],
    **{
        f"4 workers, {policy} at 10%": [*FOUR, f"cluster.cache={{policy: {policy}, capacity: 10%}}"]
        for policy in POLICIES
    },
}


def train(binary: Path, split: Path, settings: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as run:
        command = common.train_command(binary, split, Path(run), [*settings, "train.epochs=20", "eval.every=20"])
        subprocess.run(command, check=True, capture_output=True)
        return common.metrics(Path(run))


def spread(values: list[float]) -> str:
    return f"{mean(values):.3f}" + (f" ({min(values):.3f}–{max(values):.3f})" if len(values) > 1 else "")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("split", type=Path, help="a folder in He et al.'s layout")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[123], help="one run for each train.seed")
    args = parser.parse_args()
    print("| Job | HR@10 | NDCG@10 | Network, GB | Hit rate |\n|---|---|---|---|---|")
    for name in args.only:
        runs = [train(args.binary, args.split, [*JOBS[name], f"train.seed={seed}"]) for seed in args.seeds]
        hr, ndcg = (spread([epochs[-1][field] for epochs in runs]) for field in ("hr", "ndcg"))
        last, gigabytes = runs[0][-1], sum(epoch["network_bytes"] for epoch in runs[0]) / 1e9
        hit_rate = f"{last['cache_hit_rate']:.1%}" if "cache_hit_rate" in last else ""
        print(f"| {name} | {hr} | {ndcg} | {gigabytes:.2f} | {hit_rate} |", flush=True)


if __name__ == "__main__":
    main()
