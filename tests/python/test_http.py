import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from harness import DEADLINE, run, served, wait_for

ROW = {"site": "s1", "user_id": 3, "price": 1.5, "tags": "a"}


def test_a_bad_request_gets_a_4xx_that_names_the_field(trained):
    with served(trained("pooled")) as ranker, served(trained("fm")) as predictor:
        for server, path, body, status, named in [
            (ranker, "/v1/recommend", None, 400, "user"),
            (ranker, "/v1/recommend?user=7&k=0", None, 400, "k must"),
            (ranker, "/v1/recommend?user=7&k=1001", None, 400, "k must"),
            (ranker, "/v1/recommend?user=7&user=8", None, 400, "user is given twice"),
            (ranker, "/v1/recommend?usr=7", None, 400, "usr"),
            (ranker, "/v1/recommend", b"{", 400, "JSON"),
            (ranker, "/v1/recommend", b"[" * 100_000, 400, "JSON"),
            (ranker, "/v1/recommend", {"user": 1.5}, 400, "user"),
            (ranker, "/v1/recommend", {"history": [1, {}]}, 400, "history[1]"),
            (ranker, "/v1/recommend", {"history": [1] * 10_001}, 400, "history"),
            (ranker, "/v1/recommend", {"exclude": "1"}, 400, "exclude"),
            (ranker, "/v1/recommend", b" " * (3 << 20), 413, "bytes"),
            (ranker, "/v1/similar?item=none", None, 404, "item"),
            (ranker, "/v1/similar", {}, 405, "method"),
            (ranker, "/v1/predict", {"rows": []}, 404, "recommend"),
            (ranker, "/v2", None, 404, "route"),
            (predictor, "/v1/recommend?user=7", None, 404, "predict"),
            (predictor, "/v1/predict", {}, 400, "rows"),
            (predictor, "/v1/predict", {"rows": [{}] * 4097}, 400, "rows"),
            (predictor, "/v1/predict", {"rows": [ROW, 3]}, 400, "rows[1]"),
            (predictor, "/v1/predict", {"rows": [{"site": "s1"}]}, 400, "price"),
            (predictor, "/v1/predict", {"rows": [ROW, ROW | {"price": "dear"}]}, 400, 'rows[1]: "dear"'),
            (predictor, "/v1/predict", {"rows": [ROW | {"site": [1]}]}, 400, "site"),
            (predictor, "/v1/predict", {"rows": [ROW | {"tags": {}}]}, 400, "tags"),
        ]:
            found, answer = server.call(path, body)
            assert found == status and named in answer["error"], (path, answer)


def test_only_loopback_needs_no_token_and_only_under_its_own_names(trained):
    model = trained("pooled")
    assert "SPARSEMILL_TOKEN" in run("serve-model", model, "--listen=0.0.0.0:0", status=2)
    with served(model) as server:
        assert server.url.startswith("http://127.0.0.1:")
        hosts = ["localhost:80", "[::1]:80", "shop.example"]
        assert [server.call("/v1/recommend?user=7", headers={"Host": it})[0] for it in hosts] == [200, 200, 403]
    with served(model, "--listen=0.0.0.0:0", environment={"SPARSEMILL_TOKEN": "secret"}) as server:
        for path, open_status in [("/v1/recommend?user=7", 401), ("/metrics", 401), ("/healthz", 200)]:
            headers = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer secret"}]
            assert [server.call(path, headers=it)[0] for it in headers] == [open_status, open_status, 200]


