import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from harness import DEADLINE, PROGRAM, run, wait_for

import sparsemill

JOB = {"model.kind": "mf", "train": {"epochs": 2, "threads": 1, "device": "cpu", "lr": 1e-02}}
DIVERGING = {"model.kind": "mf", "train.optimizer": "sgd", "train.lr": 1e20}
ENDLESS = {"model.kind": "mf", "train.epochs": 100_000, "train.device": "cpu", "train.refit": False}


def weights(model):
    return (model.path / "model/model.safetensors").read_bytes()


def test_every_kind_of_table_trains_the_model_that_its_csv_does(orders):
    orders = orders.assign(rating=(orders.index % 9 + 2) / 2)[orders.index % 7 != 0]
    orders.to_csv("orders.csv", index=False)
    expected = weights(sparsemill.train(Path("orders.csv"), JOB, progress=False))
    tables = [orders, orders.astype({"user_id": str, "item_id": "category", "rating": "float32"})]
    tables += [pl.from_pandas(orders).with_columns(pl.col("item_id").cast(str).cast(pl.Categorical))]
    tables += [pa.Table.from_pandas(orders).to_reader(1000), orders.to_dict("list")]
    tables += [orders.drop(columns="timestamp").set_index(orders.timestamp.to_numpy().astype("datetime64[s]"))]
    for table in tables:
        assert weights(sparsemill.train(table, JOB, progress=False)) == expected


def test_a_cluster_trains_from_frames_which_stay_private(orders):
    settings = JOB | {"cluster": {"servers": 2, "workers": 2}, "data": {"test": orders[15::16]}}
    model = sparsemill.train(orders.drop(orders.index[15::16]), settings, out="a b/é", progress=False)
    assert model.evaluate()["users"] > 100 and model.path.stat().st_mode & 0o077 == 0
    later = sparsemill.train(orders, {"train.init_from": model, "train.epochs": 1}, progress=False)
    assert later.kind == "mf"


def test_a_run_keeps_whichever_frame_it_was_trained_on_and_moves_with_it(orders, graph):
    with pytest.raises(sparsemill.RunError):
        sparsemill.train(orders, DIVERGING, out="run", progress=False)
    sparsemill.train(orders[:4000], JOB, out="run", progress=False)
    again = orders[:4000].astype({"user_id": "int32"})
    figures = sparsemill.train(again, JOB | {"train.epochs": 3}, out="run", resume=True, progress=False).evaluate()
    Path("run").rename("moved")
    labels = sparsemill.train(None, graph | {"train.epochs": 1}, out="run", progress=False).predict()
    assert sparsemill.load("moved").evaluate()["ndcg"] == figures["ndcg"] and figures["users"] == 250
    sparsemill.train(None, {"train.epochs": 4}, out="moved", resume=True, progress=False)
    assert sparsemill.load(Path("run").rename("graph")).predict().equals(labels)


def test_tune_gives_the_winner_and_shows_its_lines(orders, capsys):
    model = sparsemill.tune(orders, {"model.kind": "ease", "model.factors": 8}, budget=5, out="run")
    assert model.kind == "ease" and Path("run/best.yaml").exists() and "Model: " in capsys.readouterr().err


def test_a_refused_job_raises_and_leaves_nothing(orders):
    Path("mine").mkdir()
    Path("mine/notes").touch()
    mixed = orders.astype(object).replace(7, "seven")
    for data, settings, out, named in [
        (orders, {"train.lr": -1}, "run", "train.lr"),
        (orders, {"train.lrr": 1}, "run", "train.lr"),
        (orders, {"train.lr": object()}, "run", "train.lr"),
        (orders[["user_id"]], {}, "run", "column"),
        (mixed, {}, "run", "user_id"),
        ({"train.epochs": 1}, {}, "run", "must be a table"),
        (orders.user_id, {}, "run", "must be a table"),
        ("missing.csv", {}, "run", "missing.csv"),
        (orders, {}, "mine", "not empty"),
    ]:
        with pytest.raises(sparsemill.InputError, match=named):
            sparsemill.train(data, settings, out=out, progress=False)
        assert sorted(map(str, Path().rglob("*"))) == ["mine", "mine/notes"]
    with pytest.raises(sparsemill.RunError, match="train.lr"):
        sparsemill.train(orders, DIVERGING, progress=False)


def has_trained():
    return Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size > 0


def test_ctrl_c_saves_a_checkpoint_while_other_threads_run(orders):
    def interrupt():
        wait_for(has_trained)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(sparsemill.Interrupted, match="resume"):
        sparsemill.train(orders, ENDLESS, out="run", progress=False)
    signal.signal(signal.SIGINT, previous)
    done = Path("run/metrics.jsonl").read_text().splitlines()
    with pytest.raises(sparsemill.InputError):
        sparsemill.train(orders[100:], ENDLESS, out="run", resume=True, progress=False)
    for data, more in [(orders, 2), (None, 3)]:
        settings = ENDLESS | {"train.epochs": len(done) + more}
        model = sparsemill.train(data, settings, out="run", resume=True, progress=False)
        lines = Path("run/metrics.jsonl").read_text().splitlines()
        assert lines[: len(done)] == done and len(lines) == len(done) + more and model.evaluate()["hr"] > 0


def test_a_terminal_shows_a_bar_and_the_job_ends_with_its_python():
    ours, theirs = pty.openpty()
    slow = ENDLESS | {"model.kind": "mlp", "model.layers": [1024, 1024], "train.batch_size": 64}
    script = f"import sparsemill; sparsemill.train('demo', {slow}, out='run')"
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs) as python:
        os.close(theirs)
        shown = b""
        while b"% done" not in shown:
            shown += os.read(ours, 4096)
        python.kill()
    assert b"] epoch 1/100000" in shown
    wait_for(lambda: "SIGHUP" in Path("run/logs/train.log").read_text())
    assert list(Path("run/checkpoints").glob("0*"))


def test_the_four_commands_are_installed():
    for role in ("scheduler", "server", "worker"):
        usage = subprocess.check_output([f"{PROGRAM}-{role}", "--help"], text=True, timeout=DEADLINE)
        assert f"job's {role}" in usage
    assert sparsemill.__version__ in run("--version")
    run("train", "--out=run", "--set=cluster={servers: 1, workers: 2}", "--set=train.epochs=3")
    assert json.loads(run("eval", "run", "--json"))["hr"] > 0.4
