"""Users' histories from the test data, and the quality of a saved model's recommendations for them."""

import argparse
import gzip
import json
import math
import random
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

# Each user's items, oldest first.
Histories = dict[str, list[str]]
K = 10


def words(path: Path) -> list[list[str]]:
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as lines:
        return [line.split() for line in lines]


def by_time(rows: Iterable[tuple[str, str, int]]) -> Histories:
    """Equal times come in a random order, since a file's own order could give away the test."""
    draws, histories = random.Random(0), defaultdict(list)
    for user, item, _ in sorted(rows, key=lambda row: (row[2], draws.random())):
        histories[user].append(item)
    return histories


def beauty(data: Path) -> Histories:
    return {user: items for user, *items in words(data / "beauty/beauty.txt.gz")}


def split(data: Path, name: str) -> tuple[Histories, dict[str, str]]:
    """The training items, and each user's last item."""
    if name == "ncf-ml-1m":
        train, test = (words(data / name / f"ml-1m.{part}.rating") for part in ("train", "test"))
        return by_time((row[0], row[1], 0) for row in train), {row[0]: row[1] for row in test}
    if name == "beauty":
        whole = beauty(data)
    else:
        whole = by_time((user, item, int(at)) for user, item, _, at in words(data / name / "u.data"))
    return {user: items[:-1] for user, items in whole.items()}, {user: items[-1] for user, items in whole.items()}


def write_table(path: Path, histories: Histories, has_times: bool = True) -> Path:
    rows = [(user, item, 1_600_000_000 + 60 * at) for user, items in histories.items() for at, item in enumerate(items)]
    columns = 3 if has_times else 2
    path.write_text("".join(",".join(map(str, row[:columns])) + "\n" for row in [("user", "item", "time"), *rows]))
    return path


def run(args: argparse.Namespace, *arguments: object) -> float:
    """Runs sparsemill, and returns its seconds."""
    start = time.perf_counter()
    done = subprocess.run([args.binary, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return time.perf_counter() - start


def recommended(args: argparse.Namespace, model: Path) -> Histories:
    printed = subprocess.check_output([args.binary, "recommend", model, "--all", f"-k{K}", "--format=json"])
    return {line["user"]: [entry["item"] for entry in line["items"]] for line in map(json.loads, printed.splitlines())}


def ndcg(lists: Histories, wanted: dict[str, str]) -> float:
    return fmean(
        1 / math.log2(lists[user].index(item) + 2) if item in lists[user] else 0 for user, item in wanted.items()
    )
