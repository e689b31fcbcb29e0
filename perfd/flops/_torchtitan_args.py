"""Translates the `*ModelArgs` of torchtitan 0.2 into the keys of a Hugging Face config."""

from typing import Any

from perfd.flops._config import Config
from perfd.flops._layers import layer_count

_LATENT_KEYS = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def translate(args: Config, family: str) -> dict[str, Any]:
    """Return the config of the same model in transformers. `family` is torchtitan's name for it."""
    hidden, heads = args.size("dim"), args.size("n_heads")
    values = {
        "hidden_size": hidden,
        "num_hidden_layers": layer_count(args, "n_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": args.size("n_kv_heads", heads),
        "head_dim": args.size("head_dim", hidden // heads),
        "vocab_size": args.size("vocab_size"),
        "tie_word_embeddings": args.switch("enable_weight_tying"),
    }
    if family == "llama3":
        return {**values, "model_type": "llama", "intermediate_size": _inner_size(args)}
    if family == "qwen3" and not args.switch("moe_enabled"):
        return {**values, "model_type": "qwen3", "intermediate_size": args.size("hidden_dim")}

    if (moe := args.part("moe_args")) is None:
        raise args.error("moe_args", "is missing or null")
    shared, active = moe.size("num_shared_experts", least=0), moe.size("top_k")
    if family != "deepseek_v3" and shared != (1 if family == "llama4" else 0):
        raise moe.unsupported("num_shared_experts", f"{shared} in {family}")
    values |= {"num_local_experts": moe.size("num_experts"), "num_experts_per_tok": active}
    if family == "llama4":
        return values | _llama4(args, active + shared)
    inner = args.size("moe_inter_dim")
    if family == "qwen3":
        return {**values, "model_type": "qwen3_moe", "moe_intermediate_size": inner}
    if family == "gpt_oss":
        window = args.size("sliding_window_size")
        return {
            **values,
            "model_type": family,
            "intermediate_size": inner,
            "sliding_window": window,
        }
    return {
        **values,
        **{key: args.size(key) for key in _LATENT_KEYS},
        "model_type": family,
        "q_lora_rank": args.size("q_lora_rank", least=0),
        "intermediate_size": args.size("inter_dim"),
        "moe_intermediate_size": inner,
        "first_k_dense_replace": args.size("n_dense_layers", least=0),
        "n_shared_experts": shared,
    }


def _inner_size(args: Config, experts: int = 1) -> int:
    """Return the width of Llama's MLP, or of one of the `experts` that share that width."""
    size, factor = 8 * args.size("dim") // 3, args.get("ffn_dim_multiplier")
    if factor is not None:
        if type(factor) not in (int, float) or not 0 < factor < 1000:
            raise args.error("ffn_dim_multiplier", "must be a number between 0 and 1000")
        size = int(factor * size)
    size //= experts
    return size + -size % args.size("multiple_of")


def _llama4(args: Config, experts_per_token: int) -> dict[str, Any]:
    """Only flex attention has the chunks. The layers without rotary embeddings start at 0."""
    has_chunks = args.switch("use_flex_attn") or args.get("attn_type") == "flex"
    every = args.size("every_n_layers_nope", 0)
    sharing = experts_per_token if args.switch("auto_scale_hidden_dim") else 1
    return {
        "model_type": "llama4_text",
        "intermediate_size": _inner_size(args, sharing),
        "intermediate_size_mlp": _inner_size(args),
        "interleave_moe_layer_step": args.size("interleave_moe_layer_step"),
        "attention_chunk_size": args.size("fixed_attn_block_size") if has_chunks else None,
        "no_rope_layers": [int(not every or n % every > 0) for n in range(args.size("n_layers"))],
    }
