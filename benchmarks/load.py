"""Plays ranks against a real server, each on a connection of its own, and watches its process."""

import contextlib
import gzip
import http.client
import itertools
import resource
import selectors
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import httptools
import psutil

from benchmarks.ranks import INTERVAL
from tests.support.processes import Served

SCRAPE_SECONDS = 15
PROMETHEUS_HEADERS = {
    "Accept": "application/openmetrics-text; version=1.0.0",
    "Accept-Encoding": "gzip",
}


def cpu_seconds(pid):
    """Of all its threads, from the kernel's clock for that process: /proc only counts ticks."""
    with contextlib.suppress(OSError):
        return time.clock_gettime((~pid << 3) | 2)
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


@contextlib.contextmanager
def perfd_serve(*flags, env=None):
    with tempfile.TemporaryDirectory() as folder:
        daemon = Served(Path(folder, "log"), *flags, env=env)
        try:
            yield daemon.wait_until_listening()
        finally:
            daemon.kill()


@contextlib.contextmanager
def process(*command):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as started:
        try:
            yield started
        finally:
            started.kill()


def request(method, path, content_type, body):
    head = f"{method} {path} HTTP/1.1\r\nHost: bench\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def posting(body):
    return request("POST", "/api/v1/snapshots", "application/json", body)


class _Reply:
    """Reads one reply, which may arrive in several pieces."""

    def __init__(self):
        self.asked_at, self.is_whole = time.monotonic(), False
        self.parser = httptools.HttpResponseParser(self)

    def on_message_complete(self):
        self.is_whole = True


class Senders:
    """As the client does, each waits for its reply before it sends again."""

    def __init__(self, address, count):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self._address, self._sockets = address.split(":"), [None] * count
        self._selector, self._awaited = selectors.DefaultSelector(), {}
        self.replies = []  # each one's time, its wait, and whether it was taken
        self.skipped = 0

    def send(self, index, data):
        if index in self._awaited:
            self.skipped += 1
            return
        if self._sockets[index] is None:
            self._sockets[index] = socket.create_connection(self._address)
            self._selector.register(self._sockets[index], selectors.EVENT_READ, index)
        self._awaited[index] = _Reply()
        self._sockets[index].sendall(data)

    def receive(self, seconds):
        for key, _ in self._selector.select(seconds):
            data, now = key.fileobj.recv(1 << 16), time.monotonic()
            if not data:
                raise ConnectionError("the server has hung up")
            reply = self._awaited[key.data]
            reply.parser.feed_data(data)
            if reply.is_whole:
                del self._awaited[key.data]
                is_taken = reply.parser.get_status_code() // 100 == 2
                self.replies.append((now, now - reply.asked_at, is_taken))

    def drain(self):
        while self._awaited:
            self.receive(1)

    def close(self):
        for each in filter(None, self._sockets):
            each.close()


def play(senders, job, first, count, began_at):
    """Those intervals of the job, in real time."""
    for number in range(first, first + count):
        for index, at, body in job.interval(number):
            while (early := began_at + at - time.monotonic()) > 0:
                senders.receive(early)
            senders.send(index, posting(body))
        senders.receive(0)
    while (early := began_at + (first + count) * INTERVAL - time.monotonic()) > 0:
        senders.receive(early)


class Scraper(threading.Thread):
    def __init__(self, address):
        super().__init__(daemon=True)
        self._connection = http.client.HTTPConnection(address)
        self._stopped = threading.Event()
        self.scrapes, self.text = [], b""  # each one's start and end, and the latest

    def run(self):
        first_at = time.monotonic() + SCRAPE_SECONDS / 2
        for number in itertools.count():
            if self._stopped.wait(first_at + number * SCRAPE_SECONDS - time.monotonic()):
                return
            began_at = time.monotonic()
            self._connection.request("GET", "/metrics", headers=PROMETHEUS_HEADERS)
            self.text = gzip.decompress(self._connection.getresponse().read())
            self.scrapes.append((began_at, time.monotonic()))

    def stop(self):
        self._stopped.set()
        self.join()
