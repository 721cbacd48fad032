"""The scoreboard's measures of every family but NCF. Each function is one round, and gives samples a second."""

import argparse
import sys
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import clicks
import common
import graphs
import histories
import limits
import peers
from common import BEST, TWO_THREADS, Round
from limits import Cost
from sequences import ML_1M

UNMEASURED = ["train={epochs: 2, threads: 2}", "eval.every=0", "checkpoint.every=never"]
CLICK_BATCH, NUMBERS, FIELDS, FACTORS = 2048, 13, 26, 16


def second_epoch(args: argparse.Namespace, data: Path, settings: list[str], config: str) -> float:
    with common.train(args, data, [*settings, *UNMEASURED], config) as job:
        job.wait_until(lambda: len(job.metrics()) == 2)
        return float(job.metrics()[1]["samples_per_second"])


def peer(python: str, script: str, argument: object) -> list[float]:
    """What the peer prints at the better of 1 and 2 threads. The last number is its speed."""
    runs = [common.printed([python, Path(__file__).with_name(script), argument, threads]) for threads in (1, 2)]
    return max(runs, key=lambda numbers: numbers[-1])


def pooled(args: argparse.Namespace) -> Round:
    train, _ = histories.split(args.data, "ncf-ml-1m")
    table = histories.write_table(args.folder / "ml-1m.csv", train)
    ours = second_epoch(args, table, ["model.kind=pooled", "data.holdout=none", "eval.negatives=null"], "")
    cost = Cost(6 * peers.NEGATIVES * peers.FACTORS, limits.row_bytes(peers.FACTORS, 3))
    return {BEST: peers.pytorch_rate(peers.Matrix(train), 2, seconds=3), TWO_THREADS: ours} | limits.of(args, cost)


def click_model(args: argparse.Namespace, kind: str, millions: float, model: list[str], flops: float) -> Round:
    log, settings = clicks.log(args, millions), [*clicks.EVERY_ROW, *model, "train.optimizer=adagrad"]
    with common.train(args, log, [*settings, *UNMEASURED], "criteo.yaml", is_cold=True) as job:
        reading = job.wait_for_first_step()
        job.wait_until(lambda: len(job.metrics()) == 2)
        first, second = job.metrics()
    ours = {
        TWO_THREADS: second["samples_per_second"],
        "The first epoch, with parsing": first["samples"] / (reading + first["train_seconds"]),
    }
    if kind == "dlrm":
        ours |= {name: second_epoch(args, log, job, "criteo.yaml") for name, job in common.bf16_job(settings).items()}
    with log.open() as lines:
        keys = {key for line in islice(lines, CLICK_BATCH) for key in enumerate(line.split("\t")[-FIELDS:])}
    cost = Cost(flops, len(keys) / CLICK_BATCH * limits.row_bytes(FACTORS, 2) + 8 * (NUMBERS + FIELDS))
    return {BEST: peer(sys.executable, "torchrec_clicks.py", kind)[-1]} | ours | limits.of(args, cost)


def dlrm(args: argparse.Namespace) -> Round:
    pairs = FIELDS * (FIELDS + 1) // 2
    towers = [[NUMBERS, 512, 256, 64, FACTORS], [FACTORS + pairs, 512, 256, 1]]
    weights = sum(inputs * outputs for widths in towers for inputs, outputs in pairwise(widths))
    return click_model(args, "dlrm", 0.3, [], 6 * (weights + pairs * FACTORS))


def fm(args: argparse.Namespace) -> Round:
    return click_model(args, "fm", 2, clicks.FM, 8 * (NUMBERS + FIELDS) * FACTORS)


def sage(args: argparse.Namespace) -> Round:
    graph = graphs.synthetic(args, 0.1)
    jobs = {TWO_THREADS: ["cluster=null"]} | common.bf16_job(["cluster=null"])
    ours = {
        name: second_epoch(args, graph, [*graphs.UNMEASURED, *settings], "ogbn-products.yaml")
        for name, settings in jobs.items()
    }
    flops, feature_bytes, theirs = peer(args.pyg_python, "pyg_sage.py", graph)
    return {BEST: theirs} | ours | limits.of(args, Cost(flops, feature_bytes))


def sasrec(args: argparse.Namespace) -> Round:
    data, width, blocks, negatives = args.data / ML_1M, 64, 2, 256
    shape = ["model=null", "model={kind: sasrec, dropout: 0.1}", f"data.negatives={negatives}", "train.batch_size=null"]
    jobs = {TWO_THREADS: shape} | common.bf16_job(shape)
    ours = {name: second_epoch(args, data, settings, "ml-1m-sasrec.yaml") for name, settings in jobs.items()}
    lengths = [min(count, 200) for count in Counter(user for user, _ in histories.words(data)).values()]
    attended = sum(length * length for length in lengths) / (2 * sum(lengths))
    cost = Cost(6 * width * (blocks * (6 * width + 2 * attended) + negatives), limits.row_bytes(width, 3))
    return {BEST: peer(sys.executable, "pytorch_sasrec.py", data)[-1]} | ours | limits.of(args, cost)
