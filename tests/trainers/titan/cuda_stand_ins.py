"""Stand-ins for what torchtitan needs from CUDA, so that it trains on CPU ranks.

This module knows nothing of perfd. Call `install` before torchtitan is imported.

- The device is the CPU, with a name and memory statistics.
- Dense attention with the same mask replaces the flex kernel.
- `set_pg_timeouts` does nothing.
- For gloo, FSDP adds the gradients first and then divides them.
- For version 0.4, two imports and one argument of torch 2.15 are added.
"""

import importlib
import importlib.metadata
import types

import torch
from torch.nn.attention import flex_attention as flex

VERSION = importlib.metadata.version("torchtitan")[:3]


def dense_attention(q, k, v, *, block_mask, scale=None, return_aux=None, return_lse=False, **_):
    """Flex attention has no backward pass on a CPU. This applies the same mask to all pairs."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    mask = flex.create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], k.shape[2], q.device)
    scores = (q @ k.mT).float() * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(~mask, -torch.inf)
    output, lse = scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)
    if return_aux is not None:
        return output, flex.AuxOutput(lse=lse)
    return (output, lse) if return_lse else output


def imitate_torch_2_15():
    """Give torchtitan 0.4 the names that it takes from a newer torch. The test's jobs use none."""
    pipelining = importlib.import_module("torch.distributed.pipelining")
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object
    fsdp = importlib.import_module("torch.distributed.fsdp")
    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda *args, param_dtype_override_fn=None, **kwargs: policy(
        *args, **kwargs
    )


def install():
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda *_: "cpu"
    torch.cpu.get_device_properties = lambda *_: types.SimpleNamespace(total_memory=1 << 34)
    torch.cpu.memory_stats = lambda *_: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda *_: None
    # NCCL multiplies and adds in one reduction. With Gloo, FSDP must add first and then divide.
    collectives = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_collectives")
    factors = collectives._get_gradient_divide_factors
    collectives._get_gradient_divide_factors = lambda *args: factors(*args[:5], True)
    if VERSION == "0.4":
        imitate_torch_2_15()

    # It starts with a barrier on a GPU.
    importlib.import_module("torchtitan.distributed.utils").set_pg_timeouts = lambda *_, **__: None
    module, kind = {
        "0.2": ("attention", "FlexAttentionWrapper"),
        "0.3": ("common.attention", "FlexAttention"),
        "0.4": ("common.attention.attention", "FlexInnerAttention"),
    }[VERSION]
    attention = importlib.import_module(f"torchtitan.models.{module}")
    getattr(attention, kind)._compiled_flex_attn = dense_attention
    attention._compiled_create_block_mask = flex.create_block_mask
