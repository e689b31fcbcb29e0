"""report() on real CUDA. Each trainer is a process of its own, under PERFD_STRICT."""

import pytest
import torch
from pytest import approx

import perfd
from tests.support.processes import run_python


@pytest.fixture
def train(serve):
    daemon = serve()

    def train(code, **env):
        train.output = run_python(code, {**daemon.env, **env}).stdout
        (view,) = daemon.runs().values()
        return view

    return train


def test_report_does_not_initialise_cuda(train):
    view = train("""
        import torch, perfd
        perfd.client.init()
        perfd.client.report(1, torch.tensor(5))
        perfd.client.finish()
        assert not torch.cuda.is_initialized()
    """)
    assert (view["device"], view["trained_tokens"]) == ("cpu", 5)


def test_cuda_tensors_are_counted_without_a_sync(train):
    view = train("""
        import torch, perfd
        mask = torch.ones(4, 256, dtype=torch.long, device="cuda")
        buffer = mask.sum()
        torch.cuda.set_sync_debug_mode("error")
        for step in range(100):
            buffer.copy_(mask.sum())
            perfd.client.report(step, buffer, buffer * 10)
            buffer.zero_()  # the count is the one at the time of the call
        perfd.client.finish()
    """)
    assert (view["trained_tokens"], view["trained_flops"]) == (102_400, 1_024_000)
    assert not view["trained_estimated"]


def test_report_returns_while_the_device_is_still_busy(train):
    view = train("""
        import torch, perfd
        count, busy = torch.full((), 5, device="cuda"), torch.cuda.Event()
        torch.cuda._sleep(1)  # loading a kernel may itself wait
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * 10**9)  # cycles
        busy.record()
        for step in range(20):
            perfd.client.report(step, count)
        assert not busy.query()
        torch.cuda.synchronize()
    """)
    assert view["trained_tokens"] == 100


def test_graph_capture_survives_reports_and_the_senders_thread(train):
    view = train(
        """
        import time, torch, perfd
        count = torch.ones((), dtype=torch.long, device="cuda")
        first = count.add(0)
        torch.cuda._sleep(10**9)
        perfd.client.report(1, first)
        assert not perfd.client._default.session.recorder.collect()  # still in flight
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            count.add_(10)
            perfd.client.report(2, 1000)
            perfd.client.report(3, count)  # has no value yet, and is dropped
            time.sleep(0.5)
        graph.replay()
        perfd.client.report(4, count)
        assert count.item() == 11
        perfd.client.finish()
        """,
        PERFD_STRICT=0,
    )
    assert (view["trained_tokens"], view["ranks"][0]["dropped_counts"]) == (1012, 1)


def test_a_large_bf16_matmul_loop_reads_a_plausible_mfu(train):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16")
    view = train("""
        import time, torch, perfd
        size, repeats, ends = 8192, 20, []
        a, b, out = (torch.randn(size, size, dtype=torch.bfloat16, device="cuda") for _ in range(3))
        while not ends or ends[-1] - ends[0] < 5:
            for _ in range(repeats):
                torch.mm(a, b, out=out)
            torch.cuda.synchronize()
            perfd.client.report(len(ends) + 1, size, repeats * 2 * size**3)
            ends.append(time.monotonic())  # after the call: the first one takes a while
        perfd.client.finish()
        print((len(ends) - 1) * repeats * 2 * size**3 / (ends[-1] - ends[0]))
    """)
    overall = view["overall"]
    print(f"{view['device']}: MFU {overall['mfu_ratio']}")
    assert overall["model_flops_per_second"] == approx(float(train.output), rel=0.01)
    assert view["peak_source"] == "table", view["findings"]
    assert 0.4 < overall["mfu_ratio"] < 1.15  # GeForce cards boost above their rated clock


