"""Counts the micro-batches of a Megatron model, on any stage of its pipeline.

Only the first stage has token ids. So each stage reads the input of its stack of layers, together
with the packed lengths or the mask that its attention gets.

A row without a mask or packed lengths counts in full, as in Megatron's own formula. Padding inside
the packed lengths also counts as tokens, unless a `padding_mask` covers the whole row. NeMo packs
that way at the end of a row, and a rank has no such mask under context parallelism.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from perfd._interrupts import reraise_interrupt
from perfd.flops import Model
from perfd.integrations._counting import why
from perfd.integrations._guards import Patches, UncountableError
from perfd.integrations._staging import Arrays, BatchCounts, Staged, array, stage, total
from perfd.integrations._torch import hooks
from perfd.integrations._torch.megatron_model import costs_of, language_model_of, unwrapped
from perfd.integrations._torch.untraced import untraced
from perfd.integrations._tracking import StepWork

_GROUPS = {
    "tensor": ("tp", "get_tensor_model_parallel_group"),
    "pipeline": ("pp", "get_pipeline_model_parallel_group"),
    "context": ("cp", "get_context_parallel_group"),
    "expert": ("ep", "get_expert_model_parallel_group"),
}


class Layout(NamedTuple):
    """How the ranks divide the model. The config's degrees may be left at 1, so the groups say."""

    degrees: dict[str, int]  # fields of protocol.Parallelism
    pipeline_group: Any = None
    problem: str | None = None  # why it is unknown whose work a batch is

    @property
    def shared_by(self) -> int:
        return self.of("tensor") * self.of("pipeline") * self.of("context")

    def of(self, name: str) -> int:
        return self.degrees.get(name, 1)


def layout_of(collection: Any, chunk: Any) -> Layout:
    """`collection` is the schedule's `pg_collection`. Without one, it uses the global groups."""
    if collection is None:
        state = sys.modules["megatron.core.parallel_state"]
        groups = {name: getattr(state, getter)() for name, (_, getter) in _GROUPS.items()}
    elif not hasattr(collection, "tp"):
        return Layout({}, problem="the parts of this model have different process groups")
    else:
        groups = {name: getattr(collection, key, None) for name, (key, _) in _GROUPS.items()}
    degrees = {name: group.size() if group else 1 for name, group in groups.items()}
    pipeline, config = groups["pipeline"], unwrapped(chunk).config
    layout = Layout(degrees | {"stage": pipeline.rank() if pipeline else 0}, pipeline)
    if (getattr(config, "tensor_parallel_num_sequence_shards", None) or 1) > degrees["tensor"]:
        return layout._replace(problem="tensor_parallel_num_sequence_shards divides its rows")
    return layout


class _Microbatch(NamedTuple):
    rows: int
    width: int  # before context or sequence parallelism has cut it up
    is_packed: bool
    weight: float  # dynamic context parallelism gives each micro-batch to another number of ranks


