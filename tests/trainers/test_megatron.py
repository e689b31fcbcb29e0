"""The real megatron-core on CPU ranks, against the script's own record and Megatron's formula.

`pytest -s` prints the figures. perfd's FLOPs are 0.9993 to 1.0033 of Megatron's. With layers that
sleep, the bubble is 23.6% by perfd and 23.1% by the script's clock. Interleaved, it is 17.2% and
18.9%. With a slow stage, it is 33.8% and 33.5%.

Outside this suite, the pipeline of core_loop.py has also run on 0.14.0, 0.18.2 and 0.19.2.
"""

import json
import os
from statistics import fmean

import pytest
from pytest import approx

from tests.support.processes import ROOT, run
from tests.trainers.conftest import programs_of

PIPELINE, TENSOR = "--pipeline-model-parallel-size 2", "--tensor-model-parallel-size 2"
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
GQA = "--group-query-attention --num-query-groups 2"
FULL = "--recompute-granularity full --recompute-num-layers 1 --recompute-method"
EXPERTS = "--num-experts 4 --disable-bias-linear --swiglu --moe-shared-expert-intermediate-size 32"
MLA = (
    "--multi-latent-attention --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 16 "
    "--qk-pos-emb-head-dim 8 --v-head-dim 16 --qk-layernorm --disable-bias-linear"
)
VARIABLES = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1}
# The number of ranks, the arguments, and the degrees that are not 1.
RUNS = {
    "pipeline": (2, PIPELINE, {"pipeline": 2}),
    "interleaved and packed": (2, f"{PIPELINE} {INTERLEAVED} --packed", {"pipeline": 2}),
    "tensor": (2, f"{TENSOR} {GQA} --swiglu {FULL} uniform", {"tensor": 2}),
    "data, in bf16": (2, "--bf16 --use-distributed-optimizer --micro-batch-size 2", {}),
    "experts": (2, f"{EXPERTS} --expert-model-parallel-size 2", {"expert": 2}),
    "MLA": (1, MLA, {}),
    "MTP": (2, f"{PIPELINE} --mtp-num-layers 1 --packed", {"pipeline": 2}),
    "pipeline and tensor": (
        4,
        f"{PIPELINE} {TENSOR} {GQA} --packed {FULL} block",
        {"pipeline": 2, "tensor": 2},
    ),
}


def command(script, ranks, arguments):
    launcher = ["torchrun", "--standalone", "--nproc-per-node", str(ranks)]
    return [*launcher, "-m", f"tests.trainers.megatron.{script}", *arguments.split()]


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def lengths_in(folder):
    readers = [each for each in records(folder) if each["stage"] == each["tensor_rank"] == 0]
    batches = (batch for each in readers for step in each["steps"] for batch in step["lengths"])
    return [length for batch in batches for length in batch]


def bubble_in(folder):
    """The mean share of the steps after the first, by each rank's own clock."""
    return fmean(
        sum(step["bubble_seconds"] for step in steps) / sum(step["seconds"] for step in steps)
        for steps in (each["steps"][1:] for each in records(folder))
    )


@pytest.mark.parametrize(("ranks", "arguments", "degrees"), RUNS.values(), ids=RUNS)
def test_megatron_lm(under_perfd, tmp_path, ranks, arguments, degrees):
    summary, output = under_perfd(
        "megatron", *command("pretrain_gpt", ranks, arguments), **VARIABLES
    )
    expected = records(tmp_path)[0]["flops"]
    print(f"perfd's FLOPs are {summary['trained_flops'] / expected:.4f} of Megatron's")
    assert (summary["step"], summary["trained_estimated"]) == (6, False)
    assert summary["trained_tokens"] == sum(lengths_in(tmp_path))
    assert summary["trained_flops"] == approx(expected, rel=0.01)
    assert {name: n for name, n in summary["parallelism"].items() if n > 1} == degrees
    assert summary["precision"] == ("bf16" if "--bf16" in arguments else "fp32")
    assert (summary["hfu_ratio"] > summary["mfu_ratio"]) == any(
        each in arguments for each in ("--packed", "--recompute")
    )
    assert min(summary["lifetime_seconds"][name] for name in ("eval", "data")) > 0
    assert min(summary["phase_ratio"][name] for name in ("forward", "backward", "optimizer")) > 0
    assert "no MFU" not in output


def test_the_losses_and_megatrons_timers_are_as_without_perfd(under_perfd, tmp_path):
    job = command("pretrain_gpt", 2, f"{PIPELINE} --packed")
    _, output = under_perfd("megatron", *job, **VARIABLES)
    (alone := tmp_path / "alone").mkdir()
    path = f"{programs_of('megatron')}{os.pathsep}{os.environ['PATH']}"
    result = run(job, {**VARIABLES, "PATH": path}, timeout=300, cwd=alone)
    assert result.returncode == 0, result.stderr[-3000:]
    with_perfd, without = ([s["losses"] for s in records(f)[1]["steps"]] for f in (tmp_path, alone))
    assert with_perfd == without
    assert all(without)
    assert "forward-compute" not in output  # Megatron logs each timer that is on


