"""HR@10 and NDCG@10 on MovieLens-1M, in the split of He et al. (2017).

modes   the default model in each mode, and its traffic
caches  jobs of many workers with and without a cache
best    configs/ml-1m-best.yaml, and the whole command's time
paper   NeuMF at 8 and 64 factors, from scratch and from a trained GMF and MLP
"""

import argparse
import sys
from contextlib import ExitStack
from statistics import mean
from typing import Any

import common

TWO = ["cluster.servers=2", "cluster.workers=2"]
MODES = {
    "local": [],
    "2 servers, 2 workers, asp": TWO,
    "2 servers, 2 workers, bsp": [*TWO, "cluster.consistency=bsp"],
    "pipeline, 2 workers, bsp": ["cluster={mode: pipeline, workers: 2, micro_batches: 2, consistency: bsp}"],
}
LRU, FAST, SIXTEEN = "policy: lru", "ml-1m-fast.yaml", "cluster.workers=16"
# At a rate at which plain gradients move the rows, the bias that all samples share diverges, even in local mode.
NO_BIAS = "model.bias=false"
ADAM = "train={optimizer: adam, lr: 0.01}"
SMALL_CACHES = [f"policy: {policy}, capacity: 10%" for policy in ("lru", "lfu", "lfuopt", "lookahead")]
# Each job's file, its settings, and the caches to try. Rates were checked on validation.
CACHE_JOBS: dict[str, tuple[str, list[str], list[str]]] = {
    **{f"NeuMF, {count} workers": ("", [f"cluster.workers={count}"], [LRU]) for count in (4, 16, 32)},
    "Fast, 4 workers": (FAST, ["cluster.workers=4"], [LRU]),
    "Fast, 16 workers": (FAST, [SIXTEEN], [LRU, *SMALL_CACHES]),
    "Fast, 32 workers": (FAST, ["cluster.workers=32"], [LRU]),
    "Fast, 16 workers, Adam": (FAST, [SIXTEEN, ADAM], [LRU]),
    "Fast, 16 workers, SGD": (FAST, [SIXTEEN, NO_BIAS, "train={optimizer: sgd, lr: 100}"], [LRU]),
    "Fast, 16 workers, momentum": (FAST, [SIXTEEN, NO_BIAS, "train={optimizer: momentum, lr: 10}"], [LRU]),
    "Fast, 16 workers, ssp": (FAST, [SIXTEEN, "cluster.consistency=ssp"], [LRU]),
    "Fast, 16 workers, bsp": (FAST, [SIXTEEN, "cluster.consistency=bsp"], [LRU]),
    "Fast, 16 workers, bsp, Adam": (FAST, [SIXTEEN, ADAM, "cluster.consistency=bsp"], [LRU]),
    "Fast, 16 workers, hybrid": (FAST, [SIXTEEN, "cluster.mode=hybrid"], [LRU]),
}
GMF, MLP, PRETRAINED, FROM_SCRATCH = "GMF", "MLP", "NeuMF from those", "NeuMF from scratch"
# By factors: epochs, rate, embedding_l2 and weight_decay. For each NeuMF, the best of a few tries on validation.
PAPER_RECIPES: dict[int, dict[str, tuple[int, float, float, float]]] = {
    8: {
        GMF: (30, 0.01, 0, 0),
        MLP: (40, 0.01, 0.0002, 0.00001),
        PRETRAINED: (30, 0.01, 0.0002, 0.00001),
        FROM_SCRATCH: (30, 0.01, 0.0002, 0.00001),
    },
    64: {
        GMF: (12, 0.003, 0.002, 0),
        MLP: (8, 0.003, 0, 0),
        PRETRAINED: (1, 0.00003, 0, 0),
        FROM_SCRATCH: (12, 0.003, 0.002, 0.00002),
    },
}
Epochs = list[dict[str, Any]]


def figures(runs: list[Epochs]) -> list[str]:
    return [common.spread([epochs[-1][field] for epochs in runs], 3, mean) for field in ("hr", "ndcg")]


