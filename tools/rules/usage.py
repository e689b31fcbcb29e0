"""Rules on how each run used its devices. Their sums over any time range are totals.

With the rules, every figure is worked out in short windows and then added up. Without them, the
whole range is one window.
"""

from collections.abc import Callable

from perfd.accounting._causes import GOOD_KERNELS_RATIO, POOR_KERNELS_RATIO
from perfd.accounting._kinds import BOTTLENECK
from tools.rules.promql import ANY_PAUSE, INTERVAL_SECONDS, OverSpan, Record, copied, labelled

_WINDOW_SECONDS = 120  # two scrapes at Prometheus's default interval
_WINDOW = f"[{_WINDOW_SECONDS}s]"
_PASSES = "forward|backward"
_ALWAYS_LOST = "data|gc|compile"  # the other phases are a normal part of a step
_PHASE_RULE = "run_phase:perfd_seconds:increase2m"
_ACTIVITY_RULE = "run_activity:perfd_seconds:increase2m"


_PARTS: dict[str, Callable[["_Usage"], str]] = {}  # by the name of their rule


def _by_run(expression: str) -> str:
    return f"sum by (run) ({expression})"


def _shared(name: str) -> Callable[[Callable[["_Usage"], str]], Callable[["_Usage"], str]]:
    """Make a method's result a rule of its own, so that Prometheus works it out only once."""

    def decorate(method: Callable[["_Usage"], str]) -> Callable[["_Usage"], str]:
        _PARTS[name] = method
        return lambda usage: name if usage.is_short else f"({method(usage)})"

    return decorate


