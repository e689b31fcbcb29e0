"""Faults that are planted in real two-rank runs, against the script's own clock.

Each share must be within 3 points. `pytest -s` prints the shares.
"""

import json
from statistics import fmean
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.loops.scripts.faults import FLOPS, FORWARD_SECONDS
from tests.support.processes import PERFD, ROOT, Served, free_port, run, torchrun

# Each run, and its one finding: the kind, the rank and the cause.
RUNS = {
    "healthy": None,
    "healthy_fsdp": None,
    "slow_optimizer": ("bottleneck", None, "optimizer"),
    "gc": ("slow_host", 1, "gc"),
    "large_all_reduce": ("bottleneck", None, "communication"),
    "own_all_reduce": ("bottleneck", None, "communication"),
    "slow_backward": ("slow_device", 1, "backward"),
    "slow_fsdp": ("slow_device", 1, None),
    "uneven": ("bottleneck", None, "waiting"),
    "recompile": ("bottleneck", None, "compile"),
    "tiny_batch": ("bottleneck", None, "kernels"),
    "gc trainer": ("slow_host", 1, "gc"),
}
PEAK_TFLOPS = 2 * FLOPS / (3 * FORWARD_SECONDS) / 1e12  # healthy passes reach half of the peak


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    daemon = Served(folder / "daemon.log", "--window", "10").wait_until_listening()
    env = {**daemon.env, "PERFD_INTERVAL": 0.3, "PERFD_STRICT": 1, "PYTHONPATH": ROOT}
    jobs = [
        (name, free_port(), f"faults {name}", {"PERFD_PEAK_TFLOPS": str(peak_of(name))})
        for name in RUNS
    ]
    try:
        command = torchrun("-m", "tests.loops.launch", folder, json.dumps(jobs))
        result = run([*PERFD, "run", "--", *command], env, timeout=400, cwd=ROOT)
        assert result.returncode == 0, result.stderr[-6000:]
        views = daemon.runs()
    finally:
        daemon.kill()

    def steps(name):
        return [json.loads((folder / name / f"rank{n}.json").read_text()) for n in (0, 1)]

    return SimpleNamespace(views=views, steps=steps, summary=result.stderr)


def peak_of(name):
    return PEAK_TFLOPS / 2 if "fsdp" in name else PEAK_TFLOPS


def share(steps, seconds_in):
    """A share of the time after step 1. `seconds_in` takes the ranks' figures of one step."""
    seconds = steps[0][-1]["ended_at"] - steps[0][0]["ended_at"]
    return sum(seconds_in(*ranks) for ranks in list(zip(*steps, strict=True))[1:]) / seconds


def mean_of(name):
    return lambda *ranks: fmean(rank.get(name, 0) for rank in ranks)


def waiting_for(name):
    """One of two ranks waits for the difference."""
    return lambda one, other: abs(one.get(name, 0) - other.get(name, 0)) / 2


def transfer(*ranks):
    return min(rank["communication"] for rank in ranks)


@pytest.mark.parametrize("name", RUNS)
def test_a_fault_gives_one_finding_and_a_healthy_run_accuses_no_rank(runs, name):
    view = runs.views[name]
    found = [(each["kind"], each["rank"], each["cause"]) for each in view["findings"]]
    if "fsdp" in name:  # whether gloo is a bottleneck for FSDP depends on the machine
        found = [each for each in found if each[:2] != ("bottleneck", None)]
    assert found == [RUNS[name]] * bool(RUNS[name]), view["findings"]
    assert view["compared_ranks"] == 2
    assert sum(view["phase_ratio"].values()) == approx(1)
    assert sum(view["unused_ratio"].values()) == approx(view["peak_share_ratio"]["unused"])


@pytest.mark.parametrize(
    ("name", "cause", "seconds_in"),
    [
        ("slow_optimizer", "optimizer", mean_of("optimizer")),
        ("gc", "gc", mean_of("gc")),
        ("gc", "waiting", waiting_for("gc")),
        ("gc trainer", "gc", mean_of("gc")),
        ("gc trainer", "waiting", waiting_for("gc")),
        ("large_all_reduce", "communication", transfer),
        ("own_all_reduce", "communication", transfer),
        ("slow_backward", "waiting", waiting_for("passes")),
        ("slow_fsdp", "waiting", waiting_for("passes")),
        ("uneven", "waiting", waiting_for("communication")),
        ("recompile", "compile", mean_of("compile")),
    ],
)
def test_the_share_of_a_cause_is_within_three_points(runs, name, cause, seconds_in):
    expected, found = share(runs.steps(name), seconds_in), runs.views[name]["unused_ratio"][cause]
    print(f"{name}: {cause} is {found:.1%} by perfd, and {expected:.1%} by the script's clock")
    assert expected > 0.1
    assert found == approx(expected, abs=0.03)


def test_the_advice_fits_the_fault(runs):
    advice = {
        "slow_optimizer": "fused",
        "gc": "gc.freeze()",
        "large_all_reduce": "accumulation",
        "uneven": "Bucket them by length",
        "recompile": "TORCH_LOGS=recompiles",
        "tiny_batch": "larger batch",
    }
    for name, words in advice.items():
        assert words in runs.views[name]["findings"][0]["message"]


def test_the_summary_puts_the_largest_loss_first(runs):
    lines = runs.summary.partition("perfd: slow_optimizer exited")[2].splitlines()
    assert next(line for line in lines if "loss" in line).split()[:2] == ["loss", "optimizer,"]
