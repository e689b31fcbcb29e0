"""From a batch to `report`'s arguments. Every integration counts here."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from perfd.flops import Model
from perfd.integrations._batches import Layout, array, layout_of, samples_in
from perfd.integrations._guards import UncountableError
from perfd.protocol import Work

BatchCounts = dict[str, Any]  # without `flops`, or without `tokens`, if those are unknown
WorkOf = Callable[[Any], Mapping[str, Any]]

_COUNT_NAMES = tuple(field.name for field in fields(Work))
_GRIDS = ("image_grid_thw", "video_grid_thw")
_OTHER_MEDIA = ("images", "pixel_values_videos", "input_features", "image_sizes")
_MEDIA = frozenset((*_GRIDS, "pixel_values", *_OTHER_MEDIA))


class Costs(NamedTuple):
    model: Model
    # The shares of the layers that are recomputed, where the model says that all are:
    text_recomputed: float = 1
    tower_recomputed: float = 1


class Counter:
    """`complain` is told why, whenever a count is left out."""

    def __init__(
        self, costs: Costs | None, pad_id: int | None, shards: int, complain: Callable[[str], None]
    ) -> None:
        self._costs = costs
        self._pad_id = pad_id
        self._shards = shards  # ranks that each get a slice of every row
        self._complain = complain
        self._head_flops = int(costs.model.by_part(1).get("head", 0)) if costs else 0

    def count(self, batch: Any) -> BatchCounts:
        try:
            if type(batch) is not dict and not isinstance(batch, Mapping):
                raise UncountableError(f"a batch is a {type(batch).__name__}, without input_ids")
            layout = layout_of(batch, self._pad_id)
        except Exception as error:
            self._complain(why(error))
            return {"samples": samples_in(batch)}
        try:
            if self._costs is not None:
                return self._with_flops(batch, layout, self._costs)
        except Exception as error:
            self._complain(why(error))
        return _tokens(layout)

    def _with_flops(self, batch: Mapping[str, Any], layout: Layout, costs: Costs) -> BatchCounts:
        model = costs.model
        if self._shards > 1:
            work = self._slice(batch, layout, model)
        elif layout.is_on_a_device:
            work = _on_a_device(layout, model)
        else:
            lengths = layout.lengths()
            if len(lengths) == layout.rows:
                work = model.batch(lengths, layout.width)
            else:
                work = model.batch(lengths, padding=layout.rows * layout.width - sum(lengths))
        if costs.text_recomputed != 1:
            work["recompute_flops"] = work["recompute_flops"] * costs.text_recomputed
        if (kept := batch.get("logits_to_keep")) is not None and self._head_flops:
            self._leave_out_the_head(work, layout, kept)
        for images in () if _MEDIA.isdisjoint(batch) else _images(batch, model):
            tower = model.from_sums(0, 0, 0, images=images)
            work["flops"] = work["flops"] + tower["flops"]
            recomputed = tower["recompute_flops"] * costs.tower_recomputed
            work["recompute_flops"] = work["recompute_flops"] + recomputed
        return work

    def _slice(self, batch: Mapping[str, Any], layout: Layout, model: Model) -> BatchCounts:
        if layout.real is not None or batch.get("position_ids") is not None:
            raise UncountableError("each rank sees a slice of its rows, and not their documents")
        whole = model.batch([layout.width * self._shards] * layout.rows)
        return {name: amount / self._shards for name, amount in whole.items()}

    def _leave_out_the_head(self, work: BatchCounts, layout: Layout, kept: Any) -> None:
        """The head runs on the last `kept` positions of each row, or on those that it selects."""
        if isinstance(kept, int):
            if not 0 < kept < layout.width:
                return
            columns: Any = kept
            real = None if layout.real is None else layout.real[:, -kept:].sum()
        elif "bool" in str((kept := array(kept)).dtype):
            columns = kept.sum()
            real = None if layout.real is None else (layout.real * kept).sum()
        else:
            columns = len(kept)
            real = None if layout.real is None else layout.real[:, kept].sum()
        run = columns * layout.rows
        real = run if real is None else real
        head = float(self._head_flops)
        work["flops"] = work["flops"] - head * (work["tokens"] - real)
        unrun_padding = work["padding_tokens"] - (run - real)
        work["padding_flops"] = work["padding_flops"] - head * unrun_padding


def _on_a_device(layout: Layout, model: Model) -> BatchCounts:
    tokens, squares, beyond, samples = layout.sums(model.window)
    if layout.looks_packed:
        padding = layout.rows * layout.width - tokens
        return model.from_sums(tokens, squares, beyond, samples=samples, padding=padding)
    return model.from_sums(
        tokens, squares, beyond, samples=samples, rows=layout.rows, padded_to=layout.width
    )


def _tokens(layout: Layout) -> BatchCounts:
    if layout.is_on_a_device:
        tokens, _, _, samples = layout.sums(None)
    else:
        lengths = layout.lengths()
        tokens, samples = int(sum(lengths)), len(lengths) - lengths.count(0)
    padding = layout.rows * layout.width - tokens
    return {"tokens": tokens, "padding_tokens": padding, "samples": samples}


def _images(batch: Mapping[str, Any], model: Model) -> list[Any]:
    """Each is a value for `Model.batch`'s `images`."""
    if grids := [array(batch[key]) for key in _GRIDS if batch.get(key) is not None]:
        return grids
    if (pixels := batch.get("pixel_values")) is not None:
        if len(pixels.shape) != 4:
            raise UncountableError(f"a batch's pixel_values have {len(pixels.shape)} dimensions")
        return [int(pixels.shape[0])]
    for key in _OTHER_MEDIA:
        if batch.get(key) is not None:
            raise UncountableError(f"perfd has no formula for the {key} of {model.model_type}")
    return []


def given_work(work_of: WorkOf, batch: Any, complain: Callable[[str], None]) -> BatchCounts:
    """What the user's own function makes of a batch."""
    try:
        work = work_of(batch)
    except Exception as error:
        complain(f"the `work` function raised {error!r}")
        return {"samples": samples_in(batch)}
    if not isinstance(work, Mapping) or not work.keys() <= set(_COUNT_NAMES):
        complain(f"the `work` function must return a dict of {', '.join(_COUNT_NAMES)}")
        return {"samples": samples_in(batch)}
    return {name: amount for name, amount in work.items() if amount is not None}


def added(one: BatchCounts, other: BatchCounts) -> BatchCounts:
    """Tokens or FLOPs that either lacks are unknown in the sum."""
    total = {**one, **other}
    for name in one.keys() & other.keys():
        total[name] = one[name] + other[name]
    for name in ("tokens", "flops"):
        if name not in one or name not in other:
            total.pop(name, None)
    return total


def why(error: Exception) -> str:
    """Without perfd.flops's advice, which is for those who call it."""
    is_explained = isinstance(error, UncountableError | ValueError)
    return str(error).split(". ")[0] if is_explained else f"counting raised {error!r}"
