"""What a sample costs a server, in bytes and in CPU time, for the default model at MovieLens-25M's shape."""

import argparse
import json

import common

JOBS = {
    "No cache, users on the server": ["cluster.user_rows=servers"],
    "No cache, users on the workers": ["cluster.user_rows=worker"],
    "A cache that holds every item": ["cluster.user_rows=worker", "cluster.cache.policy=lru"],
}
SECONDS = 15


def measure(args: argparse.Namespace, settings: list[str]) -> list[str]:
    """The server's time includes taking in each row for the first time."""
    with common.train(args, common.ratings(args), ["cluster.workers=2", *settings]) as job:
        start = job.wait_for_first_step()
        before = job.cpu_seconds["server 0"]
        job.wait_until(lambda: job.seconds() > start + SECONDS, interval=0.5)
        job.stop()
        manifest = json.loads(max(job.run.glob("checkpoints/0*/manifest.json")).read_text())
        tallies = manifest["checkpoint"]["position"]["tallies"]
        samples, traffic = sum(of["samples"] for of in tallies), sum(of["traffic"]["bytes"] for of in tallies)
        return [f"{traffic / samples:.0f}", f"{1e9 * (job.cpu_seconds['server 0'] - before) / samples:.0f}"]


def main() -> None:
    args = common.parser(__doc__).parse_args()
    rows = [[name, *measure(args, settings)] for name, settings in JOBS.items()]
    common.print_table(["Job", "Bytes a sample, both ways", "Server CPU, ns a sample"], rows)


if __name__ == "__main__":
    main()
