"""Prints how many samples a second PyTorch trains the default NeuMF at, with sparse SGD on the CPU.

usage: pytorch_trainer.py modules|indexed|compiled THREADS SECONDS

The tables have MovieLens-25M's shape. Batches are made beforehand, so sampling costs nothing.
  modules:  nn.Embedding(sparse=True) and optim.SGD
  indexed:  rows are gathered and updated by index, and autograd sees only the tower
  compiled: the same, with the tower under torch.compile
"""

import itertools
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

TABLE_ROWS = (162_541, 59_047)
FACTORS, WIDTHS, BATCH, GROUP, LR = 8, (64, 32, 16, 8), 1024, 5, 0.01
LABELS = (torch.arange(BATCH) % GROUP == 0).float()
Step = Callable[[list[Tensor]], None]


def make_batch() -> list[Tensor]:
    """A user for each group, a popular item as its positive, and uniform negatives."""
    users = torch.randint(TABLE_ROWS[0], (BATCH,))[torch.arange(BATCH) // GROUP]
    skew = torch.where(LABELS > 0, 6, 1)
    return [users, (torch.rand(BATCH).pow(skew) * (TABLE_ROWS[1] - 1)).long()]


def loss(rows: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Without biases, which spares PyTorch some of the work that sparsemill does."""
    hidden = torch.cat([row[:, FACTORS:] for row in rows], dim=1)
    for weight in weights[:-1]:
        hidden = hidden.mm(weight).relu()
    features = torch.cat([rows[0][:, :FACTORS] * rows[1][:, :FACTORS], hidden], dim=1)
    return nn.functional.binary_cross_entropy_with_logits(features.mm(weights[-1]).view(-1), LABELS)


def with_modules(tables: list[Tensor], weights: list[Tensor]) -> Step:
    embeddings = [nn.Embedding.from_pretrained(table, freeze=False, sparse=True) for table in tables]
    optimizer = torch.optim.SGD([embedding.weight for embedding in embeddings] + weights, LR)

    def step(batch: list[Tensor]) -> None:
        optimizer.zero_grad()
        loss([embedding(ids) for embedding, ids in zip(embeddings, batch, strict=True)], weights).backward()
        optimizer.step()

    return step


def with_indexing(tables: list[Tensor], weights: list[Tensor], tower: Callable[..., Tensor]) -> Step:
    plain_weights = [weight.data for weight in weights]

    def step(batch: list[Tensor]) -> None:
        rows = [torch.index_select(table, 0, ids).requires_grad_() for table, ids in zip(tables, batch, strict=True)]
        *dense, of_users, of_items = torch.autograd.grad(tower(rows, weights), weights + rows)
        torch._foreach_sub_(plain_weights, dense, alpha=LR)
        # Scaling first is quicker than index_add_'s own alpha.
        tables[0].index_add_(0, batch[0], of_users.mul_(-LR))
        tables[1].index_add_(0, batch[1], of_items.mul_(-LR))

    return step


def main(style: str, threads: int, seconds: float) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    tables = [0.01 * torch.randn(rows, FACTORS + WIDTHS[0] // 2) for rows in TABLE_ROWS]
    sizes = [*itertools.pairwise(WIDTHS), (FACTORS + WIDTHS[-1], 1)]
    weights = [nn.init.xavier_uniform_(torch.empty(size, requires_grad=True)) for size in sizes]
    if style == "modules":
        step = with_modules(tables, weights)
    else:
        step = with_indexing(tables, weights, torch.compile(loss) if style == "compiled" else loss)
    batches = itertools.cycle([make_batch() for _ in range(500)])
    for batch in itertools.islice(batches, 100):
        step(batch)
    start = time.perf_counter()
    for done, batch in enumerate(batches, 1):
        step(batch)
        if (elapsed := time.perf_counter() - start) > seconds:
            print(done * BATCH / elapsed)
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
