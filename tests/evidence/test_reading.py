"""Who may read evidence, how much memory it takes, and that it stays text."""

import json
import random
import re
import socket
import tracemalloc
from dataclasses import asdict

import pytest
from pydantic_core import from_json

from perfd._evidence import Frame, Stack
from perfd.server.access import EvidenceRule, refusal
from perfd.server.settings import read_settings
from tests.evidence.examples import group
from tests.support.processes import PERFD, request, run, wait_for
from tests.support.snapshots import ODD_NAMES, crashed, post, snapshot

SECRET = "secret_name"
JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("flags", "peer", "host", "authorization", "status"),
    [
        ({}, "127.0.0.1", "127.0.0.1:9473", "", None),
        ({}, "127.0.0.1", "LocalHost.:8000", "", None),  # through an SSH tunnel
        ({}, "::1", "[::1]:9473", "", None),
        ({}, "127.0.0.1", socket.gethostname(), "", None),
        ({}, "127.0.0.1", "rebound.example:9473", "", 403),
        ({}, "127.0.0.1", "localhost.rebound.example", "", 403),
        ({}, "127.0.0.1", "[", "", 403),
        ({}, "127.0.0.1", "", "", 403),
        ({}, "192.0.2.7", "192.0.2.1", "", 403),
        ({"allow_from": "192.0.2.0/24"}, "192.0.2.7", "192.0.2.1:9473", "", None),
        ({"allow_from": "192.0.2.0/24"}, "192.0.2.7", "192.0.2.2:9473", "", 403),
        ({"allow_from": "192.0.2.0/24"}, "192.0.2.7", "rebound.example", "", 403),
        ({"token": "s"}, "192.0.2.7", "any.example", "Bearer s", None),
        ({"token": "s"}, "127.0.0.1", "127.0.0.1", "", 401),
    ],
)
def test_who_may_read(flags, peer, host, authorization, status):
    settings = read_settings(flags, {})
    refused = EvidenceRule(settings).refusal(
        refusal(settings, peer, authorization), host, "192.0.2.1"
    )
    assert (refused and refused.status) == status


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        ("", {"Host": "rebound.example"}, 403),
        ("", {"Origin": "http://page.example"}, 403),
        ("hunter2", {}, 401),
    ],
)
def test_a_refused_reader_gets_the_rank_and_the_reason_and_no_evidence(
    serve, token, headers, status
):
    daemon = serve("--expire-after", 3, env={"PERFD_TOKEN": token})
    allowed, path = {"Authorization": f"Bearer {token}"}, "/api/v1/runs?sources=true&history=true"
    assert daemon.post(crashed("job", SECRET), **allowed)[0] == 200
    seen, shown = daemon.get(path, headers), daemon.get(path, allowed)
    assert SECRET in shown["runs"][0]["findings"][0]["message"]
    assert SECRET not in json.dumps(seen) + daemon.scrape().text
    assert [each["evidence"] for each in seen["sources"]["job"]] == [None]
    (view,) = seen["runs"]
    assert view["findings"][0]["message"] == "Rank 0 (node0) failed after step 11."
    assert (view["evidence"], view["absent_codes"]["evidence"]) == (None, "not_allowed")
    assert request(daemon.address, "/api/v1/stacks", "{}", JSON | headers)[0] == status
    assert SECRET not in json.dumps(daemon.post(crashed("other", SECRET), **headers))

    wait_for(lambda: "job" in daemon.get(path, allowed)["expired_evidence"], every=0.2)
    assert daemon.get(path, headers)["expired_evidence"] == {}
    text = run([*PERFD, "stacks", daemon.url, "--run", "job"], {"PERFD_TOKEN": token}).stdout
    assert re.match(rf"job: expired on {daemon.url}\..*\n.*Rank 0 .*{SECRET}", text)


def test_perfd_top_sends_the_token_or_says_that_it_lacks_it(serve):
    daemon = serve("--token", "hunter2")
    daemon.post(crashed("job", SECRET), Authorization="Bearer hunter2")
    without, given = (
        " ".join(run([*PERFD, "top", daemon.url], {"PERFD_TOKEN": token}).stdout.split())
        for token in ("", "hunter2")
    )
    assert (SECRET in without, "Set PERFD_TOKEN" in without) == (False, True)
    assert (SECRET in given, "Set PERFD_TOKEN" in given) == (True, False)


@pytest.mark.parametrize("command", ["stacks", "top"])
def test_frames_and_messages_stay_text_in_a_terminal(serve, command):
    daemon = serve()
    for number, name in enumerate(ODD_NAMES):
        post(daemon.address, crashed(f"job{number}", name))
    text = run([*PERFD, command, daemon.url], {"COLUMNS": 400, "PYTHONUTF8": 1}).stdout
    assert not re.search("[\x1b\x07\u202e]", text)
    assert [shown for shown in ODD_NAMES.values() if f"{shown}:7 in {shown}" not in text] == []


def test_frames_and_messages_stay_text_in_the_summary_and_the_log():
    code = r"""if 1:
        import time, perfd
        def train():
            perfd.client.report(1, 5)
            time.sleep(4)
            raise ValueError("\x1b[31mred\u202e")
        train.__code__ = train.__code__.replace(co_name="\x1b]0;title\x07\nperfd: forged")
        import sys; sys.excepthook = lambda *_: None
        train()
    """
    flags = ["--listen", "127.0.0.1:0", "--start-limit", "1", "--stall-after", "1"]
    text = run([*PERFD, "run", *flags, "--", PERFD[0], "-c", code], {"PERFD_INTERVAL": 0.2}).stderr
    assert "is stalled" in text
    assert r"ValueError: \x1b[31mred\u202e" in text
    assert not re.search("[\x1b\x07\u202e]|^perfd: forged", text, re.MULTILINE)


def test_more_frames_than_a_client_sends_are_refused(serve):
    frames = [{"file": "a.py", "line": 1, "function": "f"}] * 65
    status, problem = serve().post(snapshot("job", 1, stacks={"threads": [{"frames": frames}]}))
    assert (status, problem["limit"]) == (422, "evidence")


def test_a_stalled_rank_takes_under_its_share_of_50_mib_for_4096(sim):
    """No two stacks are alike, and their names are random, so nothing can be shared or packed."""
    ranks, rng = 128, random.Random(0)

    def stack():
        names = [rng.randbytes(30).hex() for _ in range(64)]
        frames = tuple(Frame(file=name[:40], line=1, function=name[40:]) for name in names)
        return asdict(Stack(frames=frames))

    groups = [asdict(group(26, "all_reduce", name=f"nccl:{n}")) for n in range(16)]
    bodies = [snapshot("job", 10, rank=n, world=ranks, gives_stacks=True) for n in range(ranks)]

    def send(sequence, stacks):
        for body in bodies:
            later = {"sequence": sequence, "seconds_since_report": 60, "age_seconds": 71}
            sim.deliver(json.dumps(body | later | stacks()).encode())
        return tracemalloc.get_traced_memory()[0]

    send(11, dict)
    tracemalloc.start()
    try:
        for _ in range(300):  # pydantic keeps a fixed number of the strings that it has read
            from_json(json.dumps(stack()))
        before = send(12, dict)
        after = send(13, lambda: {"stacks": {"threads": [stack(), stack()], "collectives": groups}})
    finally:
        tracemalloc.stop()
    assert 2000 < (after - before) / ranks < 50 * 2**20 / 4096
