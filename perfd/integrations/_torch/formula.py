"""Counts the calls of one transformers model with the formula for its config."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from perfd._interrupts import reraise_interrupt
from perfd.integrations._counting import BatchCounts, Counter, why
from perfd.integrations._guards import guarded
from perfd.integrations._heads import Head, HeadFinder
from perfd.integrations._staging import Staged
from perfd.integrations._torch.calls import Calls, Entrance
from perfd.integrations._torch.hooks import is_compiled, is_compiled_in_place, is_compiling
from perfd.integrations._torch.models import costs_of, find_model, pad_id_of
from perfd.integrations._torch.precision import size_of

Parts = list[BatchCounts | Staged]

_MOST_SPANS = 64


class Setting(NamedTuple):
    """What a trainer knows of its batches."""

    attention: str | None = "causal"
    pad_id: int | None = None
    shards: int = 1  # ranks that each get a slice of every row
    is_cut: bool = False  # the model sees slices, and the loader's batches are counted
    trainer: type = object  # its class


class Formula:
    """It holds the model weakly, since a script may delete its model to free the device.

    `root` holds the model. `refuse` gets the reason if the formula does not fit a call.

    Raises:
        UncountableError, ValueError: The formula does not fit the model.
    """

    def __init__(self, root: Any, setting: Setting, refuse: Callable[[str], None]) -> None:
        self._root, self._setting, self._refuse = weakref.ref(root), setting, refuse
        self._learn(root)
        model = find_model(root)
        finder = HeadFinder(model, setting.trainer) if self.counter.has_head else None
        self.size = sum(map(size_of, model.parameters()))
        self.head: Head | None = None  # of the last call, if the loader's batches are counted
        self._calls = Calls(model.base_model, finder, self._count, refuse)
        parts = {"backbone": model.base_model, "head": finder and model.get_output_embeddings()}
        self._parts = {
            role: weakref.ref(part)
            for role, part in parts.items()
            if part is not None and part is not model
        }
        self._found: Parts = []
        self._spans: set[int] = set()
        self._hooks: list[Any] = []
        self._is_checked = False

    def role_of(self, module: Any) -> str | None:
        return next((role for role, part in self._parts.items() if part() is module), None)

    def may_look_inside(self, root: Any) -> bool:
        """torch.compile would see a hook, and DataParallel would call it from several threads."""
        backbone = self._parts["backbone"]() if "backbone" in self._parts else None
        hiding = (m for m in root.modules() if is_compiled(m) or type(m) is torch.nn.DataParallel)
        return not any(backbone is None or backbone in each.modules() for each in hiding)

    def begin(self, entrance: Entrance, looks: bool, args: Any, kwargs: Any, found: Parts) -> None:
        """Note a call of the whole model. Its counts go into `found`, maybe only at `flush`."""
        self.flush()
        self._found = found
        if (batch := self._calls.begin(entrance, args, kwargs)) is None:
            for role, part in self._parts.items() if looks else ():
                if (module := part()) is not None and not is_compiled_in_place(module):
                    # First, because ms-swift's own hook replaces the images with their features.
                    self._hooks.append(
                        module.register_forward_pre_hook(
                            _Hook(self, role), prepend=True, with_kwargs=True
                        )
                    )
        elif not self._is_checked:  # now, so that the counter can still take this call
            self._is_checked = True
            self.counter.check(batch)

    def end(self, output: Any, *, is_training: bool) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if is_training:
            self._calls.end(output)
        else:
            self._calls.cancel()

    def on_part(self, role: str, args: Any, kwargs: Any, found: Parts | None = None) -> None:
        """Note a call of the backbone or of the head. With `found`, it is outside any other."""
        if role == "head":
            self._calls.on_head(args, kwargs)
            return
        if found is not None:
            self.flush()
            self._found = found
        self._calls.on_backbone(args, kwargs)

    def flush(self) -> None:
        self._calls.flush()

    def notice_changes(self, span: int) -> None:
        """Read the model again if weights were frozen or thawed, which changes a call's nodes."""
        if span not in self._spans and len(self._spans) < _MOST_SPANS:
            self._spans.add(span)
            root = self._root()
            if len(self._spans) > 1 and root is not None and _training(root) != self._training:
                try:
                    self._learn(root)
                except Exception as error:
                    reraise_interrupt(error)
                    self._refuse(why(error))

    def _learn(self, root: Any) -> None:
        setting = self._setting
        pad_id = pad_id_of(root) if setting.pad_id is None else setting.pad_id
        self._training = _training(root)
        costs = costs_of(root, setting.attention)
        self.counter = Counter(costs, pad_id, setting.shards, self._refuse)

    def _count(self, batch: Any, head: Head | None) -> None:
        if self._setting.is_cut:  # keep what a slice says about the head for the whole rows
            self.head = head if head and (head.is_labelled or head.problem) else None
        else:
            self._found.append(self.counter.count(batch, head))


def _training(root: Any) -> list[bool]:
    return [each.requires_grad for each in root.parameters()]


class _Hook(NamedTuple):
    formula: Formula
    role: str

    def __call__(self, _: Any, args: Any, kwargs: Any) -> None:
        # A model may compile its own call of a part. Then this adds nothing, not even a break.
        if not is_compiling() and torch.is_grad_enabled():
            guarded(self.formula.on_part)(self.role, args, kwargs)
