"""The speed of one job from its second epoch on, against another build or with other settings.

The two take turns, and the ratio is taken within each round.
"""

import argparse
from pathlib import Path

import common


def speed(args: argparse.Namespace, binary: Path, settings: list[str]) -> float:
    contender = argparse.Namespace(binary=binary, folder=args.folder)
    job_settings = [f"train.epochs={args.epochs}", "eval.every=0", "checkpoint.every=never", *args.set, *settings]
    with common.train(contender, args.data or common.ratings(args), job_settings) as job:
        job.finish()
        later = job.metrics()[1:]
    return float(len(later) / sum(1 / epoch["samples_per_second"] for epoch in later))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", type=Path, help="by default, synthetic ratings of MovieLens-25M's shape")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both")
    parser.add_argument("--other-binary", type=Path, help="by default, the same")
    parser.add_argument("--other-set", action="append", default=[], metavar="KEY=VALUE", help="for the other alone")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.epochs < 2:
        parser.error("--epochs must be 2 or more, as the first is left out")
    contenders: list[tuple[Path, list[str]]] = [(args.binary, []), (args.other_binary or args.binary, args.other_set)]
    rounds = [[speed(args, *contender) / 1e6 for contender in contenders] for _ in range(args.rounds)]
    columns = [*zip(*rounds, strict=True), [ours / other for ours, other in rounds]]
    common.print_table(["M samples/s", "The other's", "Ratio"], [[common.spread(column) for column in columns]])


if __name__ == "__main__":
    main()
