"""Turns a batch into the arguments of `report`. Every integration counts here."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, TypeVar

from perfd._interrupts import reraise_interrupt
from perfd.flops import Model
from perfd.integrations._batches import (
    Layout,
    has_cache,
    read_layout,
    samples_in,
    select,
    target_of,
)
from perfd.integrations._guards import UncountableError
from perfd.integrations._heads import Head, asked_for
from perfd.integrations._staging import Arrays, BatchCounts, Staged, array, stage
from perfd.protocol import Work

__all__ = ["BatchCounts", "Counter", "WorkOf", "given_work", "why"]

WorkOf = Callable[[Any], Mapping[str, Any]]
_Result = TypeVar("_Result")

_COUNT_NAMES = tuple(field.name for field in fields(Work))
_GRIDS = {"image_grid_thw": "pixel_values", "video_grid_thw": "pixel_values_videos"}
_OTHER_MEDIA = ("images", "pixel_values_videos", "input_features", "image_sizes")
_ONLY_A_SLICE = (
    "each rank sees only a slice of each row, so the lengths of the documents are unknown"
)
# Arguments of `forward` that change the work in a way that the formulas do not follow.
_WITHOUT_A_FORMULA = {
    "mm_encoder_outputs": "the vision tower ran outside the model's call",
    "vision_feature_layer": "the vision tower's layers that train differ from those in the config",
    "vision_feature_select_strategy": "the images' token counts differ from those in the config",
    "tree_kv_index": "the batch's documents share prefixes",  # TRL's asynchronous GRPO
}


class _Call(NamedTuple):
    """What a call's FLOPs depend on, besides its arrays. It holds no memory on a device."""

    model: Model
    head: Head
    images: int  # for a tower that takes no grids


class Counter:
    """Counts micro-batches. If it leaves out a count, it calls `complain` with the reason."""

    def __init__(
        self,
        costs: Model | None,
        pad_id: int | None,
        shards: int,
        complain: Callable[[str], None],
        is_encoder_decoder: bool = False,
    ) -> None:
        self._costs = costs
        self._pad_id = pad_id
        self._shards = shards  # ranks that each get a slice of every row
        self._complain = complain
        self._is_encoder_decoder = is_encoder_decoder
        self._head_flops = int(costs.by_part(1).get("head", 0)) if costs else 0

    @property
    def has_head(self) -> bool:
        return self._head_flops > 0

    def count(self, batch: Any, head: Head | None = None) -> BatchCounts | Staged:
        """Count a micro-batch. If it is on a device, `_staging.total` finishes the count."""
        counts = self._attempt(self._stage, batch, head)
        return {"samples": samples_in(batch)} if counts is None else counts

    def check(self, batch: Any) -> None:
        """Complain at once if the formula does not fit a call with these arguments."""
        if self._costs:
            self._attempt(self._describe, self._costs, batch, Head(), {})

    def _attempt(self, function: Callable[..., _Result], *args: Any) -> _Result | None:
        try:
            return function(*args)
        except Exception as error:
            reraise_interrupt(error)
            self._complain(why(error))
            return None

    def _stage(self, batch: Any, head: Head | None) -> BatchCounts | Staged:
        rows, width, arrays = select(batch, self._pad_id)
        call = target_shape = None
        if self._costs:  # no encoder-decoder model has a formula
            call = self._attempt(self._describe, self._costs, batch, head, arrays)
        elif (self._is_encoder_decoder or "decoder_input_ids" in batch) and (
            target := target_of(batch)
        ):
            if batch.get("encoder_outputs") is not None:  # the encoder does not run
                rows, width, arrays = select(target, None)
            else:
                *target_shape, more = select(target, None)
                arrays |= {f"target {name}": each for name, each in more.items()}
        count = partial(self._count, rows, width, target_shape, call)
        return stage(arrays, lambda arrays: self._attempt(count, arrays) or {"samples": rows})

    def _describe(
        self, model: Model, batch: Mapping[str, Any], head: Head | None, arrays: dict[str, Any]
    ) -> _Call:
        """Describe a call and add what its FLOPs need to `arrays`, or raise with the reason."""
        if has_cache(batch):
            raise UncountableError("the model was called with a cache of earlier keys and values")
        if batch.get("is_causal") is False and model.attention == "causal":
            raise UncountableError("the model was called with is_causal=False")
        for name in _WITHOUT_A_FORMULA.keys() & batch.keys():
            if batch[name] is not None:
                reason = _WITHOUT_A_FORMULA[name]
                raise UncountableError(f"the model was called with {name}, so {reason}")
        if self._shards > 1 and arrays.keys() & {"mask", "real", "positions"}:
            raise UncountableError(_ONLY_A_SLICE)
        head, more = ((head or asked_for(batch)) if self._head_flops else Head()).split(batch)
        images, grids = _images(batch, model)
        arrays |= {f"head {name}": each for name, each in more.items()} | grids
        return _Call(model, head, images)

    def _count(
        self, rows: int, width: int, target_shape: Any, call: _Call | None, arrays: Arrays | None
    ) -> BatchCounts:
        if arrays is None:
            raise UncountableError("reading a batch from this kind of device would wait for it")
        layout = read_layout(rows, width, arrays, self._pad_id)
        if call and (work := self._attempt(self._with_flops, layout, call, arrays)):
            return work
        lengths = layout.lengths()
        tokens, positions = int(sum(lengths)), rows * width
        if target_shape:
            rows, width = target_shape
            tokens += int(sum(read_layout(rows, width, _part("target ", arrays), None).lengths()))
            positions += rows * width
        samples = len(lengths) - lengths.count(0)
        return {"tokens": tokens, "padding_tokens": positions - tokens, "samples": samples}

    def _with_flops(self, layout: Layout, call: _Call, arrays: Arrays) -> BatchCounts:
        model, lengths = call.model, layout.lengths()
        positions = layout.rows * layout.width
        if self._shards > 1:
            if sum(lengths) < positions or len(lengths) > layout.rows:
                raise UncountableError(_ONLY_A_SLICE)
            whole = model.batch([layout.width * self._shards] * layout.rows)
            work = {name: amount / self._shards for name, amount in whole.items()}
        elif len(lengths) == layout.rows:
            work = model.batch(lengths, layout.width)
        else:
            work = model.batch(lengths, padding=positions - sum(lengths))

        if counted := call.head.measure(layout, _part("head ", arrays), work["tokens"]):
            run, real = counted
            work["flops"] -= self._head_flops * (work["tokens"] - real)
            work["padding_flops"] -= self._head_flops * (work["padding_tokens"] - (run - real))
            work["recompute_flops"] += call.head.recompute_flops * run
        for images in [call.images] if call.images else (arrays[k] for k in _GRIDS if k in arrays):
            tower = model.from_sums(0, 0, 0, images=images)
            work["flops"] += tower["flops"]
            work["recompute_flops"] += tower["recompute_flops"]
        return work


