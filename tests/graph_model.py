"""Holds `sage` to the NumPy code of docs/graphs.md, and to PyTorch in float64.

usage: graph_model.py GRAPH...
GRAPH-labels.csv has the labels that GRAPH-run predicts. GRAPH-1 and GRAPH-2 have taken one and two steps of plain SGD,
at a rate of 1, on all the training nodes with their whole neighbourhoods.
"""

import contextlib
import csv
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from torch.nn import functional

CODE = (Path(__file__).parent.parent / "docs/graphs.md").read_text().split("```python\n")[1].split("```")[0]


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def docs_of(run):
    docs = {}
    with contextlib.chdir(run):
        exec(CODE, docs)
    return docs


def check(graph):
    nodes = read(f"{graph}/nodes.csv")
    ids = [node["node"] for node in nodes]
    features = np.array([[float(cell) for cell in list(node.values())[3:]] for node in nodes])
    edges = [(ids.index(edge["source"]), ids.index(edge["target"])) for edge in read(f"{graph}/edges.csv")]
    predicted = {row["node"]: row["label"] for row in read(f"{graph}-labels.csv")}
    assert len(set(predicted.values())) == 3
    assert predicted == dict(zip(ids, docs_of(f"{graph}-run")["labels"](ids, features, edges), strict=True))

    docs = docs_of(f"{graph}-1")
    weights = {name: torch.tensor(it, dtype=torch.float64, requires_grad=True) for name, it in docs["weights"].items()}
    adjacency = torch.zeros(len(ids), len(ids), dtype=torch.float64)
    for source, target in edges:
        adjacency[source, target] = adjacency[target, source] = source != target
    if features.size:
        x = torch.tensor((features - docs["scaling"]["shift"]) * docs["scaling"]["scale"])
    else:
        x = weights["node.weight"][[sorted(ids).index(node) for node in ids]]
    for layer in range(3):
        both = torch.cat([x, adjacency @ x / adjacency.sum(1, keepdim=True).clamp(min=1)], 1)
        logits = functional.linear(both, weights[f"layer.{layer}.weight"], weights[f"layer.{layer}.bias"])
        x = logits.relu()
    trained = [at for at, node in enumerate(nodes) if node["split"] == "train" and node["label"]]
    classes = torch.tensor([docs["classes"].index(nodes[at]["label"]) for at in trained])
    functional.cross_entropy(logits[trained], classes).backward()
    for name, after in load_file(f"{graph}-2/model/model.safetensors").items():
        gradient = weights[name].grad.numpy()
        assert abs(gradient).max() > 1e-5, name
        np.testing.assert_allclose(docs["weights"][name] - after, gradient, atol=2e-7, equal_nan=False, err_msg=name)


for graph in sys.argv[1:]:
    check(graph)
