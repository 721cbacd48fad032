import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
from harness import CLICK_MODELS, assert_close, run
from safetensors.numpy import load_file

DOCS = Path(__file__).parents[2] / "docs"


def from_the_manual(page, containing, names):
    """Runs the page's block of Python that has this text."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(next(block for block in blocks if containing in block), names)
    return names


def export(model, *flags):
    Path("model").symlink_to(model.path / "model")
    run("export", model, "--format=onnx", "--out=model.onnx", *flags)
    onnx.checker.check_model("model.onnx", full_check=True)


@pytest.mark.parametrize(("kind", "flags"), [("neumf", ["--external-data"]), ("gmf", []), ("mlp", []), ("mf", [])])
def test_onnx_runtime_scores_as_ncf_does(trained, kind, flags):
    export(trained(kind), *flags)
    table = trained(kind).recommend(range(20), k=240, include_seen=True).to_pydict()
    scores = from_the_manual("serving.md", "def scores(", {})["scores"](table["user"], table["item"])
    assert_close(scores, table["score"], 1e-5)
    assert np.std(scores) > 0.05 and Path("model.onnx.data").exists() == bool(flags)


@pytest.mark.parametrize("kind", CLICK_MODELS)
def test_onnx_runtime_scores_as_a_click_model_does(trained, clicks, kind):
    export(trained(kind))
    rows = clicks[:200].replace("s3", "new")
    names = from_the_manual("serving.md", "def probabilities(", from_the_manual("clicks.md", "def encode(", {}))
    cells = rows.astype(object).fillna("").astype(str).to_dict("records")
    assert_close(names["probabilities"](cells), trained(kind).predict(rows)["probability"].to_numpy(), 1e-5)
    inputs = [it.name for it in onnxruntime.InferenceSession("model.onnx").get_inputs()]
    assert inputs == ["rows", "weights", *["numbers"] * (kind == "dlrm")]


@pytest.mark.parametrize("kind", ["pooled", "sasrec", "ease", "mf", "gmf"])
def test_the_products_of_exported_vectors_rank_as_the_model_does(trained, kind):
    model = trained(kind)
    run("export", model, "--format=parquet", "--out=items.parquet")
    run("export", model, "--format=parquet", "--out=users.parquet", "--of=users")
    items, users = (pq.read_table(f"{name}.parquet").to_pydict() for name in ("items", "users"))
    assert (items, users) == (model.embeddings().to_pydict(), model.embeddings("users").to_pydict())
    scores = np.array(items["vector"]) @ users["vector"][users["id"].index("7")] + items["bias"]
    best = model.recommend(7, k=20, include_seen=True).to_pydict()
    found = scores[[items["id"].index(item) for item in best["item"]]]
    # NCF's scores also have biases that are the same for all of a user's items.
    assert_close(found - found[0], np.array(best["score"]) - best["score"][0], 1e-4)
    assert_close(found, np.sort(scores)[::-1][:20], 1e-4)


def test_other_models_export_their_rows(trained):
    folder, rows = trained("fm").path / "model", trained("fm").embeddings().to_pydict()
    keys, weights = load_file(folder / "keys.safetensors")["keys"], load_file(folder / "model.safetensors")["embedding"]
    assert dict(zip(rows["key"], rows["vector"], strict=True)) == dict(zip(keys, weights.tolist(), strict=True))

    folder, rows = trained("neumf").path / "model", trained("neumf").embeddings("users").to_pydict()
    assert rows["id"] == json.loads((folder / "users.json").read_text())
    assert rows["vector"] == load_file(folder / "model.safetensors")["user.weight"].tolist()

    nodes = trained("sage").embeddings().to_pydict()
    vectors, classes = np.array(nodes["vector"]), np.array(nodes["id"], int) % 3
    means = np.array([vectors[classes == it].mean(0) for it in range(3)])
    nearest = np.linalg.norm(vectors[:, None] - means, axis=2).argmin(1)
    assert vectors.shape == (240, 8) and np.mean(nearest == classes) > 0.8


def test_a_refused_export_writes_nothing(trained):
    assert "--format parquet" in run("export", trained("pooled"), "--format=onnx", "--out=out", status=2)
    assert "--of" in run("export", trained("mf"), "--format=onnx", "--of=users", "--out=out", status=2)
    own = trained("mf").path / "model/model.safetensors"
    assert "another file" in run("export", trained("mf"), "--format=onnx", "--out", own, status=2)
    assert not list(Path().iterdir())
