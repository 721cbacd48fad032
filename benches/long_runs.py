"""What a job needs to run for months. All the logs are synthetic.

disk         `fm` under `bsp` with memory for a tenth of its rows, against all of them in memory
stream       the memory of a job whose ids keep changing, over 100 million rows
checkpoint   the bytes and the pause of a checkpoint, when 1% of 20 million rows has changed
replace      NCF on MovieLens-1M, with a worker and then a server killed
"""

import argparse
import hashlib
import json
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import clicks
import common

EVERY_ROW = "data={holdout: none, validation: none}"
STOOD_STILL = re.compile(r"stood still for ([0-9.]+) s")
COLUMNS = 20
# A row of `fm` under Adam, with its key in a server's index.
FM_ROW_BYTES = 4 * 3 * 17 + 29


def disk(args: argparse.Namespace) -> None:
    data, rows = clicks.log(args, args.millions), []
    job_settings = [EVERY_ROW, *clicks.FM, "train.optimizer=adam", "cluster={servers: 1, workers: 1}"]

    def measure(settings: list[str]) -> tuple[float, float, int, str]:
        with common.train(args, data, job_settings + settings, "criteo.yaml") as job:
            job.finish()
            model = job.run / "model"
            keys = json.loads((model / "model.json").read_text())["keys"]
            digest = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
            return job.metrics()[-1]["samples_per_second"], job.peak_megabytes["server 0"], keys, digest

    for _ in range(args.rounds):
        rate, megabytes, keys, digest = measure([])
        limit = keys * FM_ROW_BYTES // 10
        on_disk = measure([f"tables.disk={args.folder / 'rows'}", f"cluster.server_memory={limit}B"])
        if on_disk[3] != digest:
            raise SystemExit("the models differ")
        rows.append((rate / 1e3, on_disk[0] / 1e3, 100 * on_disk[0] / rate, megabytes, limit / 1e6, on_disk[1]))
    print(f"{keys} rows; the models have the same bits")
    head = ["k rows/s in memory", "On disk", "%", "Server's MB in memory", "The limit", "Server's MB on disk"]
    common.print_table(head, [[common.spread(column, 0) for column in zip(*rows, strict=True)]])


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def publish(path: Path, text: bytes) -> None:
    path.with_suffix(".tmp").write_bytes(text)
    path.with_suffix(".tmp").rename(path)


def stream(args: argparse.Namespace) -> None:
    """Each row has a session that lasts 4 rows, an id that never comes again, and one of 1,000 sites."""
    head = ["MB after", "10 M rows", "25 M", "50 M", "75 M", "100 M", "Keys at the end", "Seconds"]
    lines = (f"{row % 3 // 2},s#x{row // 4},r#x{row},w{row % 1000}\n" for row in range(10**6))
    text = ("label,session,request,site\n" + "".join(lines)).encode()
    settings = [
        "model={kind: fm, factors: 8}",
        "data={follow: true, features: {categorical: [session, request, site]}}",
    ]
    settings += ["tables={min_count: 2, expire_after: 1000}", "checkpoint.every=10s", "train.batch_size=2048"]
    for name, cluster, holder in [("Local", "null", "train"), ("A server", "{servers: 1, workers: 1}", "server")]:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            publish(Path(folder, "0.csv"), text.replace(b"#", b"0"))
            with common.train(args, Path(folder), [*settings, f"cluster={cluster}"], "follow.yaml") as job:
                memory = []
                for file in range(1, 101):
                    # The writer stays a few files ahead.
                    for ahead in range(1 if file == 1 else file + 3, min(file + 4, 100)):
                        publish(Path(folder, f"{ahead}.csv"), text.replace(b"#", str(ahead).encode()))
                    seconds = wait_for_epochs(job, file)
                    Path(folder, f"{file - 1}.csv").unlink()
                    if file in (10, 25, 50, 75, 100):
                        pid = job.process.pid if holder == "train" else processes(job)["server 0"]
                        memory.append(f"{resident_megabytes(pid):.0f}")
                job.stop()
                keys = json.loads((job.run / "model/model.json").read_text())["keys"]
        common.print_table(head, [[name, *memory, str(keys), f"{seconds:.0f}"]])


