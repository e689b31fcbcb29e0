"""The token for reads."""

import json
import stat

import pytest

from perfd.server.access import read_refusal, refusal
from perfd.server.settings import read_settings
from tests.support.processes import Served, request, wait_for
from tests.support.snapshots import crashed

READER, WRITER = ({"Authorization": f"Bearer {name}"} for name in ("s3cret-r", "s3cret-w"))


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    env = {"PERFD_READ_TOKEN": "s3cret-r", "PERFD_TOKEN": "s3cret-w"}
    daemon = Served(folder / "log", env=env)
    try:
        assert daemon.wait_until_listening().post(crashed("job", "attend"), **WRITER)[0] == 200
        yield daemon
    finally:
        daemon.kill()
    assert ("Traceback" in daemon.log, "s3cret" in daemon.log) == (False, False)


@pytest.mark.parametrize(
    ("flags", "authorization", "status"),
    [
        ({}, "", None),
        ({"token": "w"}, "", None),
        ({"read_token": "r"}, "Bearer r", None),
        ({"read_token": "r"}, "", 401),
        ({"read_token": "r"}, "Bearer ", 401),
        ({"read_token": "r"}, "Basic r", 401),
        ({"read_token": "r"}, "Bearer é", 401),
        ({"read_token": "r", "token": "w"}, "bearer w", None),
    ],
)
def test_who_may_read(flags, authorization, status):
    refused = read_refusal(read_settings(flags, {}), authorization)
    assert (refused and refused.status) == status


def test_it_keeps_its_quotes_is_never_shown_and_lets_no_stranger_write():
    settings = read_settings({}, {"PERFD_READ_TOKEN": '"s3cret"'})
    assert (settings.read_token, "s3cret" in repr(settings)) == ('"s3cret"', False)
    assert refusal(settings, "192.0.2.7", 'Bearer "s3cret"').status == 403


def test_every_route_with_data_needs_a_token_and_so_does_an_unknown_one(guarded):
    (record,) = guarded.get("/api/v1/records", READER)["current"]
    routes = guarded.get("/openapi.json")["paths"]
    paths = {path.format(record_id=record["id"]) for path in routes if "get" in routes[path]}
    paths -= {"/healthz", "/livez"}
    assert paths >= {"/metrics", "/api/v1/runs", "/api/v1/records"}
    for path in (*paths, "/a/later/route", "/healthz/../metrics", "//metrics", "/metrics/"):
        status, text, headers = request(guarded.address, path)
        assert (status, headers["WWW-Authenticate"]) == (401, "Bearer"), path
        assert "PERFD_READ_TOKEN" in json.loads(text)["detail"]
    for path in paths:
        assert [request(guarded.address, path, None, h)[0] for h in (READER, WRITER)] == [200, 200]
    assert "401" in routes["/metrics"]["get"]["responses"]


def test_health_checks_and_the_pages_files_stay_open(guarded):
    for path in ("/healthz", "/livez", "/", "/page.js", "/page.css"):
        assert request(guarded.address, path)[0] == 200, path
    assert request(guarded.address, "/healthz", method="HEAD")[0] == 200


def test_it_allows_no_write_and_no_evidence(guarded):
    assert guarded.post(crashed("other", "x"), **READER)[0] == 401
    for path in ("/api/v1/stacks", "/api/v1/endings"):
        assert request(guarded.address, path, "{}", READER)[0] == 401
    (record,) = guarded.get("/api/v1/records", READER)["current"]
    for path in ("/api/v1/runs?sources=true", f"/api/v1/records/{record['id']}"):
        shown = ["attend" in str(guarded.get(path, each)) for each in (READER, WRITER)]
        assert shown == [False, True], path


def test_alone_it_lets_local_trainers_write_and_makes_the_records_private(serve, tmp_path):
    daemon = serve("--read-token", "s3cret-r", "--records", tmp_path / "records")
    assert daemon.post(crashed("job", "attend"))[0] == 200
    assert request(daemon.address, "/api/v1/runs")[0] == 401
    assert request(daemon.address, "/api/v1/stacks", "{}")[0] == 401
    daemon.process.terminate()
    (path,) = wait_for(lambda: list((tmp_path / "records").glob("[!.]*.json")))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_writer_without_the_token_reads_only_the_runs_of_a_tag(serve, driver, guarded):
    daemon = serve(env={"PERFD_READ_TOKEN": "s3cret-r", **driver.env})
    assert daemon.post({**crashed("job", "attend"), "tag": "t"})[0] == 200
    assert daemon.get("/api/v1/runs", READER)["gpus"]
    own, other = (daemon.get(f"/api/v1/runs?tag={tag}") for tag in "tu")
    assert ([run["run"] for run in own["runs"]], own["gpus"], other["runs"]) == (["job"], [], [])
    for address, path, headers in (
        (daemon.address, "/api/v1/runs?tag=", {}),
        (daemon.address, "/api/v1/runs?tag=t&tag=", {}),
        (daemon.address, "/metrics?tag=t", {}),
        (daemon.address, "/api/v1/runs?tag=t", {"Origin": "http://example.org"}),
        (guarded.address, "/api/v1/runs?tag=t", {}),  # which takes no write without its token
    ):
        assert request(address, path, headers=headers)[0] == 401, path
