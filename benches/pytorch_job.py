"""The default NeuMF as a whole job in pandas and PyTorch. It prints its figures as JSON.

around RATINGS.csv        loads and splits the file, trains a step, and evaluates
quality FOLDER HR SEED    trains on a split in He et al.'s layout, as sparsemill's defaults do, until HR@10 is reached
"""

import json
import os
import sys
import time
from pathlib import Path

import pandas
import torch
from common import GROUP
from pytorch_trainer import DEFAULT, NeuMf, with_modules
from torch import Tensor

BATCH, MOST_EPOCHS, K, CANDIDATES = 1020, 40, 10, 100
LABELS = (torch.arange(BATCH) % GROUP == 0).float()


def seconds_since_start() -> float:
    """Of this process, so with Python's imports."""
    start_ticks = int(Path("/proc/self/stat").read_text().rsplit(")", 1)[1].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")


def hit_rate(model: NeuMf, candidates: Tensor) -> float:
    """Each user's row of `candidates` starts with the held-out item."""
    hits = 0
    with torch.no_grad():
        for users in torch.arange(len(candidates)).split(128):
            items = candidates[users]
            logits = model(users.repeat_interleave(items.shape[1]), items.flatten()).view_as(items)
            hits += int((((logits >= logits[:, :1]) & (items != items[:, :1])).sum(1) < K).sum())
    return hits / len(candidates)


def around(path: str) -> dict[str, float]:
    table = pandas.read_csv(path, usecols=[0, 1, 3], dtype="int32")
    users, items = (torch.from_numpy(pandas.factorize(table.iloc[:, column])[0]) for column in (0, 1))
    held_out = torch.tensor(table.iloc[:, 2].groupby(users.numpy()).idxmax().to_numpy())
    rows = (len(held_out), int(items.max()) + 1)
    model = NeuMf(rows, DEFAULT, bias=True)
    with_modules(model, LABELS, is_adam=True)([users[:BATCH], items[:BATCH]])
    loading = seconds_since_start()
    kibibytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    # Not checked against what each user has seen, which spares PyTorch some work.
    candidates = torch.cat([items[held_out, None], torch.randint(rows[1], (rows[0], CANDIDATES - 1))], dim=1)
    hit_rate(model, candidates)
    return {"loading": loading, "evaluating": seconds_since_start() - loading, "megabytes": kibibytes * 1024 / 1e6}


def quality(folder: Path, goal: float) -> dict[str, float]:
    # At this batch size a second thread does not help.
    torch.set_num_threads(1)
    pairs = torch.tensor(pandas.read_csv(next(folder.glob("*.train.rating")), sep="\t", header=None).to_numpy()[:, :2])
    lists = pandas.read_csv(next(folder.glob("*.test.negative")), sep="\t", header=None)
    lists[0] = lists[0].str.extract(r",(\d+)\)").astype(int)
    candidates = torch.tensor(lists.to_numpy())
    rows = (len(candidates), int(max(pairs[:, 1].max(), candidates.max())) + 1)
    is_seen = torch.zeros(rows, dtype=torch.bool).index_put_(tuple(pairs.T), torch.tensor(True))
    model = NeuMf(rows, DEFAULT, bias=True)
    step = with_modules(model, LABELS, is_adam=True)
    for epoch in range(1, MOST_EPOCHS + 1):
        users, items = (column.repeat_interleave(GROUP) for column in pairs[torch.randperm(len(pairs))].T)
        undrawn = (torch.arange(len(items)) % GROUP > 0).nonzero().flatten()
        while len(undrawn):
            items[undrawn] = torch.randint(rows[1], undrawn.shape)
            undrawn = undrawn[is_seen[users[undrawn], items[undrawn]]]
        for first in range(0, len(users) - BATCH + 1, BATCH):
            step([users[first : first + BATCH], items[first : first + BATCH]])
        if hit_rate(model, candidates) >= goal:
            return {"seconds": seconds_since_start(), "epochs": epoch}
    raise SystemExit(f"HR@10 is below {goal} after {MOST_EPOCHS} epochs")


def main() -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    match sys.argv[1:]:
        case ["around", path]:
            print(json.dumps(around(path)))
        case ["quality", folder, goal, seed]:
            torch.manual_seed(int(seed))
            print(json.dumps(quality(Path(folder), float(goal))))
        case _:
            raise SystemExit(__doc__)


if __name__ == "__main__":
    main()
