"""state_dict() and load_state_dict(), through real checkpoints and damaged ones."""

import io
import json
import textwrap
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfd.client._recording.checkpoint import StateError, parse_state
from perfd.client._transport import encode
from perfd.server.intake import parse_snapshot
from tests.support.processes import run_python
from tests.support.simulation import Simulation

# Never edit it: users' checkpoints hold this format.
VERSION_1 = json.loads(Path(__file__).with_name("state-1.json").read_text())


@pytest.fixture
def train(daemon, request):
    def run(code, **env):
        env = {**daemon.env, "PERFD_RUN": request.node.name, "PERFD_STRICT": 0, **env}
        prelude = f"import json, perfd\nfrom perfd.client import *\nstate = {VERSION_1!r}\n"
        result = run_python(prelude + textwrap.dedent(code), {"PERFD_PEAK_TFLOPS": 1, **env})
        run.stdout, run.warnings = result.stdout, result.stderr.splitlines()
        return daemon.runs().get(request.node.name)

    return run


def test_version_1_opens_whole():
    assert parse_state(VERSION_1).as_dict() == VERSION_1


def test_a_state_survives_json_torchs_safe_loader_and_arrays(client):
    client.report(2, 10, 10**20)
    state = client.state_dict()
    assert state.keys() == VERSION_1.keys()
    torch.save({"perfd": state}, file := io.BytesIO())
    file.seek(0)
    arrays = {k: v if k == "seconds" else numpy.asarray(v) for k, v in state.items()}
    for copy in (
        json.loads(json.dumps(state)),
        torch.load(file, weights_only=True)["perfd"],
        arrays,
    ):
        assert parse_state(copy) == parse_state(state)
    assert (state["step"], state["tokens"], state["estimated"]) == (2, 20, 0)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("{**state, 'version': 2}", "has version 2, and this perfd reads up to 1"),
        ("{**state, 'tokens': float('nan')}", "'tokens' is not a number"),
        ("{**state, 'seconds': {}}", "it has no 'step'"),
        ("{**state, 'counted': 0}", "saved by a rank whose reports were ignored"),
        ("json.dumps(state)", "is a str"),
    ],
)
def test_a_damaged_or_newer_state_warns_once_and_training_goes_on(train, state, cause):
    view = train(f"load_state_dict({state}); load_state_dict({state}); report(1, 5); report(2, 5)")
    (warning,) = train.warnings
    assert cause in warning
    assert (view["trained_tokens"], view["goodput_ratio"], view["restarts"]) == (10, None, 1)
    assert view["trained_estimated"]


def test_no_state_is_a_fresh_start_that_counts_from_the_start_of_the_process(train):
    view = train("""
        import time
        time.sleep(0.3)
        load_state_dict(None); report(1, 5); report(2, 5)
    """)
    assert (train.warnings, view["restarts"], view["trained_estimated"]) == ([], 0, False)
    assert 0.3 < view["lifetime_seconds"]["startup"] < 60


def test_a_state_that_is_loaded_before_init_is_kept(train):
    view = train("load_state_dict(state); init(); report(3801, 5)")
    assert (view["trained_tokens"], view["restarts"]) == (2 * VERSION_1["tokens"] + 5, 2)


def test_a_launchers_restart_without_a_state_has_no_goodput(train):
    view = train("report(1, 5); report(2, 5)", TORCHELASTIC_RESTART_COUNT=3)
    assert (view["restarts"], view["goodput_ratio"]) == (3, None)


def test_a_disabled_client_says_that_its_state_counts_nothing(train):
    train("load_state_dict(7); report(1, 5); print(state_dict()['counted'])", PERFD_DISABLED=1)
    assert (train.stdout, train.warnings) == ("0\n", [])


def test_progress_is_heard_without_init_but_not_from_a_pools_workers(train):
    view = train("""
        import multiprocessing
        progress("pack", 3, 4)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.starmap(progress, [("map", 1), ("map", 2)])
    """)
    (rank,) = view["ranks"]
    assert [(stage["name"], stage["progress_ratio"]) for stage in rank["stages"]] == [
        ("pack", 0.75)
    ]
    (warning,) = train.warnings
    assert "progress() is ignored in a worker process" in warning


extremes = st.sampled_from([None, 0, 1, -1, 4e8, 4.9e9, 9e31, 1e40, 2**53, 10**7, "1", [], True])


@given(st.dictionaries(st.sampled_from(list(VERSION_1)), extremes | st.floats(), max_size=3))
def test_whatever_is_loaded_the_daemon_takes_the_snapshots(changes):
    sim = Simulation()
    rank = sim.rank()
    try:
        rank.recorder.load(parse_state({**VERSION_1, **changes}))
    except StateError:
        return
    sim.train([rank], 2)
    assert parse_snapshot(encode(rank.recorder.snapshot())).resumed.tokens >= 2000
    assert 0 <= sim.view().goodput_ratio <= 1