def _part(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): v for name, v in arrays.items() if name.startswith(prefix)}


def _images(batch: Mapping[str, Any], model: Model) -> tuple[int, dict[str, Any]]:
    """Return the number of a batch's images, or else their grids."""
    if grids := {key: array(batch[key]) for key in _GRIDS if batch.get(key) is not None}:
        for key in grids:
            if batch.get(_GRIDS[key]) is None:
                raise UncountableError(
                    f"a batch has {key} and no {_GRIDS[key]}, so its vision tower ran elsewhere"
                )
        return 0, grids
    if (pixels := batch.get("pixel_values")) is not None:
        if len(pixels.shape) != 4:
            raise UncountableError(f"a batch's pixel_values have {len(pixels.shape)} dimensions")
        return int(pixels.shape[0]), {}
    for key in _OTHER_MEDIA:
        if batch.get(key) is not None:
            raise UncountableError(f"perfd has no formula for the {key} of {model.model_type}")
    return 0, {}


def given_work(work_of: WorkOf, batch: Any, complain: Callable[[str], None]) -> BatchCounts:
    """Return the counts that the user's own function gives for a batch."""
    try:
        work = work_of(batch)
    except Exception as error:
        reraise_interrupt(error)
        complain(f"the `work` function raised {error!r}")
        return {"samples": samples_in(batch)}
    if not isinstance(work, Mapping) or not work.keys() <= set(_COUNT_NAMES):
        complain(f"the `work` function must return a dict of {', '.join(_COUNT_NAMES)}")
        return {"samples": samples_in(batch)}
    return {name: amount for name, amount in work.items() if amount is not None}


def why(error: Exception) -> str:
    """Return an error's reason, without the advice that perfd.flops gives to its own callers."""
    is_explained = isinstance(error, UncountableError | ValueError)
    return str(error).split(". ")[0] if is_explained else f"counting raised {error!r}"
