"""The example GPT under torchrun, a real daemon and a real Prometheus.

Two CPU ranks train for 12 s, and Prometheus scrapes every second. The MFU query must be within 3%
of the trainer's own clock and count. `pytest -s` prints both figures.
"""

import json

import torch
from pytest import approx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.e2e.trainers import reporting_gpt
from tests.support.processes import ROOT, run, torchrun, wait_for
from tests.support.prometheus import Prometheus

PEAK_TFLOPS = 0.5  # above any one CPU thread's
MFU = """
    sum by (run) (increase(perfd_local_model_flops_total[10m]))
      / (sum by (run) (increase(perfd_local_capacity_flops_total[10m])) > 0)
"""


def test_prometheus_holds_the_tokens_and_the_mfu_that_the_trainer_counted(serve, tmp_path):
    daemon = serve()
    with Prometheus(tmp_path, daemon.address) as prometheus:
        wait_for(lambda: prometheus.query("up") == [1], seconds=60)
        env = {"PERFD_URL": daemon.url, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ROOT}
        result = run(torchrun(reporting_gpt.__file__, 12, PEAK_TFLOPS, tmp_path), env, timeout=300)
        assert result.returncode == 0, result.stderr
        assert "perfd:" not in result.stderr
        wait_for(lambda: prometheus.query('perfd_run_state{state="finished"}') == [1])

        ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
        tokens = sum(len(rank["step_ends"]) * rank["tokens_per_step"] for rank in ranks)
        flops = sum((len(rank["step_ends"]) - 1) * rank["flops_per_step"] for rank in ranks)
        capacity = sum(
            (rank["step_ends"][-1] - rank["step_ends"][0]) * PEAK_TFLOPS * 1e12 for rank in ranks
        )
        assert prometheus.query("perfd_run_trained_tokens") == [tokens]
        assert prometheus.query("sum(perfd_local_tokens_total)") == [tokens]
        assert prometheus.query("perfd_run_trained_estimated") == [0]
        assert prometheus.query("perfd_run_world_devices") == [2]
        (mfu,) = prometheus.query(MFU)
        print(f"MFU: {mfu:.5f} from Prometheus, {flops / capacity:.5f} from the trainer")
        assert mfu == approx(flops / capacity, rel=0.03)
        assert prometheus.query("max_over_time(perfd_run_coverage_ratio[10m])") == [1]
        assert prometheus.query("count(max_over_time(perfd_run_mfu_ratio[10m]) > 0)") == [1]
    assert ranks[0]["loss"] < 4  # guessing among 256 bytes gives 5.5


def test_the_trainers_flops_are_those_that_torch_counts():
    layers, width, length, batch = 2, 128, 32, 3
    model = reporting_gpt.GPT(layers, width, length)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(batch, length, dtype=torch.long)).sum().backward()
    # The counter charges attention in full, and the causal convention leaves out half of that.
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    expected = counter.get_total_flops() - attention // 2
    assert batch * length * reporting_gpt.flops_per_token(layers, width, length) == expected
