"""What the client costs a trainer, beside other ways to report a step, its tokens and its FLOPs.

Each figure is the mean CPU time of the calling thread. The calls are a second apart, so the caches
are cold. The cases take turns, and send to a receiver on loopback. report() is compared with
prometheus_client over 48 calls, and with the other libraries over 16.

docs/performance.md has the machine and the main figures, which are with torch imported. Others:

- In a tight loop, report() takes 29 µs with the background thread, and prometheus_client 2.2 µs.
- Among the other libraries, report() with pause() and compute() takes 150 µs.
- In 9 new interpreters, the slowest first report() takes 4.1 ms.
- `import prometheus_client` takes 68 ms.
"""

import contextlib
import http.server
import importlib
import itertools
import logging
import os
import socket
import statistics
import subprocess
import sys
import threading
import time

import datadog
import prometheus_client
import statsd
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

import perfd
from benchmarks.load import perfd_serve, process
from benchmarks.targets import main, note, target
from tests.support.processes import free_port, wait_for
from tests.support.stubs import Stub

TOKENS, FLOPS = 4096, 1.9e14
CALLS_IN_A_ROUND, GAP_SECONDS = 8, 1.0
_steps = itertools.count()


def _perfd(step):
    perfd.client.report(step, TOKENS, FLOPS)


def _perfd_with_timing(step):
    with perfd.client.pause("data"):
        pass
    with perfd.client.compute():
        pass
    perfd.client.report(step, TOKENS, FLOPS)


def _prometheus(gateway=None):
    registry = prometheus_client.CollectorRegistry()
    gauge = prometheus_client.Gauge("step", "", registry=registry)
    tokens, flops = (prometheus_client.Counter(name, "", registry=registry) for name in "tf")

    def call(step):
        gauge.set(step)
        tokens.inc(TOKENS)
        flops.inc(FLOPS)

    def push(step):
        call(step)
        prometheus_client.push_to_gateway(gateway, "bench", registry)

    return push if gateway else call


def _three_calls(set_step, add_tokens, add_flops):
    def call(step):
        set_step(step)
        add_tokens(TOKENS)
        add_flops(FLOPS)

    return call


def _statsd(gauge, count):
    return _three_calls(
        lambda n: gauge("step", n), lambda n: count("t", n), lambda n: count("f", n)
    )


class _Sink(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def _peers():
    """Yield the other libraries' calls, each with a receiver of our own on loopback."""
    gateway = f"127.0.0.1:{free_port()}"
    with (
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        http.server.HTTPServer(("127.0.0.1", 0), _Sink) as sink,
        process("prometheus-pushgateway", f"--web.listen-address={gateway}", "--persistence.file="),
        socket.socket() as probe,
    ):
        udp.bind(("127.0.0.1", 0))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        wait_for(lambda: not probe.connect_ex(("127.0.0.1", int(gateway.partition(":")[2]))))
        plain = statsd.StatsClient(*udp.getsockname())
        dog = datadog.DogStatsd(*udp.getsockname(), disable_telemetry=True)
        exporter = OTLPMetricExporter(f"http://127.0.0.1:{sink.server_port}")
        provider = MeterProvider([PeriodicExportingMetricReader(exporter, 2000)])
        meter = provider.get_meter("bench")
        counters = (meter.create_counter(name).add for name in "tf")
        yield {
            "statsd": _statsd(plain.gauge, plain.incr),
            "DogStatsD": _statsd(dog.gauge, dog.increment),
            "OpenTelemetry": _three_calls(meter.create_gauge("step").set, *counters),
            "push_to_gateway": _prometheus(gateway),
        }
        provider.shutdown()
        sink.shutdown()  # or its thread would spin on the closed socket


@contextlib.contextmanager
def _reporting(url=None):
    logging.getLogger("perfd").setLevel(logging.ERROR)
    with perfd_serve() as daemon:
        perfd.client.init("bench", url=url or daemon.url, peak_tflops=1e6)
        yield
        perfd.client.finish()


def _paced(call, calls):
    """Make the calls a second apart, and return their CPU seconds on this thread."""
    spent = 0
    for step in itertools.islice(_steps, calls):
        time.sleep(GAP_SECONDS)
        began_at = time.thread_time()
        call(step)
        spent += time.thread_time() - began_at
    return spent


def _microseconds(*cases, rounds=6):
    """Return each case's mean time for a call. The cases take turns, a round at a time."""
    spent = dict.fromkeys(cases, 0)
    for call in cases:
        for step in itertools.islice(_steps, 20):  # until the interpreter has specialised it
            call(step)
    for call in cases * rounds:
        spent[call] += _paced(call, CALLS_IN_A_ROUND)
    return [1e6 * seconds / rounds / CALLS_IN_A_ROUND for seconds in spent.values()]


def report():
    """One step's report on the training thread, with calls a second apart, in µs of CPU time"""

    def compare(case, url=None):
        with _reporting(url):
            ours, theirs = _microseconds(_perfd, _prometheus())
        note(f"report(), {case}", ours)
        note("prometheus_client's set and two inc", theirs)
        target("  ratio", ours / theirs, below=1.5)

    compare("without torch")
    importlib.import_module("torch")
    compare("with torch imported")
    with Stub("hang") as hung:
        compare("with torch, and a daemon that hangs", hung.url)


def others():
    """The same for other ways to report a step"""
    os.environ["no_proxy"] = "127.0.0.1"
    with _reporting(), _peers() as peers:
        cases = {"report()": _perfd, "report(), pause() and compute()": _perfd_with_timing, **peers}
        for name, spent in zip(cases, _microseconds(*cases.values(), rounds=2), strict=True):
            note(name, spent)


def back_to_back():
    """Calls without a gap, in µs of the whole process's CPU time"""
    with _reporting():
        for name, call in {"report()": _perfd, "prometheus_client": _prometheus()}.items():
            began_at = time.process_time()
            for step in itertools.islice(_steps, 100_000):
                call(step)
            note(name, (time.process_time() - began_at) / 100_000 * 1e6)


def all_threads():
    """All of the client's CPU time at one step a second, in % of a core"""

    def percent(call, seconds=90):
        """Count the calls and the sender's thread, and not this loop's own sleeping."""
        others = time.process_time() - time.thread_time()
        in_calls = _paced(call, seconds)
        return 100 * (in_calls + time.process_time() - time.thread_time() - others) / seconds

    with _reporting():
        percent(_perfd, 15)  # it connects, and watches the first reports for running totals
        target("report()", percent(_perfd), below=0.1)
        note("report(), pause() and compute()", percent(_perfd_with_timing))


def _milliseconds(setup, code, env, rounds):
    timed = f"import time; {setup}; t = time.monotonic(); {code}; print(time.monotonic() - t)"
    command = [sys.executable, "-c", timed]
    return [1e3 * float(subprocess.check_output(command, env=env)) for _ in range(rounds)]


def first_call():
    """In a new interpreter, in ms of wall time"""
    call = "perfd.client.report(1, 1)"
    with perfd_serve() as daemon:
        env = {**os.environ, "PERFD_URL": daemon.url, "PERFD_PEAK_TFLOPS": "1"}
        for setup in ("import perfd", "import torch, perfd"):
            times = _milliseconds(setup, call, env, 9)
            note(f"The first report() after `{setup}`: median", statistics.median(times))
            target("  slowest of 9", max(times), below=20)
        for code in ("import perfd", "import prometheus_client"):
            note(f"{code}: median", statistics.median(_milliseconds("pass", code, env, 9)))


if __name__ == "__main__":
    main(report, others, back_to_back, all_threads, first_call)
