"""Finds out how many ranks share one batch in a plain loop. Where that is unknown, it says so."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from perfd.integrations._torch import phases
from perfd.integrations._torch.precision import LEAST_SHARE, size_of

_TENSOR = {"tp", "tensor", "tensor_parallel", "mp", "model", "model_parallel"}
_CONTEXT = {"cp", "sp", "context", "context_parallel"}
_ADVICE = "Set PERFD_SHARED_BY to the number of ranks that work on the same tokens"


class Sharing(NamedTuple):
    shared_by: int = 1
    problem: str | None = None  # why no count is known
    is_pipeline: bool = False  # only the first stage sees the tokens
    cuts_rows: bool = False  # each rank gets a slice of every row
    tensor: int = 1  # ranks that split the weights of a layer
    repeats_work: bool = False  # some layers run whole on each rank of a tensor-parallel group


class Signs:
    """What the first micro-batches show of work that is spread over ranks."""

    def __init__(self) -> None:
        self.has_stages = self.communicates = False
        self._collectives: int | None = None

    def on_call(self, args: Any) -> None:
        if self._collectives is None:
            self._collectives = _collectives()
        first: Any = args[0] if args else None
        # A later stage receives its input, and asks for that input's gradient.
        self.has_stages |= type(first) is torch.Tensor and first.is_leaf and first.requires_grad

    def on_backward(self, tensors: Any) -> None:
        before, self._collectives = self._collectives, None
        self.communicates |= before is not None and _collectives() != before
        self.has_stages |= any(isinstance(t, torch.Tensor) and t.numel() > 1 for t in tensors)


def world_size() -> int:
    distributed = torch.distributed
    is_on = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_on else 1


def _collectives() -> int:
    """Return how many collectives this rank has begun on the group of all ranks."""
    if world_size() == 1:
        return 0
    group = torch.distributed.group.WORLD
    if not any(name in torch.distributed.get_backend() for name in ("gloo", "nccl")):
        return 0
    return int(group._get_sequence_number_for_group())


def sharing_of(roots: Iterable[Any], signs: Signs, given: int | None) -> Sharing:
    """`roots` are the modules that train, and their wrappers. `given` is the user's `shared_by`."""
    if (world := world_size()) == 1:
        return Sharing(given or 1)
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    weights = [(each, weight) for each in modules for weight in each.parameters(recurse=False)]
    meshes = {weight.device_mesh for _, weight in weights if hasattr(weight, "device_mesh")}
    tensor, context = (_degree(meshes, names) for names in (_TENSOR, _CONTEXT))
    data = max(_data_parallel_sizes(modules), default=None)
    stages = len(phases.state.other_stages) + 1
    explained = (data or 1) * tensor * stages
    found = Sharing(
        given or tensor * stages,
        is_pipeline=stages > 1 or (signs.has_stages and explained < world and given != 1),
        cuts_rows=context > 1,
        tensor=tensor,
        repeats_work=tensor > 1 and _has_whole_layers(weights),
    )
    is_on_one_node = stages == 1 or _is_on_this_node(phases.state.other_stages)
    if given or (explained == world and is_on_one_node):
        return found
    if not is_on_one_node:
        cause = "the pipeline spans nodes, and each node can count only its own pipeline stages"
    elif found.is_pipeline and stages == 1:
        cause = "this rank looks like a stage of a pipeline"
    elif data is not None or meshes:
        cause = f"the parallelism that perfd knows explains only {explained} of {world} ranks"
    elif _has_subgroups(world):
        cause = "the script has made groups of ranks that perfd does not know"
    elif signs.communicates:
        cause = "the ranks communicate in the forward pass, without DDP or FSDP"
    else:
        return found  # the script averages its gradients itself
    return found._replace(
        problem=f"perfd cannot tell which ranks share a batch, because {cause}. {_ADVICE}"
    )


def _is_on_this_node(ranks: Iterable[int]) -> bool:
    """Only torchrun says so. Its nodes have neighbouring ranks."""
    first = torch.distributed.get_rank() - int(os.environ.get("LOCAL_RANK") or 0)
    return set(ranks) <= set(range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE") or 0)))


def _data_parallel_sizes(modules: Iterable[Any]) -> Iterator[int]:
    for module in modules:
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if "DistributedDataParallel" in kinds:
            yield module.process_group.size()
        elif "FullyShardedDataParallel" in kinds:
            across = getattr(module, "_inter_node_pg", None)
            yield module.process_group.size() * (across.size() if across else 1)
        elif "FSDPModule" in kinds:
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from (group.mesh_info.mesh.size() for group in groups if group)
        elif "DeepSpeedEngine" in kinds:
            yield getattr(module, "seq_dp_world_size", None) or module.dp_world_size


def _degree(meshes: Iterable[Any], names: set[str]) -> int:
    """Return the size of the dimensions with these names, in the meshes or in their parents."""
    found = [1]
    for mesh in meshes:
        for each in (mesh, getattr(mesh, "_root_mesh", None) or mesh):
            sizes = zip(each.mesh_dim_names or (), each.shape, strict=False)
            found.append(math.prod(size for name, size in sizes if name.lower() in names))
        if names is _TENSOR and not _TENSOR & {each.lower() for each in mesh.mesh_dim_names or ()}:
            del found[-2:]  # a weight that is not on that dimension shows nothing
    return max(found)


def _has_whole_layers(weights: list[tuple[Any, Any]]) -> bool:
    def is_split(weight: Any) -> bool:
        names = getattr(getattr(weight, "device_mesh", None), "mesh_dim_names", None) or ()
        places = zip(names, getattr(weight, "placements", ()), strict=False)
        return any(name.lower() in _TENSOR and not place.is_replicate() for name, place in places)

    matrices = [w for m, w in weights if w.ndim > 1 and not isinstance(m, torch.nn.Embedding)]
    whole = sum(size_of(each) for each in matrices if not is_split(each))
    return whole > LEAST_SHARE * sum(map(size_of, matrices))


def _has_subgroups(world: int) -> bool:
    groups = torch.distributed.distributed_c10d._world.pg_group_ranks.values()
    return any(1 < len(ranks) < world for ranks in groups)
