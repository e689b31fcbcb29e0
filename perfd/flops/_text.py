"""Llama, and the models that differ from it only in their attention or their MLP."""

from collections.abc import Callable

from perfd.flops._config import Config
from perfd.flops._feed_forward import FeedForward, ends_bare, gated
from perfd.flops._layers import (
    Slides,
    attends_both_ways,
    grouped_attention,
    lm_head,
    windowed_layers,
    with_inputs,
)
from perfd.flops._shapes import BlockShape, Language, Sublayer

# From a layer's prefix, and whether it has the window.
Attend = Callable[[Config, str, bool], list[Sublayer]]


def decoder(
    config: Config,
    root: str,
    *,
    attend: Attend = grouped_attention,
    feed_forward: FeedForward = gated,
    slides: Slides | None = None,
    has_post_norm: bool = False,
    reads_layer_types: bool = True,
    has_encoder_mode: bool = False,
) -> Language:
    """Describe such a model. With `has_post_norm`, a norm follows each MLP."""
    window = config.size("sliding_window", 0, least=0) if slides else 0
    is_bidirectional = attends_both_ways(config)
    if has_encoder_mode and config.switch("use_bidirectional_attention"):
        is_bidirectional, window = True, window // 2  # half of the window is on each side
    else:  # Gemma 1 and 2 keep their causal mask, so their work depends on the kernel
        config.refuse("use_bidirectional_attention")
    if not reads_layer_types:
        config = config.with_values(layer_types=None)
    slid = windowed_layers(config, slides or (lambda c, n: False))
    windowed = [bool(window) and each for each in slid]
    hidden, layers = config.size("hidden_size"), []
    for number, is_windowed in enumerate(windowed):
        prefix = f"{root}layers.{number}."
        sublayers = attend(config, prefix, is_windowed)
        up, down = feed_forward(config, prefix, number)
        is_bare = ends_bare(down) and not (has_post_norm or config.get("resid_pdrop"))
        layers.append(BlockShape([*sublayers, up, down], number, ends_bare=is_bare))
    head = lm_head(config, "lm_head")
    return Language(hidden, layers, head, window if any(windowed) else None, is_bidirectional)


def attention_without_a_norm(config: Config, prefix: str, is_windowed: bool) -> list[Sublayer]:
    """Describe OLMo 2's attention, whose norm comes after it."""
    return with_inputs(
        grouped_attention(config, prefix, is_windowed),
        lambda inputs: [each._replace(follows_a_norm=False) for each in inputs],
    )
