"""Whatever is sent, generated from the OpenAPI description: no 500, and no harm to another run."""

import json
import math
from urllib.parse import quote

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from perfd.protocol import MAX_SECONDS, PHASES
from perfd.server.connections import MAX_HEADER_BYTES
from tests.support.processes import request, require, run
from tests.support.snapshots import ODD_NAMES, post, snapshot

NAMES = st.sampled_from([*ODD_NAMES, "a\nb", "back\\slash", "\x00", '"} 1\nx{y="', " ", "\r"])
WILD = st.sampled_from([math.nan, math.inf, 1e308, -1, 10**400, "\ud800", None, True, [], {}, "1"])


def valid(schema, schemas):
    """Values that the description allows, with a liking for its extremes."""
    schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    if "anyOf" in schema:
        bounds = {key: schema[key] for key in ("minimum", "maximum") if key in schema}
        return st.one_of([valid(bounds | each, schemas) for each in schema["anyOf"]])
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if schema["type"] == "object" and "properties" not in schema:
        names = NAMES | st.sampled_from(PHASES)
        return st.dictionaries(names, valid(schema["additionalProperties"], schemas), max_size=6)
    if "prefixItems" in schema:
        return st.tuples(*(valid(each, schemas) for each in schema["prefixItems"]))
    if schema["type"] == "object":
        fields = {name: valid(each, schemas) for name, each in schema["properties"].items()}
        required = {name: fields.pop(name) for name in schema.get("required", ())}
        return st.fixed_dictionaries(required, optional=fields)
    if schema["type"] == "array":
        return st.lists(valid(schema["items"], schemas), max_size=3)
    if schema["type"] in ("number", "integer"):
        low, high = schema.get("minimum", 1e-300), schema.get("maximum", MAX_SECONDS)
        if schema["type"] == "integer":
            return st.sampled_from([int(low), int(low) + 1, int(high)])
        return st.sampled_from([low, low + 5e-324, low + 0.02, 1, 40, high]) | st.floats(low, high)
    return {"string": NAMES, "boolean": st.booleans(), "null": st.none()}[schema["type"]]


def test_no_snapshot_breaks_a_scrape_or_touches_another_run(serve):
    require("promtool")
    daemon = serve("--stall-after", 3600)
    schemas = daemon.get("/openapi.json")["components"]["schemas"]
    fields = {
        name: valid(each, schemas) for name, each in schemas["Snapshot"]["properties"].items()
    }
    change = st.sampled_from(sorted(fields)).flatmap(
        lambda name: (
            st.tuples(st.just(name), st.one_of(*[fields[name]] * 3, st.just(0)))
            | st.tuples(st.just(name), WILD)
        )
    )
    post(daemon.address, snapshot("bystander", 10))
    statuses, numbers = [], iter(range(10**6))

    def bystander():
        samples = daemon.scrape().samples
        mine = (s for s in samples if s.labels.get("run") == "bystander" and "age" not in s.name)
        return [(sample.name, sample.labels, sample.value) for sample in mine]

    before = bystander()

    @settings(max_examples=250)
    @given(NAMES, st.lists(st.lists(change, max_size=3), min_size=2, max_size=8), st.booleans())
    def send(name, script, stay):
        number, changes = next(numbers), {}
        for steps, some in enumerate(script, 1):
            changes = (changes if stay else {}) | dict(some)
            rank = steps % 2
            body = snapshot(f"{name}{number}", 3 * steps, rank=rank, world=2, tag=str(number))
            body |= {"client_id": f"{number}-{rank}", **changes}
            statuses.append(daemon.post(body)[0])
            assert statuses[-1] in (200, 400, 422)
        daemon.get(f"/api/v1/runs?tag={number}&history=true&sources=true&worst=1")

    send()
    assert statuses.count(200) > len(statuses) / 4
    assert bystander() == before
    text = request(daemon.address, "/metrics")[1]
    checked = run(["promtool", "check", "metrics"], input=text)
    assert (checked.returncode, checked.stderr) == (0, "")
    series = [line.rpartition(" ")[0] for line in text.split("\n") if not line.startswith("#")]
    assert len(series) == len(set(series))
    assert json.dumps(daemon.runs(), allow_nan=False)


def test_no_method_path_or_query_gives_a_500(daemon):
    paths = [*daemon.get("/openapi.json")["paths"], "/", "/page.js", "/%2e%2e/", "/%ff"]
    names = st.sampled_from(["tag", "ranks", "worst", "history", "sources", "other"])
    values = st.binary(max_size=6).map(quote) | st.sampled_from(["true", "-1", "9" * 5000, "1e3"])
    headers = st.dictionaries(
        st.sampled_from(["Authorization", "Content-Type", "Origin", "Accept", "Upgrade", "Range"]),
        st.text(st.characters(min_codepoint=32, max_codepoint=255, exclude_characters="\x7f")),
    )
    methods = st.sampled_from(["GET", "POST", "PUT", "HEAD", "OPTIONS", "DELETE"])

    @settings(max_examples=300)
    @given(methods, st.sampled_from(paths), st.dictionaries(names, values), headers, st.binary())
    def ask(method, path, query, headers, body):
        path += "?" * bool(query) + "&".join(f"{name}={value}" for name, value in query.items())
        assume(len(path) < MAX_HEADER_BYTES * 3 // 4)  # or it may be cut off while it is sent
        assert request(daemon.address, path, body, headers, method)[0] < 500

    ask()
