"""From a batch's lengths to its work."""

from operator import index
from typing import Any, Literal

from perfd.flops._config import COUNT_INSTEAD
from perfd.flops._images import ImageCosts, ImageWork
from perfd.flops._labelled import CausalFlops, FullFlops
from perfd.flops._numbers import ascending, is_on_a_device, widened
from perfd.flops._shapes import Language
from perfd.flops._training import Cost, Pass

Attention = Literal["causal", "full"]


class Model:
    """Computes the training FLOPs of one model. `from_config` creates it.

    All FLOPs cover the forward and the backward pass together.
    """

    def __init__(
        self,
        model_type: str,
        attention: Attention,
        language: Language,
        reading: Pass,
        tower: ImageCosts | None,
    ) -> None:
        self.model_type = model_type
        self.attention = attention
        self.has_vision = tower is not None
        # The sliding window, or the top k of DeepSeek-V3.2 and GLM-5, if it lowers the count.
        self.window = language.window if attention == "causal" else None
        self._labelled = CausalFlops if attention == "causal" else FullFlops
        self._parts = reading.model.parts
        self._tower = tower
        halves = 2 if attention == "causal" and not language.is_bidirectional else 1

        def rates(cost: Cost) -> tuple[int, int, int]:
            # A window w leaves out (s - w)^2 of a document's s^2 pairs.
            pair = (cost.pair + cost.windowed_pair) // halves
            return cost.parts.total(), pair, cost.windowed_pair // halves

        self._rates, self._recompute_rates = rates(reading.model), rates(reading.recomputed)
        # Attention over chunks or compressed keys: a document's pairs, and the two rates of a pair.
        self._sparse = [
            (
                pattern.twice_causal_pairs if halves == 2 else pattern.full_pairs,
                flops // halves,
                reading.recomputed.sparse_pairs[pattern] // halves,
            )
            for pattern, flops in reading.model.sparse_pairs.items()
        ]

    def __repr__(self) -> str:
        return f"<perfd.flops.Model {self.model_type}, {self.attention} attention>"

    def per_token(self, seq_len: int) -> float:
        """Return the model FLOPs per token of a document of this length, without a vision tower."""
        return sum(self.by_part(seq_len).values())

    def by_part(self, seq_len: int) -> dict[str, float]:
        """Split `per_token` into attention_scores, attention_projections, mlp, head and more."""
        if index(seq_len) < 1:
            raise ValueError("seq_len must be 1 or more")
        _, pair, windowed = self._rates
        length = int(seq_len)
        sparse = sum(rate * pairs(length) for pairs, rate, _ in self._sparse)
        scores = (pair * length**2 - windowed * self._beyond(length) ** 2 + sparse) / length
        return {"attention_scores": scores, **{k: float(v) for k, v in self._parts.items()}}

    def batch(
        self, lengths: Any, padded_to: int | None = None, *, padding: int = 0, images: Any = None
    ) -> dict[str, Any]:
        """Return a batch's work, as the arguments of `perfd.client.report`.

        Each document is a sample, and attends only to itself. If packed documents attend to one
        another, pass the rows' lengths. Unlike the client, this raises for a wrong argument.

        `flops` labels the run with its attention convention, if the first report passes it on
        unchanged. If you add batches up, or use tensors, call `init(attention=model.attention)`.

        Args:
            lengths: The length of each document, image tokens included. perfd does not read or
                check a tensor that is on a GPU. It then returns the counts as tensors too.
            padded_to: The row length, if each document was padded to a row of its own.
            padding: Positions of padding at the ends of packed rows. They pay for the weights, but
                not for attention. This and `padded_to` must be plain integers.
            images: For llava and gemma3, the number of images. For llama4, the number of tiles:
                `len(pixel_values)`. For Qwen, a (t, h, w) grid for each image or video, as in
                `image_grid_thw`. It may be a GPU tensor. Without it, the tower and its projector
                cost nothing.
        """
        if type(lengths) is not list and is_on_a_device(lengths):
            return self._batch_on_a_device(lengths, padded_to, padding, images)
        lengths = ascending("lengths", lengths)
        tokens, rows, longest = sum(lengths), len(lengths), lengths[-1] if lengths else 0
        if padding < 0:
            raise ValueError("padding must not be negative")
        if padded_to is not None and longest > padded_to:
            raise ValueError(f"a length of {longest} is above padded_to, {padded_to}")
        seen = None if images is None else self._images(images)
        if seen and type(seen.tokens) is int and seen.tokens > tokens:
            raise ValueError(
                f"lengths must include the images' {seen.tokens} tokens, but add up to {tokens}"
            )
        squares = beyond = 0
        window = self.window or longest
        for length in lengths:
            squares += length * length
            if length > window:
                length -= window
                beyond += length * length
        sums = tokens, squares, beyond
        work = self._work(sums, rows - lengths.count(0), rows, padded_to, padding, seen)
        if self._sparse:
            totals = [sum(map(pairs, lengths)) for pairs, _, _ in self._sparse]
            self._add_sparse(work, totals, rows, padded_to)
        return work

    def _batch_on_a_device(
        self, lengths: Any, padded_to: int | None, padding: int, images: Any
    ) -> dict[str, Any]:
        if lengths.ndim != 1:
            raise TypeError("lengths must be a flat sequence of whole numbers")
        exact = lengths.long()
        beyond = (exact - self.window).clamp(min=0).square().sum() if self.window else 0
        tokens, rows = exact.sum(), exact.numel()
        sums = tuple(map(widened, (tokens, exact.square().sum(), beyond)))
        seen = None if images is None else self._images(images)
        work = self._work(sums, (exact > 0).sum(), rows, padded_to, padding, seen)
        if self._sparse:
            totals = [widened(pairs(exact).sum()) for pairs, _, _ in self._sparse]
            self._add_sparse(work, totals, rows, padded_to)
        return {**work, "tokens": tokens}

    def from_sums(
        self,
        tokens: Any,
        squares: Any,
        squares_beyond_window: Any = None,
        *,
        samples: Any = 0,
        rows: int | None = None,
        padded_to: int | None = None,
        padding: Any = 0,
        images: Any = None,
    ) -> dict[str, Any]:
        """Return the same as `batch`, from sums over the documents.

        Each sum may be a tensor. perfd does not read its value. Square the lengths as int64,
        because int32 overflows above 46,340. Llama 4 and DeepSeek-V4 need `batch`: their chunks
        and compressed keys do not follow from sums.

        Args:
            tokens: The sum of the lengths.
            squares: The sum of their squares.
            squares_beyond_window: The sum of max(length - self.window, 0)^2, if there is a window.
            samples: The number of documents.
            rows: How many rows of `padded_to` positions were run.
        """
        if self._sparse and not (type(tokens) is int and tokens == 0 and padded_to is None):
            raise ValueError(
                f"the attention FLOPs of {self.model_type} cannot be computed from these sums: "
                "pass the lengths to batch(), which also takes a tensor on a GPU"
            )
        if self.window and squares_beyond_window is None:
            raise ValueError(
                f"this model has a window of {self.window}, so from_sums needs "
                "squares_beyond_window: the sum of max(length - model.window, 0) ** 2"
            )
        if padded_to is not None and rows is None:
            raise ValueError("padded_to needs rows")
        if padded_to is not None and type(tokens) is int and tokens > (rows or 0) * padded_to:
            raise ValueError(f"{tokens} tokens do not fit in {rows} rows of {padded_to}")
        sums = tokens, squares, squares_beyond_window if self.window else 0
        seen = None if images is None else self._images(images)
        work = self._work(tuple(map(widened, sums)), samples, rows or 0, padded_to, padding, seen)
        return {**work, "tokens": tokens}

    def image_tokens(self, images: Any) -> Any:
        """Return how many positions these images take in the language model."""
        return self._images(images).tokens

    def _beyond(self, length: int) -> int:
        return length - self.window if self.window and length > self.window else 0

    def _work(
        self,
        sums: tuple[Any, ...],
        samples: Any,
        rows: int,
        padded_to: int | None,
        padding: Any,
        seen: ImageWork | None,
    ) -> dict[str, Any]:
        # This runs on every step of training, so the three products are written out.
        tokens, squares, beyond = positions, run_squares, run_beyond = sums
        if padded_to is not None:
            n = index(padded_to)
            positions, run_squares, run_beyond = rows * n, rows * n * n, rows * self._beyond(n) ** 2
        positions = positions + (padding if type(padding) is int else widened(padding))
        padding_tokens = positions - tokens
        a, b, c = self._rates
        flops = a * tokens + b * squares - c * beyond
        # Differences first: the two totals may be floats that all but cancel.
        padding_flops = a * padding_tokens + b * (run_squares - squares) - c * (run_beyond - beyond)
        a, b, c = self._recompute_rates
        recompute_flops = a * positions + b * run_squares - c * run_beyond
        if seen:
            flops, recompute_flops = flops + seen.flops, recompute_flops + seen.recompute_flops
        return {
            "tokens": tokens,
            "flops": self._labelled(flops) if type(flops) is int else flops,
            "padding_tokens": padding_tokens,
            "padding_flops": padding_flops,
            "recompute_flops": recompute_flops,
            "samples": samples,
        }

    def _add_sparse(
        self, work: dict[str, Any], totals: list[Any], rows: int, padded_to: int | None
    ) -> None:
        """Add sparse attention to `work`. `totals` are the documents' pairs under each pattern."""
        for (pairs, rate, recompute_rate), total in zip(self._sparse, totals, strict=True):
            run = total if padded_to is None else rows * pairs(index(padded_to))
            work["flops"] = work["flops"] + rate * total
            work["padding_flops"] = work["padding_flops"] + rate * (run - total)
            work["recompute_flops"] = work["recompute_flops"] + recompute_rate * run
        if type(work["flops"]) is int:
            work["flops"] = self._labelled(work["flops"])

    def _images(self, images: Any) -> ImageWork:
        if type(images) in (int, list, tuple) and not images:
            return ImageWork(0, 0, 0)
        if self._tower is None:
            raise ValueError(f"perfd knows no vision tower for {self.model_type}. {COUNT_INSTEAD}")
        return self._tower.work(images)
