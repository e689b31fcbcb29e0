"""Finds the formula for a config's model_type: its language model, and its vision tower."""

import re
from collections.abc import Callable
from typing import NamedTuple

from perfd.flops import _torchtitan, _vision
from perfd.flops._config import Config
from perfd.flops._defaults import MISTRAL_SMALL
from perfd.flops._languages import LANGUAGES
from perfd.flops._shapes import Language

_OLDER_NAMES = {
    **dict.fromkeys(("n_embd", "dim"), "hidden_size"),
    **dict.fromkeys(("n_inner", "hidden_dim", "ffn_hidden_size"), "intermediate_size"),
    **dict.fromkeys(("n_layer", "n_layers"), "num_hidden_layers"),
    **dict.fromkeys(("n_head", "n_heads"), "num_attention_heads"),
    "num_experts": "num_local_experts",
    "num_local_experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "_sliding_window_pattern": "sliding_window_pattern",
}


class _VisionLanguage(NamedTuple):
    build_tower: Callable[[Config, int], _vision.Tower | None] | None  # None: only text counts
    text_type: str  # unless its text_config names another
    root: str = "model.language_model."


_VISION_LANGUAGES = {
    "llava": _VisionLanguage(_vision.llava, "llama"),
    "gemma3": _VisionLanguage(_vision.gemma3, "gemma3_text"),
    "gemma4": _VisionLanguage(None, "gemma4_text"),
    "llama4": _VisionLanguage(_vision.llama4, "llama4_text", "language_model.model."),
    "mistral3": _VisionLanguage(None, "mistral"),
    "kimi_k25": _VisionLanguage(None, "deepseek_v3"),
    "qwen2_vl": _VisionLanguage(_vision.qwen2_vl, "qwen2_vl_text"),
    "qwen2_5_vl": _VisionLanguage(_vision.qwen2_5_vl, "qwen2_5_vl_text"),
    "qwen3_vl": _VisionLanguage(_vision.qwen3_vl, "qwen3_vl_text"),
    "qwen3_vl_moe": _VisionLanguage(_vision.qwen3_vl, "qwen3_vl_moe_text"),
    "qwen3_5": _VisionLanguage(_vision.qwen3_5, "qwen3_5_text"),
    "qwen3_5_moe": _VisionLanguage(_vision.qwen3_5, "qwen3_5_moe_text"),
}

MODEL_TYPES = tuple(sorted({*LANGUAGES, *_VISION_LANGUAGES}))


def load(source: object) -> Config:
    """Read a model's config. Some keys mean something else in a config object than in a file."""
    if torchtitans := _torchtitan.load(source):
        return torchtitans
    config = Config.load(source, "config.json")
    model_type = getattr(source, "model_type", None)
    # An object's version is the one that runs. Before 5.2, only custom code reads is_causal.
    is_older = re.match(r"4\.|5\.[01]\.", str(config.get("transformers_version")))
    if model_type and is_older and not config.get("auto_map"):
        config = config.with_values(is_causal=None)
    if model_type and not config.get("auto_map"):  # only DeepSeek's own code reads it
        config = config.with_values(moe_layer_freq=None)
    if model_type == "mistral":  # AutoConfig loads a file that has layer_types as a Ministral
        return config.with_values(layer_types=None)
    if model_type == "gemma3_text" and config.switch("use_bidirectional_attention"):
        # The object holds half of the window. Only some versions of to_dict() double it again.
        return config.with_values(sliding_window=2 * (getattr(source, "sliding_window", 0) or 0))
    return config


def _refuse_unknown_work(config: Config, text: Config, text_type: str) -> None:
    """Raise if a key that any family may have changes the work. `text` may be `config`."""
    is_gemma4 = text_type == "gemma4_text"  # its formula reads several of these keys
    for each in (config, text, config.part("vision_config") or config):
        if not (is_gemma4 and each is text):
            each.refuse("per_layer_config")
    if config.get("auto_map"):  # transformers' code for the other families ignores them
        if text_type != "llama4_text":
            text.refuse("attention_chunk_size")
        if not is_gemma4:
            text.refuse("num_kv_shared_layers")
    if not is_gemma4 and "num_experts_per_tok" not in LANGUAGES[text_type].defaults:
        # Custom code, under a dense family's name.
        text.refuse("num_local_experts", "num_experts", "n_routed_experts")
    if config.get("model_type") in _VISION_LANGUAGES:
        # These build masks of their own, so the work depends on the version and the kernel.
        if not is_gemma4:
            text.refuse("use_bidirectional_attention")
        for each in (config, text):
            if each.get("is_causal") is False:
                raise each.unsupported("is_causal", "false in a vision-language model")


def read(config: Config) -> tuple[Config, Language, _vision.Tower | None]:
    """Return the language model's config with its defaults, its shape, and the tower if any."""
    if isinstance(config, _torchtitan.Tree):
        return config, config.language, None
    model_type = text_type = config.text("model_type")
    text, root, build_tower = config, "model.", None
    if model_type in _VISION_LANGUAGES:
        build_tower, text_type, root = _VISION_LANGUAGES[model_type]
        # Older Qwen-VL configs have the language model's keys at the top.
        text = config.part("text_config") or config
        if model_type == "mistral3" and text is config:
            text = config.with_defaults(MISTRAL_SMALL)
        if text.get("model_type") not in (None, model_type):
            text_type = text.text("model_type")
    if text_type not in LANGUAGES:
        known = [name for name in MODEL_TYPES if name.removesuffix("_text") == name]
        raise text.unknown_type(f". Known: {', '.join(known)}")
    _refuse_unknown_work(config, text, text_type)
    family = LANGUAGES[text_type]
    if config.get("mm_vision_tower") and config.get("vision_config") is None:
        build_tower = None  # the original LLaVA names its tower, and does not describe it
    text = text.renamed(_OLDER_NAMES).with_defaults({**family.defaults, "model_type": text_type})
    language = family.build(text, root)
    return text, language, build_tower(config, language.hidden_size) if build_tower else None