def wait_for_epochs(job: common.Job, count: int) -> float:
    return job.wait_until(lambda: len(job.metrics()) >= count, interval=0.1)


def processes(job: common.Job) -> dict[str, int]:
    return {f"{it['role']} {it['rank']}": it["pid"] for it in json.loads((job.run / "cluster.json").read_text())}


def checkpoint(args: argparse.Namespace) -> None:
    """Each row of the log has 20 keys of its own, so 10,000 of its million rows change 1% of the table."""
    data, rows = args.folder / "keys-20m.csv", []
    if not data.exists():
        with data.open("w") as out:
            out.write("label," + ",".join(f"c{column}" for column in range(COLUMNS)) + "\n")
            out.writelines(f"{row % 2}{f',k{row}' * COLUMNS}\n" for row in range(10**6))
    settings = [EVERY_ROW, *clicks.FM, "train={epochs: 2, optimizer: adam, batch_size: 2000}"]
    for name, cluster in [("Local", "null"), ("2 servers", "{servers: 2, workers: 1}")]:
        with common.train(
            args, data, [*settings, f"cluster={cluster}", "checkpoint.every=5 steps"], "criteo.yaml"
        ) as job:
            # The first epoch creates the rows. In the second, the same keys come in another order.
            wait_for_epochs(job, 1)
            before = len(STOOD_STILL.findall(job.logs()))
            written = [written_by_newest(job, before + count) for count in (5, 10, 15, 20)]
            pauses = [float(seconds) for seconds in STOOD_STILL.findall(job.logs())[before:]]
            waits = job.metrics()[0]["checkpoint_seconds"] / before
        whole = 10**6 * COLUMNS * (8 + 4 * 3 * 17)
        rows.append(
            [name, common.spread([100 * it / whole for it in written]), common.spread(pauses, 3), f"{waits:.3f}"]
        )
    common.print_table(["", "% of the bytes written", "Pause, s", "With the wait for the one before, s"], rows)


def written_by_newest(job: common.Job, count: int) -> int:
    job.wait_until(lambda: len(STOOD_STILL.findall(job.logs())) >= count)
    return sum(file.stat().st_size for file in max(job.run.glob("checkpoints/0*")).iterdir())


def replace(args: argparse.Namespace) -> None:
    settings = ["cluster={servers: 2, workers: 2, on_failure: replace}", "model.factors=32", "eval.every=6"]
    settings += ["train={epochs: 6, batch_size: 4096, lr: 0.02, schedule: linear, embedding_l2: 0.002}"]
    settings += ["checkpoint.every=2s"]
    rows = []
    for seed in range(1, args.rounds + 1):
        figures = []
        for victims in ([], ["worker 1", "server 0"]):
            with common.train(args, args.data / "ncf-ml-1m", [*settings, f"train.seed={seed}"]) as job:
                gaps = [kill(job, victim, 2 * at + 1) for at, victim in enumerate(victims)]
                job.finish()
                figures.append(job.metrics()[-1]["hr"])
                lost = re.findall(r"(\d+) updates were lost", job.said.read_text())
        rows.append([str(seed), *(f"{hr:.4f}" for hr in figures), *(f"{gap:.2f}" for gap in gaps), *lost])
    common.print_table(
        ["Seed", "HR@10", "With both killed", "s to replace the worker", "The server", "Updates lost"], rows
    )


def kill(job: common.Job, victim: str, after_epochs: int) -> float:
    """Returns the seconds until it has been replaced."""
    wait_for_epochs(job, after_epochs)
    time.sleep(1)
    before, start = processes(job), job.seconds()
    os.kill(before.pop(victim), signal.SIGKILL)
    end = job.wait_until(lambda: f"{victim} has been replaced" in job.said.read_text(), interval=0.01)
    if not before.items() <= processes(job).items():
        raise SystemExit("another process has started again")
    return end - start


def main() -> None:
    measures = {"disk": disk, "stream": stream, "checkpoint": checkpoint, "replace": replace}
    parser = common.parser(__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--data", type=Path, help="the folder of test data, for replace")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--millions", type=float, default=3, help="the rows of the log for disk")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    measures[args.measure](args)


if __name__ == "__main__":
    main()
