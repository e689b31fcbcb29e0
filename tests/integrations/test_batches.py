"""Each way to say where documents and padding are, on the host and by the path for a device."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from perfd.client._session import DeviceCounts
from perfd.flops import from_config
from perfd.integrations import _staging
from perfd.integrations._counting import Counter
from perfd.integrations._staging import total
from tests.support.models import TEXT

PAD = 2  # which also ends each document
MODEL = from_config({"model_type": "mistral", **TEXT["mistral"]})  # with a window of 5


def table(rows, of_document, padding):
    width = max(map(sum, rows)) + 1
    cells = [[x for k, n in enumerate(row) for x in of_document(k, n)] for row in rows]
    return torch.tensor([row + [padding] * (width - len(row)) for row in cells])


def batches_of(rows):
    ids = table(rows, lambda k, n: [7] * (n - 1) + [PAD], PAD)
    labels = table(rows, lambda k, n: [-100] + [7] * (n - 1), -100)
    positions = table(rows, lambda k, n: range(n), 0)
    numbers = table(rows, lambda k, n: [k + 1] * n, 0)
    pairs = ((numbers[:, :, None] == numbers[:, None]) & (numbers[:, :, None] > 0)).tril()[:, None]
    ends = torch.stack([((row[:, None] >= row) & (row > 0)).sum(1) for row in numbers])
    packed = {
        "positions and labels": {"position_ids": positions, "labels": labels},
        "positions from 2": {"position_ids": positions + 2, "labels": labels},
        "positions alone": {"position_ids": positions},
        "positions under a mask": {"position_ids": positions, "attention_mask": numbers > 0},
        "padding that is not masked": {"position_ids": positions, "attention_mask": ids * 0 + 1},
        "three kinds of positions": {"position_ids": positions.expand(3, -1, -1)},
        "four kinds of positions": {"position_ids": positions.expand(4, -1, -1)},
        "a numbered mask": {"attention_mask": numbers},
        "pairs": {"attention_mask": pairs},
        "pairs to add": {"attention_mask": torch.where(pairs, 0, -1e30).bfloat16()},
        "ends": {"attn_mask_startend_row_indices": ends[:, None]},
    }
    return {name: {"input_ids": ids, **batch} for name, batch in packed.items()}


def count(batch, *, as_on_a_device=False, costs=MODEL, shards=1):
    complaints = []
    with pytest.MonkeyPatch.context() as patch:
        if as_on_a_device:
            patch.setattr(_staging, "is_on_the_host", lambda tensor: False)
        work = total([Counter(costs, PAD, shards, complaints.append).count(batch)])
    if isinstance(work, DeviceCounts):
        work = work.read(work.tensor)
    return {name: float(amount) for name, amount in work.items()}, complaints


def by_documents(lengths):
    return sum(MODEL.per_token(n) * n for n in lengths)


@pytest.mark.parametrize("as_on_a_device", [False, True])
@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(2, 12), min_size=1, max_size=4), min_size=1, max_size=3))
def test_packed_rows(as_on_a_device, rows):
    lengths = [n for row in rows for n in row]
    for name, batch in batches_of(rows).items():
        work, complaints = count(batch, as_on_a_device=as_on_a_device)
        padding = batch["input_ids"].numel() - sum(lengths)
        counts = (work["tokens"], work["padding_tokens"], work["samples"], complaints)
        assert counts == (sum(lengths), padding, len(lengths), []), name
        assert work["flops"] == approx(by_documents(lengths), rel=1e-5), name


@pytest.mark.parametrize("as_on_a_device", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("key", ["input_ids", "inputs_embeds"])
def test_padded_rows(as_on_a_device, side, key):
    mask = torch.arange(1024) < torch.tensor([1024, 512, 256, 256])[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    inputs = mask * 7 if key == "input_ids" else torch.zeros(4, 1024, 3)
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    for more in ({}, {"position_ids": positions}):
        work, _ = count(
            {key: inputs, "attention_mask": mask, **more}, as_on_a_device=as_on_a_device
        )
        assert (work["tokens"], work["padding_tokens"], work["samples"]) == (2048, 2048, 4)
        assert work["flops"] == approx(by_documents([1024, 512, 256, 256]), rel=1e-5)
        assert work["flops"] + work["padding_flops"] == approx(by_documents([1024] * 4), rel=1e-5)


@pytest.mark.parametrize("as_on_a_device", [False, True])
def test_the_bounds_of_flash_attention(as_on_a_device):
    batch = {
        "input_ids": torch.full((1, 20), 7),
        "cu_seq_lens_q": torch.tensor([0, 3, 12, 20]).int(),
    }
    work, _ = count(batch, as_on_a_device=as_on_a_device)
    assert (work["samples"], work["flops"]) == (3, approx(by_documents([3, 9, 8])))


def test_nothing_on_a_device_is_read():
    """Reading a tensor on the meta device raises, as does any operation that would sync."""
    more = {"logits_to_keep": 3, "cu_seq_lens_q": torch.tensor([0, 4], device="meta")}
    for name, batch in batches_of([[3, 4], [5]]).items():
        complaints, batch = [], {key: values.to("meta") for key, values in batch.items()}
        work = Counter(MODEL, PAD, 1, complaints.append).count(batch | more)
        assert (complaints, total([work, work]).tensor.device.type) == ([], "meta"), name


def test_a_device_that_the_client_cannot_copy_from_gives_samples_and_the_reason():
    complaints, mask = [], torch.ones(3, 8, device="meta")
    counter = Counter(MODEL, PAD, 1, complaints.append)
    work = total([counter.count({"input_ids": mask, "attention_mask": mask})])
    assert work.read(work.tensor) == {"samples": 3}
    assert "would wait" in complaints[0]


def test_a_step_on_a_device_adds_up_its_batches_as_they_were_when_they_ran(monkeypatch):
    monkeypatch.setattr(_staging, "is_on_the_host", lambda tensor: False)
    counter, parts = Counter(MODEL, PAD, 1, pytest.fail), []
    batches = batches_of([[3, 4], [5]])
    for batch in batches.values():
        batch = {key: values.clone() for key, values in batch.items()}
        parts.append(counter.count(batch))
        for values in batch.values():
            values.zero_()  # a trainer may use its buffers again
    work = total([*parts, counter.count({"input_ids": IDS})])
    counts = work.read(work.tensor)
    assert counts["tokens"] == 12 * len(batches) + 24
    assert counts["flops"] == approx(by_documents([3, 4, 5] * len(batches) + [8] * 3))


def test_a_batch_is_left_as_it_was():
    batches, copies = batches_of([[3, 4], [5]]), batches_of([[3, 4], [5]])
    for name, batch in batches.items():
        count(batch), count(batch, as_on_a_device=True)
        assert all(torch.equal(batch[key], copies[name][key]) for key in batch)


KEPT = {
    "last": 3,
    "indices": torch.tensor([5, 6, 7]),
    "mask": torch.arange(8) >= 5,
    "indices for each row": torch.tensor([[0, 1, 2], [5, 6, 7]]),
    "a mask for each row": torch.arange(8) >= torch.tensor([[5], [5]]),
}


@pytest.mark.parametrize("as_on_a_device", [False, True])
@pytest.mark.parametrize("kept", KEPT)
def test_the_head_is_charged_only_where_it_runs(kept, as_on_a_device):
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    batch = {"input_ids": mask, "attention_mask": mask, "logits_to_keep": KEPT[kept]}
    work, _ = count(batch, as_on_a_device=as_on_a_device)
    head = 6 * 48 * 104
    assert work["flops"] == approx(by_documents([8, 6]) - head * (5 + 5))
    assert work["flops"] + work["padding_flops"] == approx(by_documents([8, 8]) - head * 10)


def test_a_slice_of_full_rows_is_its_share_of_them():
    work, _ = count({"input_ids": torch.full((2, 8), 7)}, shards=4)
    assert (work["tokens"], work["flops"]) == (16, approx(by_documents([32, 32]) / 4))


IDS = torch.full((3, 8), 7)


@pytest.mark.parametrize(
    ("batch", "shards", "known", "reason"),
    [
        ({"input_ids": IDS, "pixel_values": torch.zeros(3, 3, 4, 4)}, 1, "tokens", "vision tower"),
        ({"input_ids": IDS, "input_features": IDS}, 1, "tokens", "input_features"),
        ({"input_ids": IDS, "image_grid_thw": IDS[:, :3]}, 1, "tokens", "no pixel_values"),
        ({"input_ids": IDS, "mm_encoder_outputs": {}}, 1, "tokens", "ran outside"),
        ({"input_ids": IDS, "vision_feature_layer": 1}, 1, "tokens", "vision_feature_layer"),
        ({"input_ids": IDS, "tree_kv_index": IDS}, 1, "tokens", "share prefixes"),
        ({"input_ids": IDS, "is_causal": False}, 1, "tokens", "is_causal=False"),
        ({"input_ids": IDS, "attention_mask": IDS > 0}, 2, "tokens", "a slice"),
        ({"input_ids": IDS, "attention_mask": IDS[:, :2]}, 1, "samples", "does not fit"),
        ({"pixel_values": torch.zeros(3, 3, 4, 4)}, 1, "samples", "no input_ids"),
        (["text", (IDS, IDS)], 1, "samples", "is a list"),
    ],
)
def test_what_cannot_be_counted_is_left_out_with_the_reason(batch, shards, known, reason):
    work, (complaint,) = count(batch, shards=shards)
    tokens = {"tokens": 24, "padding_tokens": 0} if known == "tokens" else {}
    assert work == {**tokens, "samples": 3}
    assert reason in complaint


def test_one_micro_batch_without_flops_leaves_its_step_without():
    assert total([{"tokens": 5, "flops": 50, "samples": 1}, {"tokens": 2}]) == {
        "tokens": 7,
        "samples": 1,
    }
