"""Tiny random transformers models, and torch's own count of a step of one."""

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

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
    "bert": BASE,
    "roberta": BASE,
    "xlm-roberta": BASE,
    "distilbert": {"dim": 48, "hidden_dim": 80, "n_layers": 4, "n_heads": 4, "vocab_size": 104},
    "modernbert": {**BASE, "cls_token_id": 3, "sep_token_id": 4},
}
ROWS, LENGTH = 3, 19


def tiny_config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **{**TEXT[model_type], **changes})


def build(config, kind=None, **options):
    """Eager, since torch's counter reads 0 for the other kinds of attention and experts."""
    torch.manual_seed(0)
    kind = kind or ("MaskedLM" if "bert" in config.model_type else "CausalLM")
    options = {"attn_implementation": "eager", "experts_implementation": "eager", **options}
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config, **options).train()


def step_of(model, rows=ROWS, length=LENGTH, **inputs):
    inputs.setdefault("input_ids", torch.randint(5, 90, (rows, length)))
    return lambda: model(**inputs).logits.sum().backward()


def counted(step):
    """Without the outer product behind rotary embeddings, which is no work on tokens."""
    with FlopCounterMode(display=False) as counter:
        step()
    counts = counter.get_flop_counts()
    rotary = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - rotary