@pytest.mark.parametrize(
    ("arguments", "ideal", "kinds"),
    [
        ("", 1 / 5, []),
        (INTERLEAVED, 1 / 9, []),
        ("--slow-stage 1 --slow-sleep 0.06", 1 / 5, ["slow_pipeline_stage"]),
    ],
    ids=["equal stages", "interleaved", "a slow stage"],
)
def test_the_bubble_is_that_of_the_scripts_own_clock(
    under_perfd, tmp_path, arguments, ideal, kinds
):
    arguments += f" {PIPELINE} --sleep 0.06 --train-iters 24 --eval-iters 0"
    summary, _ = under_perfd("megatron", *command("pretrain_gpt", 2, arguments), **VARIABLES)
    found, expected = summary["unused_ratio"]["bubble"], bubble_in(tmp_path)
    print(f"the bubble is {found:.1%}, and {expected:.1%} by the script's clock")
    assert found == approx(expected, abs=0.05)
    assert summary["ideal_bubble_ratio"] == approx(ideal)
    findings = [each for each in summary["findings"] if each["kind"] != "bottleneck"]
    assert [each["kind"] for each in findings] == kinds
    for finding in findings:
        assert finding["message"].startswith("Pipeline stage 1 (rank 1 on ")
        assert "The ideal bubble is 20%" in finding["message"]


def test_a_checkpoint_carries_the_totals_unless_it_only_gives_the_weights(under_perfd):
    def train(arguments):
        job = command("pretrain_gpt", 2, f"{PIPELINE} {arguments}")
        return under_perfd("megatron", *job, **VARIABLES)[0]

    first = train("--save saved --save-interval 3 --verify-integrity")
    assert first["lifetime_seconds"]["checkpoint"] > 0
    second = train("--load saved --verify-integrity --train-iters 9 --override-opt-param-scheduler")
    assert (second["step"], second["restarts"], second["trained_tokens"]) == (9, 1, 9 * 4 * 32)
    tuned = train("--load saved --finetune")
    assert (tuned["step"], tuned["restarts"], tuned["trained_tokens"]) == (6, 0, 6 * 4 * 32)


@pytest.mark.parametrize("environment", ["megatron", "megatron16"])
@pytest.mark.parametrize("arguments", [f"{PIPELINE} --packed --save saved", TENSOR])
def test_a_loop_of_ones_own(under_perfd, tmp_path, environment, arguments):
    summary, _ = under_perfd(environment, *command("core_loop", 2, arguments), **VARIABLES)
    lengths, weights = lengths_in(tmp_path), 4 * 12 * 64**2 + 64 * 256
    assert (summary["step"], summary["trained_tokens"]) == (6, sum(lengths))
    assert summary["trained_flops"] == sum(6 * weights * n + 4 * 6 * 64 * n**2 for n in lengths)
    assert (summary["lifetime_seconds"]["checkpoint"] > 0) == ("--save" in arguments)
    assert ("bubble" in summary["unused_ratio"]) == (PIPELINE in arguments)


CONFIGS = """
import json
from torch.nn.functional import silu
from megatron.core.transformer import TransformerConfig
from megatron.training.models.gpt import GPTModelConfig
from megatron.training.models.hybrid import HybridModelConfig
from megatron.training.training import num_floating_point_operations
from perfd.flops import from_config

usual = dict(hidden_size=4096, num_attention_heads=32, num_query_groups=8, ffn_hidden_size=14336)
gated = dict(gated_linear_unit=True, activation_func=silu, add_bias_linear=False)
experts = dict(num_moe_experts=64, moe_router_topk=8, moe_ffn_hidden_size=2048, moe_layer_freq=2)
linear = dict(experimental_attention_variant="gated_delta_net", linear_attention_freq=4)
models = [
    GPTModelConfig(transformer=TransformerConfig(num_layers=32, **usual, **gated, **more), **vocab)
    for more in ({}, experts, dict(experts, mtp_num_layers=1), linear)
    for vocab in [dict(vocab_size=128001, should_pad_vocab=True)]
]
hybrid = dict(transformer=TransformerConfig(num_layers=8, **usual), vocab_size=131072)
models += [HybridModelConfig(**hybrid, hybrid_layer_pattern="M-M-*-M-")]
ratios = [
    from_config(each).batch([8192])["flops"]
    / num_floating_point_operations(each, 1, sequence_length=8192)
    for each in models
]
bare = from_config(models[0].transformer, vocab_size=128128).per_token(8192)
print(json.dumps([*ratios, bare / from_config(models[0]).per_token(8192)]))
"""


def test_from_config_takes_the_real_configs_of_large_models():
    result = run([programs_of("megatron") / "python", "-c", CONFIGS], VARIABLES, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    ratios = json.loads(result.stdout.splitlines()[-1])
    print(ratios)
    assert ratios == approx([1] * 6, rel=0.01)
