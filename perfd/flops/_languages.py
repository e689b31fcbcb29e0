"""Every language model that has a formula. The defaults are those of transformers 5.

A config saved by transformers 4 leaves out of its nested parts whatever equals the default.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from perfd.flops import _classic, _custom_code, _linear_attention, _sparse_attention, _text
from perfd.flops import _defaults as keys
from perfd.flops import _feed_forward as _mlps
from perfd.flops._config import Config
from perfd.flops._gemma4 import gemma4
from perfd.flops._layers import grouped_attention, has_rope, latent_attention
from perfd.flops._llama4 import llama4
from perfd.flops._shapes import Language

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)


class Family(NamedTuple):
    build: Callable[[Config, str], Language]  # from the config, and the prefix of its modules
    defaults: Mapping[str, Any]


def _family(build: Callable[..., Language], *sizes: int | None, **more: Any) -> Family:
    """`sizes` are the defaults of _SIZES. None is derived from the others."""
    return Family(build, {**dict(zip(_SIZES, sizes, strict=True)), **more})


def _qwen_window(config: Config) -> bool:
    return config.switch("use_sliding_window")


def _early(config: Config, number: int) -> bool:
    return number < config.size("max_window_layers", least=0)


_llama = _text.decoder
_mistral = partial(_llama, slides=lambda c, n: True)
_all_sliding = partial(_mistral, reads_layer_types=False)
_phi3 = partial(
    _all_sliding,
    feed_forward=_mlps.fused_gated,
    attend=partial(grouped_attention, names=("self_attn.qkv_proj", "self_attn.o_proj")),
)
_qwen = partial(_llama, slides=lambda c, n: _qwen_window(c) and not _early(c, n))
_alternating = partial(_llama, slides=lambda c, n: n % 2 == 0)
_gemma2 = partial(_alternating, has_post_norm=True)
_gemma3 = partial(
    _gemma2,
    slides=lambda c, n: (n + 1) % c.size("sliding_window_pattern") > 0,
    has_encoder_mode=True,
)
_mixtral = partial(_all_sliding, feed_forward=_mlps.mixtral_experts)
_gpt_oss = partial(_alternating, feed_forward=_mlps.gpt_oss_experts)
_qwen_moe = partial(_llama, feed_forward=_mlps.qwen_experts)
_qwen2_moe = partial(_qwen_moe, slides=lambda c, n: _qwen_window(c) and n % 2 == 0 and _early(c, n))
_qwen3_moe = partial(_qwen_moe, slides=lambda c, n: _qwen_window(c), reads_layer_types=False)
_deepseek = partial(_llama, feed_forward=_mlps.deepseek_experts, attend=latent_attention)
_glm4 = partial(_llama, feed_forward=_mlps.fused_gated, has_post_norm=True)
_glm4_moe = partial(_llama, feed_forward=_mlps.deepseek_experts)
_minimax = partial(_llama, feed_forward=_mlps.minimax_experts)
_olmo2 = partial(_llama, attend=_text.attention_without_a_norm, has_post_norm=True)
_olmo3 = partial(_olmo2, slides=lambda c, n: (n + 1) % 4 > 0)
_smollm3 = partial(_llama, slides=lambda c, n: _qwen_window(c) and not has_rope(c, n))
_qwen3_5 = _linear_attention.qwen
_qwen3_5_moe = partial(_qwen3_5, feed_forward=_mlps.qwen3_5_experts)
_qwen3_next = partial(_qwen3_5, feed_forward=_mlps.qwen_experts, is_fused=True)
_nemotron_h = _linear_attention.nemotron_h
_deepseek_v32, _deepseek_v4 = _sparse_attention.deepseek_v32, _sparse_attention.deepseek_v4
_glm_moe_dsa = partial(_deepseek_v32, shares_indexers=True)
_gpt2 = partial(
    _classic.classic,
    stack="transformer.h",
    attention_names=("attn.c_attn", "attn.c_proj"),
    mlp_names=("mlp.c_fc", "mlp.c_proj"),
    head=("lm_head",),
)
_neox = partial(
    _classic.classic,
    stack="gpt_neox.layers",
    attention_names=("attention.query_key_value", "attention.dense"),
    mlp_names=("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    head=("lm_head",),
)
_bert = partial(
    _classic.classic,
    stack="bert.encoder.layer",
    attention_names=(
        *(f"attention.self.{name}" for name in ("query", "key", "value")),
        "attention.output.dense",
    ),
    mlp_names=("intermediate.dense", "output.dense"),
    head=("cls.predictions.decoder", "cls.predictions.transform.dense"),
    is_encoder=True,
)
_roberta = partial(_bert, stack="roberta.encoder.layer", head=("lm_head.decoder", "lm_head.dense"))
_distilbert = partial(
    _bert,
    stack="distilbert.transformer.layer",
    attention_names=[f"attention.{name}_lin" for name in ("q", "k", "v", "out")],
    mlp_names=("ffn.lin1", "ffn.lin2"),
    head=("vocab_projector", "vocab_transform"),
    has_decoder_mode=False,
)

_NO_SIZES = (None,) * len(_SIZES)  # the config must give them

# fmt: off
LANGUAGES = {
    #                                     hidden, MLP, layers, heads, key heads, vocabulary
    "llama": _family(_llama,              4096, 11008, 32, 32, None, 32000),
    "mistral": _family(_mistral,          4096, 14336, 32, 32, 8, 32000, **keys.WINDOW),
    "ministral3": _family(_all_sliding,   4096, 14336, 34, 32, 8, 131072, head_dim=128),
    "phi3": _family(_phi3,                3072, 8192, 32, 32, None, 32064),
    "gpt2": _family(_gpt2,                768, None, 12, 12, None, 50257, **keys.TIED,
                                          resid_pdrop=0.1),
    "gpt_neox": _family(_neox,            6144, 24576, 44, 64, None, 50432,
                                          use_parallel_residual=True),
    "qwen2": _family(_qwen,               4096, 22016, 32, 32, 32, 151936, **keys.QWEN),
    "qwen3": _family(_qwen,               4096, 22016, 32, 32, 32, 151936, **keys.QWEN,
                                          head_dim=128),
    "gemma": _family(_llama,              3072, 24576, 28, 16, 16, 256000, **keys.GEMMA),
    "gemma2": _family(_gemma2,            2304, 9216, 26, 8, 4, 256000, **keys.GEMMA),
    "gemma3_text": _family(_gemma3,       2304, 9216, 26, 8, 4, 262208, **keys.GEMMA,
                                          sliding_window_pattern=6),
    "gemma4_text": _family(gemma4,        2304, 9216, 30, 8, 4, 262144, **keys.GEMMA4),
    "glm4": _family(_glm4,                4096, 13696, 40, 32, 2, 151552, head_dim=128),
    "granite": _family(_llama,            4096, 11008, 32, 32, None, 32000),
    "olmo2": _family(_olmo2,              4096, 11008, 32, 32, None, 50304),
    "olmo3": _family(_olmo3,              4096, 11008, 32, 32, None, 50304, **keys.WINDOW),
    "smollm3": _family(_smollm3,          2048, 11008, 36, 16, 4, 128256, **keys.TIED,
                                          **keys.NO_ROPE),
    "mixtral": _family(_mixtral,          4096, 14336, 32, 32, 8, 32000, **keys.MIXTRAL),
    "qwen2_moe": _family(_qwen2_moe,      2048, 5632, 24, 16, 16, 151936, **keys.MOE_2,
                                          shared_expert_intermediate_size=5632),
    "qwen3_moe": _family(_qwen3_moe,      2048, 6144, 24, 32, 4, 151936, **keys.MOE_3),
    "gpt_oss": _family(_gpt_oss,          2880, 2880, 36, 64, 8, 201088, **keys.GPT_OSS),
    "glm4_moe": _family(_glm4_moe,        4096, 10944, 46, 96, 8, 151552, **keys.GLM4_MOE),
    "minimax_m2": _family(_minimax,       3072, 1536, 62, 48, 8, 200064, **keys.MINIMAX),
    "llama4_text": _family(llama4,        5120, 8192, 48, 40, 8, 202048, **keys.LLAMA4),
    "deepseek_v2": _family(_deepseek,     4096, 11008, 32, 32, None, 102400, **keys.DEEPSEEK_V2),
    "deepseek_v3": _family(_deepseek,     7168, 18432, 61, 128, 128, 129280, **keys.DEEPSEEK),
    "kimi_k2": _family(_deepseek,         7168, 18432, 61, 128, 128, 129280, **keys.DEEPSEEK),
    "deepseek_v32": _family(_deepseek_v32, 7168, 18432, 61, 128, 128, 129280, **keys.DEEPSEEK_V32),
    "deepseek_v4": _family(_deepseek_v4,  4096, None, 43, 64, 1, 129280, **keys.DEEPSEEK_V4),
    "glm_moe_dsa": _family(_glm_moe_dsa,  6144, 12288, 78, 64, 64, 154880, **keys.GLM_MOE_DSA),
    "qwen3_next": _family(_qwen3_next,    2048, 5632, 48, 16, 2, 151936, **keys.QWEN3_NEXT),
    "qwen3_5_text": _family(_qwen3_5,     4096, 12288, 32, 16, 4, 248320, **keys.QWEN3_5),
    "qwen3_5_moe_text": _family(_qwen3_5_moe, 2048, None, 40, 16, 2, 248320, **keys.QWEN3_5_MOE),
    "nemotron_h": _family(_nemotron_h,    4096, 21504, None, 32, 8, 131072, **keys.NEMOTRON_H),
    "bert": _family(_bert,                768, 3072, 12, 12, None, 30522, **keys.TIED),
    "roberta": _family(_roberta,          768, 3072, 12, 12, None, 50265, **keys.TIED),
    "xlm-roberta": _family(_roberta,      768, 3072, 12, 12, None, 30522, **keys.TIED),
    "distilbert": _family(_distilbert,    768, 3072, 6, 12, None, 30522, **keys.TIED),
    "modernbert": _family(_classic.modernbert, 768, 1152, 22, 12, None, 50368, **keys.MODERNBERT),
    "qwen2_vl_text": _family(_qwen,       8192, 29568, 80, 64, 8, 152064, **keys.QWEN_VL),
    "qwen2_5_vl_text": _family(_qwen,     8192, 29568, 80, 64, 8, 152064, **keys.QWEN_VL),
    "qwen3_vl_text": _family(_llama,      4096, 22016, 32, 32, 32, 151936, head_dim=128),
    "qwen3_vl_moe_text": _family(_qwen_moe, 2048, 5632, 24, 16, 16, 151936, **keys.MOE_2),
    "qwen": _family(_custom_code.qwen1,   4096, 22016, 32, 32, None, 151936, kv_channels=128),
    "mimo": _family(_qwen,                4096, 22016, 32, 32, 32, 151936, **keys.QWEN),
    "internlm2": _family(_custom_code.internlm2, *_NO_SIZES),
    "chatglm": _family(_custom_code.chatglm, *_NO_SIZES),
}
# fmt: on
