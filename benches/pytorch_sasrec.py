"""Prints the positions a second at which PyTorch trains a model of `sasrec`'s default shape.

usage: pytorch_sasrec.py SEQUENCES THREADS
SEQUENCES has `user item` lines in time order. A step has 128 users' last 200 items, and 256 shared negatives. Only
attention, which is PyTorch's fused kernel, sees any padding. It has no bias by distance, which would slow that kernel.
"""

import sys
import time

import pandas as pd
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

WIDTH, BLOCKS, LENGTH, USERS, NEGATIVES, DROPOUT, TIMED_STEPS = 64, 2, 200, 128, 256, 0.1, 15


def block(layers: nn.Module, x: torch.Tensor, is_item: torch.Tensor) -> torch.Tensor:
    projections, output, up, down = layers.children()
    padded = x.new_zeros(*is_item.shape, 3 * WIDTH)
    padded[is_item] = projections(functional.layer_norm(x, [WIDTH]))
    queries, keys, values = padded[:, None].split(WIDTH, -1)
    mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)[:, 0][is_item]
    x = x + functional.dropout(output(mixed), DROPOUT)
    return x + functional.dropout(down(up(functional.layer_norm(x, [WIDTH])).relu()), DROPOUT)


def main() -> None:
    torch.set_num_threads(int(sys.argv[2]))
    torch.set_flush_denormal(True)
    rows = pd.read_csv(sys.argv[1], sep=" ", names=["user", "item"])
    sequences = [torch.tensor(own.to_numpy()[-LENGTH - 1 :]) for _, own in rows.groupby("user")["item"]]
    items = nn.Embedding(int(rows["item"].max()) + 1, WIDTH)
    widths = [3 * WIDTH, WIDTH, WIDTH, WIDTH]
    blocks = nn.ModuleList(nn.ModuleList(nn.Linear(WIDTH, width) for width in widths) for _ in range(BLOCKS))
    optimizer = torch.optim.Adam([items.weight, *blocks.parameters()], fused=True)
    ends, positions = [], []
    for users in torch.randperm(len(sequences)).split(USERS)[: 1 + TIMED_STEPS]:
        batch = pad_sequence([sequences[user] for user in users], batch_first=True, padding_value=-1)
        is_item = batch[:, 1:] >= 0
        x = functional.dropout(items(batch[:, :-1][is_item]), DROPOUT)
        for layers in blocks:
            x = block(layers, x, is_item)
        x, negatives = functional.layer_norm(x, [WIDTH]), items(torch.randint(len(items.weight), (NEGATIVES,)))
        own = (x * items(batch[:, 1:][is_item])).sum(1)
        optimizer.zero_grad()
        torch.autograd.backward((torch.logaddexp(own, (x @ negatives.T).logsumexp(1)) - own).mean())
        optimizer.step()
        ends.append(time.perf_counter())
        positions.append(len(x))
    print(sum(positions[1:]) / (ends[-1] - ends[0]))


if __name__ == "__main__":
    main()
