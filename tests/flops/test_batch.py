"""A batch's work, against arithmetic."""

import numpy
import pytest
import torch
from pytest import approx

from perfd.flops import from_config
from tests.support.processes import H100, run_python

LLAMA_2 = {"model_type": "llama"}  # 32 layers of width 4096
WINDOWED = {"model_type": "gemma2", "sliding_window": 300}
KEYS = ("tokens", "flops", "padding_tokens", "padding_flops", "recompute_flops", "samples")


def test_padding_is_not_work():
    model = from_config(LLAMA_2, recompute="full")
    work, rows = model.batch([1024, 512, 256, 256], padded_to=1024), model.batch([1024] * 4)
    assert tuple(work) == KEYS
    assert (work["tokens"], work["padding_tokens"], work["samples"]) == (2048, 2048, 4)
    assert work["flops"] == sum(n * model.per_token(n) for n in (1024, 512, 256, 256))
    assert work["flops"] + work["padding_flops"] == rows["flops"]
    assert work["recompute_flops"] == rows["recompute_flops"]


def test_packed_documents_do_not_attend_to_one_another():
    model = from_config(LLAMA_2, "full")
    weights = 32 * (4 * 4096**2 + 3 * 4096 * 11008) + 4096 * 32000
    work = model.batch([1024] * 4, padding=10)
    assert (
        work["flops"] - 6 * weights * 4096
        == 12 * 32 * 4096 * 4 * 1024**2
        == approx(6.6e12, rel=1e-3)
    )
    assert (work["padding_tokens"], work["padding_flops"]) == (10, 6 * weights * 10)


def test_a_window_bounds_the_keys_under_the_causal_convention_alone():
    def keys(attention, length):
        scores = from_config({"model_type": "mistral"}, attention).by_part(length)
        return scores["attention_scores"] / (6 * 32 * 32 * 256)

    assert (keys("causal", 1000), keys("full", 16384)) == (500, 16384)
    assert keys("causal", 16384) == 4096 - 4096**2 / (2 * 16384)


@pytest.mark.parametrize(
    "kind",
    [
        tuple,
        iter,
        torch.Tensor,
        torch.tensor,
        lambda x: numpy.array(x, "int32"),
        lambda x: map(numpy.int32, x),
    ],
)
def test_lengths_of_any_kind_do_not_overflow(kind):
    model, lengths = from_config(WINDOWED), [1_000_000, 0, 70_000]
    work = model.batch(kind(lengths))
    assert work == model.batch(lengths)
    assert (work["flops"] > 2**57, work["samples"]) == (True, 2)


@pytest.mark.parametrize("model_type", ["llama", "llava", "qwen2_vl"])
def test_a_batch_without_images(model_type):
    model = from_config({"model_type": model_type})
    assert model.batch([9], images=0) == model.batch([9], images=[]) == model.batch([9])


def test_an_empty_batch_is_no_work():
    assert from_config(WINDOWED).batch([], padded_to=8) == dict.fromkeys(KEYS, 0)


@pytest.mark.parametrize("wrap", [int, torch.tensor, numpy.int64])
def test_sums_give_the_same(wrap):
    model, lengths = from_config(WINDOWED, recompute="full"), [3_000_000, 200]
    sums = (3_000_200, 3_000_000**2 + 200**2, (3_000_000 - model.window) ** 2)
    work = model.from_sums(*map(wrap, sums), samples=2, rows=2, padded_to=4_000_000)
    assert {k: float(v) for k, v in work.items()} == approx(
        model.batch(lengths, 4_000_000), rel=1e-5
    )


@pytest.mark.parametrize("config", [WINDOWED, {"model_type": "qwen2_5_vl"}])
def test_tensors_on_a_device_are_never_read(config, monkeypatch):
    model, lengths = from_config(config, recompute="full"), torch.tensor([900, 0, 400])
    images = torch.tensor([[1, 20, 12], [2, 8, 8]]) if model.has_vision else None
    expected = model.batch(lengths, 1024, images=images)
    # Reading a tensor on the meta device raises.
    unread = model.batch(
        lengths.to("meta"), 1024, images=None if images is None else images.to("meta")
    )
    assert {unread[key].device.type for key in ("tokens", "flops", "padding_flops")} == {"meta"}
    for module in ("_model", "_images"):
        monkeypatch.setattr(f"perfd.flops.{module}.is_on_a_device", lambda values: True)
    work = model.batch(lengths, 1024, images=images)
    assert {key: float(count) for key, count in work.items()} == approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("model_type", "call", "cause"),
    [
        ("llama", lambda m: m.batch([9], padded_to=8), "above padded_to"),
        ("llama", lambda m: m.batch([-1]), "negative"),
        ("llama", lambda m: m.batch([1], padding=-1), "negative"),
        ("llama", lambda m: m.batch([1.5]), "whole numbers"),
        ("llama", lambda m: m.batch(torch.ones(2, 3).long()), "flat sequence"),
        ("llama", lambda m: m.batch(torch.ones(2, 3, device="meta").long()), "flat sequence"),
        ("llama", lambda m: m.batch([8], images=1), "no vision tower"),
        ("llama", lambda m: m.per_token(0), "seq_len"),
        ("llama", lambda m: m.from_sums(8, 64, padded_to=8), "needs rows"),
        ("llama", lambda m: m.from_sums(9, 81, rows=1, padded_to=8), "do not fit"),
        ("mistral", lambda m: m.from_sums(8, 64), "needs squares_beyond_window"),
        ("llava", lambda m: m.batch([100], images=1), "the images' 576 tokens"),
        ("llava", lambda m: m.batch([900], images=[(1, 2, 2)]), "the number of images"),
        ("qwen2_vl", lambda m: m.batch([900], images=1), "image_grid_thw"),
    ],
)
def test_a_wrong_argument_is_named(model_type, call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(from_config({"model_type": model_type}))


@pytest.mark.parametrize(
    ("init", "convention"), [("", "causal"), ("perfd.client.init(attention='mine')", "mine")]
)
def test_the_daemon_gets_hfu_padding_samples_and_the_convention(serve, init, convention):
    daemon = serve()
    trainer = f"""
        import sys, time, perfd
        {init}
        model = perfd.flops.from_config({LLAMA_2}, recompute="full")
        for step in range(5):
            time.sleep(0.05)
            perfd.client.report(step, **model.batch([1024, 512, 256, 256], padded_to=1024))
        assert not {{"torch", "numpy", "transformers"}} & set(sys.modules)
        while not perfd.client.stats().get("step") == 4:
            time.sleep(0.02)
        print(perfd.client.stats()["hfu_ratio"] / perfd.client.stats()["mfu_ratio"])
        print(perfd.client.stats()["padding_ratio"])
    """
    result = run_python(trainer, {**daemon.env, "PERFD_DEVICE_NAME": H100})
    layers, head, pair = 32 * (4 * 4096**2 + 3 * 4096 * 11008), 4096 * 32000, 32 * 4096
    real = 6 * (layers + head) * 2048 + 6 * pair * (1024**2 + 512**2 + 2 * 256**2)
    run = (8 * layers + 6 * head) * 4096 + 8 * pair * 4 * 1024**2
    assert list(map(float, result.stdout.split())) == approx([run / real, 0.5])
    series = daemon.scrape()
    assert series("run_info", attention=convention) == 1
    assert (series("local_samples_total"), series("run_trained_flops")) == (20, 5 * real)
