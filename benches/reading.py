"""The time and memory of `data inspect` on 25 million rows with an empty cache, and on copies with other users."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import common


def with_copies(ratings: Path, copies: int) -> Path:
    path = ratings.with_name(f"ratings-{copies}.csv")
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as out:
            for copy in range(copies):
                program = f"NR == 1 {{ if ({copy} == 0) print; next }} {{ $1 += {copy * common.USERS}; print }}"
                subprocess.run(["awk", "-F,", "-vOFS=,", program, ratings], stdout=out, check=True)
        os.rename(out.name, path)
    return path


def measure(binary: Path, data: Path) -> common.Round:
    with tempfile.TemporaryDirectory(dir=data.parent) as cache:
        started, environment = time.time(), os.environ | {"SPARSEMILL_CACHE": cache}
        # Every row is a positive, so that each version keeps the same pairs.
        command = [str(binary), "data", "inspect", str(data), "--set", "data.min_rating=0"]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise SystemExit(f"{' '.join(command)} failed")
        return {"wall": time.time() - started, "cpu": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss / 1024}


def row(name: str, rounds: list[common.Round]) -> list[str]:
    wall, cpu, memory = ([each[figure] for each in rounds] for figure in ["wall", "cpu", "memory"])
    return [name, common.spread(wall), f"{median(cpu):.2f}", f"{max(memory):.0f}"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--against", type=Path, help="another build, which is run in turn with this one")
    parser.add_argument("--copies", type=int, default=10, help="ten take 7 GB of disk; 1 leaves this out")
    parser.add_argument("--rounds", type=int, default=5)
    args: argparse.Namespace = parser.parse_args()
    ratings = common.ratings(args)
    jobs = {"25 million rows": (args.binary, ratings)}
    if args.against:
        jobs["The same, other build"] = (args.against, ratings)
    if args.copies > 1:
        jobs[f"{25 * args.copies} million rows"] = (args.binary, with_copies(ratings, args.copies))
    rounds = [{name: measure(*job) for name, job in jobs.items()} for _ in range(args.rounds)]
    rows = [row(name, [each[name] for each in rounds]) for name in jobs]
    common.print_table(["Input", "Time, s", "CPU time, s", "Peak memory, MiB"], rows)


if __name__ == "__main__":
    main()
