"""A model as its matmuls, in the order in which they run."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Part = Literal["attention_projections", "mlp", "experts", "head", "vision", "projector"]


class Linear(NamedTuple):
    name: str  # the module's in transformers, which is what LoRA's targets are matched against
    inputs: int
    outputs: int
    part: Part
    uses: int = 1  # for each token or image: the active experts, or the patches
    takes_lora: bool = True  # under "all-linear"
    feeds: str = "qkv"  # which of queries, keys and values come of it; all, if it is not theirs
    follows_a_norm: bool = True  # which trains if it does, and so needs its input's gradient


class Scores(NamedTuple):
    """The two matmuls between queries, keys and values."""

    key_width: int  # heads x d_qk
    value_width: int
    is_windowed: bool = False


Sublayer = Sequence[Linear] | Scores  # the linears of a sublayer do not feed one another


class BlockShape(NamedTuple):
    sublayers: Sequence[Sublayer]
    layer: int | None = None  # its number, if it is one: only layers are recomputed
    is_unused: bool = False  # it runs, but nothing reads its output, so it has no backward pass
    ends_bare: bool = False  # no norm, dropout or product follows its last linear


class Language(NamedTuple):
    hidden_size: int
    layers: Sequence[BlockShape]
    head: BlockShape
    window: int | None = None  # how far a windowed layer looks, in each direction that it looks
    is_bidirectional: bool = False


def attention(
    prefix: str, names: Sequence[str], hidden: int, queries: int, keys: int, is_windowed: bool
) -> list[Sublayer]:
    """`names` are q, k, v and the output, or a fused qkv and the output."""
    *first, last = names
    widths = (
        {"q": queries, "k": keys, "v": keys} if len(first) == 3 else {"qkv": queries + 2 * keys}
    )
    part: Part = "attention_projections"
    return [
        [
            Linear(prefix + name, hidden, width, part, feeds=feeds)
            for name, (feeds, width) in zip(first, widths.items(), strict=True)
        ],
        Scores(queries, queries, is_windowed),
        [Linear(prefix + last, queries, hidden, part)],
    ]


def mlp(
    prefix: str,
    names: Sequence[str],
    hidden: int,
    inner: int,
    *,
    fused_gate: bool = False,
    part: Part = "mlp",
    uses: int = 1,
) -> list[list[Linear]]:
    """`names` are gate, up and down, or else up and down."""
    *first, last = names
    return [
        [Linear(prefix + name, hidden, inner * (1 + fused_gate), part, uses) for name in first],
        [Linear(prefix + last, inner, hidden, part, uses)],
    ]
