"""Past a limit: a refusal that names it and is counted, while a known run goes on."""

import contextlib
import http.client
import json
import socket
import time

import pytest

from perfd.server.daemon import Daemon
from perfd.server.settings import Address, Settings
from tests.support.processes import request, run_python, wait_for
from tests.support.series import Series
from tests.support.snapshots import post, snapshot

POST = b"POST /api/v1/snapshots HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"


class Known:
    """A trainer that has its connection, and scrapes over it too."""

    def __init__(self, address):
        self._connection = http.client.HTTPConnection(address, timeout=10)
        self._steps = 0
        self.goes_on()

    def _ask(self, *request):
        self._connection.request(*request)
        response = self._connection.getresponse()
        assert response.status == 200
        return response.read().decode()

    def goes_on(self):
        self._steps += 1
        body = json.dumps(snapshot("known", self._steps, client_id="known"))
        self._ask("POST", "/api/v1/snapshots", body, {"Content-Type": "application/json"})
        series = Series(self._ask("GET", "/metrics"))
        assert series("run_trained_tokens", run="known") == 4096 * (self._steps + 1)
        return {s.labels["limit"]: s.value for s in series.find("refusals_total") if s.value}


def connect(address, data=b""):
    connection = socket.create_connection(str(address).split(":"), timeout=10)
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def stages(count):
    return [{"name": str(n), "done": 1, "seconds": 1} for n in range(count)]


