"""Says how many ranks a daemon can compare by their speed, and why not all of them."""

from perfd.accounting._pipelines import by_stage
from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._state.roster import Roster
from perfd.accounting._summary.reasons import Reason


def compared_ranks(roster: Roster) -> tuple[int, Reason | None]:
    """Without this, a run with no finding would look healthy although nothing was checked."""
    processes = [process for process in roster.current if process.has_reported]
    if not processes or (world := processes[0].snapshot.world_size) == 1:
        return 0, None
    if len(processes) == 1:
        return _none("one_rank", f"only one of the {world:,} ranks reports to this daemon")
    stages = [ranks for ranks in by_stage(processes).values() if len(ranks) > 1]
    if not stages:
        return _none("one_rank", "each pipeline stage has only one rank on this daemon")
    snapshots = [process.snapshot for process in processes]
    if any(process.step_stats.summaries is None for process in processes):
        return _none(
            "too_early", "the comparison needs about 10 s of steps, and at least five steps"
        )
    passes = [each.phases for each in snapshots if each.phases and each.phases.passes]
    if not passes and not any(each.compute for each in snapshots):
        if any(each.phases_off for each in snapshots):
            return _none(
                "phases_off",
                "PERFD_PHASES=0 has turned off the timing of the forward and backward passes",
            )
        return _none(
            "untimed",
            "the forward and backward passes are not timed. Use `perfd run`, or compute()",
        )
    if passes and not any({"communication", "bubble"} & each.seconds.keys() for each in passes):
        return _none("unseen_waits", "it sees no collective, so it cannot tell waiting from work")
    count = sum(timed for timed in map(_count_with_a_speed, stages) if timed > 1)
    if count < 2 and any(process.gives_flops for process in processes):
        return _none("too_early", "too few steps have been timed")
    if count < 2:
        return _none("no_flops", "it compares time per FLOP, and the FLOPs are unknown")
    if count < world:
        text = (
            f"This daemon compares only {count:,} of the {world:,} ranks. It counts a wait for a "
            "slower rank on another daemon as communication."
        )
        return count, Reason("some_ranks", text)
    return count, None


def _count_with_a_speed(processes: list[RankProcess]) -> int:
    pairs = (process.step_stats.summaries for process in processes)
    return sum(pair is not None and pair[0].seconds_per_flop is not None for pair in pairs)


def _none(code: str, why: str) -> tuple[int, Reason]:
    return 0, Reason(code, f"perfd cannot tell whether a rank is slow: {why}.")
