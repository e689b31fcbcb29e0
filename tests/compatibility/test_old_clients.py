"""What commit 81f5a2f sent and showed. Never edit the files beside this one.

snapshots-81f5a2f.jsonl has the requests of five real processes, each with its time of arrival.
runs-81f5a2f.jsonl has the views that the daemon of that commit made of them.
"""

import json
from pathlib import Path

import pytest
from pytest import approx

import perfd
from perfd.server.daemon import Daemon
from perfd.server.settings import Address, Settings
from tests.metrics.golden import golden_scrape
from tests.support.processes import request
from tests.support.series import Series
from tests.support.snapshots import flat

HERE = Path(__file__).parent


def read_lines(name):
    return [json.loads(line) for line in (HERE / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def replayed():
    """The replies of a real daemon whose clock follows the recording, and then its runs."""
    now, replies = [0.0], []
    daemon = Daemon(Settings(listen=Address("127.0.0.1", 0)), lambda: now[0], lambda: ("none", ()))
    daemon.start()
    try:
        address, headers = str(daemon.address), {"Content-Type": "application/json"}
        for line in read_lines("snapshots-81f5a2f.jsonl"):
            now[0] = line["at"]
            replies.append(request(address, "/api/v1/snapshots", line["body"], headers)[:2])
        runs = json.loads(request(address, "/api/v1/runs")[1])["runs"]
    finally:
        daemon.stop()
    return replies, {run["run"]: run for run in runs}


def test_every_snapshot_gets_the_reply_that_the_old_client_reads(replayed):
    assert len(replayed[0]) == 24
    for status, text in replayed[0]:
        reply = json.loads(text)
        assert (status, reply["result"], reply["figures"]["findings"]) == (200, "accepted", [])
        assert (reply["stall_after_seconds"], reply["start_limit_seconds"]) == (30, 1800)


def test_the_totals_are_those_that_the_trainers_reported(replayed):
    assert {name: (run["state"], run["trained_tokens"]) for name, run in replayed[1].items()} == {
        "marked": ("finished", 2 * 20 * 1000),  # two ranks, with every kind of timing call
        "bulk": ("exited", 2000 * 7),
        "resumed": ("failed", 5000 + 15 * 100),
        "job": ("finished", 14 * 500),  # running totals, whose first is only a baseline
    }


def test_every_field_is_as_the_old_daemon_gave_it(replayed):
    for old_run in read_lines("runs-81f5a2f.jsonl"):
        old, new = flat(old_run), flat(replayed[1][old_run["run"]])
        del old["/start_time_seconds"]  # it follows the wall clock
        assert {path: new[path] for path in old} == approx(old)


def test_the_golden_scrape_keeps_every_released_series():
    def series(text):
        return {(s.name, *sorted(s.labels.items())): s.value for s in Series(text).samples}

    released = (HERE / "scrape-81f5a2f.prom").read_text(encoding="utf-8")
    released = released.replace('version="0.1.0"', f'version="{perfd.__version__}"')
    # This series has gained one label.
    old = series(released.replace("perfd_run_info{", 'perfd_run_info{flops_source="reported",'))
    new = series(golden_scrape())
    assert {key: new.get(key) for key in old} == old
