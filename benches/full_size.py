"""Runs configs/ml-25m.yaml to its end in three modes, on synthetic ratings of MovieLens-25M's shape."""

import argparse
from statistics import median

import common

CLUSTER = "cluster={servers: 1, workers: 2, cache: {policy: lru}}"
MODES = {"local": [], "ps": [CLUSTER], "hybrid": [CLUSTER, "cluster.mode=hybrid"]}


def measure(args: argparse.Namespace, settings: list[str]) -> list[str]:
    with common.train(args, common.ratings(args), settings, "ml-25m.yaml", is_cold=True) as job:
        seconds, epochs = job.finish(), job.metrics()
        largest = max(job.peak_megabytes.values())
        return [
            str(len(epochs)),
            f"{seconds:.0f}",
            common.spread([epoch["train_seconds"] for epoch in epochs], 0),
            f"{median(epoch['eval_seconds'] for epoch in epochs):.1f}",
            f"{sum(job.peak_megabytes.values()):.0f} ({largest:.0f})",
            f"{sum(epoch['network_bytes'] for epoch in epochs) / 1e9:.1f}",
        ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=MODES, default=list(MODES))
    args = parser.parse_args()
    head = ["Mode", "Epochs", "Whole command, s", "An epoch, s", "An evaluation, s"]
    head += ["Peak MB (largest process)", "Network, GB"]
    common.print_table(head, [[f"`{mode}`", *measure(args, MODES[mode])] for mode in args.only])


if __name__ == "__main__":
    main()
