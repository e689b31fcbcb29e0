"""What both training scripts share: the data, the forward step, and the script's own record."""

import json
import random
import time
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.transformer_layer import TransformerLayer

VOCABULARY = 256
DOCUMENTS = 3  # in a packed row


def add_options(parser):
    add = parser.add_argument
    add("--packed", action="store_true", help="several padded documents in a row")
    add("--sleep", type=float, default=0, help="seconds in each forward pass of each layer")
    add("--slow-stage", type=int, help="the pipeline rank whose layers sleep longer")
    add("--slow-sleep", type=float, default=0, help="how many seconds longer")
    return parser


class Rows(torch.utils.data.Dataset):
    """Seeded rows of tokens. A document has `lengths` real tokens in `slots` places."""

    def __init__(self, count, width, packed):
        self.count, self.width, self.packed = count, width, packed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        draw = random.Random(int(index))
        lengths = slots = [self.width]
        if self.packed:
            cuts = sorted(draw.sample(range(4, self.width, 4), DOCUMENTS - 1))
            slots = [b - a for a, b in zip([0, *cuts], [*cuts, self.width], strict=True)]
            lengths = [slot - draw.randrange(4) for slot in slots]
        # The tokens count upwards, so the loss can fall.
        text = (draw.randrange(VOCABULARY) + torch.arange(self.width + 1)) % VOCABULARY
        positions = torch.cat([torch.arange(slot) for slot in slots])
        lengths, slots = torch.tensor(lengths), torch.tensor(slots)
        return {
            "tokens": text[:-1],
            "labels": text[1:],
            "positions": positions,
            "mask": (positions < lengths.repeat_interleave(slots)).float(),
            "lengths": lengths,
            "slots": slots,
        }


class Attention(torch.nn.Module):
    """Takes the place of Transformer Engine's kernel. Megatron's local one refuses packed rows."""

    def __init__(self, config, softmax_scale=None, **unused):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, attention_mask, packed_seq_params=None, **unused):
        if packed_seq_params is None:
            return self.attend(query, key, value)
        slots = packed_seq_params.cu_seqlens_q_padded.diff().tolist()
        documents = zip(*(x.unsqueeze(1).split(slots) for x in (query, key, value)), strict=True)
        return torch.cat([self.attend(*document) for document in documents]).squeeze(1)

    def attend(self, *inputs):
        """The inputs are [position, row, head, channel]."""
        inputs = [x.permute(1, 2, 0, 3) for x in inputs]
        output = torch.nn.functional.scaled_dot_product_attention(
            *inputs, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return output.permute(2, 0, 1, 3).flatten(2)


def slow_down(chunks, options):
    is_slow = parallel_state.get_pipeline_model_parallel_rank() == options.slow_stage
    seconds = options.sleep + is_slow * options.slow_sleep
    for module in torch.nn.ModuleList(chunks).modules():
        if seconds and isinstance(module, TransformerLayer):
            module.register_forward_pre_hook(lambda *_: time.sleep(seconds))


class Record:
    """What this rank did in each training step. Evaluation is left out."""

    def __init__(self):
        self.steps = []
        self.step = None
        communicate = self.timed(P2PCommunicator._communicate)

        def communicate_and_time_the_waits(*args, **kwargs):
            # The interleaved schedule gets requests back, and waits for them later.
            *tensors, requests = communicate(*args, **kwargs)
            if isinstance(requests, dict):
                requests = {name: Request(self.timed(r.wait), r) for name, r in requests.items()}
            return *tensors, requests

        P2PCommunicator._communicate = communicate_and_time_the_waits
        # In a job that is one pipeline, each collective of several ranks is between its stages.
        reduce, timed_reduce = (
            torch.distributed.all_reduce,
            self.timed(torch.distributed.all_reduce),
        )

        def all_reduce(*args, group=None, **kwargs):
            stages = parallel_state.get_pipeline_model_parallel_world_size()
            spans = 1 < stages == torch.distributed.get_world_size(group)
            return (timed_reduce if spans else reduce)(*args, group=group, **kwargs)

        torch.distributed.all_reduce = all_reduce

    def timed(self, function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if self.step:
                self.step["bubble_seconds"] += time.perf_counter() - start
            return result

        return call

    def begin(self):
        self.step = {"losses": [], "lengths": [], "padded_lengths": [], "bubble_seconds": 0.0}
        self.start = time.perf_counter()

    def note(self, name, value):
        if self.step:
            self.step[name].append(value)

    def end(self):
        self.steps.append({**self.step, "seconds": time.perf_counter() - self.start})
        self.step = None

    def write(self, **more):
        rank = torch.distributed.get_rank()
        record = {
            "rank": rank,
            "stage": parallel_state.get_pipeline_model_parallel_rank(),
            "tensor_rank": parallel_state.get_tensor_model_parallel_rank(),
            "data_rank": parallel_state.get_data_parallel_rank(),
            "steps": self.steps,
            **more,
        }
        Path(f"rank{rank}.json").write_text(json.dumps(record))


class Request:
    def __init__(self, wait, request):
        self.wait, self.is_completed = wait, request.is_completed


def packing(lengths, slots):
    real, padded = (
        torch.tensor([0, *accumulate(each)], dtype=torch.int32, device="cuda")
        for each in (lengths, slots)
    )
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=max(slots),
        max_seqlen_kv=max(slots),
    )


def forward(record, batch, model, packed, first_chunk=True):
    """Every rank reads its own copy of the batch. Gives what a schedule wants of a forward step."""
    lengths, slots = (batch[name].flatten().tolist() for name in ("lengths", "slots"))
    if first_chunk:  # Each chunk of an interleaved stage gets the same micro-batches.
        record.note("lengths", lengths)
        record.note("padded_lengths", slots)
    tokens, positions, labels, mask = (
        batch[name].cuda() for name in ("tokens", "positions", "labels", "mask")
    )
    assert not packed or len(tokens) == 1, "--packed needs --micro-batch-size 1"
    params = packing(lengths, slots) if packed else None
    output = model(tokens, positions, None, labels=labels, loss_mask=mask, packed_seq_params=params)
    return output, partial(loss, record, mask)


def loss(record, mask, losses):
    total, count = (losses.float() * mask).sum(), mask.sum()
    record.note("losses", (total / count).item())
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}
