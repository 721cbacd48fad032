"""Prints, as JSON, how many samples a second PyTorch trains NeuMF at, in each style and on its best number of threads.

The tables have MovieLens-25M's shape. Batches are made beforehand, so sampling costs nothing.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from common import GROUP, ITEMS, USERS
from torch import Tensor, nn

TABLE_ROWS = (USERS, ITEMS)
SGD_LR = 0.01
# Factors and layers.
DEFAULT, WIDE = (8, (64, 32, 16, 8)), (64, (256, 256, 128, 64))
Step = Callable[[list[Tensor]], None]


class Tower(nn.Module):
    """From a user's and an item's rows to the logit."""

    def __init__(self, factors: int, widths: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        sizes = [*itertools.pairwise(widths), (factors + widths[-1], 1)]
        self.factors = factors
        self.weights = nn.ParameterList(nn.init.xavier_uniform_(torch.empty(size)) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(outputs) for _, outputs in sizes if bias)
        # Plain lists are quicker to index.
        self.layers = list(itertools.zip_longest(self.weights, self.biases))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """There is a user for each item, or one for each group of items."""
        factors = self.factors
        if len(users) == len(items):
            products = users[:, :factors] * items[:, :factors]
            hidden = affine(torch.cat([users[:, factors:], items[:, factors:]], dim=1), *self.layers[0])
        else:
            products = (users[:, None, :factors] * items[:, :factors].view(len(users), GROUP, -1)).flatten(0, 1)
            (of_users, of_items), bias = self.layers[0][0].chunk(2), self.layers[0][1]
            shared = affine(users[:, factors:], of_users, bias)[:, None]
            hidden = (items[:, factors:].mm(of_items).view(len(users), GROUP, -1) + shared).flatten(0, 1)
        for layer in self.layers[1:-1]:
            hidden = affine(hidden.relu(), *layer)
        return affine(torch.cat([products, hidden.relu()], dim=1), *self.layers[-1]).view(-1)


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return inputs.mm(weight) if bias is None else bias.addmm(inputs, weight)


class NeuMf(nn.Module):
    def __init__(self, rows: tuple[int, int], shape: tuple[int, tuple[int, ...]], bias: bool) -> None:
        super().__init__()
        tables = (0.01 * torch.randn(count, shape[0] + shape[1][0] // 2) for count in rows)
        self.users, self.items = (nn.Embedding.from_pretrained(table, freeze=False, sparse=True) for table in tables)
        self.tower = Tower(*shape, bias)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.tower(self.users(users), self.items(items))


def with_modules(model: NeuMf, labels: Tensor, is_adam: bool, is_compiled: bool = False, is_ddp: bool = False) -> Step:
    tables, dense = [model.users.weight, model.items.weight], list(model.tower.parameters())
    optimizers = [torch.optim.SGD(tables + dense, SGD_LR)]
    if is_adam:
        optimizers = [torch.optim.SparseAdam(tables), torch.optim.Adam(dense, fused=True)]
    if is_compiled:
        model.tower.compile()
    logits = nn.parallel.DistributedDataParallel(model) if is_ddp else model

    def step(batch: list[Tensor]) -> None:
        nn.functional.binary_cross_entropy_with_logits(logits(*batch), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def with_indexing(model: NeuMf, labels: Tensor, is_compiled: bool, is_grouped: bool = False) -> Step:
    """Rows are gathered and updated by index, and autograd sees only the tower. A group's user can be taken once."""
    tables, weights = [model.users.weight.data, model.items.weight.data], list(model.tower.parameters())
    plain_weights, logits = [weight.data for weight in weights], model.tower.forward

    def eager_loss(users: Tensor, items: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(logits(users, items), labels)

    loss = torch.compile(eager_loss) if is_compiled else eager_loss

    def step(batch: list[Tensor]) -> None:
        if is_grouped:
            batch = [batch[0][::GROUP].contiguous(), batch[1]]
        rows = [torch.index_select(table, 0, ids).requires_grad_() for table, ids in zip(tables, batch, strict=True)]
        *dense, of_users, of_items = torch.autograd.grad(loss(*rows), weights + rows)
        torch._foreach_sub_(plain_weights, dense, alpha=SGD_LR)
        # Scaling first is quicker than index_add_'s own alpha.
        tables[0].index_add_(0, batch[0], of_users.mul_(-SGD_LR))
        tables[1].index_add_(0, batch[1], of_items.mul_(-SGD_LR))

    return step


STYLES: dict[str, Callable[[NeuMf, Tensor], Step]] = {
    "sparse SGD, modules": partial(with_modules, is_adam=False),
    "sparse SGD, indexed": partial(with_indexing, is_compiled=False),
    "sparse SGD, compiled": partial(with_indexing, is_compiled=True),
    "sparse SGD, grouped": partial(with_indexing, is_compiled=False, is_grouped=True),
    "sparse SGD, grouped, compiled": partial(with_indexing, is_compiled=True, is_grouped=True),
    "SparseAdam": partial(with_modules, is_adam=True),
    "SparseAdam, compiled": partial(with_modules, is_adam=True, is_compiled=True),
}


def make_batch(labels: Tensor) -> list[Tensor]:
    """A user for each group, a popular item as its positive, and uniform negatives."""
    users = torch.randint(TABLE_ROWS[0], labels.shape)[torch.arange(len(labels)) // GROUP]
    skew = torch.where(labels > 0, 6, 1)
    return [users, (torch.rand(labels.shape).pow(skew) * (TABLE_ROWS[1] - 1)).long()]


def speed(args: argparse.Namespace, style: Callable[[NeuMf, Tensor], Step], threads: list[int]) -> float:
    torch.set_flush_denormal(True)
    with torch.device(args.device):
        labels = (torch.arange(args.batch) % GROUP == 0).float()
        # No biases, which spares PyTorch some of the work that sparsemill does.
        step = style(NeuMf(TABLE_ROWS, WIDE if args.wide else DEFAULT, bias=False), labels)
        batches = itertools.cycle([make_batch(labels) for _ in range(max(4, 512_000 // args.batch))])
    round_steps = 100 if args.device == "cuda" else max(2, 32_768 // args.batch)

    def run_round(start: float) -> float:
        """Returns the seconds since `start`, on which the processes of DDP agree."""
        for batch in itertools.islice(batches, round_steps):
            step(batch)
        if args.device == "cuda":
            torch.cuda.synchronize()
        elapsed = torch.tensor(time.perf_counter() - start)
        if torch.distributed.is_initialized():
            torch.distributed.broadcast(elapsed, 0)
        return float(elapsed)

    def on(count: int) -> float:
        torch.set_num_threads(count)
        run_round(0)
        start, rounds = time.perf_counter(), 1
        while (elapsed := run_round(start)) < args.seconds:
            rounds += 1
        return float(rounds * round_steps * args.batch / elapsed)

    return max(map(on, threads))


def ddp_process(rank: int, args: argparse.Namespace, folder: str, result: Tensor) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(result))
    torch.manual_seed(rank)
    result[rank] = speed(args, partial(with_modules, is_adam=False, is_ddp=True), [1])
    torch.distributed.destroy_process_group()
    # The interpreter's clean-up can abort while gloo's threads are still alive, which would lose the whole run.
    os._exit(0)


def ddp_speed(args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        result = torch.zeros(2).share_memory_()
        torch.multiprocessing.spawn(ddp_process, (args, folder, result), nprocs=len(result))
    return float(result.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each style and number of threads")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--wide", action="store_true", help="NVIDIA's NCF, with TF32 on a GPU")
    args = parser.parse_args()
    args.batch -= args.batch % GROUP
    torch.backends.cuda.matmul.allow_tf32 = args.wide
    speeds = {"PyTorch, DDP over gloo, 2 processes": ddp_speed(args)} if args.device == "cpu" else {}
    print(json.dumps(speeds | {f"PyTorch, {name}": speed(args, style, args.threads) for name, style in STYLES.items()}))


if __name__ == "__main__":
    main()
