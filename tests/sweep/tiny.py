"""Builds a tiny model of any type in transformers, with a batch for it."""

import copy
import inspect
import math
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.models import TEXT

KINDS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
MOST_WEIGHTS, ROWS, LAYERS = 150e6, 2, 4
# The value for each key of a config that matches. The first match counts.
SIZES = {
    r"(pad|bos|eos|decoder_start|sep|cls|unk)_(token_id|index)": 1,
    r".*layerdrop": 0.0,  # two trainings must do the same work
    r"(\w+_)?vocab_size\w*(?<!type_vocab_size)": 256,
    r"hidden_size|d_model|n_embd|n_embed|embed_dim|emb_dim|embedding_(size|dim)|dim|d_embed": 64,
    r"word_embed_proj_dim|attention_hidden_size|lru_width": 64,
    r".*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|n_inner|dff|d_inner|dim_ff": 96,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|num_(en|de)coder_layers": LAYERS,
    r"(num_|n_)?(encoder_|decoder_)?(attention_|key_value_|kv_)?heads?": 4,
    r"head_dim|d_kv|d_head|head_size|v_head_dim|kv_channels|dim_head": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(q|kv)_lora_rank": 24,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok\w*|moe_(top)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"mamba_(n_|num_)heads": 8,
    r"mamba_(d_head|head_dim|d_state|chunk_size)|state_size|chunk_size": 16,
    r"mamba_d_ssm": 128,
    r"n_groups": 1,
}
_LATENT = {"qk_head_dim": 16, "head_dim": 8}
_HYBRID = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "use_mamba_kernels": False,
    "attention_hidden_size": 128,
    "attention_head_dim": 32,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# For types whose defaults are incomplete, or whose sizes depend on each other.
CHANGES = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "axk1": _LATENT,
    "bailing_hybrid": {**_LATENT, "num_expert_group": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}, "logit_scale": 1.0},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "efficientnet": {"image_size": 64},
    "falcon_h1": {"mamba_d_head": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {**_LATENT, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        **dict.fromkeys(("indexer_n_heads", "indexer_kv_heads"), 1),
        **dict.fromkeys(("indexer_head_dim", "indexer_budget"), 16),
        "indexer_compress_ratio": 4,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": {**_HYBRID, "mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
}
_LAYER_KEYS = r"(num_|n_)(hidden_)?layers?"


def shrunk(values, keep):
    """Return a config's values with small sizes. Keys that match `keep` stay."""
    layers = next((v for k, v in values.items() if re.fullmatch(_LAYER_KEYS, str(k))), None)
    result = {}
    for key, value in values.items():
        sizes = (size for name, size in SIZES.items() if re.fullmatch(name, str(key)))
        if re.fullmatch(keep, str(key)):
            result[key] = value
        elif isinstance(value, dict):
            result[key] = shrunk(value, keep)
        elif type(value) in (int, float) and value > 0:
            result[key] = min(value, next(sizes, value))
        elif isinstance(value, list) and len(value) == layers and "layers" not in keep:
            # Keep each kind of layer.
            kinds = [each for n, each in enumerate(value) if each not in value[:n]]
            result[key] = (kinds * LAYERS)[: min(LAYERS, layers)]
        else:
            result[key] = value
    return result


def configs_for(kind, model_type):
    """Yield functions that make a config, from the smallest to the type's default."""
    config = transformers.CONFIG_MAPPING[model_type]
    if model_type in TEXT:
        yield lambda: config(**copy.deepcopy(TEXT[model_type]))
    if model_type in CHANGES:
        values = shrunk(config().to_dict(), "") | CHANGES[model_type]
        yield lambda: config(**values)
    if kind != "ImageClassification":
        for keep in ("", r".*layers|.*layer", r".*head.*|.*dim|hidden_size|d_model|.*rank"):
            yield lambda keep=keep: config.from_dict(shrunk(config().to_dict(), keep))
    yield config
    yield lambda: config.from_dict(shrunk(config().to_dict(), ""))


def model_for(kind, config, **options):
    auto = getattr(transformers, f"AutoModelFor{kind}")
    config.use_cache, config.architectures = False, []
    if kind == "Seq2SeqLM" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    with torch.device("meta"):
        weights = auto.from_config(copy.deepcopy(config)).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"{weights:,} weights")
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32, **options).train()


def batch_for(kind, model, step):
    """Text has another length in some steps."""
    generator = torch.Generator().manual_seed(step)
    if kind == "ImageClassification" and model.config.model_type == "imagegpt":
        return {"input_ids": torch.randint(90, (ROWS, 32), generator=generator)}
    if kind == "ImageClassification":
        config = getattr(model.config, "vision_config", model.config)
        size = getattr(config, "image_size", None) or 64
        size = size if isinstance(size, list | tuple) else (size, size)
        images = torch.randn(ROWS, 3, *size[-2:], generator=generator)
        return {"pixel_values": images}
    source, target = ((32, 16), (64, 32))[step % 3 == 2]
    ids = torch.randint(5, 90, (ROWS, source), generator=generator)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
    if kind == "Seq2SeqLM" and model.config.is_encoder_decoder:
        batch["labels"] = batch["decoder_input_ids"] = ids[:, :target].clone()
    names = inspect.signature(model.forward).parameters
    return {name: each for name, each in batch.items() if name in names}


def train(kind, model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for step in range(steps):
        output = model(**batch_for(kind, model, step))
        loss = output[0].square().mean() if output.get("loss") is None else output.loss
        loss.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if not math.isfinite(loss.mean().item()):
        raise ValueError("the loss is not finite")
