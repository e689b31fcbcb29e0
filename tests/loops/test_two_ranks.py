"""Scripts that know nothing of perfd, on two ranks under `perfd run`, against torch's count."""

import importlib
import json
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.loops.reference import torchs_count
from tests.loops.scripts import gpt, split
from tests.loops.scripts.common import STEPS
from tests.support.processes import PERFD, ROOT, Served, free_port, run, torchrun

SCRIPTS = {
    "gpt": "gpt",
    "compiled": "gpt compile",
    "accelerate": "with_accelerate",
    "fsdp": "fsdp",
    "vit": "vit",
    "t5": "t5",
    "unet": "unet",
}
SHARED = {"PERFD_SHARED_BY": "2"}
OTHERS = {
    "resumed": ("with_accelerate resume", {}),
    "reporting": ("reporting", {}),
    **{way: (f"split {way}", {}) for way in split.WAYS},
    "two nodes": ("split 1f1b", {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}),
    "hand, told": ("split hand", SHARED),
    "context, told": ("split context", SHARED),
    "pipeline, told": ("split pipeline", SHARED),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    daemon = Served(folder / "daemon.log").wait_until_listening()
    env = {
        **daemon.env,
        "PERFD_PEAK_TFLOPS": 1,
        "PERFD_ATTENTION": "full",
        "PYTHONPATH": ROOT,
        "TORCHINDUCTOR_CACHE_DIR": folder / "cache",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
    }

    def launch(before, place, jobs):
        jobs = [(name, free_port(), *job) for name, job in jobs.items()]
        command = torchrun("-m", "tests.loops.launch", folder / place, json.dumps(jobs))
        result = run([*before, *command], env, timeout=300, cwd=ROOT)
        assert result.returncode == 0, result.stderr[-6000:]
        return result.stderr

    try:
        jobs = {name: (command, {}) for name, command in SCRIPTS.items()}
        logs = launch([*PERFD, "run", "--"], "perfd", jobs | OTHERS)
        views, series = daemon.runs(), daemon.scrape()
        launch([], "plain", jobs)
    finally:
        daemon.kill()

    def records(name, place="perfd"):
        return [json.loads((folder / place / name / f"rank{n}.json").read_text()) for n in (0, 1)]

    return SimpleNamespace(views=views, series=series, records=records, logs=logs)


@pytest.mark.parametrize("name", SCRIPTS)
def test_tokens_and_steps_are_exact_and_flops_within_a_percent(runs, name):
    script = importlib.import_module(f"tests.loops.scripts.{SCRIPTS[name].split()[0]}")
    batches = [script.batch_for(seed) for rank in runs.records(name) for seed in rank["seeds"]]
    view, model = runs.views[name], script.make_model()
    assert (view["step"], view["trained_estimated"], view["world_devices"]) == (STEPS, False, 2)
    if hasattr(script, "tokens_in"):
        assert view["trained_tokens"] == sum(map(script.tokens_in, batches))
    else:
        assert view["trained_tokens"] is None
        assert runs.series("local_samples_total", run=name) == script.ROWS * len(batches)
    if name == "accelerate":  # a formula leaves out padding
        rows = [ids[ids != 0][None] for batch in batches for ids in batch["input_ids"]]
        batches = [{"input_ids": row, "labels": row} for row in rows]
    expected = torchs_count(lambda: [script.loss_of(model, each).backward() for each in batches])
    assert view["trained_flops"] == approx(expected, rel=0.01)
    assert view["flops_source"] == ("formula" if name == "accelerate" else "counted")
    assert view["precision"] == ("bf16" if name == "fsdp" else "fp32")
    assert view["overall"]["mfu_ratio"] > 0
    print(f"{name}: FLOPs are off by {view['trained_flops'] / expected - 1:.5f}")


@pytest.mark.parametrize("name", SCRIPTS)
def test_losses_random_numbers_and_compiled_graphs_are_the_same(runs, name):
    assert runs.records(name) == runs.records(name, "plain")
    assert len(set(runs.records(name)[0]["losses"])) > 3
    assert ("1 graphs" in runs.records(name)[0]["losses"]) == (name == "compiled")


def test_pauses_waits_and_recomputation_are_seen(runs):
    assert all(runs.views["gpt"]["lifetime_seconds"][each] > 0 for each in ("eval", "checkpoint"))
    assert runs.views["fsdp"]["lifetime_seconds"]["checkpoint"] > 0
    assert runs.series("rank_data_seconds_total", run="accelerate", rank="1") > 0
    assert runs.series("rank_compute_seconds_total", run="vit", rank="1") > 0
    block, states = gpt.Block(), gpt.make_model().wte(gpt.batch_for(0)[0])
    again = runs.series("local_recompute_flops_total", run="fsdp") / (2 * (STEPS - 1))
    assert again == torchs_count(lambda: block(states))


def test_accelerates_checkpoint_carries_the_totals(runs):
    first, second = runs.views["accelerate"], runs.views["resumed"]
    assert (second["step"], second["restarts"]) == (2 * STEPS, 1)
    assert second["trained_tokens"] == 2 * first["trained_tokens"]


def test_a_script_that_reports_late_and_on_one_rank_gets_only_its_own_counts(runs):
    view = runs.views["reporting"]
    assert (view["step"], view["trained_tokens"], view["trained_flops"]) == (8, 2000, 2e6)
    assert (view["flops_source"], view["restarts"]) == ("reported", 0)


@pytest.mark.parametrize(
    ("name", "batches", "has_tokens", "has_flops"),
    [
        ("dtensors", 1, True, True),
        ("hand, told", 1, True, True),
        ("pipeline, told", 1, False, True),
        ("1f1b", 1, False, True),
        ("zero-bubble", 1, False, True),
        ("context", 1, True, True),
        ("context, told", 1, False, True),
        ("whole", 1, True, False),
        ("data", 2, True, True),
    ],
)
def test_a_batch_that_ranks_share_is_counted_once(runs, name, batches, has_tokens, has_flops):
    model, view = split.make_model(), runs.views[name]
    flops = torchs_count(lambda: split.loss_of(model, split.batch_for(0)).backward())
    assert view["trained_tokens"] == (STEPS * batches * 40 if has_tokens else None)
    assert view["trained_flops"] == (STEPS * batches * flops if has_flops else None)


@pytest.mark.parametrize(("name", "ideal"), [("1f1b", approx(1 / 3)), ("zero-bubble", None)])
def test_a_schedule_gives_the_stages_and_the_bubble(runs, name, ideal):
    view = runs.views[name]
    assert sorted((rank["rank"], rank["pipeline_stage"]) for rank in view["ranks"]) == [
        (0, 0),
        (1, 1),
    ]
    assert (view["parallelism"]["pipeline"], view["ideal_bubble_ratio"]) == (2, ideal)
    assert runs.series("local_bubble_seconds_total", run=name) > 0


def test_slices_of_rows_are_not_taken_for_samples(runs):
    assert runs.series("local_samples_total", run="data") == STEPS * 2 * 4
    assert runs.series("local_samples_total", run="context") == 0
    assert runs.views["context"]["overall"]["samples_per_second"] is None


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hand", "communicate in the forward pass"),
        ("pipeline", "a stage of a pipeline"),
        ("two nodes", "each node can count only its own pipeline stages"),
    ],
)
def test_unknown_parallelism_has_no_figures_and_says_what_to_set(runs, name, reason):
    view = runs.views[name]
    assert (view["step"], view["trained_tokens"], view["trained_flops"]) == (STEPS, None, None)
    for text in (view["overall"]["absent"]["mfu_ratio"], runs.logs):
        assert reason in text
        assert "Set PERFD_SHARED_BY" in text


def test_nothing_else_is_warned_of(runs):
    warnings = [line for line in runs.logs.splitlines() if line.startswith("perfd: there is no")]
    assert len(warnings) == 4
    assert "training goes on" not in runs.logs
    assert "nothing has been counted" not in runs.logs
