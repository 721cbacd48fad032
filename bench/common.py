"""What the benchmarks share: the release binary and synthetic data of MovieLens-25M's shape."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--binary", type=Path, default=ROOT / "target/release/sparsemill")
    return arguments


def timing_parser(description: str | None) -> argparse.ArgumentParser:
    arguments = parser(description)
    arguments.add_argument("--folder", type=Path, default=ROOT / "target/bench", help="where the data is kept")
    arguments.add_argument("--rounds", type=int, default=5)
    return arguments


def ratings(binary: Path, folder: Path) -> Path:
    path = folder / "ratings.csv"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([binary, "data", "synth", "ml-25m", "--out", path], check=True)
    return path


def train_command(binary: Path, data: Path, run: Path, settings: list[str]) -> list[str]:
    changes = (f"--set={setting}" for setting in ["train.device=cpu", *settings])
    return [str(binary), "train", f"--data={data}", f"--out={run}", *changes]


def metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