def each_seed(args: argparse.Namespace, settings: list[str], config: str = "") -> tuple[list[Epochs], list[float]]:
    runs, seconds = [], []
    for seed in args.seeds:
        with common.train(args, args.split, [*settings, f"train.seed={seed}"], config, is_cold=True) as job:
            seconds.append(job.finish())
            runs.append(job.metrics())
    return runs, seconds


def modes(args: argparse.Namespace) -> None:
    rows = []
    for name in args.only or MODES:
        runs, _ = each_seed(args, [*MODES[name], "train.epochs=20", "eval.every=20"])
        gigabytes = sum(epoch["network_bytes"] for epoch in runs[0]) / 1e9
        rows.append([name, *figures(runs), f"{gigabytes:.2f}"])
    common.print_table(["Job", "HR@10", "NDCG@10", "Network, GB"], rows)


def bytes_per_sample(runs: list[Epochs]) -> float:
    return float(mean(epoch["network_bytes"] / epoch["samples"] for epochs in runs for epoch in epochs))


def caches(args: argparse.Namespace) -> None:
    rows = []
    for name in args.only or CACHE_JOBS:
        config, settings, tried = CACHE_JOBS[name]
        settings = [*settings, "eval.every=100"]
        uncached, _ = each_seed(args, settings, config)
        plain_bytes = bytes_per_sample(uncached)
        for cache in tried:
            cached, _ = each_seed(args, [*settings, f"cluster.cache={{{cache}}}"], config)
            share = bytes_per_sample(cached) / plain_bytes
            rows.append([name, cache, figures(uncached)[0], figures(cached)[0], f"{plain_bytes:.0f}", f"{share:.1%}"])
            print(*rows[-1], file=sys.stderr, sep="; ")
    head = ["Job", "Cache", "HR@10, no cache", "HR@10, cached", "Bytes a sample, no cache", "Of those, cached"]
    common.print_table(head, rows)


def best(args: argparse.Namespace) -> None:
    runs, seconds = each_seed(args, [], "ml-1m-best.yaml")
    common.print_table(["HR@10", "NDCG@10", "Seconds"], [[*figures(runs), common.spread(seconds, 0)]])


def paper_runs(args: argparse.Namespace, factors: int, seed: int) -> dict[str, Epochs]:
    """The tower is the paper's: 32, 16, 8 for 8 factors."""
    product, tower = f"model.factors={factors}", f"model.layers={[factors * times for times in (4, 2, 1)]}"
    done: dict[str, common.Job] = {}
    with ExitStack() as jobs:

        def run(name: str, *model: str) -> None:
            epochs, lr, l2, decay = PAPER_RECIPES[factors][name]
            rates = f"train={{lr: {lr:f}, schedule: linear, embedding_l2: {l2:f}, weight_decay: {decay:f}}}"
            recipe = [rates, f"train.epochs={epochs}", f"train.seed={seed}", "eval.every=100"]
            done[name] = jobs.enter_context(common.train(args, args.split, [*recipe, *model]))
            done[name].finish()

        run(GMF, "model.kind=gmf", product)
        run(MLP, "model.kind=mlp", tower)
        run(PRETRAINED, product, tower, f"train.init_from=['{done[GMF].run}', '{done[MLP].run}']")
        run(FROM_SCRATCH, product, tower)
        return {name: job.metrics() for name, job in done.items()}


def paper(args: argparse.Namespace) -> None:
    rows = []
    for factors in PAPER_RECIPES:
        seeds = [paper_runs(args, factors, seed) for seed in args.seeds]
        rows += [[str(factors), name, *figures([runs[name] for runs in seeds])] for name in seeds[0]]
    common.print_table(["Factors", "Model", "HR@10", "NDCG@10"], rows)


def main() -> None:
    parts = {"modes": modes, "caches": caches, "best": best, "paper": paper}
    parser = common.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("split", help="a folder in He et al.'s layout")
    parser.add_argument("--only", nargs="+", choices=[*MODES, *CACHE_JOBS], help="of the modes or the caches' jobs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="one run for each train.seed")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
