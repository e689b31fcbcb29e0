"""Runs a model in the form that perfd's formulas charge for, so that torch can count that form.

transformers' fallbacks do other arithmetic than the conventions in docs/flops.md. The stand-ins
here give the same outputs, and know nothing of the formulas.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.nn import functional
from transformers.activations import ACT2FN


def _all_or_no_gradients(*tensors):
    """A fused kernel's backward pass gives the gradients of all its inputs together."""
    zero = sum(0 * each.sum() for each in tensors)
    return zero, *(each + zero for each in tensors)


def _delta_rule(query, key, value, g, beta, **_):
    zero, query, key, value, g, beta = _all_or_no_gradients(query, key, value, g, beta)
    heads, width = value.shape[2], key.shape[-1]
    query, key = (
        (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            heads // each.shape[2], dim=2
        )
        for each in (query, key)
    )
    state, outputs = zero.expand(len(value), heads, width, value.shape[-1]), []
    steps = (each.unsqueeze(-2) for each in (query * width**-0.5, key, value))
    gates = (each[..., None, None] for each in (g.exp(), beta))
    for q, k, v, decay, rate in zip(*(each.unbind(1) for each in (*steps, *gates)), strict=True):
        state = state * decay
        state = state + k.mT @ (rate * (v - k @ state))
        outputs.append(q @ state)
    return torch.stack(outputs, 1).squeeze(-2), state


def _mamba2(x, dt, a, b, c, *, dt_bias, dt_limit, return_final_states, **options):
    zero, x, dt, b, c = _all_or_no_gradients(x, dt, b, c)
    dt = functional.softplus(dt + dt_bias).clamp(*dt_limit)[..., None, None]
    b, c = (each.repeat_interleave(x.shape[2] // each.shape[2], dim=2) for each in (b, c))
    steps = (dt * a[:, None, None]).exp(), dt * x.unsqueeze(-1), b.unsqueeze(-2), c.unsqueeze(-1)
    state, outputs = zero, []
    for decay, written, to, read in zip(*(each.unbind(1) for each in steps), strict=True):
        state = state * decay + written @ to
        outputs.append(state @ read)
    output = torch.stack(outputs, 1).squeeze(-1) + options["D"][:, None] * x
    return (output, state) if return_final_states else output


def _convolution(module, inputs, *_, activation, **__):
    """Compute one output for each token. The fallback computes more, and drops them."""
    kernel = module.kernel_size[0]
    windows = functional.pad(inputs, (kernel - 1, 0)).unfold(-1, kernel, 1).transpose(0, 1)
    outputs = windows.flatten(1, 2) @ module.weight.mT
    outputs = outputs.view(windows.shape[:3]).transpose(0, 1)
    return ACT2FN[activation](outputs if module.bias is None else outputs + module.bias[:, None])


def _active_experts(self, states):
    """Run only the experts that the router chose. transformers runs all of Llama 4's."""
    states = states.reshape(-1, self.hidden_dim)
    scores, logits = self.router(states)
    chosen, routed = logits.topk(self.top_k).indices, torch.zeros_like(states)
    for expert in chosen.unique():
        rows = (chosen == expert).nonzero()[:, 0]
        scaled = states[rows] * scores[rows, expert, None]
        gate, up = (scaled @ self.experts.gate_up_proj[expert]).chunk(2, dim=-1)
        outputs = (up * self.experts.act_fn(gate)) @ self.experts.down_proj[expert]
        routed = routed.index_add(0, rows, outputs)
    return routed + self.shared_expert(states), logits


_DELTA_RULE = {"torch_chunk_gated_delta_rule": _delta_rule, "causal_conv1d_forward": _convolution}
_STAND_INS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), _DELTA_RULE),
    "nemotron_h": {"mamba2_chunk_scan": _mamba2, "causal_conv1d_forward": _convolution},
    "llama4": {"Llama4TextMoe.forward": _active_experts},
}


@contextlib.contextmanager
def by_convention(model):
    """Inside the block, any count of a step of `model` follows perfd's conventions.

    The block must hold the forward and the backward pass. It changes only the families whose
    formula differs from what transformers runs, and no other model.
    """
    sources = {type(module).__module__ for module in model.modules()}
    with contextlib.ExitStack() as stack:
        for family, stand_ins in _STAND_INS.items():
            if (source := f"transformers.models.{family}.modeling_{family}") in sources:
                for name, stand_in in stand_ins.items():
                    owner, _, name = name.rpartition(".")
                    target = getattr(sys.modules[source], owner) if owner else sys.modules[source]
                    stack.enter_context(mock.patch.object(target, name, stand_in))
        yield
