"""Quality and traffic of each mode and cache policy, after 20 epochs on a given split."""

import subprocess
import tempfile
from pathlib import Path

import common

POLICIES = ["lru", "lfu", "lfuopt", "lookahead"]
TWO = ["cluster.servers=2", "cluster.workers=2"]
FOUR = ["cluster.servers=1", "cluster.workers=4"]
JOBS = {
    "local": [],
    "2 servers, 2 workers, asp": TWO,
    "2 servers, 2 workers, bsp": [*TWO, "cluster.consistency=bsp"],
    "4 workers, no cache": FOUR,
    **{f"4 workers, {policy}": [*FOUR, f"cluster.cache.policy={policy}"] for policy in POLICIES},
    "4 workers, no capacity": [*FOUR, "cluster.cache={policy: lru, capacity: 1}"],
    **{
        f"4 workers, {policy} at 10%": [*FOUR, f"cluster.cache={{policy: {policy}, capacity: 10%}}"]
        for policy in POLICIES
    },
}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("split", type=Path, help="a folder in He et al.'s layout")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    print("| Job | HR@10 | NDCG@10 | Network, GB | Hit rate |\n|---|---|---|---|---|")
    for name in args.only:
        with tempfile.TemporaryDirectory() as run:
            settings = [*JOBS[name], "train.epochs=20", "eval.every=20"]
            subprocess.run(
                common.train_command(args.binary, args.split, Path(run), settings), check=True, capture_output=True
            )
            epochs = common.metrics(Path(run))
        last, gigabytes = epochs[-1], sum(epoch["network_bytes"] for epoch in epochs) / 1e9
        hit_rate = f"{last['cache_hit_rate']:.1%}" if "cache_hit_rate" in last else ""
        print(f"| {name} | {last['hr']:.3f} | {last['ndcg']:.3f} | {gigabytes:.2f} | {hit_rate} |", flush=True)


if __name__ == "__main__":
    main()
