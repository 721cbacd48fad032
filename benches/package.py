"""The Python package and `serve-model`. Install the package first. All the data is synthetic.

frame    25 million rows to the first step, from a DataFrame and from the CSV
bag      a PyTorch model on `sparsemill.torch.EmbeddingBag`, against PyTorch's own sparse table
http     `serve-model` under wrk, against the same model in NumPy behind FastAPI
"""

import argparse
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import common

import sparsemill

BATCH, FIELDS, WIDTH, TABLE_ROWS = 2048, 26, 16, 1_000_000
CONNECTIONS, SECONDS = 64, 10
RANDOM_USERS = (
    f'request = function() return wrk.format("GET", "/v1/recommend?k=10&user=" .. math.random({common.USERS})) end'
)


def seconds_to_first_step(data: Any, folder: Path) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.environ["SPARSEMILL_CACHE"], log = scratch, Path(scratch, "run/logs/train.log")
        start, seconds = time.monotonic(), []

        def watch() -> None:
            while not (log.exists() and "the first step is done" in log.read_text()):
                time.sleep(0.02)
            seconds.append(time.monotonic() - start)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=watch, daemon=True).start()
        with suppress(sparsemill.Interrupted):
            sparsemill.train(data, {"train.device": "cpu"}, out=log.parents[1], progress=False)
    return seconds[0]


def frame(args: argparse.Namespace) -> None:
    import pandas

    signal.signal(signal.SIGINT, signal.default_int_handler)
    path = common.ratings(args)
    table = pandas.read_csv(path)
    rounds = [[seconds_to_first_step(data, args.folder) for data in (table, path)] for _ in range(args.rounds)]
    columns = [*zip(*rounds, strict=True), [ours / csv for ours, csv in rounds]]
    common.print_table(["From a DataFrame, s", "From the CSV, s", "Ratio"], [[common.spread(it) for it in columns]])


