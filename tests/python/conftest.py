import os

import numpy as np
import pandas as pd
import pytest

import sparsemill


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    os.environ["SPARSEMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("SPARSEMILL_TOKEN", None)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def orders():
    """Synthetic: each of 300 users buys mostly within one of 6 groups of 40 items."""
    random = np.random.default_rng(0)
    users = np.repeat(np.arange(300), 16)
    groups = np.where(random.random(len(users)) < 0.9, users % 6, random.integers(6, size=len(users)))
    items = 1000 + 40 * groups + random.integers(40, size=len(users))
    return pd.DataFrame({"user_id": users, "item_id": items, "timestamp": 1_700_000_000 + np.arange(len(users))})


@pytest.fixture(scope="session")
def clicks():
    """Synthetic, with a column of each kind."""
    random, rows = np.random.default_rng(1), 3000
    site, price = random.integers(20, size=rows), random.lognormal(size=rows).round(3)
    tags = ["|".join(random.choice(list("abcdef"), random.integers(1, 4), replace=False)) for _ in range(rows)]
    return pd.DataFrame(
        {
            "label": (random.random(rows) < 1 / (1 + np.exp(np.log(price) - (site % 3 - 1) * 2))).astype(int),
            "site": [f"s{it}" for it in site],
            "user_id": random.integers(50, size=rows),
            "price": np.where(random.random(rows) < 0.1, np.nan, price),
            "tags": tags,
        }
    )


@pytest.fixture(scope="session")
def graph():
    """Synthetic: a node's class is its number modulo 3, which its features and its neighbours hint at."""
    random, node = np.random.default_rng(2), np.arange(240)
    features = {f"f{at}": (node % 3 == at) + random.normal(size=240) for at in range(3)}
    nodes = pd.DataFrame({"node": node, "label": [f"c{it % 3}" for it in node], **features})
    source = np.repeat(node, 4)
    edges = pd.DataFrame({"source": source, "target": (source + 3 * random.integers(1, 80, size=960)) % 240})
    return {"data.edges": edges, "data.nodes": nodes}


@pytest.fixture(scope="session")
def trained(orders, clicks, graph, tmp_path_factory):
    """Gives the model of a kind, which is trained once."""
    models = {}

    def get(kind):
        if kind not in models:
            settings = {"model.kind": kind, "train.device": "cpu", "train.threads": 1, "train.epochs": 3}
            data = clicks if kind in ("lr", "fm", "wdl", "deepfm", "dcn", "dlrm") else orders
            if kind in ("neumf", "gmf", "mlp", "mf"):
                settings["train.lr"] = 0.03
            if kind == "sage":
                data, settings = None, settings | graph | {"model.layers": [16, 8], "train.epochs": 30}
            models[kind] = sparsemill.train(data, settings, out=tmp_path_factory.mktemp(kind), progress=False)
        return models[kind]

    return get
