"""Finds the positions on which a model's LM head ran. In a small model it is much of the work.

TRL's fused losses run the head again in the backward pass, which counts only for HFU. HFU leaves
out the further passes that TRL's distillation makes over a vocabulary above 32,768. If only the
number of positions is known, they count as real tokens first, and as padding after that.
"""

import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfd.integrations._batches import IGNORED_LABEL, Layout, shape_of
from perfd.integrations._guards import UncountableError
from perfd.integrations._staging import Arrays, array

_DISTILLATION = "trl.trainer.distillation_trainer"


class Head(NamedTuple):
    """Where the head ran in one call of the model. The default is every position."""

    kept: Any = None  # an index into the positions, as `logits_to_keep` is
    positions: int | None = None  # their number, if it is not known which they were
    is_labelled: bool = False  # the positions that predict a label
    flags: Any = None  # a tensor in which each of the positions is not 0
    recompute_flops: int = 0  # for each position, if the backward pass runs the head again
    problem: str | None = None  # why the positions are unknown

    def split(self, batch: Mapping[str, Any]) -> tuple["Head", dict[str, Any]]:
        """Return this head without its tensors, and the arrays that `measure` needs."""
        if self.problem:
            raise UncountableError(self.problem)
        if self.is_labelled:
            name = "labels" if batch.get("shift_labels") is None else "shift_labels"
            return self, {name: array(batch[name])}
        if self.flags is not None:
            return self._replace(flags=None), {"flags": array(self.flags)}
        if hasattr(self.kept, "shape"):
            return self._replace(kept=None), {"kept": array(self.kept)}
        return self, {}

    def measure(self, layout: Layout, arrays: Arrays, tokens: int) -> tuple[int, int] | None:
        """Return how many positions it ran on, and how many of those are tokens. None is all."""
        numpy, run = sys.modules["numpy"], self.positions
        if self.is_labelled:
            labels = arrays["shift_labels"] if "shift_labels" in arrays else arrays["labels"][:, 1:]
            run = int(numpy.count_nonzero(labels != IGNORED_LABEL))
        elif "flags" in arrays:
            run = int(numpy.count_nonzero(arrays["flags"]))
        if run is not None:
            return run, min(run, tokens)
        kept = arrays.get("kept", self.kept)
        if kept is None:
            return None
        real = numpy.ones(layout[:2], bool) if layout.real is None else layout.real
        if getattr(kept, "ndim", 0) == 2:  # a mask, or positions for each row
            chosen = real[kept] if kept.dtype == bool else numpy.take_along_axis(real, kept, 1)
        else:
            chosen = real[:, slice(-kept, None) if isinstance(kept, int) else kept]
        return chosen.size, int(numpy.count_nonzero(chosen))


def asked_for(batch: Mapping[str, Any]) -> Head:
    """Return the head that a batch's arguments ask for, when nothing else is known."""
    return Head(kept=batch.get("logits_to_keep"))


class HeadFinder:
    """Finds the `Head` of each call of one transformers model."""

    def __init__(self, model: Any, trainer: type = object) -> None:
        text = model.config.get_text_config()
        self._name = type(model).__name__
        self._vocabulary = text.vocab_size
        self._forward_flops = 2 * text.vocab_size * text.hidden_size
        # transformers runs Gemma 4's last layers, which share keys, only on the kept positions.
        self._skips_layers = text.model_type == "gemma4_text" and bool(text.num_kv_shared_layers)
        self._distills = any(kind.__module__ == _DISTILLATION for kind in trainer.__mro__)
        # Accelerate keeps the forward that it wraps for autocast.
        forward = inspect.unwrap(getattr(model, "_original_forward", model.forward))
        self._is_liger = str(getattr(forward, "__module__", "")).startswith("liger_kernel.")

    def find(self, batch: Mapping[str, Any], output: Any, seen: int | None) -> Head:
        """Return the head of a call with these inputs and this output.

        `seen` is how many positions the head's module got. It is None if a call of that module
        could have gone unnoticed.
        """
        if self._skips_layers and type(last := batch.get("logits_to_keep")) is int and last:
            return Head(problem="with logits_to_keep, Gemma 4's last layers may skip positions")
        if batch.get("fused_lm_head"):  # TRL's trainers, since 1.15
            if _is_compact("trl.trainer.utils", batch):
                return Head(is_labelled=True, recompute_flops=self._forward_flops)
            kept = slice(0, -1) if batch.get("shift_labels") is None else slice(None)
            return Head(kept, recompute_flops=self._forward_flops)
        if type(output).__name__ == "_ChunkedCELMHeadOutput":  # TRL's SFT before that
            return Head(is_labelled=True, recompute_flops=self._forward_flops)
        if self._distills and (flags := batch.get("completion_mask")) is not None:
            return self._of_distillation(batch, flags)

        logits: Any = output.get("logits") if isinstance(output, Mapping) else None
        if not seen and tuple(getattr(logits, "shape", ()))[-1:] == (self._vocabulary,):
            seen = math.prod(logits.shape[:-1])
        if seen:
            return self._of_size(batch, seen)
        if self._is_liger and output is not None:  # its fused loss runs the whole head once
            return asked_for(batch)
        if seen is None:
            return asked_for(batch)
        return Head(
            problem=f"perfd saw neither a call of {self._name}'s LM head nor its logits, so it "
            "cannot tell on which positions the head ran, if any"
        )

    def _of_size(self, batch: Mapping[str, Any], seen: int) -> Head:
        positions = math.prod(shape_of(batch) or ())
        if seen == positions:  # also if the model took an argument that it ignores
            return Head()
        if seen > positions:
            return Head(problem=f"the LM head ran on {seen} positions of a batch of {positions}")
        for name in ("logits_to_keep", "num_logits_to_keep"):  # the newer and the older name
            if (kept := batch.get(name)) is not None and not (isinstance(kept, int) and kept == 0):
                return Head(kept)
        return Head(positions=seen)

    def _of_distillation(self, batch: Mapping[str, Any], flags: Any) -> Head:
        if not _is_compact(_DISTILLATION, batch):
            return Head(slice(-flags.shape[1] - 1, -1), recompute_flops=self._forward_flops)
        if (tools := batch.get("tool_mask")) is not None:
            flags = flags * tools
        return Head(flags=flags, recompute_flops=self._forward_flops)


def _is_compact(module: str, batch: Mapping[str, Any]) -> bool:
    """Return whether TRL leaves out the positions without a label.

    Since 1.16 it does so only where it uses Triton, and each module has a function that says so.
    """
    uses_triton = getattr(sys.modules.get(module), "_use_triton", None)
    inputs = batch["inputs_embeds" if batch.get("input_ids") is None else "input_ids"]
    return uses_triton is None or bool(uses_triton(inputs.device))
