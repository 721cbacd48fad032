"""Scores a model folder on a He et al. split with NumPy alone, from the documented layout.

usage: numpy_eval.py MODEL_FOLDER TEST_NEGATIVE_FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

folder = Path(sys.argv[1])
model = json.loads((folder / "model.json").read_text())["model"]
tensors = {name: value.astype(np.float64) for name, value in load_file(folder / "model.safetensors").items()}
user_rows, item_rows = (
    {id_: row for row, id_ in enumerate(json.loads((folder / name).read_text()))}
    for name in ("users.json", "items.json")
)


def linear(name, inputs):
    return inputs @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)


def logits(user, items):
    item = tensors["item.weight"][items]
    own = np.broadcast_to(tensors["user.weight"][user], item.shape)
    if model["kind"] == "mf":
        return (own * item).sum(1) + tensors["user.bias"][user] + tensors["item.bias"][items] + tensors["head.bias"]
    factors = model.get("factors", 0)
    hidden = np.hstack([own[:, factors:], item[:, factors:]])
    for layer in range(len(model.get("layers", [])) - 1):
        hidden = np.maximum(linear(f"mlp.{layer}", hidden), 0)
    return linear("head", np.hstack([own[:, :factors] * item[:, :factors], hidden]))[:, 0]


ranks = []
for line in Path(sys.argv[2]).read_text().splitlines():
    pair, *negatives = line.split("\t")
    user, held_out = pair.strip("()").split(",")
    scores = logits(user_rows[user], [item_rows[i] for i in [held_out, *(n for n in negatives if n != held_out)]])
    ranks.append((scores[1:] >= scores[0]).sum())
hits = np.array(ranks) < 10
print(json.dumps({"hr": hits.mean(), "ndcg": (hits / np.log2(np.array(ranks) + 2)).mean()}))