class ModelWork:
    """Counts one model. `chunks` are its parts on this rank, and each gets every micro-batch."""

    def __init__(self, chunks: Sequence[Any], layout: Layout, attention: str | None) -> None:
        self._layout = layout
        self._is_counting = False
        self._parts: list[BatchCounts | Staged] = []
        self._seen: list[_Microbatch] = []  # in the latest step that ran outside a CUDA graph
        self._padding_mask: Any = None  # of the model's present call
        self._costs: Model | None = None
        self._no_formula = self._no_counts = layout.problem
        self._problem: str | None = None  # found since the latest step
        if (model := language_model_of(chunks[0])) is None:
            name = type(unwrapped(chunks[0])).__name__
            self._no_counts = f"perfd knows Megatron's GPT and hybrid models, and not {name}"
        if model is None or self._no_counts:
            return
        try:
            self._costs = costs_of(chunks, attention, layout.of("tensor"))
        except (UncountableError, ValueError) as error:
            reraise_interrupt(error)
            self._no_formula = why(error)
        self._pieces = layout.of("tensor") if model.config.sequence_parallel else 1
        decoder, patches = model.decoder, Patches()  # to keep these would keep the model alive
        for owner, name, read in (
            (model, "forward", self._on_model),
            (decoder, "forward", self._on_layers),
            (model, "build_schedule_plan", self._on_plan),
        ):
            patches.wrap(owner, name, partial(self._call, read, decoder))

    def begin(self) -> None:
        self._is_counting, self._parts = True, []

    def take(self) -> StepWork:
        """Return the work since `begin`."""
        self._is_counting, parts, self._parts = False, self._parts, []
        problem, self._problem = self._no_counts or self._problem, None
        if not (parts or problem):
            if self._seen and not any(each.is_packed for each in self._seen):
                parts = [self._count(each, {}) for each in self._seen]  # a graph's shapes are fixed
            else:
                problem = "a step ran no batch that perfd could see, as in a CUDA graph"
        if problem:
            return StepWork({}, "formula", problem)
        return StepWork(total(parts), "formula", self._no_formula)

    def _call(
        self, read: Callable[..., None], decoder: Any, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Without gradients, this is a reference pass, as in DPO.
        if self._is_counting and not hooks.is_compiling() and torch.is_grad_enabled():
            untraced(self._attempt, read, decoder, args, kwargs)
        return method(*args, **kwargs)

    def _attempt(self, read: Callable[..., None], decoder: Any, args: Any, kwargs: Any) -> None:
        try:
            if not hooks.is_recording():
                read(decoder, args, kwargs)
        except Exception as error:
            reraise_interrupt(error)
            self._problem = why(error)

    def _on_model(self, decoder: Any, args: Any, kwargs: Any) -> None:
        """The layers may get only a slice of this mask."""
        self._padding_mask = kwargs.get("padding_mask")

    def _on_layers(self, decoder: Any, args: Any, kwargs: Any) -> None:
        named = dict(zip(("hidden_states", "attention_mask"), args, strict=False)) | kwargs
        hidden = named["hidden_states"] if decoder.pre_process else decoder.input_tensor
        self._add(hidden.shape[1], hidden.shape[0] * self._pieces, named)

    def _on_plan(self, decoder: Any, args: Any, kwargs: Any) -> None:
        """When experts' transfers overlap with compute, Megatron runs the layers one by one."""
        names = ("input_ids", "position_ids", "attention_mask")
        named = dict(zip(names, args, strict=False)) | kwargs
        if decoder.pre_process:
            rows, width = named["input_ids"].shape
            self._add(rows, width, named)
        else:
            self._on_layers(decoder, (), named)

    def _add(self, rows: int, local_width: int, named: dict[str, Any]) -> None:
        packed = next((each for each in named.values() if hasattr(each, "cu_seqlens_q")), None)
        usual = self._layout.of("context")
        context = getattr(packed, "local_cp_size", None) or usual
        weight = 1 if context == usual else usual / context
        batch = _Microbatch(rows, local_width * context, packed is not None, weight)
        padding, self._padding_mask = self._padding_mask, None
        padding = _padding_in(named.get("padding_mask") if padding is None else padding, batch)
        if packed:
            arrays = _lengths_in(packed, padding)
        elif padding is not None:
            arrays = {"masked": array(padding)}
        else:
            arrays = _mask_in(named.get("attention_mask"), batch)
        if not self._parts:
            self._seen = []
        self._seen.append(batch)
        self._parts.append(stage(arrays, partial(self._count, batch)))

    def _count(self, batch: _Microbatch, arrays: Arrays | None) -> BatchCounts:
        if arrays is None:
            return {}
        positions = batch.rows * batch.width
        if "lengths" in arrays:
            lengths = arrays["lengths"].ravel().tolist()
        elif "bounds" in arrays:
            bounds = arrays["bounds"].ravel()
            if "masked" in arrays:  # count the real tokens before each bound
                real = sys.modules["numpy"].append(0, (~arrays["masked"]).cumsum())
                bounds = real[bounds.clip(0, positions)]
            lengths = (bounds[1:] - bounds[:-1]).clip(0).tolist()
        elif "masked" in arrays:
            masked = arrays["masked"]
            lengths = (batch.width - masked.sum(1)).tolist() * (batch.rows // len(masked))
        else:
            lengths = [batch.width] * batch.rows
        if (padding := positions - sum(lengths)) < 0:
            self._problem = "the packed lengths of a batch are longer than its rows"
            return {}
        if self._costs is None:
            samples = len(lengths) - lengths.count(0)
            work = {"tokens": positions - padding, "padding_tokens": padding, "samples": samples}
        elif batch.is_packed:
            work = self._costs.batch(lengths, padding=padding)
        else:
            work = self._costs.batch(lengths, batch.width)
        return {name: amount * batch.weight for name, amount in work.items()}


def _padding_in(mask: Any, batch: _Microbatch) -> Any:
    """Return a mask that is True for padding, unless it covers only a slice of the rows."""
    fits = getattr(mask, "dtype", None) == torch.bool and mask.shape == (batch.rows, batch.width)
    return mask if fits else None


def _lengths_in(packed: Any, padding: Any) -> dict[str, Any]:
    """The bounds may take padding for documents. ms-swift adds the lengths, and Bridge a mask."""
    if isinstance(lengths := getattr(packed, "seq_lens", None), torch.Tensor):
        return {"lengths": array(lengths)}
    arrays = {"bounds": array(packed.cu_seqlens_q)}
    if padding is not None and getattr(packed, "cu_seqlens_q_padded", None) is None:
        arrays["masked"] = array(padding)
    return arrays


def _mask_in(mask: Any, batch: _Microbatch) -> dict[str, Any]:
    """Megatron's masks are True for a pair that is left out. Padding does not attend to itself."""
    if type(mask) is dict:  # one for each kind of layer
        mask = mask.get("full_attention")
    if getattr(mask, "dtype", None) != torch.bool or mask.ndim != 4:
        return {}
    if mask.shape[0] not in (1, batch.rows) or mask.shape[2:] not in (
        (1, batch.width),
        (batch.width, batch.width),
    ):
        return {}
    return {"masked": array(mask[:, 0, 0] if mask.shape[2] == 1 else mask[:, 0].diagonal(0, 1, 2))}
