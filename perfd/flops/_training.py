"""Which weights train, and so which matmuls of the backward pass are run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from perfd.flops._lora import Lora
from perfd.flops._shapes import BlockShape, Linear, Matmul, Product, Scores, SparsePattern, Sublayer

Recompute = Literal["none", "core_attn", "full_attn", "full"]
FREEZABLE = ("embeddings", "head", "language", "vision", "projector")


@dataclass(frozen=True)
class Plan:
    recompute: Recompute | Callable[[Matmul], bool]
    early_stop: bool
    lora: Lora | None
    frozen: Collection[str]
    frozen_layers: int

    @property
    def trains_embeddings(self) -> bool:
        if "embeddings" in self.frozen or "language" in self.frozen:
            return False
        return self.lora is None or self.lora.reaches_the_input

    def of(self, linear: Linear, layer: int | None) -> tuple[bool, int]:
        """Whether its own weights train, and its adapter's rank. What is frozen has neither."""
        in_tower = linear.part in ("vision", "projector")
        is_early = not in_tower and layer is not None and layer < self.frozen_layers
        if linear.part in self.frozen or is_early or (not in_tower and "language" in self.frozen):
            return False, 0
        if self.lora is None:
            return True, 0
        return self.lora.saves(linear.name), self.lora.rank(linear, layer)


@dataclass
class Cost:
    """FLOPs for each token or image, by part, and for each pair of a query and a key."""

    parts: Counter[str] = field(default_factory=Counter)
    pair: int = 0
    windowed_pair: int = 0
    sparse_pairs: Counter[SparsePattern] = field(default_factory=Counter)

    def add(self, matmul: Matmul, flops: int) -> None:
        if isinstance(matmul, Linear):
            self.parts[matmul.part] += flops * matmul.uses
        elif isinstance(matmul, Product):
            self.parts[matmul.part] += flops
        else:
            if matmul.pattern is not None:
                self.sparse_pairs[matmul.pattern] += flops
            if matmul.is_windowed:
                self.windowed_pair += flops
            elif matmul.pattern is None:
                self.pair += flops

    def plus(self, other: "Cost", sign: int = 1) -> "Cost":
        parts, sparse = self.parts.copy(), self.sparse_pairs.copy()
        parts.update({part: sign * flops for part, flops in other.parts.items()})
        sparse.update({pattern: sign * flops for pattern, flops in other.sparse_pairs.items()})
        pairs = self.pair + sign * other.pair, self.windowed_pair + sign * other.windowed_pair
        return Cost(parts, *pairs, sparse)


class Pass:
    """Adds up the FLOPs of one step over these blocks, from the inputs to the loss.

    The input of block number `gradient_from` needs a gradient, even if nothing before it trains.
    The layers in `spared` are not recomputed.
    """

    def __init__(
        self,
        plan: Plan,
        blocks: Sequence[BlockShape],
        *,
        gradient_from: int | None,
        spared: Collection[int],
    ) -> None:
        self.model, self.recomputed = Cost(), Cost()
        self.adapters = 0
        self._plan = plan
        # The activations that come of something that trains, so that their gradient is needed.
        self._needed: set[str] = set()
        self._needed_of_keys: dict[int | None, set[str]] = {}  # of each layer's keys and values
        for number, block in enumerate(blocks):
            if number == gradient_from:
                self._needed = set("qkv")
            forwards = [each for sublayer in block.sublayers for each in self._run(sublayer, block)]
            if not self.has_gradient or block.layer in (None, *spared) or block.is_unused:
                continue
            if plan.early_stop and plan.recompute == "full" and block.ends_bare:
                forwards.pop()  # the backward pass needs its input, but not its output
            for sublayer, flops in forwards:
                if self._is_recomputed(sublayer):
                    self.recomputed.add(sublayer, flops)

    @property
    def has_gradient(self) -> bool:
        return bool(self._needed)

    def add_overhead(self, actual: "Pass") -> None:
        """Count what `actual` runs beyond this pass's model FLOPs as recomputation."""
        self.recomputed = actual.recomputed.plus(actual.model).plus(self.model, -1)

    def _run(self, sublayer: Sublayer, block: BlockShape) -> Iterator[tuple[Matmul, int]]:
        """Add a sublayer to the model's cost, and yield the FLOPs of its forward matmuls."""
        needed = set() if block.is_unused else set(self._needed)
        if isinstance(sublayer, Scores):
            yield sublayer, self._attend(sublayer, block.layer, needed & set("qkv"))
        elif isinstance(sublayer, Product):
            has_backward = bool(needed & set(sublayer.reads))
            self.model.add(sublayer, (6 if has_backward else 2) * sublayer.size)
            self._needed |= set("qkv" if has_backward else "")
            yield sublayer, 2 * sublayer.size
        else:
            for linear in sublayer:
                yield from ((linear, flops) for flops in self._multiply(linear, block, needed))

    def _attend(self, scores: Scores, layer: int | None, needed: set[str]) -> int:
        if not scores.has_backward:
            needed = set()
        elif scores.keys_from is not None:
            needed = (needed & {"q"}) | self._needed_of_keys[scores.keys_from]
        self._needed_of_keys[layer] = needed - {"q"}
        keys, values = scores.key_width, scores.value_width
        to_keys = len(needed & set("qk"))
        backward = keys * to_keys + values * (("v" in needed) + (to_keys > 0))
        self.model.add(scores, 2 * (keys + values + backward))
        self._needed |= set("qkv" if needed else "")
        return 2 * (keys + values)

    def _multiply(self, linear: Linear, block: BlockShape, needed: set[str]) -> list[int]:
        trains, rank = self._plan.of(linear, block.layer)
        has_backward = linear.has_backward and not block.is_unused
        base, a, b = linear.inputs * linear.outputs, linear.inputs * rank, rank * linear.outputs
        is_read = bool(needed & set(linear.reads or linear.feeds))
        to_inputs = is_read or (trains and linear.follows_a_norm)
        backward = base * trains + a + 2 * b + (base + a) * to_inputs
        self.model.add(linear, 2 * (base + a + b + backward * has_backward))
        self.adapters += rank > 0
        if has_backward and (trains or rank or (is_read and linear.reads)):
            self._needed |= set(linear.feeds)
        return [2 * size for size in (base, a, b) if size]

    def _is_recomputed(self, matmul: Matmul) -> bool:
        if callable(recompute := self._plan.recompute):
            return recompute(matmul)
        if isinstance(matmul, Scores) or matmul.part == "linear_attention":
            return recompute != "none"
        # A tower's linears are all of one part, but those of its attention are named so.
        is_named_so = isinstance(matmul, Linear) and "attn." in matmul.name
        in_attention = matmul.part == "attention_projections" or is_named_so
        return recompute == "full" or (recompute == "full_attn" and in_attention)
