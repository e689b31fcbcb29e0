"""Reads torchtitan's model configs. It goes by class and field names, and imports no torchtitan.

Since 0.3, a config is a tree with a node for each module. A matmul or a class that is not known
here is refused. `_torchtitan_args` has the flat configs of 0.2.

Under "full", each size of each family is within 0.3% of torchtitan's own figure, except that:
- 0.2 leaves out a tied head. For Qwen3 0.6B, perfd's figure is 17% higher at 4,096 tokens, and up
  to 35% on short rows.
- 0.3 leaves out the delta rule, and the attention and the head of multi-token prediction. It adds
  the FLOPs of Muse Glimmer's vision tower to each token.
- 0.4 follows sliding windows, and "full" does not.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from perfd.flops._config import Config, ConfigError
from perfd.flops._shapes import BlockShape, Language, Linear, Part, Product, Scores, Sublayer
from perfd.flops._torchtitan_args import translate

# qwen3_5 also has Qwen3.6 and Qwen3.8.
_FAMILIES = ("llama3", "qwen3", "qwen3_5", "deepseek_v3", "kimi_k2_7", "gpt_oss", "muse_glimmer")
_DELTA_RULE_MATMULS = 3
_MOST_DEPTH = 16
# A matmul's field: its turn within the module, the activations that it feeds, and those it reads.
_Roles = dict[str, tuple[int, str, str]]
_ATTENTION: _Roles = {
    **{name: (0, name[1:], "") for name in ("wq", "wk", "wv", "wkv", "wqkv")},
    **{f"w{x}_{half}": (turn, x, "") for x in ("q", "kv") for turn, half in enumerate("ab")},
    "o_gate": (0, "z", "qkv"),
    "wo": (2, "qkv", "qkvz"),
}
_DELTA_RULE: _Roles = {
    **{f"in_proj_{x}": (0, "g" if x in "ab" else x, "qkv") for x in "qkvzab"},
    **{f"conv_{x}": (1, x, "") for x in "qkv"},
    "out_proj": (2, "qkv", "qkvz"),
}
_FEED_FORWARD: _Roles = {
    **dict.fromkeys(("w1", "w3", "w13", "gate"), (0, "qkv", "")),
    "w2": (1, "qkv", ""),
}
_LAYER_PARTS = ("attention", "delta_net", "feed_forward", "moe", "eh_proj")


class Tree(Config):
    """The config of a model since torchtitan 0.3, and the shape that it describes."""

    def __init__(self, model: Config) -> None:
        _refuse_lora(model)
        family = _family_of(model, _FAMILIES)
        is_tied = model.switch("enable_weight_tying")
        super().__init__({"model_type": family, "tie_word_embeddings": is_tied}, "torchtitan")
        self.language = _language(model)


def load(source: Any) -> Config | None:
    """Read a model's config, its spec or its trainer's config. None if it is not torchtitan's."""
    if not any(kind.__module__.startswith("torchtitan.") for kind in type(source).__mro__):
        return None
    if not dataclasses.is_dataclass(source):
        raise ConfigError(f"pass torchtitan's config of the model, not a {type(source).__name__}")
    if type(source).__name__ == "JobConfig":
        raise ConfigError("a JobConfig only names its model: pass the trainer's model_args")
    for name in ("model_spec", "model"):
        if dataclasses.is_dataclass(inner := getattr(source, name, None)):
            source = inner
    model = Config(_plain(source, _MOST_DEPTH), "torchtitan")
    if model.has("n_layers") and not model.has("layers"):
        family = _family_of(model, ("llama3", "llama4", "qwen3", "deepseek_v3", "gpt_oss"))
        return Config(translate(model, family), "torchtitan")
    return Tree(model)


def _plain(value: Any, depth: int) -> Any:
    """Turn dataclasses, and lists of them, into dicts. "class" has a node's class and its bases."""
    if depth and dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {
            **{name: _plain(getattr(value, name, None), depth - 1) for name in names},
            "class": [f"{kind.__module__}.{kind.__qualname__}" for kind in type(value).__mro__],
        }
    if depth and isinstance(value, list) and any(map(dataclasses.is_dataclass, value)):
        return {str(number): _plain(each, depth - 1) for number, each in enumerate(value)}
    return None if isinstance(value, dict) else value


def _family_of(node: Config, known: tuple[str, ...]) -> str:
    """Return the folder under torchtitan/models that a node's class comes from, if it is known."""
    classes = node.texts("class")
    # An experiment's subclass changes how a model runs. A user's may change what it computes.
    folders = [each.split(".")[2] for each in classes if each.startswith("torchtitan.models.")]
    if not (folders and folders[0] in known and classes[0].startswith("torchtitan")):
        raise node.unsupported("class", classes[0] if classes else "missing")
    return folders[0]


def _refuse_lora(node: Config) -> None:
    """LoRA replaces the classes of the modules that it adapts, and of those that it freezes."""
    if any("LoRA" in each or "Frozen" in each for each in node.texts("class")):
        raise node.unsupported("class", "adapted or frozen for LoRA")
    for _, child in _children(node):
        _refuse_lora(child)


def _children(node: Config) -> Iterator[tuple[str, Config]]:
    for name, value in node.to_dict().items():
        if isinstance(value, dict) and (child := node.part(name)):
            yield name, child


def _child(node: Config, name: str) -> Config:
    if (child := node.part(name)) is None:
        raise node.error(name, "is missing or null")
    return child


