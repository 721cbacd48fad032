"""What `train.precision: bf16` costs in quality, on real data. Each seed trains once in each precision."""

import argparse
from pathlib import Path
from statistics import mean

import clicks
import common

WIDE_NEUMF = [
    "model={factors: 64, layers: [256, 128, 64]}",
    "train={epochs: 3, lr: 0.003, schedule: linear, embedding_l2: 0.002, weight_decay: 0.00002}",
    "eval.every=100",
]


def figure(args: argparse.Namespace, data: Path, settings: list[str], config: str, metric: str) -> float:
    with common.train(args, data, settings, config) as job:
        job.finish()
        return float(job.kept()[metric])


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder of test data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args, rows = parser.parse_args(), []
    if not common.HAS_BF16:
        parser.error("this processor lacks AVX-512 BF16, so both runs would be in f32")
    frappe, split = clicks.frappe_files(args.data)
    for name, data, settings, config, metric in [
        ("NeuMF on MovieLens-1M, HR@10", args.data / "ncf-ml-1m", WIDE_NEUMF, "", "hr"),
        ("`frappe.yaml`, AUC", frappe, split, "frappe.yaml", "auc"),
    ]:
        runs = [[*settings, f"train.seed={seed}"] for seed in args.seeds]
        exact = [figure(args, data, run, config, metric) for run in runs]
        rounded = [figure(args, data, [*run, common.BF16], config, metric) for run in runs]
        changes = [after - before for before, after in zip(exact, rounded, strict=True)]
        rows.append([name, *(common.spread(column, 4, mean) for column in (exact, rounded, changes))])
    common.print_table(["Job", "f32", "bf16", "The change"], rows)


if __name__ == "__main__":
    main()
