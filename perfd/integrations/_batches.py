"""Finds a batch's real tokens and its documents.

`select` picks the arrays that say where those are, and reads no value. `read_layout` reads these
arrays once they are on the host.

The rules are:
- The zeros of `attention_mask` are padding. The mask may number the documents, or be over pairs of
  positions.
- A document begins where `position_ids` start again. Without them, `cu_seq_lens_q` gives the
  bounds.
- In a row without a mask, pad tokens at the end are padding if they have no label or no position.
- An encoder-decoder's source and target are both tokens. The target's padding is where
  `decoder_attention_mask` is 0, or else where `labels` are -100.
"""

import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfd.integrations._guards import UncountableError
from perfd.integrations._staging import Arrays, array, is_readable

__all__ = ["Layout", "Selection", "array", "layout_of", "read_layout", "samples_in", "select"]

IGNORED_LABEL = -100
CACHE_KEYS = ("past_key_values", "cache")  # the older and the newer name


class Selection(NamedTuple):
    rows: int
    width: int
    arrays: dict[str, Any]  # numpy's, or torch's on a device


class Layout(NamedTuple):
    rows: int
    width: int
    real: Any = None  # (rows, width), each 0 or 1. None: every position is
    breaks: Any = None  # (rows, width - 1): where a document begins in mid-row. None: nowhere
    row_lengths: list[int] | None = None  # if they are known already

    def lengths(self) -> list[int]:
        """Return the length of each document, or of each row if no row holds several."""
        if self.row_lengths is not None:
            return self.row_lengths
        rows, width = self.rows, self.width
        found = [] if self.breaks is None else self.breaks.ravel().nonzero()[0].tolist()
        starts = [0, *[n + n // (width - 1) + 1 for n in found]]  # in the rows laid end to end
        if rows > 1:
            starts = sorted([*starts, *range(width, rows * width, width)])
        if self.real is None:
            return list(map(operator.sub, [*starts[1:], rows * width], starts))
        lengths = sys.modules["numpy"].add.reduceat(self.real.ravel(), starts, dtype="int32")
        return [length for length in lengths.tolist() if length or not found]


def shape_of(batch: Any) -> tuple[int, ...] | None:
    """Return the shape of a batch's input_ids, or None if it has neither ids nor embeddings."""
    if not isinstance(batch, Mapping):
        return None
    if (ids := batch.get("input_ids")) is not None:
        return tuple(ids.shape)
    if (embeddings := batch.get("inputs_embeds")) is not None:
        return tuple(embeddings.shape)[:-1]
    return None


def has_cache(batch: Mapping[str, Any]) -> bool:
    return any(batch.get(key) is not None for key in CACHE_KEYS)


def select(batch: Any, pad_id: int | None) -> Selection:
    """Pick the arrays that `read_layout` needs, or raise with the reason."""
    if (shape := shape_of(batch)) is None:
        if isinstance(batch, Mapping):
            raise UncountableError("a batch has no input_ids")
        raise UncountableError(f"a batch is a {type(batch).__name__}, without input_ids")
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if len(shape) == 3:  # several choices for each sample
        rows, width = shape[0] * shape[1], shape[2]
        real = None if mask is None else array(mask).reshape(rows, width) != 0
        return Selection(rows, width, {} if real is None else {"real": real})
    if len(shape) != 2 or not all(shape):
        raise UncountableError(f"a batch's input_ids have the shape {shape}")
    rows, width = shape

    if type(mask) is dict:  # one for each kind of layer
        mask = mask.get("full_attention")
    if mask is not None and not hasattr(mask, "ndim"):  # flex attention's, made from the positions
        mask = None
    if mask is not None and has_cache(batch):  # the mask begins with the cached positions
        mask = mask[..., -width:]
    if (ends := batch.get("attn_mask_startend_row_indices")) is not None:
        arrays = _from_ends(array(ends), width)
    elif mask is None:
        arrays = {}
    else:
        arrays = {"mask": array(mask)} if mask.ndim == 2 else _from_pairs(mask)
    if (real := arrays.get("mask", arrays.get("real"))) is not None and tuple(real.shape) != shape:
        raise UncountableError(f"a batch's mask does not fit its input_ids, of the shape {shape}")

    positions = batch.get("position_ids")
    if positions is not None and tuple(positions.shape)[-2:] in (shape, (1, width)):
        arrays["positions"] = array(positions)
    elif (bounds := batch.get("cu_seq_lens_q")) is not None and real is None:
        arrays["bounds"] = array(bounds)
    if pad_id is not None and ids is not None and is_readable(ids):
        # Under a mask, only a packer's padding is in doubt, which has no positions of its own.
        labels = None if "mask" in arrays else batch.get("labels")
        if tuple(getattr(labels, "shape", ())) == shape and is_readable(labels):
            arrays["labels"] = array(labels)
        if "labels" in arrays or "positions" in arrays:
            arrays["ids"] = array(ids)
    return Selection(rows, width, arrays)


def target_of(batch: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what the decoder of an encoder-decoder model reads, as a batch of its own."""
    ids, labels = batch.get("decoder_input_ids"), batch.get("labels")
    if len(getattr(labels, "shape", ())) != 2:  # a classifier's
        labels = None
    embeddings, mask = batch.get("decoder_inputs_embeds"), batch.get("decoder_attention_mask")
    if ids is None and embeddings is None:  # the model shifts the labels
        ids = labels
    target = {"input_ids": ids, "inputs_embeds": embeddings}
    if mask is None and labels is not None and tuple(labels.shape) == shape_of(target):
        mask = array(labels) != IGNORED_LABEL
    return None if shape_of(target) is None else {**target, "attention_mask": mask}


def _from_pairs(mask: Any) -> dict[str, Any]:
    """Read a mask over queries and keys. Added or multiplied, its largest value allows a pair."""
    if type(mask).__module__.startswith("paddle"):
        mask = array(mask)
    mask = mask[:, 0] if mask.ndim == 4 else mask
    if mask.shape[1] == 1:
        keys = array(mask[:, 0])
        return {"real": keys == keys.max()}
    itself, previous = array(mask.diagonal(0, 1, 2)), array(mask.diagonal(-1, 1, 2))
    allowed = itself.max()
    return {"real": itself == allowed, "breaks": previous != allowed}


def _from_ends(ends: Any, width: int) -> dict[str, Any]:
    """Read Paddle's FlashMask. It has the end of each position's document, and 0 for padding."""
    ends = ends.reshape(ends.shape[0], width, -1)[..., 0] if ends.ndim > 2 else ends
    return {"real": ends != 0, "breaks": ends[:, 1:] != ends[:, :-1]}


def layout_of(batch: Mapping[str, Any], pad_id: int | None) -> Layout:
    """Return the layout of a batch that is on the host."""
    return read_layout(*select(batch, pad_id), pad_id)


def read_layout(rows: int, width: int, arrays: Arrays, pad_id: int | None) -> Layout:
    """Return the layout that the numpy arrays of a `Selection` describe."""
    real, breaks = arrays.get("real"), arrays.get("breaks")
    positions: Any = arrays.get("positions")
    if (mask := arrays.get("mask")) is not None:
        if positions is None:  # most batches
            lengths = mask.sum(1).tolist()
            if sum(lengths) == sys.modules["numpy"].count_nonzero(mask):
                return Layout(rows, width, mask, row_lengths=lengths)
        real = mask != 0
        if mask.max() > 1:  # some packers number the documents in it, from 1
            breaks = (mask[:, 1:] != mask[:, :-1]) & real[:, 1:] & real[:, :-1]

    if positions is not None:
        positions = _rising(positions, rows)
        restarts = positions[:, 1:] <= positions[:, :-1]
        if real is not None:
            restarts = restarts & real[:, 1:]
        breaks = restarts if breaks is None else breaks | restarts
    elif (bounds := arrays.get("bounds")) is not None:
        starts = sys.modules["numpy"].zeros(rows * width + 1, bool)
        starts[bounds.ravel()] = True
        breaks = starts[:-1].reshape(rows, width)[:, 1:]
    # Packers pad without a mask. The pad id alone does not prove padding: it often ends a document.
    if (ids := arrays.get("ids")) is not None and pad_id in ids[:, -1].tolist():
        is_used = arrays["labels"] != IGNORED_LABEL if "labels" in arrays else positions > 0
        is_token = (ids != pad_id) | is_used
        so_far = is_token.cumsum(1)
        kept = is_token | (so_far < so_far[:, -1:])
        real = kept if real is None else real & kept
    return Layout(rows, width, real, breaks)


def _rising(positions: Any, rows: int) -> Any:
    """Return numbers for each row that rise within a document, and not from one to the next."""
    if positions.ndim == 3 and len(positions) == 4:  # Qwen-VL's: the text's, and then its three
        positions = positions[0]
    elif positions.ndim == 3:  # an image's patches share some, but only a start has all at 0
        is_inside = (positions != 0).any(0)
        positions = is_inside.cumsum(1) * is_inside
    return positions if len(positions) == rows else positions.repeat(rows, 0)


def samples_in(batch: Any) -> int:
    """Return the first dimension of the first tensor in a batch of any kind, or 0."""
    if shape := tuple(getattr(batch, "shape", ())):
        return int(shape[0])
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    parts = batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(samples_in, parts)), 0)
