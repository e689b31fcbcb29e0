"""Checks what a snapshot must satisfy beyond each field's own type and range."""

from dataclasses import fields
from operator import attrgetter, ge, le

from perfd.protocol import (
    MAX_AMOUNT,
    MAX_PHASE_NAME,
    MAX_SECONDS,
    OTHER_CAUSES,
    Phases,
    Snapshot,
    TimedWork,
    Work,
)

_WORK = tuple(field.name for field in fields(Work))
_TIMED = (*_WORK, "seconds", "steps")
_PARTS_OF_SECONDS = tuple(f.name for f in fields(TimedWork) if f.name.endswith("_seconds"))
# Those that a client times with a stopwatch may fall by a rounding error.
_RISING = (*_TIMED, "token_seconds", "flops_seconds", "step_seconds")
_FIXED_BY_FIRST_REPORT = ("run", "rank", "world_size", "scope", "shared_by", "devices")
_ROUNDING = 1 + 1e-6
# Nearly every snapshot passes a plain comparison of all these at once, and needs no closer look.
_ALL_OF = {
    names: attrgetter(*names)
    for names in (_WORK, _TIMED, _PARTS_OF_SECONDS, _RISING, _FIXED_BY_FIRST_REPORT)
}


class InvalidSnapshotError(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


def check_alone(snapshot: Snapshot) -> None:
    """Raise InvalidSnapshotError if a snapshot's fields contradict each other."""
    if snapshot.rank >= snapshot.world_size:
        raise InvalidSnapshotError("rank", "must be below world_size")
    if (snapshot.local_world_size or 1) > snapshot.world_size:
        raise InvalidSnapshotError("local_world_size", "must not exceed world_size")
    if snapshot.scope == "job" and snapshot.shared_by != 1:
        raise InvalidSnapshotError("shared_by", 'must be 1 when scope is "job"')
    if snapshot.parallelism and snapshot.parallelism.stage >= snapshot.parallelism.pipeline:
        raise InvalidSnapshotError("parallelism.stage", "must be below parallelism.pipeline")
    if snapshot.stages and len({stage.name for stage in snapshot.stages}) < len(snapshot.stages):
        raise InvalidSnapshotError("stages", "must have different names")
    if snapshot.phases is not None:
        _check_phases(snapshot.phases)
    timed, last_step = snapshot.timed, snapshot.last_step
    has_work = snapshot.total.tokens or snapshot.total.flops or (timed and timed.seconds)
    if has_work and snapshot.seconds_since_report is None:
        raise InvalidSnapshotError("seconds_since_report", "is required once work is reported")

    if timed is not None:
        _check_timed("timed", timed, "total", snapshot.total, _WORK)
        # A second's grace for a client that reads its clock more than once.
        if timed.seconds > snapshot.age_seconds + 1:
            raise InvalidSnapshotError("timed.seconds", "must not exceed age_seconds")
    if last_step is not None:
        if timed is None:
            raise InvalidSnapshotError("timed", "is required with last_step")
        _check_timed("last_step.end", last_step.end, "timed", timed, _TIMED)
        _check_timed("last_step.start", last_step.start, "last_step.end", last_step.end, _TIMED)


def _check_phases(phases: Phases) -> None:
    for field in ("seconds", "during_data_seconds"):
        for name, seconds in getattr(phases, field).items():
            if not 0 < len(name) <= MAX_PHASE_NAME or name in OTHER_CAUSES:
                problem = f"must have names of 1 to {MAX_PHASE_NAME} characters, other than "
                raise InvalidSnapshotError(f"phases.{field}", problem + ", ".join(OTHER_CAUSES))
            if not 0 <= seconds <= MAX_SECONDS:
                raise InvalidSnapshotError(f"phases.{field}", f"must be from 0 to {MAX_SECONDS:g}")
    if any(step.steps < 1 or min(step) < 0 or max(step) > MAX_AMOUNT for step in phases.steps):
        problem = f"must have at least one step each, and numbers from 0 to {MAX_AMOUNT:g}"
        raise InvalidSnapshotError("phases.steps", problem)


def _check_timed(
    name: str, work: TimedWork, whole_name: str, whole: Work, compared: tuple[str, ...]
) -> None:
    values, parts = _ALL_OF[compared], _ALL_OF[_PARTS_OF_SECONDS](work)
    if (
        all(map(le, values(work), values(whole)))
        and max(filter(None, parts), default=0) <= work.seconds
    ):
        return
    for field in compared:
        if getattr(work, field) > getattr(whole, field) * _ROUNDING:
            raise InvalidSnapshotError(f"{name}.{field}", f"must not exceed {whole_name}.{field}")
    for field in _PARTS_OF_SECONDS:
        if (getattr(work, field) or 0) > work.seconds * _ROUNDING + 1e-3:
            raise InvalidSnapshotError(f"{name}.{field}", f"must not exceed {name}.seconds")


def check_against(earlier: Snapshot, snapshot: Snapshot) -> None:
    """Raise InvalidSnapshotError if a snapshot contradicts the same client's previous one."""
    if earlier.seconds_since_report is None:
        return
    if snapshot.seconds_since_report is None:
        raise InvalidSnapshotError("seconds_since_report", "is required after the first report")
    fixed = _ALL_OF[_FIXED_BY_FIRST_REPORT]
    for field in _FIXED_BY_FIRST_REPORT if fixed(snapshot) != fixed(earlier) else ():
        if getattr(snapshot, field) != getattr(earlier, field):
            raise InvalidSnapshotError(
                field, "changed after a report. To change it, use a new client_id"
            )
    if earlier.timed is not None and snapshot.timed is None:
        raise InvalidSnapshotError("timed", "is required once it has been sent")
    for part, names in (("total", _WORK), ("timed", _RISING)):
        before, now = getattr(earlier, part), getattr(snapshot, part)
        if before is None:
            continue
        olds, news = _ALL_OF[names](before), _ALL_OF[names](now)
        if None not in olds and None not in news and all(map(ge, news, olds)):
            continue
        for field in names:
            old, new = getattr(before, field), getattr(now, field)
            if old is not None and new is not None and new < old:
                raise InvalidSnapshotError(
                    f"{part}.{field}",
                    "fell, but totals may only rise. After a restart, use a new client_id",
                )