def test_a_batchs_lengths_are_counted_on_the_device_without_a_sync(train):
    view = train("""
        import torch, perfd
        model = perfd.flops.from_config({"model_type": "mistral"})
        lengths = torch.tensor([8192, 100], device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        perfd.client.report(1, **model.batch(lengths, padded_to=8192))
        perfd.client.finish()
        print(model.batch([8192, 100])["flops"])
    """)
    assert (view["trained_tokens"], view["trained_flops"]) == (8292, approx(int(train.output)))


def test_a_measured_peak_lies_below_the_tables_and_leaves_no_trace(train):
    view = train("""
        import torch, perfd
        from perfd.devices.peaks import built_in_peaks, name_key
        state = torch.cuda.get_rng_state()
        perfd.client.init(peak_tflops="measure", precision="fp16")
        assert torch.equal(state, torch.cuda.get_rng_state())
        assert torch.cuda.memory_reserved() < 2**28
        weights = torch.ones(8, device="cuda")
        perfd.client.report(1, 1, 1)
        peaks = built_in_peaks().get(name_key(torch.cuda.get_device_name()))
        print(peaks.tflops["fp16"] if peaks else 0)
    """)
    assert view["peak_source"] == "measured"
    if datasheet := float(train.output) * 1e12:
        assert 0.4 < view["device_peak_flops_per_second"] / datasheet < 1.15


def test_fused_attention_counts_as_three_forward_passes():
    query = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    counted = perfd.flops.count(lambda: attend(query, query, query).sum().backward())
    assert counted == 3 * 4 * 2 * 4 * 128 * 128 * 64


def test_compute_is_the_devices_time_and_needs_no_sync(train):
    view = train("""
        import time, torch, perfd
        held = torch.empty(2**28, dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(1)
        perfd.client.report(1, 5, 1e9)
        torch.cuda.synchronize()
        began_at = time.monotonic()
        torch.cuda.set_sync_debug_mode("error")
        for step in range(2, 12):
            with perfd.client.compute():
                torch.cuda._sleep(2 * 10**8)
            torch.cuda._sleep(2 * 10**8)
            perfd.client.report(step, 5, 1e9)
        queued_at = time.monotonic()
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        print(queued_at - began_at, time.monotonic() - began_at)
        memory = perfd.client._default.session.recorder.snapshot().memory
        assert 2**28 <= memory.allocated <= memory.peak <= memory.reserved
        perfd.client.finish()
    """)
    queueing, running = map(float, train.output.split())
    assert queueing < running / 4
    assert view["ranks"][0]["compute_seconds_total"] == approx(running / 2, rel=0.1)


def test_compute_inside_graph_capture_breaks_nothing(train):
    view = train("""
        import torch, perfd
        x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
        perfd.client.report(1, 5, 1e9)
        with perfd.client.compute():
            x += 1
        with torch.cuda.graph(graph), perfd.client.compute():
            x += 1
        for step in range(2, 5):
            with perfd.client.compute():
                graph.replay()
            perfd.client.report(step, 5, 1e9)
        assert x[0].item() == 4
        perfd.client.finish()
    """)
    assert view["ranks"][0]["compute_seconds_total"] > 0


def test_a_trainers_batches_are_counted_without_a_sync(train):
    view = train("""
        import torch, perfd
        from perfd.integrations._batch_counts import BatchCounter
        from perfd.integrations._tracking import Request, Tracker
        positions = torch.tensor([[0, 1, 2, 0, 1, 0, 0]], device="cuda")
        mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0]], device="cuda")
        batches = [
            {"input_ids": mask, "attention_mask": mask, "logits_to_keep": 3},
            {"input_ids": mask, "position_ids": positions, "labels": mask * 101 - 100},
        ]
        tracker = Tracker(Request(None, None, {}), {})
        counter = BatchCounter(tracker, None)
        counter.learn(lambda _: perfd.flops.from_config({"model_type": "mistral"}), 0, 1)
        torch.cuda.set_sync_debug_mode("error")
        for step in range(20):
            for batch in batches:
                counter.count(batch)
            tracker.report(step, counter.take())
        tracker.end(is_finished=True)
    """)
    assert (view["trained_tokens"], view["trained_estimated"]) == (200, False)
    assert view["trained_flops"] > 0