def bag_rate(batches: Any, table: Any, sparse: list[Any], prefetches: bool = False) -> float:
    """Thousands of rows a second, over the second half of the batches. Each field is a bag of one key."""
    import torch

    head = torch.nn.Sequential(torch.nn.Linear(FIELDS * WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer, start = torch.optim.Adagrad([*head.parameters(), *sparse], lr=0.05), 0.0
    for at, keys in enumerate(batches):
        start = time.monotonic() if at == len(batches) // 2 else start
        logits = head(table(keys).view(BATCH, -1))
        if prefetches:
            table.prefetch(batches[(at + 1) % len(batches)])
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, (keys[::FIELDS] % 2).float()).backward()
        optimizer.step()
    return len(batches) // 2 * BATCH / (time.monotonic() - start) / 1e3


def bag(args: argparse.Namespace) -> None:
    import torch

    # The keys follow Zipf's law, and no batch comes twice.
    batches = (TABLE_ROWS ** torch.rand(300, BATCH * FIELDS, 1)).long() * 7919 % TABLE_ROWS
    ways = {"A cache": ("1GiB", False), "A cache and `prefetch`": ("1GiB", True), "No cache": (None, False)}
    rates: dict[str, list[float]] = {name: [] for name in ["PyTorch", *ways]}

    def best(measure: Callable[[], float]) -> float:
        return max(torch.set_num_threads(threads) or measure() for threads in (1, 2))

    def theirs() -> float:
        table = torch.nn.EmbeddingBag(TABLE_ROWS, WIDTH, mode="sum", sparse=True)
        torch.nn.init.normal_(table.weight, std=0.01)
        return bag_rate(batches, table, list(table.parameters()))

    def ours(cache: str | None, prefetches: bool) -> float:
        with sparsemill.Cluster(servers=1) as cluster:
            table = sparsemill.torch.EmbeddingBag(cluster, "table", WIDTH, lr=0.05, mode="sum", cache=cache)
            return bag_rate(batches, table, [], prefetches)

    for _ in range(args.rounds):
        rates["PyTorch"].append(best(theirs))
        for name, way in ways.items():
            rates[name].append(best(partial(ours, *way)))
    ratios = {name: [a / b for a, b in zip(own, rates["PyTorch"], strict=True)] for name, own in rates.items()}
    rows = [[name, common.spread(rates[name], 0), common.spread(ratios[name])] for name in rates]
    common.print_table(["Table", "k rows/s", "Times PyTorch"], rows)


@contextmanager
def serving(command: list[Any], port: int, model: Path) -> Iterator[str]:
    environment = os.environ | {"MODEL": str(model), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL) as server:
        try:
            url, end = f"http://127.0.0.1:{port}", time.monotonic() + 60
            while server.poll() is None and time.monotonic() < end:
                with suppress(OSError):
                    best_items(url)
                    break
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def read(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return str(reply.read().decode())


def best_items(url: str) -> list[str]:
    return re.findall(r'"item":"(\w+)"', read(f"{url}/v1/recommend?user=7&k=10"))


def load(url: str, script: Path) -> tuple[float, float]:
    """Requests a second, and the 99th percentile of their time in ms."""
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}", "--timeout=10", "--latency", f"-s{script}", url]
    said = subprocess.check_output(command, text=True)
    if "Non-2xx" in said or "Socket errors" in said:
        raise SystemExit(f"some requests failed:\n{said}")
    p99, unit = re.findall(r"99%\s+([\d.]+)(\w+)", said)[0]
    return float(re.findall(r"Requests/sec:\s+([\d.]+)", said)[0]), float(p99) * {"us": 1e-3, "ms": 1, "s": 1e3}[unit]


def swap_for_a_while(link: Path, models: list[Path]) -> None:
    for at in range(SECONDS // 2 - 1):
        time.sleep(2)
        link.with_suffix(".next").symlink_to(models[(at + 1) % 2])
        link.with_suffix(".next").rename(link)


def http(args: argparse.Namespace) -> None:
    run, copy, link, script = (args.folder.absolute() / name for name in ("pooled", "copy", "served", "users.lua"))
    if not run.exists():
        settings = {"train.epochs": 1, "eval.every": 0, "data.min_rating": "none"}
        sparsemill.train(common.ratings(args), settings, out=run)
        shutil.copytree(run / "model", copy)
    script.write_text(RANDOM_USERS)
    link.unlink(missing_ok=True)
    link.symlink_to(run / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ours = [args.binary, "serve-model", link, f"--listen=127.0.0.1:{port}"]
    theirs = [
        sys.executable,
        "-m",
        "uvicorn",
        "fastapi_pooled:app",
        "--workers=2",
        f"--port={port}",
        "--log-level=error",
    ]
    rounds = []
    for _ in range(args.rounds):
        with serving(theirs, port, link) as url:
            time.sleep(3)
            expected, peer = best_items(url), load(url, script)
        with serving(ours, port, link) as url:
            if best_items(url) != expected or not expected:
                raise SystemExit("the two servers differ")
            steady = load(url, script)
            threading.Thread(target=swap_for_a_while, args=(link, [run / "model", copy])).start()
            swapping = load(url, script)
            swaps = float(re.findall(r"\nsparsemill_model_loads_total (\d+)", read(f"{url}/metrics"))[0]) - 1
        rounds.append([*peer, *steady, steady[0] / peer[0], *swapping, swaps])
    head = ["FastAPI, requests/s", "p99, ms", "Ours", "p99", "Ratio", "While models are swapped", "p99", "Swaps"]
    common.print_table(head, [[common.spread(column, 1) for column in zip(*rounds, strict=True)]])


def main() -> None:
    measures = {"frame": frame, "bag": bag, "http": http}
    parser = common.parser(__doc__)
    parser.set_defaults(binary=Path(sys.executable).with_name("sparsemill"))
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()
