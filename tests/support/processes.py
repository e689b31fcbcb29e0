"""Real daemons, trainers and Prometheus servers, all on loopback."""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from tests.support.series import Series

ROOT = Path(__file__).parents[2]
PERFD = [sys.executable, "-m", "perfd"]
H100 = "NVIDIA H100 80GB HBM3"


def require(program):
    if shutil.which(program) is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{program} is not installed")


def wait_for(condition, seconds=30, every=0.02):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(every)
    return result


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def _ports_of_this_worker():
    """The kernel gives ports from 32768 up to any new socket, so such a port does not stay free."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20000 + worker, 32768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return itertools.cycle(random.Random(os.getpid()).sample(ports, len(ports)))


_PORTS = _ports_of_this_worker()


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("100 ports in a row are in use")


def environment(*extra, **variables):
    merged = {key: value for each in (os.environ, *extra, variables) for key, value in each.items()}
    return {key: str(value) for key, value in merged.items()}


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def run(command, env=None, timeout=90, **options):
    return subprocess.run(
        command,
        env=environment(env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def run_python(code, env=None, returncode=0):
    result = run(python_command(code), env)
    assert result.returncode == returncode, result.stderr
    return result


def torchrun(*arguments, ranks=2):
    """Static rendezvous on loopback, where torchrun's run id is the word `none`."""
    where = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*launcher, *where, *map(str, arguments)]


def request(address, path, body=None, headers=None, method=None, timeout=10):
    connection = http.client.HTTPConnection(address, timeout=timeout)
    try:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers
    finally:
        connection.close()


class Served:
    """A `perfd serve` process."""

    def __init__(self, log_path, *flags, env=None, listen="127.0.0.1:0"):
        self.log_path = log_path
        with log_path.open("w") as log:
            command = [*PERFD, "serve", *(["--listen", listen] if listen else []), *map(str, flags)]
            self.process = subprocess.Popen(command, env=environment(env or {}), stderr=log)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until_listening(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on (https?://(\S+))\n", self.log)

        self.url, self.address = wait_for(announced).groups()
        self.env = {"PERFD_URL": self.url, "PERFD_INTERVAL": "0.1", "PERFD_STRICT": "1"}
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path, headers=None):
        status, text, _ = request(self.address, path, headers=headers)
        assert status == 200, text
        return json.loads(text)

    def post(self, snapshot, **headers):
        body = snapshot if isinstance(snapshot, bytes) else json.dumps(snapshot)
        headers = {"Content-Type": "application/json", **headers}
        status, text, _ = request(self.address, "/api/v1/snapshots", body, headers)
        return status, json.loads(text)

    def half_sent_snapshot(self):
        """An open socket, on which the body has only begun."""
        connection = socket.create_connection(self.address.split(":"))
        connection.sendall(
            b"POST /api/v1/snapshots HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            b"Content-Length: 100\r\n\r\n{"
        )
        return connection

    def runs(self):
        return {run["run"]: run for run in self.get("/api/v1/runs")["runs"]}

    def scrape(self):
        status, text, _ = request(self.address, "/metrics")
        assert status == 200, text
        return Series(text)

    def scrape_when(self, condition):
        return wait_for(lambda: condition(series := self.scrape()) and series)


class Simulator:
    """A `perfd simulate` process. `nodes` has each daemon's address."""

    def __init__(self, log_path, *flags, env=None):
        self.log = log_path.read_text
        with log_path.open("w") as log:
            command = [*PERFD, "simulate", *flags]
            self.process = subprocess.Popen(command, stderr=log, env=environment(env or {}))
        try:
            # --skip computes every minute that it skips, which is slow on a busy machine.
            wait_for(lambda: "Ctrl-C" in self.log() or self.process.poll() is not None, seconds=180)
        except BaseException:
            self.process.kill()
            raise
        self.nodes = dict(re.findall(r"simulated-(\S+) is at http://(\S+)", self.log()))

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log()
        assert "Traceback" not in self.log()


class FakeDriver:
    """The switches of tests/fakenvml, which a running daemon sees change."""

    def __init__(self, library, path):
        self.path = path
        self.env = {"LD_LIBRARY_PATH": library, "FAKENVML_FILE": path}
        self.switches = {}

    def set(self, **switches):
        self.switches |= switches
        lines = [f"FAKENVML_{key.upper()}={value}\n" for key, value in self.switches.items()]
        draft = self.path.with_suffix(".new")
        draft.write_text("".join(lines), errors="surrogateescape")
        draft.replace(self.path)
        return self.env

    @staticmethod
    def uuid(index):
        return f"GPU-fa4e0000-0000-4000-8000-{index:012x}"
