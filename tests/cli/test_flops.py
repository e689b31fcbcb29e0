import json

import pytest
from pytest import approx

from perfd.cli import main
from tests.flops.published import ROWS
from tests.support.processes import H100

# torchtitan's log line for Llama 3 8B: 35,008 tokens/s on 8 H100s, 253.41 TFLOP/s and 25.62%.
(LLAMA,) = (row["config"] for row in ROWS if row["id"] == "torchtitan-8b-logline")
SPEED = ("--tokens-per-second", "35008", "--devices", "8")


@pytest.fixture
def flops(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def flops(*flags, status=0):
        assert main(["flops", str(tmp_path), "--seq-len", "8192", *flags]) == status
        return capsys.readouterr()

    return flops


def test_it_checks_a_figure_from_a_log(flops):
    lines = [line.split() for line in flops(*SPEED, "--device", H100).out.splitlines()]
    assert ["model", "51.470", "57.913"] in lines
    assert ["TFLOP/s", "per", "device", "225.2", "253.4"] in lines
    assert ["MFU", "22.76%", "25.61%"] in lines  # they divide by 989, and the table has 989.4


def test_json_has_the_parts_under_both_conventions(flops):
    report = json.loads(flops(*SPEED, "--peak-tflops=989", "--recompute=full", "--json").out)
    causal, full = report["causal"], report["full"]
    assert full["mfu_ratio"] == approx(0.2562, rel=1e-3)
    assert full["parts"]["attention_scores"] == 2 * causal["parts"]["attention_scores"]
    assert sum(full["parts"].values()) == full["flops_per_token"]
    layers = 1 - full["parts"]["head"] / full["flops_per_token"]
    assert full["hfu_ratio"] == approx(full["mfu_ratio"] * (1 + layers / 3))
    assert json.loads(flops("--json").out)["causal"]["mfu_ratio"] is None


def test_lora_by_its_rank(flops):
    report = json.loads(flops("--lora", "16", "--seq-len", "2048", "--json").out)
    assert report["causal"]["flops_per_token"] == approx(31.83e9, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seq-len", "8k"], "--seq-len"),
        (["--tokens-per-second", "5"], "go together"),
        (["--device", H100], "needs --tokens-per-second"),
        ([*SPEED, "--device", "H100"], f'"{H100}"'),
        ([*SPEED, "--device", "X1\x1b[2J"], "give --peak-tflops"),
        ([*SPEED, "--device", H100, "--precision", "int3"], "--precision"),
        (["--lora", "nowhere"], "cannot read nowhere"),
    ],
)
def test_a_mistake_gets_one_line(flops, flags, cause):
    (line,) = flops(*flags, status=2).err.splitlines()
    assert (cause in line, line.isprintable()) == (True, True), line
