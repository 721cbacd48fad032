"""Prints how many samples a second PyTorch trains NeuMF at, with sparse SGD.

The tables have MovieLens-25M's shape. Batches are made beforehand, so sampling costs nothing.
  modules:  nn.Embedding(sparse=True) and optim.SGD
  indexed:  rows are gathered and updated by index, and autograd sees only the tower
  compiled: the same, with the tower under torch.compile
"""

import argparse
import itertools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

TABLE_ROWS = (162_541, 59_047)
GROUP, LR = 5, 0.01
# Factors and layers.
DEFAULT, WIDE = (8, (64, 32, 16, 8)), (64, (256, 256, 128, 64))
Step = Callable[[list[Tensor]], None]
Loss = Callable[[list[Tensor], list[Tensor]], Tensor]


def make_batch(labels: Tensor) -> list[Tensor]:
    """A user for each group, a popular item as its positive, and uniform negatives."""
    users = torch.randint(TABLE_ROWS[0], labels.shape)[torch.arange(len(labels)) // GROUP]
    skew = torch.where(labels > 0, 6, 1)
    return [users, (torch.rand(labels.shape).pow(skew) * (TABLE_ROWS[1] - 1)).long()]


def make_loss(factors: int, labels: Tensor) -> Loss:
    """Without biases, which spares PyTorch some of the work that sparsemill does."""

    def loss(rows: list[Tensor], weights: list[Tensor]) -> Tensor:
        hidden = torch.cat([row[:, factors:] for row in rows], dim=1)
        for weight in weights[:-1]:
            hidden = hidden.mm(weight).relu()
        features = torch.cat([rows[0][:, :factors] * rows[1][:, :factors], hidden], dim=1)
        return nn.functional.binary_cross_entropy_with_logits(features.mm(weights[-1]).view(-1), labels)

    return loss


def with_modules(tables: list[Tensor], weights: list[Tensor], loss: Loss) -> Step:
    embeddings = [nn.Embedding.from_pretrained(table, freeze=False, sparse=True) for table in tables]
    optimizer = torch.optim.SGD([embedding.weight for embedding in embeddings] + weights, LR)

    def step(batch: list[Tensor]) -> None:
        optimizer.zero_grad()
        loss([embedding(ids) for embedding, ids in zip(embeddings, batch, strict=True)], weights).backward()
        optimizer.step()

    return step


def with_indexing(tables: list[Tensor], weights: list[Tensor], loss: Loss) -> Step:
    plain_weights = [weight.data for weight in weights]

    def step(batch: list[Tensor]) -> None:
        rows = [torch.index_select(table, 0, ids).requires_grad_() for table, ids in zip(tables, batch, strict=True)]
        *dense, of_users, of_items = torch.autograd.grad(loss(rows, weights), weights + rows)
        torch._foreach_sub_(plain_weights, dense, alpha=LR)
        # Scaling first is quicker than index_add_'s own alpha.
        tables[0].index_add_(0, batch[0], of_users.mul_(-LR))
        tables[1].index_add_(0, batch[1], of_items.mul_(-LR))

    return step


def make_step(style: str, wide: bool, labels: Tensor) -> Step:
    factors, widths = WIDE if wide else DEFAULT
    tables = [0.01 * torch.randn(rows, factors + widths[0] // 2) for rows in TABLE_ROWS]
    sizes = [*itertools.pairwise(widths), (factors + widths[-1], 1)]
    weights = [nn.init.xavier_uniform_(torch.empty(size, requires_grad=True)) for size in sizes]
    loss = make_loss(factors, labels)
    if style == "modules":
        return with_modules(tables, weights, loss)
    return with_indexing(tables, weights, torch.compile(loss) if style == "compiled" else loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("style", choices=["modules", "indexed", "compiled"])
    parser.add_argument("threads", type=int)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--wide", action="store_true", help="NVIDIA's NCF, with TF32 on a GPU")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = args.wide
    with torch.device(args.device):
        labels = (torch.arange(args.batch) % GROUP == 0).float()
        step = make_step(args.style, args.wide, labels)
        pool = [make_batch(labels) for _ in range(max(4, 512_000 // args.batch))]
    batches, round_steps = itertools.cycle(pool), min(100, len(pool))

    def run_round() -> None:
        for batch in itertools.islice(batches, round_steps):
            step(batch)
        if args.device == "cuda":
            torch.cuda.synchronize()

    run_round()
    start, rounds = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < args.seconds:
        run_round()
        rounds += 1
    print(rounds * round_steps * args.batch / elapsed)


if __name__ == "__main__":
    main()
