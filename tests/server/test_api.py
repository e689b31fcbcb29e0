import copy
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import perfd
from perfd.server.openapi import EXAMPLE
from tests.support.processes import request


@pytest.fixture
def snapshot(request):
    return {**copy.deepcopy(EXAMPLE), "run": request.node.name, "client_id": request.node.name}


def changed(snapshot, path, value):
    snapshot = inner = copy.deepcopy(snapshot)
    *parents, last = path.split(".")
    for key in parents:
        inner = inner[key]
    inner[last] = value
    return snapshot


def books(daemon):
    """All that the daemon holds, but for what moves with the clock."""
    return daemon.get("/api/v1/runs?ranks=false")["runs"]


def test_a_trainer_written_from_the_openapi_description_gets_its_mfu(serve):
    daemon = serve()
    document = daemon.get("/openapi.json")

    def check(body, content):
        schema = content["content"]["application/json"]["schema"]
        jsonschema.validate(body, {**schema, "components": document["components"]})

    post = document["paths"]["/api/v1/snapshots"]["post"]
    first = post["requestBody"]["content"]["application/json"]["example"]
    check(first, post["requestBody"])
    assert daemon.post(first)[0] == 200

    step = {"tokens": 4096, "flops": 0.4 * 989.4e12 * 0.5, "seconds": 0.5, "steps": 1}
    second = {**first, "sequence": 4, "age_seconds": 6.5, "step": 12}
    for part in ("total", "timed"):
        second[part] = {key: value + step[key] for key, value in first[part].items()}
    status, receipt = daemon.post(second)
    check(receipt, post["responses"][str(status)])
    figures = receipt["figures"]
    assert (figures["mfu_ratio"], figures["tokens_per_second"]) == (approx(0.4), approx(8192))
    assert (figures["step_seconds"], figures["trained_tokens"]) == (0.5, 12 * 4096)

    status, problem = daemon.post({})
    check(problem, post["responses"][str(status)])
    for path in ("/api/v1/runs", "/healthz"):
        check(daemon.get(path), document["paths"][path]["get"]["responses"]["200"])
    fields = document["components"]["schemas"]["Snapshot"]["properties"]
    assert all(field.get("description") for field in fields.values())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("run", ""),
        ("run", None),
        ("run", "renamed"),
        ("host", "h" * 257),
        ("sequence", "4"),
        ("sequence", -1),
        ("rank", 1),
        ("rank", True),
        ("world_size", 0),
        ("local_world_size", 2),
        ("status", "done"),
        ("precision", "int8"),
        ("peak_tflops", 0),
        ("age_seconds", float("inf")),
        ("seconds_since_report", None),
        ("device_uuids", "GPU-0"),
        ("total", []),
        ("total.tokens", float("nan")),
        ("total.tokens", 45_055),  # one fewer than before
        ("total.flops", 1e308),
        ("timed", None),
        ("timed.tokens", 10**6),
        ("timed.seconds", 60),
        ("timed.flops_seconds", 5.5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_snapshot_is_refused_by_field_and_changes_nothing(
    daemon, snapshot, field, value
):
    daemon.post(snapshot)
    before, following = books(daemon), {**snapshot, "sequence": 4, "step": 12}
    status, problem = daemon.post(changed(following, field, value))
    assert (status, problem["field"]) == (422, field)
    assert problem["detail"].startswith(f"{field}: ")
    assert books(daemon) == before
    assert daemon.post(following)[1]["result"] == "accepted"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        pytest.param(b"", 400, id="empty"),
        pytest.param(b'{"run": "cut', 400, id="cut off"),
        pytest.param(b"[]", 400, id="a list"),
        pytest.param(b'{"run": "\xff"}', 400, id="not UTF-8"),
        pytest.param(b'{"run": "\\ud800"}', 400, id="a lone surrogate"),
        pytest.param(b"[" * 50_000, 400, id="deep"),
        pytest.param(b" " * 70_000, 413, id="large"),
    ],
)
def test_a_body_that_is_no_snapshot_is_refused_and_counted(daemon, body, status):
    before = daemon.scrape()("snapshots_total", result="invalid")
    assert daemon.post(body)[0] == status
    assert daemon.scrape()("snapshots_total", result="invalid") == before + 1


def test_a_type_that_any_web_page_may_send_is_refused(daemon, snapshot):
    assert daemon.post(snapshot, **{"Content-Type": "text/plain"})[0] == 415
    assert daemon.post(snapshot, **{"Content-Type": "Application/JSON; charset=utf-8"})[0] == 200


def test_a_sender_that_hangs_up_half_way_harms_nobody(daemon):
    before = daemon.scrape()("snapshots_total", result="invalid")
    with daemon.half_sent_snapshot():
        assert daemon.get("/healthz")["status"] == "ok"
    daemon.scrape_when(lambda series: series("snapshots_total", result="invalid") == before + 1)


def test_a_newer_clients_fields_are_ignored(daemon, snapshot):
    newer = changed({**snapshot, "future": {"a": [1]}}, "total.joules", 5)
    assert daemon.post(newer)[1]["result"] == "accepted"


def test_a_repeated_snapshot_is_stale(daemon, snapshot):
    assert [daemon.post(snapshot)[1]["result"] for _ in range(2)] == ["accepted", "stale"]


def test_totals_beyond_64_bits_arrive_whole(daemon, snapshot):
    figures = daemon.post(changed(snapshot, "total.flops", 2 * 10**19))[1]["figures"]
    assert figures["trained_flops"] == 2e19


def test_health_and_the_index_answer(daemon):
    health = daemon.get("/healthz")
    assert (health["status"], health["version"]) == ("ok", perfd.__version__)
    assert request(daemon.address, "/healthz", method="HEAD")[:2] == (200, "")
    assert "/metrics" in request(daemon.address, "/")[1]
    content_type = request(daemon.address, "/metrics")[2]["Content-Type"]
    assert content_type.startswith("text/plain; version=0.0.4")


def test_no_value_in_any_field_breaks_the_daemon(serve):
    daemon, numbers = serve(), iter(range(10**6))
    fields = daemon.get("/openapi.json")["components"]["schemas"]
    paths = list(fields["Snapshot"]["properties"])
    paths += [f"total.{name}" for name in fields["Work"]["properties"]]
    paths += [f"timed.{name}" for name in fields["TimedWork"]["properties"]]
    extremes = st.sampled_from([0, 1, 2, 5e-324, 1e-9, 1e10, 1e40, 10**7, 2**53, None])
    values = extremes | st.floats() | st.text(max_size=5) | st.booleans()

    @settings(max_examples=200)
    @given(st.dictionaries(st.sampled_from(paths), values, min_size=1, max_size=3))
    def post(changes):
        name = str(next(numbers))
        first = second = {**EXAMPLE, "run": name, "client_id": name, "tag": name}
        for path in sorted(changes, reverse=True):  # a part before its whole
            second = changed(second, path, changes[path])
        daemon.post(first)
        assert daemon.post({**second, "sequence": 4})[0] in (200, 422)
        assert daemon.post({**second, "client_id": f"{name}b"})[0] in (200, 422)

    post()
    assert all(abs(sample.value) < float("inf") for sample in daemon.scrape().samples)
    assert json.dumps(daemon.runs(), allow_nan=False)


def test_the_description_has_no_internal_type_and_no_broken_reference(daemon):
    document = daemon.get("/openapi.json")
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == set(schemas)
    assert not {"ProcessExport", "DevicePeakExport", "WorkInterval", "StepSummary"} & set(schemas)
    assert "slow_device" in schemas["Finding"]["properties"]["kind"]["enum"]
