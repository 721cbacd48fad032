"""Runs the installed commands, and calls a served model."""

import http.client
import json
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

PROGRAM = str(Path(sys.executable).with_name("sparsemill"))
DEADLINE = 120
RECOMMENDERS = ["pooled", "sasrec", "ease", "neumf", "mf"]
CLICK_MODELS = ["lr", "fm", "wdl", "deepfm", "dcn", "dlrm"]


def run(*words, status=0):
    done = subprocess.run([PROGRAM, *map(os.fspath, words)], capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def json_lines(*words):
    return [json.loads(line) for line in run(*words, "--format=json").splitlines()]


def wait_for(is_done):
    end = time.monotonic() + DEADLINE
    while not is_done():
        assert time.monotonic() < end
        time.sleep(0.02)


def assert_close(found, expected, tolerance):
    assert np.shape(found) == np.shape(expected) and np.size(found)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


class Served:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip()
        self.port = int(self.url.rpartition(":")[2])

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)

    def call(self, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            text = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, text, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if response.getheader("content-type") == "application/json" else text

    def ask(self, path, body=None):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def metric(self, name):
        lines = self.ask("/metrics").splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"sparsemill_{name} "))


@contextmanager
def served(model, *flags, environment=None):
    command = [PROGRAM, "serve-model", os.fspath(model), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})) as process:
        try:
            yield Served(process)
        finally:
            process.kill()
