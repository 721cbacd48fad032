"""Holds `sasrec` to the NumPy code of docs/sequences.md, and to PyTorch in float64.

usage: sequence_model.py LOG
LOG has `user,item` rows in order. `answers.jsonl` has what the run `run` recommends to every user. The runs `1` and `2`
have taken one and two steps of plain SGD, at a rate of 1, on all of LOG, with every item as a negative.
"""

import contextlib
import csv
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from torch.nn import functional

CODE = (Path(__file__).parent.parent / "docs/sequences.md").read_text().split("```python\n")[1].split("```")[0]


def docs_of(run):
    docs = {}
    with contextlib.chdir(run):
        exec(CODE, docs)
    return docs


def logits(settings, weights, items):
    """For each position of one sequence, those of the item after it."""

    def norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = norm(functional.normalize(weights["item.weight"][items]))
    distance = torch.arange(len(items))[:, None] - torch.arange(len(items))
    for block in (f"block.{at}" for at in range(settings["blocks"])):
        parts = linear(f"{block}.projections", norm(x)).view(len(items), 3, settings["heads"], -1).permute(1, 2, 0, 3)
        bias = weights[f"{block}.distance_bias"][:, distance.clamp(min=0)].masked_fill(distance < 0, -torch.inf)
        mixed = functional.scaled_dot_product_attention(*parts, attn_mask=bias)
        x = x + linear(f"{block}.output", mixed.transpose(0, 1).flatten(1))
        x = x + linear(f"{block}.down", linear(f"{block}.up", norm(x)).relu())
    cosines = functional.normalize(x) @ functional.normalize(weights["item.weight"]).T
    return cosines / settings["temperature"] + weights["item.bias"].detach()


def in_float64(docs):
    return {name: torch.tensor(it, dtype=torch.float64, requires_grad=True) for name, it in docs["weights"].items()}


sequences = defaultdict(list)
for row in csv.DictReader(Path(sys.argv[1]).read_text().splitlines()):
    sequences[row["user"]].append(row["item"])

docs = docs_of("run")
answers = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
assert len(answers) == len(sequences)
for answer in answers:
    history, found = sequences[answer["user"]], [item["score"] for item in answer["items"]]
    rows = [docs["rows"][item["item"]] for item in answer["items"]]
    latest = [docs["rows"][item] for item in history[-docs["settings"]["max_length"] :]]
    for expected in (docs["scores"](history), logits(docs["settings"], in_float64(docs), latest)[-1].detach().numpy()):
        np.testing.assert_allclose(found, expected[rows], atol=1e-4, rtol=0, equal_nan=False)

docs = docs_of("1")
weights, losses = in_float64(docs), []
for history in sequences.values():
    items = [docs["rows"][item] for item in history]
    if len(items) > 1:
        # None of a user's own items is a negative.
        is_seen = torch.zeros(len(items) - 1, len(docs["rows"]), dtype=torch.bool)
        is_seen[:, items] = True
        is_seen[range(len(items) - 1), items[1:]] = False
        scores = logits(docs["settings"], weights, items[:-1]).masked_fill(is_seen, -torch.inf)
        losses.append(functional.cross_entropy(scores, torch.tensor(items[1:]), reduction="none"))
loss = torch.cat(losses).mean()
loss.backward()
assert abs(json.loads(Path("2/metrics.jsonl").read_text().splitlines()[1])["loss"] - loss.item()) < 1e-5
for name, after in load_file("2/model/model.safetensors").items():
    if name != "item.bias":
        gradient = weights[name].grad.numpy()
        assert abs(gradient).max() > 1e-5, name
        np.testing.assert_allclose(docs["weights"][name] - after, gradient, atol=1e-5, equal_nan=False, err_msg=name)
