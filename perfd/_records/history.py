"""Keeps a run's MFU and tokens/s over its whole life, in bounded memory."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from perfd._records import Json

MOST_POINTS = 512
# A first view that covers more time than this cannot say how the rates changed within it.
_LONGEST_FIRST_SECONDS = 120.0
_COLUMNS = 4  # for each of the two rates: its seconds, and its integral over those


class Rates(NamedTuple):
    mfu_ratio: float | None
    tokens_per_second: float | None


Interval = tuple[float, float, Rates]  # with its start and its end


class Buckets:
    """Means over equal intervals of Unix time. Their length doubles when there are too many.

    The length is a power of two, and the intervals begin at its multiples. So different nodes'
    buckets can be added together.
    """

    def __init__(self, seconds: int = 1) -> None:
        self._seconds = seconds
        self._first = 0  # the number of the first interval
        self._sums = array("d")

    def copy(self) -> "Buckets":
        other = Buckets(self._seconds)
        other._first, other._sums = self._first, self._sums[:]
        return other

    def add(self, start: float, end: float, rates: Rates, weight: float = 1) -> None:
        """Add the rates of an interval. No part of it may lie before the first one's start."""
        if not self._sums:
            self._first = int(start // self._seconds)
        while end / self._seconds - self._first > MOST_POINTS:
            self._double()
        first = max(int(start // self._seconds), self._first)
        for number in range(first, -int(-end // self._seconds)):
            overlap = min(end, (number + 1) * self._seconds) - max(start, number * self._seconds)
            at = self._place(number)
            for column, rate in enumerate(rates):
                if rate is not None:
                    self._sums[at + 2 * column] += weight * overlap
                    self._sums[at + 2 * column + 1] += weight * overlap * rate

    def _place(self, number: int) -> int:
        at = (number - self._first) * _COLUMNS
        self._sums.extend([0.0] * (at + _COLUMNS - len(self._sums)))
        return at

    def _rows(self) -> Iterator[tuple[int, "array[float]"]]:
        for at in range(0, len(self._sums), _COLUMNS):
            yield self._first + at // _COLUMNS, self._sums[at : at + _COLUMNS]

    def _double(self) -> None:
        rows = list(self._rows())
        self._seconds, self._first, self._sums = 2 * self._seconds, self._first // 2, array("d")
        for number, row in rows:
            at = self._place(number // 2)
            for column, amount in enumerate(row):
                self._sums[at + column] += amount

    def as_json(self) -> Json:
        """Return the stored form. An interval without any rate has no point."""
        points = [
            {
                "time": number * self._seconds,
                "mfu_ratio": _mean(*row[:2]),
                "tokens_per_second": _mean(*row[2:]),
            }
            for number, row in self._rows()
            if row[0] or row[2]
        ]
        return {"interval_seconds": self._seconds, "points": points}


def _mean(seconds: float, integral: float) -> float | None:
    return float(f"{integral / seconds:.5g}") if seconds else None


class RateHistory:
    """Takes the work between two views, and puts it at the time when it was done.

    The live rates would not do: they cover a window, and stay up for 30 s after the work stops.
    """

    def __init__(self) -> None:
        self._buckets = Buckets()
        self._counted: Json | None = None  # the view whose work is the latest in the buckets
        self._usual = Rates(None, None)  # of that work
        self._idle: Interval | None = None  # since then, without any work

    def add(self, view: Json) -> None:
        end, earlier = view.get("last_step_time_seconds"), self._counted
        if end is None or not view["overall"]["seconds"]:
            return
        if earlier is None:
            self._add_first(view, end)
        elif _have_fallen(earlier, view):
            self._counted, self._idle = _essentials(view), None
        elif end > earlier["last_step_time_seconds"] and (rates := _rates_since(earlier, view)):
            start = earlier["last_step_time_seconds"]
            if view["start_time_seconds"] > start:  # the run has restarted
                if self._idle:
                    self._buckets.add(*self._idle)
                timed = view["overall"]["seconds"] - earlier["overall"]["seconds"]
                start = max(view["start_time_seconds"], end - max(timed, 0))
            elif self._idle:
                start, rates = self._after_idle(self._idle, end, rates)
            self._buckets.add(start, end, rates)
            self._counted, self._idle, self._usual = _essentials(view), None, rates
        is_idle = view["state"] in ("paused", "stalled") or view["tokens_per_second"] == 0
        if is_idle and self._counted and view["start_time_seconds"] <= end:
            zeros = Rates(*(None if rate is None else 0 for rate in _overall_rates(view)))
            since = self._counted["last_step_time_seconds"]
            self._idle = since, view["last_seen_time_seconds"], zeros

    def _after_idle(self, idle: Interval, end: float, rates: Rates) -> tuple[float, Rates]:
        """Add the idle time as zeros. Return the start and the rates of the work that followed it.

        The step that the idle time interrupted gets the time that it needs at the earlier pace.
        """
        start, idle_until, zeros = idle
        pairs = zip(rates, self._usual, strict=True)
        pace = next((rate / usual for rate, usual in pairs if rate is not None and usual), 1)
        busy = min(max(pace, (end - idle_until) / (end - start)), 1) or 1
        resumed_at = end - busy * (end - start)
        self._buckets.add(start, resumed_at, zeros)
        return resumed_at, Rates(*(rate and rate / busy for rate in rates))

    def _add_first(self, view: Json, end: float) -> None:
        """The counters may hold earlier launches, so the overall rates stand in for them."""
        seconds, step_seconds = view["overall"]["seconds"], view["overall"]["step_seconds"] or 0
        self._counted, self._usual = _essentials(view), _overall_rates(view)
        if seconds <= _LONGEST_FIRST_SECONDS + 2 * step_seconds and view["state"] != "stalled":
            self._buckets.add(end - seconds, end, _overall_rates(view))

    def as_json(self) -> Json:
        if self._idle is None:
            return self._buckets.as_json()
        buckets = self._buckets.copy()
        buckets.add(*self._idle)
        return buckets.as_json()


def _essentials(view: Json) -> Json:
    return {
        "last_step_time_seconds": view["last_step_time_seconds"],
        "counters": view["counters"],
        "overall": {"seconds": view["overall"]["seconds"]},
    }


def _have_fallen(earlier: Json, view: Json) -> bool:
    """The counters start over if the daemon restarts, or if it has removed the run."""
    keys = ("timed_capacity_flops", "timed_token_seconds")
    return any(view["counters"][key] < earlier["counters"][key] for key in keys)


def _overall_rates(view: Json) -> Rates:
    return Rates(view["overall"]["mfu_ratio"], view["overall"]["tokens_per_second"])


def _rates_since(earlier: Json, view: Json) -> Rates | None:
    """Return the rates between two views, or None if no timed work has arrived."""

    def ratio(work: str, time: str, scale: float) -> float | None:
        amount, seconds = (view["counters"][key] - earlier["counters"][key] for key in (work, time))
        return float(scale * amount / seconds) if seconds > 0 and amount >= 0 else None

    rates = (
        ratio("model_flops", "timed_capacity_flops", 1),
        ratio("timed_tokens", "timed_token_seconds", view["world_devices"]),
    )
    # What the daemon withholds for the whole run, it withholds for each part of it.
    pairs = zip(rates, _overall_rates(view), strict=True)
    shown = [None if whole is None else rate for rate, whole in pairs]
    return Rates(*shown) if any(rate is not None for rate in shown) else None
