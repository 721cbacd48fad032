"""SASRec: its speed beside PyTorch's, its quality, and a rank's memory with sharded weights.

speed    positions a second on MovieLens-1M, at the default shape
quality  configs/ml-1m-sasrec.yaml and configs/beauty-sasrec.yaml
memory   a rank's peak for 50 million dense weights in 12 blocks on 4 ranks; it needs a build with MPI
"""

import argparse
import sys
from pathlib import Path

import common

ML_1M = "ml-1m-seq/ml-1m.txt.gz"
DEFAULT_SHAPE = ["model=null", "model={kind: sasrec, dropout: 0.1}", "data.negatives=256", "train.batch_size=null"]


def speed(args: argparse.Namespace) -> None:
    data, rounds = args.data / ML_1M, []
    for _ in range(args.rounds):
        settings = [*DEFAULT_SHAPE, "train.epochs=2", "eval.every=0", "checkpoint.every=never"]
        with common.train(args, data, settings, "ml-1m-sasrec.yaml") as job:
            job.finish()
            ours = job.metrics()[-1]["samples_per_second"]
        peer = [sys.executable, Path(__file__).with_name("pytorch_sasrec.py"), data]
        theirs = max(common.peer_rate([*peer, threads]) for threads in (1, 2))
        rounds.append((ours / 1e3, theirs / 1e3, ours / theirs))
    columns = [common.spread(column, 1) for column in zip(*rounds, strict=True)]
    common.print_table(["k positions/s", "PyTorch", "Ratio"], [columns])


def quality(args: argparse.Namespace) -> None:
    rows = []
    for name, data, layout in [("ml-1m", ML_1M, "rows"), ("beauty", "beauty/beauty.txt.gz", "lists")]:
        with common.train(args, args.data / data, [f"data.layout={layout}"], f"{name}-sasrec.yaml") as job:
            seconds = job.finish()
            kept = job.metrics()[-1]
        rows.append([name, f"{kept['hr']:.4f}", f"{kept['ndcg']:.4f}", f"{seconds:.0f}"])
    common.print_table(["", "HR@10", "NDCG@10", "Seconds"], rows)


def memory(args: argparse.Namespace) -> None:
    """Each rank takes two steps, is evaluated, and writes a checkpoint."""
    data, peaks = args.folder / "sequences.csv", []
    rows = (f"{user},{(31 * user + 7 * at) % 2000}\n" for user in range(40) for at in range(200))
    data.write_text("user,item\n" + "".join(rows))
    for dense in ["replicated", "sharded"]:
        model = "model={factors: 592, heads: 8, blocks: 12, expansion: 4}"
        cluster = f"cluster={{mode: hybrid, workers: 4, dense: {dense}, timeout: 2m}}"
        settings = [model, cluster, "train={epochs: 1, batch_size: 1024}"]
        with common.train(args, data, settings, "ml-1m-sasrec.yaml") as job:
            job.finish()
        peaks.append(max(peak for name, peak in job.peak_megabytes.items() if name.startswith("worker")))
    row = [f"{peaks[0]:.0f}", f"{peaks[1]:.0f}", f"{peaks[1] / peaks[0]:.0%}"]
    common.print_table(["Peak MB of a replicated rank", "Of a sharded one", "Share"], [row])


def main() -> None:
    measures = {"speed": speed, "quality": quality, "memory": memory}
    parser = common.parser(__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--data", type=Path, help="the folder of test data")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    measures[args.measure](args)


if __name__ == "__main__":
    main()
