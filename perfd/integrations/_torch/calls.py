"""Turns the calls of a transformers model into micro-batches for its formula.

Most calls name their inputs, and their output shows where the head ran. Other calls hide the
batch: a wrapper module changes it, or a loss calls the backbone itself. Then the calls of the
backbone and of the head are followed.

If torch.compile hides those calls, the outer call's batch counts as one plain call, or else the
loader's batch does.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from perfd.integrations._batches import shape_of
from perfd.integrations._heads import Head, HeadFinder
from perfd.integrations._torch.inputs import is_plain, named, names_of

_LAYOUT_KEYS = {"input_ids", "attention_mask", "inputs_embeds", "position_ids", "cu_seq_lens_q"}
_KNOWN_PACKAGES = ("transformers.", "liger_kernel.")


class Entrance:
    """Describes a module that the loop calls. It is a transformers model, or it holds one."""

    def __init__(self, root: Any, model: Any) -> None:
        self.names = names_of(root)
        # PEFT, FSDP and torch.compile pass on attributes, as they pass on calls.
        owner = getattr(getattr(root, "get_input_embeddings", None), "__self__", root)
        package = str(getattr(type(owner).forward, "__module__", ""))
        self.runs_its_batch = owner is model and package.startswith(_KNOWN_PACKAGES)


@dataclass
class _Call:
    batch: dict[str, Any]
    runs_its_batch: bool = False
    has_backbone: bool = False  # whether its hook has fired
    head_positions: int = 0


class Calls:
    """Takes the calls of one model and of its parts, and calls `count` for each micro-batch.

    `finder` is None if there are no FLOPs of an LM head to count.
    """

    def __init__(
        self,
        backbone: Any,
        finder: HeadFinder | None,
        count: Callable[[Any, Head | None], None],
        refuse: Callable[[str], None],
    ) -> None:
        self._count, self._refuse = count, refuse
        self._call: _Call | None = None
        self._finder = finder
        self._backbone_names = names_of(backbone)

    def begin(self, entrance: Entrance, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Note a call of the whole model. Return its batch, or None if it hides that."""
        batch = named(args, kwargs, entrance.names)
        self._call = _Call(batch, entrance.runs_its_batch)
        return batch if entrance.runs_its_batch and is_plain(args) and shape_of(batch) else None

    def on_backbone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._call is None or self._call.has_backbone:
            self.flush()
            self._call = _Call({})
        outer = {key: each for key, each in self._call.batch.items() if key not in _LAYOUT_KEYS}
        self._call.batch = outer | named(args, kwargs, self._backbone_names)
        self._call.has_backbone = True

    def on_head(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._call is None:
            self._refuse("the LM head is called separately from the rest of the model")
        else:
            self._call.head_positions += math.prod((*args, *kwargs.values())[0].shape[:-1])

    def end(self, output: Any) -> None:
        """Count the call, unless the loss may still call the head."""
        call, self._call = self._call, None
        if call is None or not (call.has_backbone or shape_of(call.batch)):
            return  # the loader's batch stands in for it
        head = self._head_of(call, output)
        if head and head.problem and call.has_backbone and not call.head_positions:
            self._call = call
        else:
            self._count(call.batch, head)

    def cancel(self) -> None:
        self._call = None

    def flush(self) -> None:
        """Count a call of the backbone that is still waiting for its head."""
        call, self._call = self._call, None
        if call and call.has_backbone:
            self._count(call.batch, self._head_of(call, None))

    def _head_of(self, call: _Call, output: Any) -> Head | None:
        if self._finder is None or shape_of(call.batch) is None:
            return None
        # The model's own output must have logits. A wrapper's need not, and a tuple has no names.
        is_own = call.runs_its_batch and isinstance(output, Mapping)
        is_visible = is_own or call.has_backbone or call.head_positions
        return self._finder.find(call.batch, output, call.head_positions if is_visible else None)
