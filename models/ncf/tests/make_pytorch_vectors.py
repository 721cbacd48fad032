"""Writes pytorch_vectors.json: what PyTorch computes, in float64, for every model and optimizer.

usage: python make_pytorch_vectors.py   (needs torch)
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

USERS, ITEMS, GROUPS, GROUP_LEN, STEPS = 4, 7, 3, 3, 4
LR, WEIGHT_DECAY, EMBEDDING_L2 = 0.05, 0.03125, 0.0625
# Far from the defaults, so that a misplaced one shows.
BETAS, EPS, MOMENTUM = (0.8, 0.95), 1e-3, 0.7
MODELS: list[dict[str, Any]] = [
    {"kind": "neumf", "factors": 2, "layers": [4, 5, 3], "bias": True},
    {"kind": "neumf", "factors": 1, "layers": [2], "bias": False},
    {"kind": "gmf", "factors": 3, "layers": [], "bias": True},
    {"kind": "mlp", "factors": 0, "layers": [6, 4, 3], "bias": False},
    {"kind": "mf", "factors": 3, "layers": [], "bias": True},
    {"kind": "mf", "factors": 2, "layers": [], "bias": False},
]
Batch = tuple[Tensor, Tensor]


class Model(nn.Module):
    def __init__(self, kind: str, factors: int, layers: list[int], bias: bool) -> None:
        super().__init__()
        self.kind, self.factors, self.bias = kind, factors, bias
        width = factors + (layers[0] // 2 if layers else 0) + (kind == "mf" and bias)
        self.users = nn.Embedding(USERS, width, sparse=True)
        self.items = nn.Embedding(ITEMS, width, sparse=True)
        self.mlp = nn.ModuleList(nn.Linear(a, b, bias) for a, b in zip(layers, layers[1:], strict=False))
        self.head = nn.Linear(factors + (layers[-1] if layers else 0), 1, bias)
        torch.manual_seed(1)
        for parameter in self.parameters():
            # Sixty-fourths are exact in float32 too.
            parameter.data = torch.randint(-40, 64, parameter.shape).double() / 64

    def dense(self) -> list[nn.Parameter]:
        head = list(self.head.parameters())
        return [*self.mlp.parameters(), *(head[1:] if self.kind == "mf" else head)]

    def loss(self, batch: Batch) -> Tensor:
        user, item = self.users(batch[0].repeat_interleave(GROUP_LEN)), self.items(batch[1])
        product = user[:, : self.factors] * item[:, : self.factors]
        hidden = torch.cat([user[:, self.factors :], item[:, self.factors :]], 1)
        for layer in self.mlp:
            hidden = torch.relu(layer(hidden))
        if self.kind == "mf":
            logits = product.sum(1) + hidden.sum(1) + (self.head.bias if self.bias else 0)
        else:
            logits = self.head(torch.cat([product, hidden], 1)).squeeze(1)
        labels = (torch.arange(len(logits)) % GROUP_LEN == 0).double()
        penalty = EMBEDDING_L2 / 2 * (user.square().sum(1) + item.square().sum(1))
        return nn.functional.binary_cross_entropy_with_logits(logits, labels) + penalty.mean()

    def flat(self, pick: Callable[[Tensor], Any]) -> list[list[float]]:
        tensors = [[self.users.weight], [self.items.weight], self.dense()]
        return [[rounded(x) for t in group for x in pick(t).to_dense().flatten().tolist()] for group in tensors]


def rounded(number: float) -> float:
    return float(f"{number:.12g}")


def train(model: Model, name: str, batches: list[Batch]) -> dict[str, Any]:
    makers: dict[str, Callable[..., optim.Optimizer]] = {
        "sgd": lambda p, **rest: optim.SGD(p, LR, **rest),
        "momentum": lambda p, **rest: optim.SGD(p, LR, momentum=MOMENTUM, **rest),
        "adagrad": lambda p, **rest: optim.Adagrad(p, LR, eps=EPS, **rest),
        "adam": lambda p, **rest: optim.Adam(p, LR, BETAS, EPS, **rest),
    }
    tables = [model.users.weight, model.items.weight]
    # With a parameter for each row, PyTorch skips the rows that have no gradient.
    rows = [[nn.Parameter(row) for row in table.data] for table in tables]
    optimizers = [optim.SparseAdam(tables, LR, BETAS, EPS) if name == "adam" else makers[name](rows[0] + rows[1])]
    if model.dense():
        optimizers.append(makers[name](model.dense(), weight_decay=WEIGHT_DECAY))
    losses = []
    for batch in batches:
        model.zero_grad()
        loss = model.loss(batch)
        loss.backward()
        losses.append(rounded(loss.item()))
        for table, table_rows, touched in zip(tables, rows, batch, strict=True):
            assert table.grad is not None
            for index, row in enumerate(table_rows):
                row.grad = table.grad.to_dense()[index] if index in touched else None
        for optimizer in optimizers:
            optimizer.step()
    return {"losses": losses, "weights": model.flat(lambda weight: weight.data)}


def case(settings: dict[str, Any], batches: list[Batch]) -> dict[str, Any]:
    model = Model(**settings)
    model.loss(batches[0]).backward()
    return settings | {
        "weights": model.flat(lambda weight: weight.data),
        "gradients": model.flat(lambda weight: weight.grad),
        "runs": {name: train(Model(**settings), name, batches) for name in ("sgd", "momentum", "adagrad", "adam")},
    }


def schedules(steps: int) -> dict[str, list[float]]:
    makers: dict[str, Callable[[optim.Optimizer], Any]] = {
        "constant": lambda o: optim.lr_scheduler.ConstantLR(o, 1.0),
        "linear": lambda o: optim.lr_scheduler.LinearLR(o, 1.0, 0.0, steps),
        "cosine": lambda o: optim.lr_scheduler.CosineAnnealingLR(o, steps),
        "onecycle": lambda o: optim.lr_scheduler.OneCycleLR(o, 1.0, steps, cycle_momentum=False),
    }
    rates: dict[str, list[float]] = {name: [] for name in makers}
    for name, make in makers.items():
        optimizer = optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
        scheduler = make(optimizer)
        for _ in range(steps):
            rates[name].append(rounded(scheduler.get_last_lr()[0]))
            optimizer.step()
            scheduler.step()
    return rates


def main() -> None:
    torch.manual_seed(0)
    batches = [(torch.randint(USERS, (GROUPS,)), torch.randint(ITEMS, (GROUPS * GROUP_LEN,))) for _ in range(STEPS)]
    vectors = {
        "torch": torch.__version__,
        "rows": [USERS, ITEMS],
        "lr": LR,
        "weight_decay": WEIGHT_DECAY,
        "embedding_l2": EMBEDDING_L2,
        "betas": BETAS,
        "eps": EPS,
        "momentum": MOMENTUM,
        "batches": [[ids.tolist() for ids in batch] for batch in batches],
        "models": [case(settings, batches) for settings in MODELS],
        "schedules": schedules(23),
    }
    Path(__file__).with_name("pytorch_vectors.json").write_text(json.dumps(vectors) + "\n")


if __name__ == "__main__":
    main()
