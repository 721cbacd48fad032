"""Python, HTTP and the command line give the same answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from harness import CLICK_MODELS, RECOMMENDERS, assert_close, json_lines, run, served

import sparsemill


def assert_same_lists(table, *others):
    for lists in others:
        entries = [entry for it in lists for entry in it["items"]]
        assert [entry["item"] for entry in entries] == table["item"].to_pylist()
        known = [entry["score"] for it in lists for entry in it["items"] if it["known"]]
        assert_close(known, table["score"].drop_null().to_numpy(), 1e-5)


@pytest.mark.parametrize("kind", RECOMMENDERS)
def test_a_recommender_answers_alike_everywhere(trained, kind):
    model, users, allowed = trained(kind), ["7", "nobody", "42"], [str(it) for it in range(1000, 1100)]
    Path("allow").write_text("\n".join(allowed))
    Path("exclude").write_text("1041\n1050\n")
    with served(model) as server:
        printed = json_lines("recommend", model, "-k7", "--user", *users)
        assert [server.ask(f"/v1/recommend?user={user}&k=7") for user in users] == printed
        assert_same_lists(model.recommend([7, "nobody", np.int64(42)], k=7), printed)

        printed = json_lines("recommend", model, "--allow=allow", "--exclude=exclude", "--user", *users)
        limits = {"allow": allowed, "exclude": [1041, "1050"]}
        asked = [server.ask("/v1/recommend", {"user": user, **limits}) for user in users]
        assert_same_lists(model.recommend(users, **limits), printed, asked)

        printed = json_lines("recommend", model, "--history", "1001", "1005", "1001")
        assert [server.ask("/v1/recommend", {"history": [1001, "1005", 1001]})] == printed
        assert_same_lists(model.recommend(history=[1001, 1005, 1001]), printed)

        printed = json_lines("similar", model, "-k3", "--item", "1001", "1100")
        assert [server.ask(f"/v1/similar?item={item}&k=3") for item in (1001, 1100)] == printed
        assert_same_lists(model.similar(pl.Series([1001, 1100]), k=3), printed)
    run("recommend", model, "--all", "--out=all.parquet")
    assert model.recommend().equals(pq.read_table("all.parquet"))
    assert model.evaluate()["ndcg"] == json.loads(run("eval", model, "--json"))["ndcg"] > 0


def test_what_a_user_has_just_had_comes_after_their_history(trained, orders):
    own = orders[orders.user_id == 7].item_id.unique().tolist()
    with served(trained("pooled")) as server:
        later = server.ask("/v1/recommend", {"user": 7, "history": [1200, own[0], 1201]})
        assert later["items"] == server.ask("/v1/recommend", {"history": [*own, 1200, own[0], 1201]})["items"]
        assert later["items"] != server.ask("/v1/recommend?user=7")["items"]
        assert server.ask("/v1/recommend", {"user": 7, "allow": []})["items"] == []
        assert server.ask("/v1/recommend", {})["items"] == server.ask("/v1/recommend?user=nobody")["items"]


@pytest.mark.parametrize("kind", CLICK_MODELS)
def test_a_click_model_answers_alike_everywhere(trained, clicks, kind):
    model, rows = trained(kind), clicks.drop(columns="label")[clicks.index % 15 == 3].replace("s3", "new")
    rows.to_csv("rows.csv", index=False)
    expected = [line["probability"] for line in json_lines("predict", model, "--data=rows.csv")]
    assert np.std(expected) > 0.02
    records = json.loads(rows.to_json(orient="records"))
    for table in (rows, pl.from_pandas(rows), records, Path("rows.csv")):
        assert_close(model.predict(table)["probability"].to_numpy(), expected, 1e-6)
    with served(model) as server:
        assert_close(server.ask("/v1/predict", {"rows": records})["probabilities"], expected, 1e-6)
        listed = {name.upper(): it for name, it in records[0].items()} | {"TAGS": records[0]["tags"].split("|")}
        assert_close(server.ask("/v1/predict", {"rows": [listed]})["probabilities"], expected[:1], 1e-6)
        assert server.ask("/v1/predict", {"rows": []}) == {"probabilities": []}
    assert model.predict(rows[:0]).num_rows == 0
    assert model.evaluate(clicks[:500])["rows"] == 500


def test_times_lists_and_durations_in_a_frame_are_the_values_that_text_gives(clicks):
    days = pd.Timestamp("2022-01-01") + pd.to_timedelta(clicks.site.str[1:].astype(int), unit="D")
    typed = clicks[["label"]].assign(day=days, hour=(days + pd.Timedelta(hours=9)).dt.tz_localize("Europe/Paris"))
    typed = typed.assign(tags=clicks.tags.str.split("|"), wait=pd.to_timedelta(clicks.price, unit="s"))
    settings = {"model.kind": "lr", "data.features": {"categorical": ["day", "hour"], "multi": {"tags": "|"}}}
    model = sparsemill.train(typed, settings, progress=False)
    expected = model.predict(typed[:50])["probability"].to_numpy()
    plain = typed[:50].assign(tags=clicks.tags, wait=clicks.price)
    plain.to_csv("rows.csv", index=False)
    assert np.std(expected) > 0.1
    assert_close(model.predict("rows.csv")["probability"].to_numpy(), expected, 1e-5)
    with served(model) as server:
        rows = json.loads(plain.to_json(orient="records", date_format="iso"))
        assert_close(server.ask("/v1/predict", {"rows": rows})["probabilities"], expected, 1e-5)


def test_a_graph_model_answers_alike_everywhere(trained, graph):
    model = trained("sage")
    printed = json_lines("predict", model)
    assert model.predict().to_pylist() == model.predict(settings=graph).to_pylist() == printed
    assert np.mean([it["label"] == f"c{int(it['node']) % 3}" for it in printed]) > 0.8
    with served(model) as server:
        asked = server.ask("/v1/predict", {"rows": [{"node": int(it["node"])} for it in printed]})
        assert asked["labels"] == [it["label"] for it in printed]
        assert server.call("/v1/predict", {"rows": [{"node": "none"}]})[0] == 404


def test_a_loaded_model_outlasts_its_files(trained):
    model = sparsemill.load(shutil.copytree(trained("pooled").path / "model", "copy"))
    for file in model.path.iterdir():
        file.write_bytes(b"")
    assert model.recommend(7).equals(trained("pooled").recommend("7"))


def test_bad_questions_are_named(trained, clicks):
    ranker, predictor = trained("pooled"), trained("fm")
    for ask, named in [
        (lambda: sparsemill.load("nowhere"), "holds no model"),
        (lambda: ranker.recommend([1.5]), "users has 1.5"),
        (lambda: ranker.recommend([None]), "users has None"),
        (lambda: ranker.recommend(clicks), "one column"),
        (lambda: ranker.recommend(7, k=0), "k is 0"),
        (lambda: ranker.recommend(7, history=[1001]), "not both"),
        (lambda: ranker.recommend(7, allow=[]), "no item"),
        (lambda: ranker.similar("none"), "does not know"),
        (lambda: ranker.predict(clicks), "use recommend"),
        (lambda: predictor.recommend(7), "use predict"),
        (lambda: predictor.predict(clicks.drop(columns="site")), "the table: lacks the column .site"),
        (lambda: predictor.predict(3), "of the type int"),
        (lambda: predictor.embeddings("users"), "no users"),
    ]:
        with pytest.raises(sparsemill.InputError, match=named):
            ask()
    with pytest.warns(UserWarning, match='history.*"gone"'):
        assert ranker.recommend(history=[1001, "gone"]).num_rows == 10
    assert ranker.recommend([]).column_names == ["user", "rank", "item", "score"]
