"""Works out how much of its time a rank waits for data."""

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting._windows.step_stats import StepSummary


def data_ratio(process: RankProcess, summaries: tuple[StepSummary, StepSummary]) -> float:
    """Return the share of its time that a rank waits for data, steadily or again and again."""
    recent, longer = summaries
    is_recurring = recent.data_ratio >= longer.steady_data_ratio / 2
    ratio = max(recent.steady_data_ratio, longer.steady_data_ratio if is_recurring else 0)
    ratio = min(ratio, 1 - (recent.compute_ratio or 0))  # beyond that, the device was at work
    # A loader that holds a collective is where a rank waits out the pauses that a peer marks.
    pausing_rank, own = process.attempt.pausing_rank, pause_ratio(summaries)
    owed = pause_ratio(pausing_rank.step_stats.summaries if pausing_rank else None) - own
    return max(ratio - owed / (1 - own), 0) if owed > 0 else ratio


def pause_ratio(summaries: tuple[StepSummary, StepSummary] | None) -> float:
    """Return the share of its time that a rank spends in frequent pauses."""
    return max(summaries[0].steady_pause_ratio, summaries[1].steady_pause_ratio) if summaries else 0
