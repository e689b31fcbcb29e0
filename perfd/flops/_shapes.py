"""A model as its matmuls, in the order in which they run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

Part = Literal[
    "embeddings",
    "attention_projections",
    "linear_attention",
    "mlp",
    "experts",
    "hyper_connections",
    "head",
    "vision",
    "projector",
]


class Linear(NamedTuple):
    """A matmul with weights.

    `feeds` and `reads` name activations, one letter each, to find the gradients that are needed.
    "q", "k" and "v" are queries, keys and values, and all three together are the hidden state.
    Other letters are side branches, such as a gate.
    """

    name: str  # the module's in transformers, which is what LoRA's targets are matched against
    inputs: int
    outputs: int
    part: Part
    uses: int = 1  # for each token or image: the active experts, or the patches
    takes_lora: bool = True  # under "all-linear"
    feeds: str = "qkv"  # what comes of its output
    follows_a_norm: bool = True  # which trains if it does, and so needs its input's gradient
    reads: str = ""  # what its input comes of, if that is not the same as `feeds`
    is_module: bool = True  # if not, no target of LoRA reaches it
    has_backward: bool = True


class SparsePattern(NamedTuple):
    """The pairs of queries and keys in attention over chunks, or over compressed keys."""

    chunk: int = 0  # a query attends only within its chunk of this many tokens
    compression: int = 1  # the tokens for each key
    top_k: int = 0  # the most keys that a query attends to

    def full_pairs(self, length: Any) -> Any:
        """Return the pairs in a document without any mask. `length` may be a tensor."""
        return length * ((length + self.compression - 1) // self.compression)

    def twice_causal_pairs(self, length: Any) -> Any:
        """Return twice the area under a document's mask. `length` may be a tensor."""
        if self.chunk:
            return length // self.chunk * self.chunk**2 + (length % self.chunk) ** 2
        excess = length - self.top_k * self.compression
        beyond = excess * (excess > 0) if self.top_k else 0
        return (length**2 - beyond**2) // self.compression


class Scores(NamedTuple):
    """The two matmuls between queries, keys and values."""

    key_width: int  # heads x d_qk
    value_width: int
    is_windowed: bool = False
    pattern: SparsePattern | None = None  # with a window, a query attends to the keys of both
    has_backward: bool = True
    keys_from: int | None = None  # an earlier layer, whose keys and values it uses


class Product(NamedTuple):
    """Matmuls between activations that cost the same for each token, as in a recurrence."""

    size: int  # multiplications for each token
    part: Part
    reads: str = "qkv"


Matmul = Linear | Scores | Product
Sublayer = Sequence[Linear] | Scores | Product  # the linears of a sublayer do not feed one another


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
    before: Sequence[BlockShape] = ()  # between the embeddings and the layers
    after: Sequence[BlockShape] = ()  # between the layers and the head
    mtp_is_last_layer: bool = True  # whether a multi-token prediction layer has that one's shape
    mtp: Sequence[BlockShape] = ()  # the multi-token prediction that its trainer always runs


def linears(blocks: Iterable[BlockShape]) -> Iterator[tuple[Linear, int | None]]:
    """Yield each linear of these blocks, with the number of its layer."""
    for block in blocks:
        for sublayer in block.sublayers:
            if not isinstance(sublayer, Scores | Product):
                yield from ((linear, block.layer) for linear in sublayer)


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
