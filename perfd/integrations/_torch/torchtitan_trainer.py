"""Finds what perfd needs in a trainer of torchtitan's. Each version keeps it in other places."""

from typing import Any

_DEGREES = {"tensor": "tp", "pipeline": "pp", "context": "cp", "expert": "ep"}


class MovedError(Exception):
    """Its text says what this version of torchtitan lacks."""


class TrainerView:
    """One view of a trainer for all versions. Making it checks each place, and changes nothing.

    Raises:
        MovedError: Something is in none of the known places.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._engine = engine = getattr(trainer, "engine", trainer)  # since 0.4
        _name_in(trainer, "train_step")
        self.generator_name = _name_in(trainer, "microbatch_generator", "batch_generator")
        self._step_name = _name_in(engine, "num_completed_steps", "step")
        _number(engine, self._step_name)
        self.is_version_0_2 = hasattr(trainer, "job_config")
        self.config = _find(trainer, "job_config", "config")
        self.model_config = _find(engine, "model_config", "model_args")
        self.model_parts = list(_find(engine, "model_parts"))
        self.device = _find(engine, "device")
        self.checkpointer = getattr(engine, "checkpointer", None)  # 0.4 may have none

        training = _find(self.config, "training")
        self.total_steps = _number(training, "steps") or None
        sizes = _find(engine, "parallelism_context", "parallel_dims")
        self.shared_by = _number(sizes, "non_data_parallel_size")
        self.parallelism = {name: _number(sizes, short) for name, short in _DEGREES.items()}
        self.is_pipeline = self.parallelism["pipeline"] > 1
        if self.is_pipeline:
            is_newer = _name_in(sizes, "get_mesh", "world_mesh") == "get_mesh"
            mesh = sizes.get_mesh("pp") if is_newer else sizes.world_mesh["pp"]
            self.parallelism["stage"] = mesh.get_local_rank()
        # Without FSDP, 0.2 has no mixed precision under tensor or pipeline parallelism.
        is_split = self.is_pipeline or self.parallelism["tensor"] > 1
        is_plain = self.is_version_0_2 and is_split and not _find(sizes, "fsdp_enabled")
        self.dtype = str(_find(training, "dtype" if is_plain else "mixed_precision_param"))

    @property
    def step(self) -> int:
        """The number of the last step that has run, or that the checkpoint holds."""
        return int(getattr(self._engine, self._step_name))


def _name_in(owner: object, *names: str) -> str:
    for name in names:
        if hasattr(owner, name):
            return name
    raise MovedError(f"its {type(owner).__qualname__} has no {' or '.join(names)}")


def _find(owner: object, *names: str) -> Any:
    return getattr(owner, _name_in(owner, *names))


def _number(owner: object, name: str) -> int:
    if type(value := _find(owner, name)) is not int or value < 0:
        raise MovedError(f"its {type(owner).__qualname__}.{name} is not a count")
    return value
