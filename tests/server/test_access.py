"""The write rule."""

import pytest

from perfd.server.access import refusal
from perfd.server.openapi import EXAMPLE
from perfd.server.settings import read_settings


@pytest.mark.parametrize(
    ("flags", "peer", "authorization", "status"),
    [
        ({}, "127.0.0.1", "", None),
        ({}, "::1", "", None),
        ({}, "::ffff:127.0.0.1", "", None),
        ({}, "192.0.2.7", "", 403),
        ({}, "192.0.2.7", "Bearer anything", 403),
        ({}, "fe80::1%eth0", "", 403),
        ({"allow_from": "192.0.2.0/24"}, "192.0.2.7", "", None),
        ({"allow_from": "192.0.2.0/24"}, "::ffff:192.0.2.7", "", None),
        ({"allow_from": "192.0.2.0/24"}, "198.51.100.7", "", 403),
        ({"allow_from": "192.0.2.7, 2001:db8::/32"}, "2001:db8::1", "", None),
        ({"token": "secret"}, "192.0.2.7", "Bearer secret", None),
        ({"token": "secret"}, "127.0.0.1", "", 401),
        ({"token": "secret"}, "127.0.0.1", "Bearer secre", 401),
        ({"token": "secret"}, "127.0.0.1", "Bearer sécret", 401),
        ({"token": "secret"}, "127.0.0.1", "Basic secret", 401),
        ({"token": "secret", "allow_from": "192.0.2.0/24"}, "192.0.2.7", "", 401),
    ],
)
def test_who_may_write(flags, peer, authorization, status):
    refused = refusal(read_settings(flags, {}), peer, authorization)
    assert (refused and refused.status) == status


def test_a_token_guards_writes_and_not_reads_and_is_never_shown(serve):
    daemon = serve(env={"PERFD_TOKEN": "hunter2"})
    status, problem = daemon.post(EXAMPLE, Authorization="Bearer wrong")
    assert (status, daemon.runs()) == (401, {})
    assert daemon.scrape()("snapshots_total", result="denied") == 1
    assert "PERFD_TOKEN" in daemon.get("/healthz")["write_problem"]
    assert daemon.post(EXAMPLE, Authorization="Bearer hunter2")[0] == 200
    assert "hunter2" not in daemon.log + str(problem) + daemon.scrape().text


def test_forwarding_headers_are_ignored(daemon):
    """uvicorn's default would take this loopback request to come from the address in them."""
    headers = {"X-Forwarded-For": "192.0.2.7", "Forwarded": "for=192.0.2.7"}
    assert daemon.post(EXAMPLE, **headers)[0] == 200
