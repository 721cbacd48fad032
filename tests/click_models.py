"""Holds click models to the NumPy code of docs/clicks.md, to PyTorch in float64, and to scikit-learn.

usage: click_models.py TRAIN TEST KIND...
The run KIND was trained on TRAIN and measured on TEST, KIND.csv has its predictions for TEST, and the run KIND-step
went on from it with one step of plain SGD, at a rate of 1, on all of TRAIN.
"""

import contextlib
import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, roc_auc_score
from torch.nn import functional

CODE = (Path(__file__).parent.parent / "docs/clicks.md").read_text().split("```python\n")[1].split("```")[0]


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def logits(kind, weights, bags, numbers):
    """`bags` has, for each sample and field, the factor of each of the table's rows."""

    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def stack(name):
        return [key.removesuffix(".bias") for key in sorted(weights) if key.startswith(name) and key.endswith(".bias")]

    def mlp(name, x):
        for layer in stack(name):
            x = linear(layer, x).relu()
        return x

    fields = bags @ weights["embedding"]
    if kind == "dlrm":
        z = mlp("bottom", numbers)
        every = torch.cat([z[:, None], fields], 1)
        later, earlier = torch.tril_indices(every.shape[1], every.shape[1], -1)
        return linear("head", mlp("deep", torch.cat([z, (every[:, later] * every[:, earlier]).sum(2)], 1)))[:, 0]
    if kind == "dcn":
        x = first = fields.flatten(1)
        for layer in stack("cross"):
            x = first * linear(layer, x) + x
        return linear("head", torch.cat([x, mlp("deep", first)], 1))[:, 0]
    total, vectors = fields[..., -1].sum(1), fields[..., :-1]
    if kind in ("fm", "deepfm"):
        total = total + 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
    return total + (weights["bias"] if kind in ("lr", "fm") else linear("head", mlp("deep", vectors.flatten(1)))[:, 0])


def forward(kind, docs, weights, rows):
    encoded = [docs["encode"](row) for row in rows]
    bags = np.zeros((len(rows), len(encoded[0][0]), len(docs["places"])))
    for sample, (fields, _) in enumerate(encoded):
        for field, bag in enumerate(fields):
            for key, factor in bag:
                if key in docs["places"]:
                    bags[sample, field, docs["places"][key]] += factor
    return logits(kind, weights, torch.tensor(bags), torch.tensor([it for _, it in encoded], dtype=torch.float64))


def check(kind, train, test):
    docs = {}
    with contextlib.chdir(kind):
        exec(CODE, docs)
    weights = {name: torch.tensor(it, dtype=torch.float64, requires_grad=True) for name, it in docs["weights"].items()}
    predicted = np.array([float(row["probability"]) for row in read(f"{kind}.csv")])
    assert predicted.std() > 0.02, kind
    for expected in ([docs["probability"](row) for row in test], forward(kind, docs, weights, test).sigmoid().detach()):
        np.testing.assert_allclose(predicted, expected, atol=1e-5, rtol=0, equal_nan=False, err_msg=kind)

    labels = [int(row["label"]) for row in test]
    line = json.loads(Path(kind, "metrics.jsonl").read_text().splitlines()[-1])
    assert abs(line["auc"] - roc_auc_score(labels, predicted)) < 1e-6, kind
    assert abs(line["log_loss"] - log_loss(labels, predicted)) < 1e-6, kind

    labels = torch.tensor([float(row["label"]) for row in train], dtype=torch.float64)
    functional.binary_cross_entropy_with_logits(forward(kind, docs, weights, train), labels).backward()
    for name, after in load_file(f"{kind}-step/model/model.safetensors").items():
        gradient = weights[name].grad.numpy()
        assert abs(gradient).max() > 1e-5, (kind, name)
        np.testing.assert_allclose(docs["weights"][name] - after, gradient, atol=1e-6, equal_nan=False, err_msg=name)


for kind in sys.argv[3:]:
    check(kind, read(sys.argv[1]), read(sys.argv[2]))
