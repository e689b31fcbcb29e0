"""Reads a call's arguments without their values: the sizes, the token ids and the samples."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from perfd.integrations._batches import CACHE_KEYS, samples_in, shape_of, target_of
from perfd.integrations._counting import BatchCounts, Counter
from perfd.integrations._staging import Staged
from perfd.integrations._torch.models import is_encoder_decoder, pad_id_of

_USUAL_NAMES = ("input_ids", "attention_mask")
_INTEGERS = (torch.int32, torch.int64)
_SOURCE = re.compile(r"ids|idx|token|text|src|seq|caption")
_TARGET = re.compile(r"tgt|trg|dec|target")
_NO_TOKENS = re.compile(r"label|target|tgt|trg|pos|mask|type|seg|len|class|cu_|decoder|user|item")
_DEPTH, _LONGEST_LIST = 4, 16


def add_shapes(values: Iterable[Any], kinds: list[Any], sizes: list[int], depth: int = 0) -> None:
    """Add what decides a call's FLOPs to two lists. Numbers and strings are left out."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if not isinstance(value, torch.nn.Parameter):
                shape = (value.numel(),) if value.is_nested else value.shape
                kinds.append((len(shape), value.requires_grad))
                sizes += shape
        elif value is None or type(value) is bool:
            kinds.append(value)
        elif type(value).__name__ == "ndarray":
            kinds.append(value.ndim)
            sizes += value.shape
        elif depth < _DEPTH:
            _add_contents(value, kinds, sizes, depth + 1)


def _add_contents(value: Any, kinds: list[Any], sizes: list[int], depth: int) -> None:
    if isinstance(value, Mapping):
        add_shapes(value.values(), kinds, sizes, depth)
    elif not isinstance(value, list | tuple):
        if not callable(value):
            add_shapes(getattr(value, "__dict__", {}).values(), kinds, sizes, depth)
    elif len(value) <= _LONGEST_LIST:
        add_shapes(value, kinds, sizes, depth)
    else:
        sizes += len(value), sum(each.numel() for each in value if isinstance(each, torch.Tensor))


def names_of(module: Any) -> tuple[str, ...]:
    """Return the names of the positional arguments of a module's `forward`."""
    forward = inspect.getattr_static(type(module), "forward", None)
    if not inspect.isfunction(forward):  # TorchScript's
        return ()
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    fixed = takewhile(lambda each: each.kind <= each.POSITIONAL_OR_KEYWORD, parameters)
    return tuple(each.name for each in fixed) or _USUAL_NAMES


def named(args: tuple[Any, ...], kwargs: Mapping[str, Any], names: Any) -> dict[str, Any]:
    """Return a call's arguments as one batch, as they are before the call changes them."""
    batch = {}
    if is_plain(args):
        batch = dict(zip(names, args, strict=False))
        if args and _is_ids(args[0]):
            batch["input_ids"] = args[0]
    elif len(mappings := [each for each in args if isinstance(each, Mapping)]) == 1:
        batch = dict(mappings[0])
    batch |= {name: value for name, value in kwargs.items() if value is not None}
    for name in CACHE_KEYS:
        if name in batch and _is_empty(batch[name]):
            del batch[name]
    return batch


def is_plain(args: tuple[Any, ...]) -> bool:
    """Return whether these can be a model's own arguments. TRL also sends a method's that way."""
    return not args or args[0] is None or isinstance(args[0], torch.Tensor)


def as_batch(first: Any, rest: Mapping[str, Any]) -> Any:
    """Return `first`, or a batch with it as input_ids if it is a table of whole numbers."""
    return {"input_ids": first, **rest} if _is_ids(first) else first


def _is_ids(value: Any, least_dimensions: int = 2) -> bool:
    is_table = isinstance(value, torch.Tensor) and least_dimensions <= value.ndim <= 2
    return is_table and value.dtype in _INTEGERS


def _is_empty(cache: Any) -> bool:
    if not hasattr(cache, "get_seq_length"):  # a tuple, before transformers 5
        return not isinstance(cache, tuple | list) or not cache
    length = cache.get_seq_length()
    return isinstance(length, int) and length == 0  # a static cache gives a tensor


class Tokens(NamedTuple):
    counts: BatchCounts | Staged
    source: int  # tells the tensor of ids from others, since two models may get the same one


def tokens_in(ids: Any, samples: int, more: int = 0) -> Tokens:
    return Tokens({"tokens": ids.numel() + more, "samples": samples}, ids._cdata)


class InputReader:
    """Finds the tokens and the samples in the calls of one module that has no formula."""

    def __init__(self, module: Any, pad_id: int | None, complain: Callable[[str], None]) -> None:
        modules = dict(module.named_modules())
        pad_id = pad_id_of(module) if pad_id is None else pad_id
        self._names = names_of(module)
        self._is_encoder_decoder = is_encoder_decoder(module)
        self.counter = Counter(None, pad_id, 1, complain, self._is_encoder_decoder)
        self._embeds = any(
            isinstance(each, torch.nn.Embedding) or "Embed" in type(each).__name__
            for each in modules.values()
        )
        self._decodes = all(any(part in name for name in modules) for part in ("encod", "decod"))
        # Such layers take positions first, and the model may or may not transpose its input.
        self._has_other_order = any(vars(m).get("batch_first") is False for m in modules.values())

    def samples(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
        """Return the first dimension of the first tensor, or 0 if that may be the positions."""
        first = args[0] if args else next(iter(kwargs.values()), None)
        if not isinstance(first, torch.Tensor) or not first.ndim:
            return 0 if self._has_other_order else samples_in((args, kwargs))
        return 0 if self._has_other_order and first.ndim <= 3 else int(first.shape[0])

    def tokens(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tokens | None:
        """Return None if the call has no token ids."""
        if not self._embeds:
            return None
        batch: Any = dict(zip(self._names, args, strict=False), **kwargs)
        if "input_ids" in batch or (ids := _ids_in(batch)) is None:
            return self._by_usual_names(batch)
        if "attention_mask" in batch and getattr(batch["attention_mask"], "shape", 0) == ids.shape:
            return self._by_usual_names({**batch, "input_ids": ids})
        rows = 0 if self._has_other_order else len(ids) if ids.ndim == 2 else 1
        for name, value in batch.items() if self._decodes else ():
            if _TARGET.search(name) and "mask" not in name and _is_ids(value):
                return tokens_in(ids, rows, value.numel())
        return tokens_in(ids, rows)

    def _by_usual_names(self, batch: Any) -> Tokens | None:
        if shape_of(batch) is None:
            batch = next((each for each in batch.values() if isinstance(each, Mapping)), batch)
        if shape_of(batch) is None and self._is_encoder_decoder:  # Whisper's source is sound
            batch = target_of(batch) or batch
        if shape_of(batch) is None:
            ids = _ids_in(batch)
            return None if ids is None else tokens_in(ids, len(ids) if ids.ndim == 2 else 1)
        batch = named((), batch, ())
        return Tokens(self.counter.count(batch), getattr(batch.get("input_ids"), "_cdata", 0))


def _ids_in(batch: Mapping[str, Any]) -> Any:
    for position, (name, value) in enumerate(batch.items()):
        if position == 0 and type(value) in (list, tuple) and value:
            value = value[0]  # the loader's pair of inputs and labels
        if position == 0 and _is_ids(value):
            return value
        is_named = _SOURCE.search(str(name)) and not _NO_TOKENS.search(str(name))
        if is_named and _is_ids(value, least_dimensions=2 if position else 1):
            return value
    return None
