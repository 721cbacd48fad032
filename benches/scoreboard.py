"""Runs sparsemill and its peers in turn, and prints medians. Ratios are taken within a round.

Run it with a Python that has benches/requirements.txt, on Linux.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import common
import speed
import whole_jobs
from common import Round
from speed import BEST, FMA_LIMIT, TWO_THREADS

Rounds = list[Round]


def ratio(rounds: Rounds, name: str, other: str, digits: int = 2) -> str:
    return common.spread([figures[name] / figures[other] for figures in rounds], digits)


def middle(rounds: Rounds, name: str) -> float:
    return median(figures[name] for figures in rounds)


def print_speeds(rounds: Rounds, references: list[str]) -> None:
    def against(name: str, other: str) -> str:
        # The limit is for sparsemill's count of operations.
        return "" if other == FMA_LIMIT and name.startswith("PyTorch") else ratio(rounds, name, other)

    rows = [
        [name, f"{middle(rounds, name) / 1e6:.3f}", *(against(name, other) for other in references)]
        for name in rounds[0]
    ]
    common.print_table(["", "M samples/s", *(f"Against: {other}" for other in references)], rows)


def print_scale(rounds: Rounds) -> None:
    rows = [
        [name, *(f"{1e9 / middle(rounds, job):.0f}" for job in (name, large)), ratio(rounds, name, large)]
        for name in speed.LOCAL
        for large in [f"{name}, tenfold"]
    ]
    common.print_table(["", "ns a sample", "At ten times the size", "Ratio"], rows)


def print_around(rounds: Rounds) -> None:
    rows = [
        [name, f"{middle(rounds, name):.2f}"]
        + ([f"{middle(rounds, peer):.2f}", ratio(rounds, peer, name, 1)] if peer in rounds[0] else ["", ""])
        for name in rounds[0]
        if not name.startswith("peer: ")
        for peer in [f"peer: {name}"]
    ]
    common.print_table(["", "sparsemill", "pandas and PyTorch", "Ratio"], rows)


def print_quality(rounds: Rounds) -> None:
    rows = []
    for name in (whole_jobs.PEER, *whole_jobs.QUALITY_JOBS):
        epochs = common.spread([figures[f"epochs: {name}"] for figures in rounds], 0)
        rows.append([name, f"{middle(rounds, name):.1f}", epochs, ratio(rounds, whole_jobs.PEER, name, 1)])
    common.print_table(["", f"Seconds to HR@10 {whole_jobs.HIT_RATE}", "Epochs", "Times sooner"], rows)


PARTS: dict[str, tuple[Callable[[argparse.Namespace], Round], Callable[[Rounds], None]]] = {
    "default": (speed.default_model, lambda rounds: print_speeds(rounds, [BEST, TWO_THREADS])),
    "wide": (speed.wide_model, lambda rounds: print_speeds(rounds, [BEST, FMA_LIMIT])),
    "scale": (speed.scale, print_scale),
    "pipeline": (speed.pipeline, lambda rounds: print_speeds(rounds, list(rounds[0])[:1])),
    "around": (whole_jobs.around_training, print_around),
    "sooner": (whole_jobs.time_to_quality, print_quality),
}


def plot(parts: dict[str, Rounds], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "font.size": 9})
    sizes = [len(rounds[0]) for rounds in parts.values()]
    figure, panels = pyplot.subplots(len(parts), figsize=(7, 0.27 * sum(sizes) + 1), height_ratios=sizes, squeeze=False)
    for [panel], (part, rounds) in zip(panels, parts.items(), strict=True):
        names = [name for name in rounds[0] if name not in (BEST, FMA_LIMIT)]
        colours = ["#999999" if name.startswith("PyTorch") else "#1f66b3" for name in names]
        labels = [name.replace("`", "") for name in names]
        panel.bar_label(panel.barh(labels, [middle(rounds, name) / 1e6 for name in names], color=colours), fmt=" %.2f")
        panel.set_title(f"The {part} model, M samples/s", loc="left")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--split", type=Path, help="MovieLens-1M in He et al.'s layout, for the part `sooner`")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="of training, for each of sparsemill's speeds")
    parser.add_argument("--plot", type=Path, help="an SVG file for the parts `default` and `wide`")
    args = parser.parse_args()
    if "sooner" in args.only and not args.split:
        parser.error("the part `sooner` needs --split; or leave it out with --only")
    if args.plot and not {"default", "wide"} & set(args.only):
        parser.error("--plot needs the part `default` or `wide`")
    results: dict[str, Rounds] = {part: [] for part in args.only}
    for part, rounds in results.items():
        measure, show = PARTS[part]
        for _ in range(args.rounds):
            rounds.append(measure(args))
            print(json.dumps({part: rounds[-1]}), file=sys.stderr)
        print(f"## {part}\n")
        show(rounds)
    if args.plot:
        plot({part: results[part] for part in ("default", "wide") if part in results}, args.plot)


if __name__ == "__main__":
    main()
