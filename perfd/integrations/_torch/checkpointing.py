"""Finds out how gradient checkpointing changes the backward pass of a live torch model."""

import inspect
import sys
from typing import Any

from perfd.integrations._freezing import LAYER, TOWER, part_of
from perfd.integrations._guards import UncountableError

Parameters = list[tuple[str, bool]]  # each one's name, and whether it trains


class Checkpointing:
    """A model's checkpointed layers, for each of its two stacks: "language" and "vision"."""

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules())
        self._input_gradients = {
            _stack_of(f"{name}.")
            for name, module in modules.items()
            if any(map(_requires_gradients, module._forward_hooks.values()))
            and part_of(f"{name}.") in ("embeddings", None)
        }
        self._shares_keys = any(getattr(m, "is_kv_shared_layer", False) for m in modules.values())
        self._spared: dict[str, list[int]] = {"language": [], "vision": []}
        self._used: set[str] = set()
        self._function: Any = None  # transformers' own, if it is used
        for name, layer in modules.items():
            found = LAYER.search(name)
            if not found or found.end(1) != len(name) or part_of(name) == "projector":
                continue
            # Before transformers 4.53, the flag is on the module that holds the list of layers.
            holder = modules[".".join(name.split(".")[:-2])]
            flagged = layer if hasattr(layer, "gradient_checkpointing") else holder
            if is_own := getattr(flagged, "gradient_checkpointing", False):
                self._function = getattr(flagged, "_gradient_checkpointing_func", object())
            # FSDP's wrapper is around the layer, or around each of its children.
            wrappers = (layer, *layer.children())
            if is_own or any("_checkpoint_wrapped_module" in each._modules for each in wrappers):
                self._used.add(_stack_of(name))
            else:
                self._spared[_stack_of(name)].append(int(found[1]))

    def options(self) -> dict[str, Any]:
        """Return the arguments for `from_config`."""
        if self._shares_keys and self._is_reentrant():
            raise UncountableError(
                "reentrant checkpointing drops the gradients of keys that layers share"
            )
        return {
            "recompute": "full" if self._used else "none",
            "early_stop": not self._is_reentrant(),
            "input_gradients": self._input_gradients,
            "no_recompute_layers": self._spared["language"],
            "no_recompute_vision_layers": self._spared["vision"],
        }

    def with_gradients(self, parameters: Parameters) -> Parameters:
        """Mark the layers that get no gradient as frozen.

        torch's reentrant checkpointing runs no backward pass for a layer whose input requires no
        gradient. LLaMA-Factory and others use their own function, which avoids that.
        """
        origin = getattr(getattr(self._function, "func", None), "__module__", None)
        if origin != "torch.utils.checkpoint" or not self._is_reentrant():
            return parameters
        training = [name for name, trains in parameters if trains]
        fed = self._input_gradients | {
            _stack_of(name) for name in training if "embed" in name or part_of(name) == "embeddings"
        }
        if "vision" in fed or any(part_of(name) in ("vision", "projector") for name in training):
            fed.add("language")
        starved = {stack for stack in self._used - fed if not self._spared[stack]}

        def is_starved(name: str) -> bool:
            part = part_of(name)
            return (part == "vision" or isinstance(part, int)) and _stack_of(name) in starved

        return [(name, trains and not is_starved(name)) for name, trains in parameters]

    def _is_reentrant(self) -> bool:
        if self._function is None:
            return False
        # ms-swift replaces torch's function with one that ignores the argument.
        function = sys.modules["torch.utils.checkpoint"].checkpoint
        given = getattr(self._function, "keywords", {}).get("use_reentrant")
        return inspect.getclosurevars(function).nonlocals.get("use_reentrant_", given) is not False


def _stack_of(name: str) -> str:
    return "vision" if TOWER.search(name) else "language"


def _requires_gradients(hook: object) -> bool:
    """Return whether a hook is like that of transformers' `enable_input_require_grads`."""
    return "requires_grad_" in getattr(getattr(hook, "__code__", None), "co_names", ())
