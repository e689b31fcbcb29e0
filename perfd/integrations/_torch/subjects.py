"""Describes each module that a loop calls from outside any other. It holds none of them."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from perfd._interrupts import suppress
from perfd.integrations._torch import hooks
from perfd.integrations._torch.calls import Entrance
from perfd.integrations._torch.formula import Formula, Setting
from perfd.integrations._torch.graphs import Graph
from perfd.integrations._torch.inputs import InputReader, Tokens, tokens_in
from perfd.integrations._torch.models import costs_of, find_model
from perfd.integrations._torch.precision import size_of

# They only pass the call on. DDP also broadcasts buffers, which is no work of this rank's own.
_WRAPPERS = {"DistributedDataParallel", "DeepSpeedEngine", "_FabricModule"}
_INNER_MODULES = ("_orig_mod", "_fsdp_wrapped_module", "_forward_module", "module")
_numbers = itertools.count()


class Subject:
    """A module with weights."""

    formula: Formula | None = None
    role: str | None = None  # in the formula's model, if it is only a part of that
    entrance: Entrance
    may_look_inside = False
    is_main = False  # the calls that a `work` function gets
    has_trained = False
    switches_modes = False  # it trains in train() mode, so eval() mode shows an evaluation
    is_always_used = False  # a backward pass reaches it, even if its output is dropped

    def __init__(self, module: Any, setting: Setting, complain: Callable[[str], None]) -> None:
        self.module = weakref.ref(module)
        self.name = type(inner := innermost(module)).__name__
        self.size = sum(map(size_of, module.parameters()))
        self.number = next(_numbers)
        self.trains = any(each.requires_grad for each in module.parameters())
        self.is_table = isinstance(inner, torch.nn.Embedding)
        self.inputs: Any = InputReader(inner, setting.pad_id, complain)
        # Under DDP, Lightning sends `training_step` through `forward`.
        self.may_redirect = hasattr(type(module), "training_step")
        self.is_threaded = isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1

    def weights(self) -> list[Any]:
        return []


class GraphSubject(Subject):
    """A graph of a compiled function. The modules that it calls cannot be seen."""

    def __init__(self, graph: Graph, args: Any) -> None:
        weights = [each for each in args if isinstance(each, torch.nn.Parameter)]
        self.module, self.name = weakref.ref(graph), "a compiled function"
        self.size = sum(map(size_of, weights))
        self.number, self.trains = next(_numbers), any(each.requires_grad for each in weights)
        self._weights = [weakref.ref(each) for each in weights]
        self.is_table = self.may_redirect = self.is_threaded = False
        self.inputs = self
        self._position = graph.position_of_ids

    def weights(self) -> list[Any]:
        return [weight for each in self._weights if (weight := each()) is not None]

    def samples(self, args: Any, _: Any) -> int:
        inputs = (each for each in args if type(each) is torch.Tensor and each.ndim > 1)
        return next((len(each) for each in inputs), 0)

    def tokens(self, args: Any, _: Any) -> Tokens | None:
        if self._position is None or args[self._position].ndim != 2:
            return None
        return tokens_in(args[self._position], len(args[self._position]))


def innermost(module: Any) -> Any:
    """Return the module inside DDP, FSDP and torch.compile."""
    while len(module._modules) == 1 and next(iter(module._modules)) in _INNER_MODULES:
        if not type(module).__module__.startswith(("torch.", "lightning", "deepspeed.")):
            break
        (module,) = module._modules.values()
    return module


class Subjects:
    """Finds the `Subject` of each module. `root` is the model, if a trainer has named it.

    `refuse` gets the reason if FLOPs cannot come from a formula, and `complain` if there are no
    tokens.
    """

    def __init__(
        self,
        root: Any,
        setting: Setting,
        refuse: Callable[[str], None],
        complain: Callable[[str], None],
        wants_a_formula: bool,
    ) -> None:
        self.formula: Formula | None = None
        self.known: dict[int, Subject | None] = {}  # by the module's id. None is transparent
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._setting, self._refuse, self._complain = setting, refuse, complain
        self._root = None if root is None else weakref.ref(innermost(root))
        self._wants_a_formula = wants_a_formula
        self._model: Callable[[], Any] = lambda: None
        if root is not None and wants_a_formula:
            _attempt(lambda: self._learn(root))
            self._wants_a_formula = self.formula is not None

    def add(self, module: Any, args: Any) -> Subject | None:
        """Describe a module that is called for the first time."""
        key = id(module)
        self.known[key] = None  # also if describing it fails
        weakref.finalize(module, self.known.pop, key, None).atexit = False
        if isinstance(module, Graph):
            subject: Subject = GraphSubject(module, args)
        elif _WRAPPERS & {kind.__name__ for kind in type(module).__mro__} and not (
            hooks.is_compiled_in_place(module)
        ):
            self.wrappers.add(module)
            return None
        elif next(module.parameters(), None) is None:  # a loss, or a transform
            return None
        else:
            subject = Subject(module, self._setting, self._complain)
            subject.is_main = self._is_main(module)
            if self._wants_a_formula:
                _attempt(lambda: self._give_the_formula(subject, module))
        self.known[key] = subject
        return subject

    def all(self) -> list[Subject]:
        return [each for each in self.known.values() if each]

    def _is_main(self, module: Any) -> bool:
        if self._root is not None and (root := self._root()) is not None:
            return root in module.modules()
        is_first = not any(each.is_main for each in self.all())
        return is_first and any(each.requires_grad for each in module.parameters())

    def _give_the_formula(self, subject: Subject, module: Any) -> None:
        if self.formula:
            if role := self.formula.role_of(module):
                subject.formula, subject.role = self.formula, role
                return
            if self._model() not in module.modules():
                return  # the probe checks that it is small
            costs_of(module, self._setting.attention)
            formula = self.formula
        else:
            model = find_model(module)
            if not any(each.requires_grad for each in model.parameters()):
                return  # a teacher
            if model is innermost(module) and model.base_model is model:
                return  # its head may run outside it
            formula = self._learn(module)
        subject.entrance = Entrance(innermost(module), self._model())
        subject.formula, subject.may_look_inside = formula, formula.may_look_inside(module)

    def _learn(self, root: Any) -> Formula:
        self.formula = Formula(root, self._setting, self._refuse)
        self._model = weakref.ref(find_model(root))
        return self.formula


def _attempt(learn: Callable[[], object]) -> None:
    """A model that has no formula, for whatever reason, is counted."""
    with suppress(Exception):
        learn()