class _Usage:
    """Each method gives FLOPs or device-seconds in one span of time."""

    def __init__(self, span: str) -> None:
        self._span = span
        self.is_short = span == _WINDOW
        self._devices = f"(max_over_time(perfd_local_devices{span}) > 0)"

    def _rise(self, counter: str, matcher: str = "") -> str:
        return f"increase(perfd_local_{counter}_total{matcher}{self._span})"

    def _daemons_phases(self, matcher: str = "") -> str:
        return self._rise("phase_seconds", matcher and f"{{phase{matcher}}}")

    def _daemons_activities(self, names: str) -> str:
        return self._rise("device_seconds", f'{{activity=~"{names}"}}')

    def _for_each_device(self, names: str) -> str:
        return f"sum without (activity) ({self._daemons_activities(names)}) / {self._devices}"

    @_shared(_PHASE_RULE)
    def _all_phases(self) -> str:
        return f"sum by (run, phase) ({self._daemons_phases()})"

    @_shared(_ACTIVITY_RULE)
    def _all_activities(self) -> str:
        return f"sum by (run, activity) ({self._rise('device_seconds')})"

    def phases(self, matcher: str = '!=""') -> str:
        if self.is_short:
            return f"{_PHASE_RULE}{{phase{matcher}}}"
        return f"sum by (run, phase) ({self._daemons_phases(matcher)})"

    def _activities(self, names: str) -> str:
        if self.is_short:
            return f'{_ACTIVITY_RULE}{{activity=~"{names}"}}'
        return f"sum by (run, activity) ({self._daemons_activities(names)})"

    def _passes(self) -> str:
        return self.phases(f'=~"{_PASSES}"')

    @_shared("run:perfd_window_size:devices")
    def _size(self) -> str:
        """Return the mean number of devices. In a long span, attempts may be on different nodes."""
        if self.is_short:
            return _by_run(self._devices)
        every = self._rise("all_device_seconds")
        return f"{_by_run(every)} / (max by (run) ({every} / {self._devices}) > 0)"

    def flops(self, *kinds: str) -> str:
        return _by_run(" + ".join(self._rise(f"{kind}_flops") for kind in kinds))

    @_shared("run:perfd_hardware_flops:increase2m")
    def all_flops(self) -> str:
        return self.flops("model", "padding", "recompute")

    @_shared("run:perfd_device_seconds:increase2m")
    def all_time(self) -> str:
        return _by_run(self._rise("all_device_seconds"))

    def time_after_startup(self) -> str:
        steps = f"{self.phases()} or {self._without_phases('step|data')}"
        return _by_run(f"{steps} or {self._activities(f'{ANY_PAUSE}|stalled')}")

    @_shared("run_cause:perfd_pause_seconds:increase2m")
    def _pauses(self) -> str:
        """A pause() on one node holds up all nodes. The others see a stall, or a long step."""
        longest = f"""max by (run, activity) (
            {self._daemons_activities(ANY_PAUSE)}
            / ignoring (activity) group_left () {self._devices})"""
        every = copied(f"{longest} * on (run) group_left () {self._size()}", "cause", "activity")
        return _by_cause(every)

    @_shared("run_cause:perfd_stall_seconds:increase2m")
    def _stalls(self) -> str:
        """Count the stalls that all daemons saw. In a long span, a daemon may have missed some."""
        if self.is_short:
            each = f"{self._for_each_device('stalled')} and perfd_local_devices"
            return labelled(f"min by (run) ({each}) * {self._size()}", "cause", "stalled")
        # The longest-lived daemons show how much of the pauses the other nodes took for a stall.
        stalled, paused, idle = (
            f"max by (run) ({self._for_each_device(names)})"
            for names in ("stalled", ANY_PAUSE, f"{ANY_PAUSE}|stalled")
        )
        marking = f"{_by_run(self._activities(ANY_PAUSE))} / clamp_min({paused}, 1e-9)"
        mistaken = f"({stalled} + {paused} - {idle}) * ({self._size()} - {marking})"
        return labelled(f"{_by_run(self._activities('stalled'))} - {mistaken}", "cause", "stalled")

    def _pauses_in_steps(self) -> str:
        """Return the time of pauses that the other nodes took for a long step."""
        marked = _by_run(self._activities(f"{ANY_PAUSE}|stalled"))
        if self.is_short:
            return f"({_by_run(f'{self._pauses()} or {self._stalls()}')} - {marked})"
        return f"clamp_min({_by_run(self._pauses())} - {marked}, 0)"

    @_shared("run_cause:perfd_transfer_seconds:increase2m")
    def _transfer(self) -> str:
        """To a daemon, a wait for another node looks like the transfer. So take the least."""
        waits = self._daemons_phases('="communication"')
        own = f"{waits} or -{self._rise('waiting_seconds')} and ignoring (phase) {waits}"
        own += f" or {labelled('-' + self._rise('bubble_seconds'), 'phase', 'bubble')}"
        whole = f"sum without (phase) ({self._daemons_phases()}) > 0"
        least = f"min by (run) (sum without (phase) ({own}) / ({whole}))"
        return labelled(f"{least} * {_by_run(self.phases())}", "cause", "communication")

    def _bubble(self) -> str:
        return labelled(_by_run(self._rise("bubble_seconds")), "cause", "bubble")

    def _waiting(self) -> str:
        waits = _by_run(self.phases('="communication"'))
        others = _by_run(f"{self._transfer()} or {self._bubble()} or {self._pauses_in_steps()}")
        return labelled(f"{waits} - {others}", "cause", "waiting")

    @_shared("run:perfd_has_phases:info")
    def _has_phases(self) -> str:
        """A new counter has no rise yet in its first short window."""
        one = '="data"'  # every run with phases has this one
        phases = self._daemons_phases(one)
        phases = f"perfd_local_phase_seconds_total{{phase{one}}}" if self.is_short else phases
        return f"group by (run) ({phases})"

    def _without_phases(self, activity: str) -> str:
        return f"{self._activities(activity)} unless on (run) {self._has_phases()}"

    def _computing(self, *more: str) -> str:
        """Return the time in which the FLOPs ran: the passes, or else the untimed part."""
        rest = self.phases('="rest"')
        untimed = _by_run(" or ".join([rest, self._without_phases("step"), *more]))
        return f"({_by_run(self._passes())} or {untimed})"

    @_shared("run_cause:perfd_computing:info")
    def _name_of_computing(self) -> str:
        # Without `group`, VictoriaMetrics's `or on` would give the next cause this one's name.
        has_flops = f"group by (run) ({self.flops('capacity')} > 0)"
        causes = (
            labelled(f"{has_flops} and on (run) {self._passes()}", "cause", "kernels"),
            labelled(has_flops, "cause", "untimed"),
            labelled(self.all_time(), "cause", "no_flops"),
        )
        return f"group by (run, cause) ({' or on (run) '.join(causes)})"

    def _as_computing(self, expression: str) -> str:
        return f"{expression} * on (run) group_left (cause) {self._name_of_computing()}"

    def _own_phases(self, matcher: str) -> str:
        """Return phases by cause. Without timed passes, the phase `rest` is the training itself."""
        rest = self.phases('="rest"')
        own = f"{self.phases(matcher)} unless ({rest} unless on (run) {self._passes()})"
        return copied(own, "cause", "phase")

    def time_by_cause(self) -> str:
        waits = self.phases('="communication"')
        pauses = f"-{self._pauses_in_steps()} unless on (run) {waits}"
        return _by_cause(
            self._pauses(),
            self._stalls(),
            self._own_phases(f'!~"{_PASSES}|communication"'),
            copied(self._without_phases("data"), "cause", "activity"),
            self._transfer(),
            self._bubble(),
            self._waiting(),
            self._as_computing(self._computing(pauses)),
        )

    def flops_by_cause(self) -> str:
        kinds = [labelled(self.flops(k), "cause", k) for k in ("model", "padding", "recompute")]
        every = " or ".join([*kinds, self._as_computing(f"-{self.all_flops()}")])
        return labelled(every, "unit", "flops")

    def recoverable(self) -> str:
        normal = self._own_phases(f'!~"{_PASSES}|communication|{_ALWAYS_LOST}"')
        too_much = f"{BOTTLENECK.threshold} * {_by_run(self.phases())}"
        padding = f"{self.flops('padding')} / ({self.all_flops()} > 0)"
        peaks = f"max_over_time(perfd_local_peak_flops_per_second{self._span})"
        needed = f"{self.all_flops()} * {_by_run(self._devices)} / {_by_run(peaks)}"
        poor = f"(({needed} > 0) / ({self._computing()} > 0) < {POOR_KERNELS_RATIO})"
        slow = f"(1 - {poor} / {GOOD_KERNELS_RATIO}) * (1 - {padding})"
        shares = f"{labelled(padding, 'cause', 'padding')} or {self._as_computing(slow)}"
        return _by_cause(
            f"{self._pauses()} and on (cause) {labelled('vector(1)', 'cause', 'checkpoint')}",
            self._stalls(),
            self._own_phases(f'=~"{_ALWAYS_LOST}"'),
            copied(self._without_phases("data"), "cause", "activity"),
            self._waiting(),
            f"({normal} or {self._transfer()} or {self._bubble()})"
            f" >= on (run) group_left () {too_much}",
            f"({shares}) * on (run) group_left () {self._computing()}",
        )

    def time_by_activity(self) -> str:
        return _by_cause(
            self._pauses(),
            self._stalls(),
            copied(self._activities("step|data|startup"), "cause", "activity"),
            labelled(f"-{self._pauses_in_steps()}", "cause", "step"),
        )