def test_a_new_model_is_taken_up_under_load_and_a_damaged_one_is_not(trained):
    models = [shutil.copytree(trained(kind).path / "model", kind) for kind in ("pooled", "mf")]
    Path("current").symlink_to(models[0])
    answers, is_over = [], threading.Event()

    def ask_again_and_again(server):
        while not is_over.wait(0.005):
            answers.append(server.ask("/v1/recommend?user=7"))

    with served("current") as server, ThreadPoolExecutor(8) as pool:
        first, callers = (
            server.ask("/v1/recommend?user=7"),
            [pool.submit(ask_again_and_again, server) for _ in range(8)],
        )
        try:
            Path("next").symlink_to(models[1])
            Path("next").rename("current")
            wait_for(lambda: server.ask("/v1/recommend?user=7") != first)
            second = server.ask("/v1/recommend?user=7")
            for count, name in enumerate(["seen.safetensors", "model.safetensors", "model.json"], 1):
                os.truncate(f"mf/{name}", 100)
                wait_for(lambda count=count: server.metric("model_failed_loads_total") >= count)
                assert server.ask("/v1/recommend?user=7") == second
            shutil.rmtree("mf")
            shutil.copytree("pooled", "mf")
            wait_for(lambda: server.ask("/v1/recommend?user=7") == first)
        finally:
            is_over.set()
        for caller in callers:
            caller.result()
    assert second in answers and all(answer in (first, second) for answer in answers)


def ask_together(server, requests):
    """All the requests have arrived before the server reads the first."""
    connections = [server.connect() for _ in requests]
    for connection in connections:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
    server.process.send_signal(signal.SIGSTOP)
    for connection, request in zip(connections, requests, strict=True):
        connection.request(*request)
    server.process.send_signal(signal.SIGCONT)
    responses = [connection.getresponse() for connection in connections]
    return [(it.status, it.read().decode(), it.getheader("retry-after")) for it in responses]


def test_requests_that_come_together_share_a_product_and_keep_their_own_answers(trained):
    paths = [f"/v1/recommend?user={user}&k={1 + user % 30}" for user in range(290, 310)]
    paths = [*paths, *(f"/v1/similar?item={item}" for item in range(1235, 1245))] * 10
    with served(trained("neumf")) as server:
        together = ask_together(server, [("GET", path) for path in paths])
        assert server.metric("http_batch_requests_count") < server.metric("http_batch_requests_sum") == len(paths)
        assert [(status, json.loads(text)) for status, text, _ in together] == [server.call(path) for path in paths]
    bodies = [{"rows": [ROW | {"price": price}] * (1 + at % 3)} for at, price in enumerate([1, "bad", 3, 1e300] * 50)]
    with served(trained("dlrm")) as server:
        together = ask_together(server, [("POST", "/v1/predict", json.dumps(body)) for body in bodies])
        for (status, text, _), body in zip(together, bodies, strict=True):
            assert status == (400 if body["rows"][0]["price"] == "bad" else 200)
            alone = server.call("/v1/predict", body)[1]
            assert json.loads(text).get("probabilities") == pytest.approx(alone.get("probabilities"), abs=1e-6)


def test_overload_gets_503_and_stalled_callers_block_nobody(trained):
    with served(trained("neumf"), "--queue=1") as server, closing(socket.socket()) as stalled:
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(b"POST /v1/recommend HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
        replies = ask_together(server, [("GET", "/v1/recommend?user=7&k=1000")] * 600)
        assert {(status, retry) for status, _, retry in replies} == {(200, None), (503, "1")}
        assert server.ask("/v1/recommend?user=7")["known"] and server.metric("http_unanswered_requests") <= 1
        stalled.settimeout(DEADLINE)
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
        server.process.terminate()
        assert server.process.wait(DEADLINE) == 143


@pytest.mark.parametrize("kind", ["pooled", "dlrm"])
def test_schemathesis_finds_no_5xx_and_no_reply_outside_the_description(trained, kind):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with served(trained(kind)) as server:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        command += [f"{server.url}/openapi.json", f"--checks={checks}", "--max-examples=25", "--seed=1"]
        done = subprocess.run([*command, "--suppress-health-check=all"], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        page = server.ask("/metrics")
    assert 'route="/v1/predict"' in page and 'status="5' not in page
    promtool = [os.environ["SPARSEMILL_TEST_PROMTOOL"], "check", "metrics"]
    subprocess.run(promtool, input=page, text=True, check=True, timeout=DEADLINE)
