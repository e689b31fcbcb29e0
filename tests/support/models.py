"""Tiny random transformers models, and torch's own count of a step of one."""

import contextlib
import copy

import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.flop_counter import FlopCounterMode

from tests.support.conventions import by_convention

# No two sizes are alike, so that a formula that mixes them up cannot pass.
BASE = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 104,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {**BASE, "num_key_value_heads": 2}
WIDE_HEADS = {**GROUPED, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
LATENT = {
    **BASE,
    **EXPERTS,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 8, "mlp_only_layers": [1]}
WINDOWED_KINDS = ["sliding_attention", "full_attention"] * 2
INDEXER = {"index_n_heads": 3, "index_head_dim": 12, "index_topk": 7}
DELTA_RULE = {
    **WIDE_HEADS,
    "num_hidden_layers": 2,  # the recurrence is slow to count
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 5,
}
SHARED_EXPERT = {**EXPERTS, "num_experts": 5, "shared_expert_intermediate_size": 56}
TEXT = {
    "llama": WIDE_HEADS,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gpt2": {
        "n_embd": 48,
        "n_layer": 4,
        "n_head": 4,
        "vocab_size": 104,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "gpt_neox": BASE,
    "phi3": GROUPED,
    "qwen2": GROUPED,
    "qwen3": WIDE_HEADS,
    "gemma": WIDE_HEADS,
    "gemma2": WIDE_HEADS,
    "gemma3_text": WIDE_HEADS,
    "mixtral": {**GROUPED, "num_local_experts": 5, "num_experts_per_tok": 3},
    "qwen2_moe": {**GROUPED, **QWEN_EXPERTS, "shared_expert_intermediate_size": 56},
    "qwen3_moe": {**WIDE_HEADS, **QWEN_EXPERTS, "decoder_sparse_step": 2},
    "gpt_oss": {**WIDE_HEADS, "num_local_experts": 5, "num_experts_per_tok": 3},
    "deepseek_v3": LATENT,
    "ministral3": WIDE_HEADS,
    "glm4": WIDE_HEADS,
    "granite": GROUPED,
    "olmo2": GROUPED,
    "olmo3": GROUPED,
    "smollm3": GROUPED,
    "gemma4_text": {
        **WIDE_HEADS,
        "layer_types": WINDOWED_KINDS,
        "global_head_dim": 24,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 104,
    },
    "glm4_moe": {**WIDE_HEADS, **EXPERTS, "n_routed_experts": 5, "n_shared_experts": 2},
    "minimax_m2": {**WIDE_HEADS, "num_local_experts": 5, "num_experts_per_tok": 3},
    "llama4_text": {
        **WIDE_HEADS,
        "intermediate_size_mlp": 112,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 8,
    },
    "deepseek_v2": LATENT,
    "deepseek_v32": {**LATENT, **INDEXER},
    "glm_moe_dsa": {**LATENT, **INDEXER, "index_topk_pattern": "FSSF"},
    "deepseek_v4": {
        **{key: value for key, value in BASE.items() if key != "intermediate_size"},
        **EXPERTS,
        **INDEXER,
        "num_hidden_layers": 3,
        "compress_ratios": [4, 128, 0, 0],
        "compress_rate_hca": 6,
        "n_routed_experts": 5,
        "head_dim": 16,
        "q_lora_rank": 20,
        "o_groups": 2,
        "o_lora_rank": 14,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 1,
        "sliding_window": 5,
    },
    "qwen3_next": {**DELTA_RULE, **SHARED_EXPERT, "mlp_only_layers": [1]},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": {**DELTA_RULE, **SHARED_EXPERT},
    "nemotron_h": {
        **WIDE_HEADS,
        **EXPERTS,
        "hybrid_override_pattern": "ME*-",
        "mamba_num_heads": 6,
        "mamba_head_dim": 10,
        "ssm_state_size": 14,
        "n_groups": 2,
        "conv_kernel": 5,
        "chunk_size": 8,
        "n_routed_experts": 5,
        "moe_shared_expert_intermediate_size": 56,
    },
    "bert": BASE,
    "roberta": BASE,
    "xlm-roberta": BASE,
    "distilbert": {"dim": 48, "hidden_dim": 80, "n_layers": 4, "n_heads": 4, "vocab_size": 104},
    "modernbert": {**BASE, "cls_token_id": 3, "sep_token_id": 4},
}
ROWS, LENGTH = 3, 19


def tiny_config(model_type, **changes):
    values = copy.deepcopy({**TEXT[model_type], **changes})  # some configs change their lists
    return transformers.AutoConfig.for_model(model_type, **values)


def build(config, kind=None, **options):
    """Eager, since torch's counter reads 0 for the other kinds of attention and experts."""
    torch.manual_seed(0)
    kind = kind or ("MaskedLM" if "bert" in config.model_type else "CausalLM")
    options = {"attn_implementation": "eager", "experts_implementation": "eager", **options}
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config, **options).train()


def step_of(model, rows=ROWS, length=LENGTH, **inputs):
    """Return a function that runs one step, in the form that perfd's conventions charge for."""
    inputs.setdefault("input_ids", torch.randint(5, 90, (rows, length)))

    def step():
        with by_convention(model):
            model(**inputs).logits.sum().backward()

    return step


class _NoTracking(contextlib.nullcontext):
    """Replaces torch's module tracker, whose hooks fail in some checkpointed layers."""

    parents = frozenset({"Global"})


def counted(step):
    """Without the outer product behind rotary embeddings, which is no work on tokens."""
    counter, rotary = FlopCounterMode(display=False), []
    counter.mod_tracker = _NoTracking()

    def note(module, *_):
        if type(module).__name__.endswith("RotaryEmbedding"):
            rotary.append(counter.get_total_flops())

    with register_module_forward_pre_hook(note), register_module_forward_hook(note), counter:
        step()
    return counter.get_total_flops() - (sum(rotary[1::2]) - sum(rotary[::2]))
