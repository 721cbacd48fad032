"""Prints the rows a second at which PyTorch trains a click model of Criteo's shape, with TorchRec's fused tables.

usage: torchrec_clicks.py dlrm|fm THREADS
Its batches are ready-made, and its tables are cut to a million rows each, so both favour it.
"""

import sys
import time
from collections.abc import Callable

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType

# The number of values in each categorical column of Criteo's Kaggle set.
VALUES = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
VALUES += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
BATCH, BATCHES, NUMBERS, FACTORS, SECONDS = 2048, 32, 13, 16, 4
Logits = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def tower(widths: list[int]) -> torch.nn.Sequential:
    layers = torch.nn.Sequential()
    for at, outputs in enumerate(widths[1:]):
        layers.extend([torch.nn.Linear(widths[at], outputs), torch.nn.ReLU()])
    return layers


def dlrm() -> tuple[torch.nn.Module, Logits]:
    count = len(VALUES) + 1
    below = torch.ones(count, count).tril(-1).flatten().nonzero()[:, 0]
    bottom = tower([NUMBERS, 512, 256, 64, FACTORS])
    top = tower([FACTORS + len(below), 512, 256]).append(torch.nn.Linear(256, 1))

    def logits(fields: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        summary = bottom(numbers)
        vectors = torch.cat([summary.unsqueeze(1), fields], 1)
        return top(torch.cat([summary, (vectors @ vectors.mT).flatten(1).index_select(1, below)], 1)).squeeze(1)

    return torch.nn.ModuleList([bottom, top]), logits


def fm() -> tuple[torch.nn.Module, Logits]:
    linear = torch.nn.Linear(NUMBERS, 1)

    def logits(fields: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        sums = fields.sum(1)
        pairs = (sums * sums - (fields * fields).sum(1))[:, :FACTORS].sum(1) / 2
        return pairs + sums[:, FACTORS] + linear(numbers).squeeze(1)

    return linear, logits


def main() -> None:
    torch.set_num_threads(int(sys.argv[2]))
    torch.set_flush_denormal(True)
    # FBGEMM wants a multiple of four, and a row of `fm` has a weight beside its factors.
    (dense, logits), width = (dlrm(), FACTORS) if sys.argv[1] == "dlrm" else (fm(), FACTORS + 4)
    sizes = [min(values, 10**6) for values in VALUES]
    specs = [(rows, width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for rows in sizes]
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=EmbOptimType.EXACT_ADAGRAD)
    optimizer, offsets = torch.optim.Adagrad(dense.parameters()), torch.arange(len(sizes) * BATCH + 1)
    # Zipf's law, with the common values scattered over the table.
    keys = [torch.cat([(rows ** torch.rand(BATCH)).long() * 104_729 % rows for rows in sizes]) for _ in range(BATCHES)]
    numbers, labels = torch.rand(BATCH, NUMBERS), (torch.rand(BATCH) < 0.25).float()
    times: list[float] = []
    while len(times) < 8 or times[-1] - times[4] < SECONDS:
        optimizer.zero_grad()
        fields = tables(keys[len(times) % BATCHES], offsets).view(BATCH, len(sizes), width)
        torch.nn.functional.binary_cross_entropy_with_logits(logits(fields, numbers), labels).backward()
        optimizer.step()
        times.append(time.perf_counter())
    print((len(times) - 5) * BATCH / (times[-1] - times[4]))


if __name__ == "__main__":
    main()
