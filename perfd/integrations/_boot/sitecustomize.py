"""Python runs this at its start, in every process under `perfd run`, which puts it on PYTHONPATH.

It imports nothing of perfd's until torch or a trainer is imported. Any Python 3 must be able to
parse it.
"""

import importlib.machinery
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_ABOVE_PERFD = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_IS_TOO_OLD = sys.version_info < (3, 10)
_TRAINERS = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "paddlenlp.trainer.trainer",
    "torch",
)
_WATCHED = (
    *_TRAINERS,
    "datasets.arrow_dataset",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.pipelining.schedules",
    "safetensors.torch",
    "accelerate.accelerator",
    "deepspeed.runtime.engine",
    "megatron.core.pipeline_parallel.schedules",
    "megatron.core.full_cuda_graph",
    "megatron.core.optimizer.optimizer",
    "megatron.core.dist_checkpointing.serialization",
    "megatron.core.rerun_state_machine",
    "megatron.training.checkpointing",
    "megatron.bridge.training.checkpointing",
    "swift.megatron.trainers.base",
    "torchtitan.trainer",
    "torchtitan.train",
    "torchtitan.components.metrics",
)


class _Loader:
    """Stands in for a watched module's loader until that has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _IS_TOO_OLD:
            problem = "it needs Python 3.10 or later"
            if module.__name__ in _TRAINERS:
                print("perfd: not attached to", module.__name__, "-", problem, file=sys.stderr)
            return
        try:
            from perfd.integrations._auto import prepare

            prepare(module)
        except Exception as error:
            if "perfd._interrupts" in sys.modules:  # unless perfd itself cannot be imported
                sys.modules["perfd._interrupts"].reraise_interrupt(error)
            print("perfd: not attached to", module.__name__, "-", repr(error), file=sys.stderr)


class _Watcher:
    def __init__(self) -> None:
        self._finding = set()  # type: set[str]

    def find_spec(self, name: str, path: "Any" = None, target: "ModuleType | None" = None) -> "Any":
        if name not in _WATCHED or name in self._finding:  # other hooks ask all the others too
            return None
        self._finding.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = getattr(finder, "find_spec", lambda *_: None)(name, path, target)
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)
                    return spec
            return None
        finally:
            self._finding.discard(name)


class _PerfdFinder:
    """For a trainer in another environment: perfd alone, and none of the packages beside it."""

    def find_spec(self, name: str, *_: "Any") -> "Any":
        if name != "perfd" or _IS_TOO_OLD:
            return None
        finder = importlib.machinery.PathFinder
        installed = finder.find_spec(name)
        # A clone of perfd beside the script is only a folder of that name, and has no origin.
        return None if installed and installed.origin else finder.find_spec(name, [_ABOVE_PERFD])


def _run_the_one_that_this_hides() -> None:
    this = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path[:0] = [_Watcher(), _PerfdFinder()]
    _run_the_one_that_this_hides()