def _matmuls(node: Config, path: str = "") -> Iterator[tuple[str, Config, int, int]]:
    """Yield each matmul with weights below a node: its path, its parent, inputs and outputs."""
    for name, child in _children(node):
        if child.has("in_features"):
            copies = 2 if name == "wkv" else child.size("num_linears", 1)  # one config, two layers
            yield path + name, node, child.size("in_features"), copies * child.size("out_features")
        elif child.has("kernel_size"):
            inputs = child.size("in_channels") // child.size("groups", 1)
            yield path + name, node, inputs * child.size("kernel_size"), child.size("out_channels")
        elif name == "inner_experts":  # 0.3 has no nodes for their weights
            hidden, inner = child.size("dim"), child.size("hidden_dim")
            yield f"{path}{name}.w13", child, hidden, 2 * inner
            yield f"{path}{name}.w2", child, inner, hidden
        else:
            yield from _matmuls(child, f"{path}{name}.")


def _turns(node: Config, prefix: str, roles: _Roles, part: Part) -> list[list[Linear]]:
    """Return a module's matmuls in three turns. Those of one turn do not feed one another."""
    turns: list[list[Linear]] = [[], [], []]
    for path, parent, inputs, outputs in _matmuls(node):
        if (name := path.rpartition(".")[2]) not in roles:
            raise parent.unsupported(name, "a further matmul")
        turn, feeds, reads = roles[name]
        linear = Linear(prefix + path, inputs, outputs, part, feeds=feeds, reads=reads)
        if path.startswith("routed_experts."):
            linear = linear._replace(uses=_child(node, "router").size("top_k"))
        is_module = not path.startswith(("routed_experts.", "router.", "conv_"))
        turns[turn].append(linear._replace(is_module=is_module))
    return turns


def _window(attention: Config) -> int:
    """Return how many keys a query attends to at most, or 0 if there is no window."""
    node = attention
    while inner := node.part("inner_attention"):
        _family_of(inner, ("common", *_FAMILIES))
        node = inner
    if isinstance(node.get("window_size"), tuple | list):  # the keys before a query, and after it
        before, after = node.indices("window_size")
        if after:
            raise node.unsupported("window_size", "not causal")
        return before + 1
    outer = attention.size("sliding_window_size", attention.size("window_size", 0))
    return node.size("window_size", outer)


def _attention(node: Config, prefix: str, windows: set[int]) -> list[Sublayer]:
    """Describe a layer's attention, and add its window to `windows`."""
    _family_of(node, ("common", *_FAMILIES))
    between: Scores | Product
    is_recurrent = node.has("in_proj_q")
    roles = _DELTA_RULE if is_recurrent else _ATTENTION
    first, second, last = _turns(node, prefix, roles, "attention_projections")
    values = _child(node, "out_proj" if is_recurrent else "wo").size("in_features")
    if is_recurrent:
        size = _DELTA_RULE_MATMULS * node.size("key_head_dim") * values
        between = Product(size, "linear_attention", "qkvg")
    else:
        keys = values
        if node.has("qk_nope_head_dim"):
            width = node.size("qk_nope_head_dim") + node.size("qk_rope_head_dim")
            keys = node.size("n_heads") * width
        if window := _window(node):
            windows.add(window)
        between = Scores(keys, values, is_windowed=bool(window))
    return [first, second, between, last]


def _layer(node: Config, prefix: str, number: int | None, windows: set[int]) -> BlockShape:
    _family_of(node, ("common", *_FAMILIES))
    sublayers: list[Sublayer] = []
    for path, parent, inputs, outputs in _matmuls(node):
        if path.partition(".")[0] not in _LAYER_PARTS:
            raise parent.unsupported(path.rpartition(".")[2], "a further matmul")
        if path == "eh_proj":  # multi-token prediction joins two states with it
            sublayers.append([Linear(prefix + path, inputs, outputs, "mlp")])
    name = "delta_net" if node.get("delta_net") else "attention"
    sublayers += _attention(_child(node, name), f"{prefix}{name}.", windows)
    name = "moe" if node.get("moe") else "feed_forward"
    is_dense = not (feed_forward := _child(node, name)).has("router")
    part: Part = "mlp" if is_dense else "experts"
    sublayers += _turns(feed_forward, f"{prefix}{name}.", _FEED_FORWARD, part)
    ends_bare = is_dense and not node.has("post_ffn_norm")
    return BlockShape([each for each in sublayers if each], number, ends_bare=ends_bare)


def _language(model: Config) -> Language:
    """Describe the language model, with the multi-token prediction layers that it always runs."""
    windows: set[int] = set()
    layers = [
        _layer(layer, f"layers.{name}.", int(name), windows)
        for name, layer in _children(_child(model, "layers"))
    ]
    output = _child(model, "lm_head")
    hidden, vocabulary = output.size("in_features"), output.size("out_features")
    head = BlockShape([[Linear("lm_head", hidden, vocabulary, "head", takes_lora=False)]])
    mtp: list[BlockShape] = []
    for name, layer in _children(_child(model, "mtp_layers")) if model.get("mtp_layers") else ():
        mtp += [_layer(layer, f"mtp_layers.{name}.", None, windows), head]
    if len(windows) > 1:
        raise model.unsupported("layers", "a mix of different windows")
    window = min(windows, default=None)
    return Language(hidden, layers, head, window, mtp=mtp, mtp_is_last_layer=False)