@pytest.mark.parametrize(
    ("limit", "status", "most", "fields"),
    [
        ("name", 422, 256, lambda size: {"host": "模" * size}),
        ("stages", 422, 16, lambda size: {"stages": stages(size)}),
        ("uuids", 422, 64, lambda size: {"device_uuids": ["GPU-0"] * size}),
        ("nesting", 400, 200, lambda size: {"future": nested(size)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_snapshot_at_a_limit_is_taken_and_one_past_it_is_not(daemon, limit, status, most, fields):
    assert daemon.post(snapshot(limit, 1, **fields(most)))[0] == 200
    answered, problem = daemon.post(snapshot(limit, 1, **fields(most + 1)))
    assert (answered, problem["limit"], str(most) in problem["detail"]) == (status, limit, True)
    assert daemon.scrape()("refusals_total", limit=limit) == 1


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_bodys_limit_holds_however_it_is_sent(serve, is_chunked):
    daemon = serve()
    for size, status in ((65_536, 200), (65_537, 413), (5_000_000, 413)):
        body = json.dumps(snapshot("job", 1)).ljust(size).encode()
        sent = iter([body]) if is_chunked else body
        headers = {"Content-Type": "application/json"}
        assert request(daemon.address, "/api/v1/snapshots", sent, headers)[0] == status
    assert daemon.scrape()("refusals_total", limit="body") == 2


@pytest.mark.parametrize(
    ("limit", "status", "data"),
    [
        ("headers", 431, POST + b"X: " + b"x" * 17_000),
        ("headers", 431, POST + b"X: x\r\n" * 100 + b"Content-Length: 2\r\n\r\n{}"),
        ("headers", 431, POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"x" * 17_000),
        ("pipelined", 429, b"GET /healthz HTTP/1.1\r\n\r\n" * 100),
    ],
    ids=["long headers", "many headers", "long trailers", "pipelined"],
)
def test_a_request_that_would_take_much_memory_is_refused(serve, limit, status, data):
    daemon = serve()
    known = Known(daemon.address)
    with connect(daemon.address, data) as connection:
        answered, problem = reply_on(connection)
    assert (answered, problem["limit"], known.goes_on()) == (status, limit, {limit: 1})


def test_snapshots_that_are_pipelined_or_trickled_are_answered_in_order(daemon):
    bodies = [json.dumps(snapshot("piped", n, client_id="piped")).encode() for n in (1, 2, 3)]
    first, second, third = (POST + b"Content-Length: %d\r\n\r\n%b" % (len(b), b) for b in bodies)
    with connect(daemon.address) as connection:
        for byte in first:
            connection.sendall(bytes([byte]))
        connection.sendall(second + b"GET /healthz HTTP/1.1\r\n\r\n" + third)
        received = bytearray()
        wait_for(lambda: received.extend(connection.recv(1 << 16)) or b'"step":4' in received)
    marks = [received.index(mark) for mark in (b'"step":2', b'"step":3', b'"service"', b'"step":4')]
    assert marks == sorted(marks)


@pytest.mark.parametrize("limit", ["runs", "ranks"])
def test_new_runs_or_ranks_past_the_limit_are_refused(serve, limit):
    daemon = serve(f"--max-{limit}", 3)
    known = Known(daemon.address)
    replies = [daemon.post(snapshot(f"new-{number}", 1)) for number in range(5)]
    assert [status for status, _ in replies] == [200, 200, 429, 429, 429]
    assert f"limit of 3 {limit}: raise --max-{limit}" in replies[-1][1]["detail"]
    assert known.goes_on() == {limit: 3}
    assert daemon.scrape()("snapshots_total", result="refused") == 3

    env = {**daemon.env, "PERFD_STRICT": 0}
    (line,) = run_python("import perfd; perfd.client.report(1, 5)", env).stderr.splitlines()
    assert f"--max-{limit}" in line


def test_idle_connections_cannot_keep_a_trainer_out(serve):
    daemon = serve("--max-connections", 5)
    known = Known(daemon.address)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(daemon.address)) for _ in range(50)]
        status, problem = reply_on(idle[13])
        assert (status, "limit of 5 connections" in problem["detail"]) == (429, True)
        assert daemon.post(snapshot("new", 1))[0] == 200
        assert known.goes_on() == {"connections": 15}


def test_trainers_that_take_every_connection_leave_room_for_a_scrape(serve):
    daemon = serve("--max-connections", 1)
    known = Known(daemon.address)
    status, problem = daemon.post(snapshot("new", 1))
    assert (status, problem["limit"]) == (429, "connections")
    assert daemon.scrape()("refusals_total", limit="connections") == 1
    assert known.goes_on() == {"connections": 1}


def test_a_body_that_is_announced_as_too_large_is_not_asked_for(daemon):
    head = POST + b"Content-Length: 100000000\r\nExpect: 100-continue\r\n\r\n"
    with connect(daemon.address, head) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_unfinished_requests_are_held_to_a_cap_on_memory(serve):
    daemon = serve()
    known, large = Known(daemon.address), b"GET /healthz HTTP/1.1\r\nContent-Length: 999999\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(daemon.address, large + b"x" * 400_000))
        assert wait_for(known.goes_on).keys() == {"buffers"}


def test_slow_senders_and_readers_are_cut_off():
    ahead = [0]
    daemon = Daemon(
        Settings(listen=Address("127.0.0.1", 0)),
        lambda: time.monotonic() + ahead[0],
        lambda: ("driver", ()),
    )
    daemon.start()
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.stop)
        known = Known(str(daemon.address))
        starts = (b"", b"\r\n", b"POST /api", POST + b"Content-Length: 9\r\n\r\n{")
        silent, blank, *slow = (stack.enter_context(connect(daemon.address, s)) for s in starts)
        assert known.goes_on() == {}
        ahead[0] += 11
        assert [reply_on(each)[0] for each in slow] == [408, 408]
        assert silent.recv(1) == blank.recv(1) == b""
        assert known.goes_on() == {"slow_sender": 2}

        long_names = [{**stage, "name": "模" * 250 + stage["name"]} for stage in stages(16)]
        for rank in range(250):  # for a reply that the kernel's buffers do not hold
            post(str(daemon.address), snapshot("large", 1, rank=rank, world=250, stages=long_names))
        deaf = connect(daemon.address, b"GET /api/v1/runs?sources=true HTTP/1.1\r\n\r\n")
        assert stack.enter_context(deaf).recv(4) == b"HTTP"
        assert known.goes_on() == {"slow_sender": 2}
        ahead[0] += 61
        wait_for(lambda: known.goes_on() == {"slow_sender": 2, "slow_reader": 1})


def test_without_rank_metrics_the_run_is_whole_and_the_api_keeps_its_ranks(serve):
    daemon = serve("--no-rank-metrics")
    daemon.post(snapshot("job", 10, stages=stages(1)))
    series = daemon.scrape()
    assert series.names("rank_") | series.names("stage_") == set()
    assert series("run_mfu_ratio") == pytest.approx(0.4)
    assert len(daemon.runs()["job"]["ranks"]) == 1


def test_a_large_runs_scrape_is_current(serve):
    daemon, counted = serve(), []
    for steps in (1, 2):
        for rank in range(600):
            daemon.post(snapshot("job", steps, rank=rank, world=600, client_id=str(rank)))
        series = daemon.scrape()
        assert {sample.value for sample in series.find("rank_step")} == {steps + 1}
        counted.append(series("local_tokens_total"))
    assert counted[1] - counted[0] == 600 * 4096
    assert series("run_trained_tokens") == 600 * 3 * 4096
    assert (series("run_coverage_ratio"), series("run_mfu_ratio")) == pytest.approx((1, 0.4))