def _by_cause(*terms: str) -> str:
    return f"sum by (run, cause) ({' or '.join(terms)})"


def _total(name: str, comment: str, amount: OverSpan) -> Record:
    """Return a rate, which panels read with sum_over_time."""
    rate = f"({amount(_WINDOW)}) / {_WINDOW_SECONDS}"
    return Record(name, comment, rate, lambda span: f"({amount(span)}) / {INTERVAL_SECONDS}")


RECORDS = (
    *(
        Record(name, "A part of the rates below.", part(_Usage(_WINDOW)))
        for name, part in _PARTS.items()
    ),
    _total(
        "run:perfd_used:devices",
        "Devices that the run holds, start-up included.",
        lambda span: _Usage(span).all_time(),
    ),
    _total("run:perfd_model:flops", "Model FLOP/s.", lambda span: _Usage(span).flops("model")),
    _total(
        "run:perfd_hardware:flops",
        "Model FLOP/s, plus padding and recomputation.",
        lambda span: _Usage(span).all_flops(),
    ),
    _total(
        "run:perfd_capacity:flops",
        "The peak FLOP/s that MFU and HFU are divided by.",
        lambda span: _Usage(span).flops("capacity"),
    ),
    _total(
        "run_cause:perfd_time:devices",
        "Devices by what they did after start-up. The cause that computes holds the FLOPs' time.",
        lambda span: _Usage(span).time_by_cause(),
    ),
    _total(
        "run:perfd_after_startup:devices",
        "Devices that the run holds, without start-up.",
        lambda span: _Usage(span).time_after_startup(),
    ),
    _total(
        "run_cause:perfd_work:flops",
        "FLOP/s by their kind. The cause that computes has minus their sum.",
        lambda span: _Usage(span).flops_by_cause(),
    ),
    _total(
        "run_cause:perfd_recoverable:devices",
        "Devices whose time the run could save, by cause.",
        lambda span: _Usage(span).recoverable(),
    ),
    _total(
        "run_cause:perfd_activity:devices",
        "Devices by activity.",
        lambda span: _Usage(span).time_by_activity(),
    ),
    _total(
        "run_phase:perfd_time:devices",
        "Devices by the phase of the step.",
        lambda span: _Usage(span).phases(),
    ),
)
