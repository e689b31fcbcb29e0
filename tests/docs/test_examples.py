"""Runs each Python example of the README and the guides, as it is written there."""

import json
import sys

from markdown_it import MarkdownIt
from pytest import approx

from tests.docs.training import LENGTHS, LOG_SECONDS, MICRO_BATCHES, VOCABULARY, WIDTH
from tests.support.processes import PERFD, ROOT, run

GUIDES = ("getting-started", "low-mfu", "on-call", "glossary")
PEAK_TFLOPS = 0.001
TOKENS = MICRO_BATCHES * sum(LENGTHS)


def examples_of(page):
    tokens = MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8"))
    return [each.content for each in tokens if each.type == "fence" and each.info == "python"]


def summary_of(example, folder, *flags):
    (folder / "train.py").write_text(f"from tests.docs.training import *\n{example}")
    (folder / "peaks.toml").write_text(f"[cpu]\nbf16 = {PEAK_TFLOPS}\nfp32 = {PEAK_TFLOPS / 2}")
    command = ["run", *flags, "--summary", "summary.json", "--", sys.executable, "train.py"]
    env = {"PYTHONPATH": ROOT, "PERFD_PEAKS": "peaks.toml"}
    result = run([*PERFD, *command], env, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "perfd serve" not in result.stderr  # as a trainer says if it finds no daemon
    (summary,) = json.loads((folder / "summary.json").read_text())["runs"]
    return summary


def test_every_example_has_a_test_below():
    pages = ["README.md", *(f"docs/{name}.md" for name in GUIDES)]
    assert [len(examples_of(page)) for page in pages] == [1, 2, 1, 0, 0]


def test_the_readmes_example_counts_every_micro_batch(tmp_path):
    summary = summary_of(examples_of("README.md")[0], tmp_path)

    flops = 6 * (2 * VOCABULARY * WIDTH) * TOKENS
    assert (summary["step"], summary["trained_tokens"]) == (MICRO_BATCHES // 4, TOKENS)
    assert summary["trained_flops"] == approx(flops)
    flops_per_second = flops / summary["step"] / summary["step_seconds"]
    assert summary["mfu_ratio"] == approx(flops_per_second / (PEAK_TFLOPS * 1e12))


def test_the_readmes_example_without_init_assumes_bf16_and_logs_no_error(tmp_path):
    lines = examples_of("README.md")[0].splitlines()
    summary = summary_of("\n".join(line for line in lines if "init(" not in line), tmp_path)

    assert (summary["precision"], summary["trained_tokens"]) == ("bf16", TOKENS)


def test_attach_counts_a_loop_without_the_help_of_perfd_run(tmp_path):
    summary = summary_of(examples_of("docs/getting-started.md")[0], tmp_path, "--no-attach")

    assert (summary["run"], summary["step"]) == ("my-model", MICRO_BATCHES)
    assert summary["trained_tokens"] == TOKENS
    positions = MICRO_BATCHES * len(LENGTHS) * max(LENGTHS)
    assert summary["trained_flops"] == approx(6 * WIDTH * VOCABULARY * positions)


def test_the_example_with_a_formula_counts_every_micro_batch(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    summary = summary_of(examples_of("docs/getting-started.md")[1], tmp_path)

    weights = 2 * 12 * 32**2 + 32 * 64
    attention = MICRO_BATCHES * sum(12 * 2 * 32 * length**2 / 2 for length in LENGTHS)
    assert (summary["step"], summary["trained_tokens"]) == (MICRO_BATCHES // 4, TOKENS)
    assert summary["trained_flops"] == approx(6 * weights * TOKENS + attention)


def test_a_named_phase_shows_among_the_losses(tmp_path):
    summary = summary_of(examples_of("docs/low-mfu.md")[0], tmp_path)

    assert summary["losses"][0]["cause"] == "logging"
    assert summary["phase_ratio"]["logging"] * summary["step_seconds"] > 0.9 * LOG_SECONDS
