"""Rules on how each run used its devices. Their sums over any time range are totals.

With the rules, every figure is worked out in short windows and then added up. Without them, the
whole range is one window.
"""

from perfd.accounting._causes import GOOD_KERNELS_RATIO, POOR_KERNELS_RATIO
from perfd.accounting._kinds import BOTTLENECK
from tools.rules.promql import INTERVAL_SECONDS, OverSpan, Record, apart, copied, labelled

_WINDOW_SECONDS = 120  # two scrapes at Prometheus's default interval
_WINDOW = f"[{_WINDOW_SECONDS}s]"
_PAUSES = "eval|checkpoint|other"
_PASSES = "forward|backward"
_ALWAYS_LOST = "data|gc|compile"  # the other phases are a normal part of a step


def _by_run(expression: str) -> str:
    return f"sum by (run) ({expression})"


class _Usage:
    """Each method gives FLOPs or device-seconds in one span of time."""

    def __init__(self, span: str) -> None:
        self._span = span
        self._is_short = span == _WINDOW
        self._devices = f"(max_over_time(perfd_local_devices{span}) > 0)"
        self._has_passes = self._phases(f'=~"{_PASSES}"')

    def _rise(self, counter: str, matcher: str = "") -> str:
        return f"increase(perfd_local_{counter}_total{matcher}{self._span})"

    def _phases(self, matcher: str = "") -> str:
        return self._rise("phase_seconds", matcher and f"{{phase{matcher}}}")

    def _activities(self, names: str) -> str:
        return self._rise("device_seconds", f'{{activity=~"{names}"}}')

    def _for_each_device(self, names: str) -> str:
        return f"sum without (activity) ({self._activities(names)}) / {self._devices}"

    def _size(self) -> str:
        """Return the mean number of devices. In a long span, attempts may be on different nodes."""
        if self._is_short:
            return _by_run(self._devices)
        every = self._rise("all_device_seconds")
        return f"({_by_run(every)} / (max by (run) ({every} / {self._devices}) > 0))"

    def flops(self, *kinds: str) -> str:
        return _by_run(" + ".join(self._rise(f"{kind}_flops") for kind in kinds))

    def all_flops(self) -> str:
        return self.flops("model", "padding", "recompute")

    def all_time(self) -> str:
        return _by_run(self._rise("all_device_seconds"))

    def time_after_startup(self) -> str:
        return _by_run(self._activities(f"step|data|{_PAUSES}|stalled"))

    def _pauses(self, names: str) -> str:
        """A pause that one node marks holds up all. The others see a stall, or a long step."""
        longest = f"""max by (run, activity) (
            {self._activities(names)} / ignoring (activity) group_left () {self._devices})"""
        return copied(f"{longest} * on (run) group_left () {self._size()}", "cause", "activity")

    def _stalls(self) -> str:
        """Count the stalls that all daemons saw. In a long span, a daemon may have missed some."""
        if self._is_short:
            each = f"{self._for_each_device('stalled')} and perfd_local_devices"
            return f"min by (run) ({each}) * {self._size()}"
        idle, paused = (
            f"max by (run) ({self._for_each_device(names)})"
            for names in (f"{_PAUSES}|stalled", _PAUSES)
        )
        bounds = _by_run(self._activities("stalled")), f"({idle} - {paused}) * {self._size()}"
        return f"min by (run) ({apart(*bounds)})"

    def _pauses_in_steps(self) -> str:
        """Return the time of pauses that the other nodes took for a long step."""
        marked = _by_run(self._activities(f"{_PAUSES}|stalled"))
        paused = f"max by (run) ({self._for_each_device(_PAUSES)}) * {self._size()}"
        if self._is_short:
            return f"({paused} + {self._stalls()} - {marked})"
        return f"clamp_min({paused} - {marked}, 0)"

    def _transfer(self) -> str:
        """To a daemon, a wait for another node looks like the transfer. So take the least."""
        own = f"""{self._phases('="communication"')} or -{self._rise("waiting_seconds")}
            and ignoring (phase) {self._phases('="communication"')}"""
        share = f"sum without (phase) ({own}) / (sum without (phase) ({self._phases()}) > 0)"
        return f"min by (run) ({share}) * {_by_run(self._phases())}"

    def _waiting(self) -> str:
        waits = _by_run(self._phases('="communication"'))
        others = apart(self._transfer(), self._pauses_in_steps())
        return labelled(f"{waits} - {_by_run(others)}", "cause", "waiting")

    def _computing(self) -> str:
        """Return the time in which the FLOPs ran: the passes, or else the untimed part of a step."""
        unphased = f"{self._activities('step')} unless on (run, instance) {self._phases()}"
        untimed = f"""{self._phases('="rest"')} or {unphased} or -{self._pauses_in_steps()}
            unless on (run) {self._phases('="communication"')}"""
        return f"({_by_run(self._has_passes)} or {_by_run(untimed)})"

    def _as_computing(self, expression: str) -> str:
        """Give an expression the cause that names the run's time of computing."""
        has_flops = f"{self.flops('capacity')} > 0"
        causes = (
            labelled(f"{has_flops} and on (run) {self._has_passes}", "cause", "kernels"),
            labelled(has_flops, "cause", "untimed"),
            labelled(self.all_time(), "cause", "no_flops"),
        )
        return f"{expression} * on (run) group_left (cause) ({' or on (run) '.join(causes)}) ^ 0"

    def _own_phases(self, matcher: str) -> str:
        """Return phases by cause. Without timed passes, the phase `rest` is the training itself."""
        is_training = f"""{self._phases('="rest"')} unless on (run) {self._has_passes}"""
        phases = copied(f"{self._phases(matcher)} unless ({is_training})", "cause", "phase")
        return f"sum by (run, cause) ({phases})"

    def _unphased_data(self) -> str:
        waits = f"{self._activities('data')} unless on (run, instance) {self._phases()}"
        return copied(waits, "cause", "activity")

    def time_by_cause(self) -> str:
        terms = (
            self._pauses(_PAUSES),
            labelled(self._stalls(), "cause", "stalled"),
            self._own_phases(f'!~"{_PASSES}|communication"'),
            self._unphased_data(),
            labelled(self._transfer(), "cause", "communication"),
            self._waiting(),
            self._as_computing(self._computing()),
        )
        return f"sum by (run, cause) ({' or '.join(terms)})"

    def flops_by_cause(self) -> str:
        kinds = [labelled(self.flops(k), "cause", k) for k in ("model", "padding", "recompute")]
        every = " or ".join([*kinds, self._as_computing(f"-{self.all_flops()}")])
        return labelled(every, "unit", "flops")

    def recoverable(self) -> str:
        normal = " or ".join(
            (
                self._own_phases(f'!~"{_PASSES}|communication|{_ALWAYS_LOST}"'),
                labelled(self._transfer(), "cause", "communication"),
            )
        )
        too_much = f"{BOTTLENECK.threshold} * {_by_run(self._phases())}"
        padding = f"{self.flops('padding')} / ({self.all_flops()} > 0)"
        peaks = f"max_over_time(perfd_local_peak_flops_per_second{self._span})"
        needed = f"{self.all_flops()} * {_by_run(self._devices)} / {_by_run(peaks)}"
        poor = f"(({needed} > 0) / ({self._computing()} > 0) < {POOR_KERNELS_RATIO})"
        slow = f"(1 - {poor} / {GOOD_KERNELS_RATIO}) * (1 - {padding})"
        shares = f"{labelled(padding, 'cause', 'padding')} or {self._as_computing(slow)}"
        terms = (
            self._pauses("checkpoint"),
            labelled(self._stalls(), "cause", "stalled"),
            self._own_phases(f'=~"{_ALWAYS_LOST}"'),
            self._unphased_data(),
            self._waiting(),
            f"({normal}) >= on (run) group_left () {too_much}",
            f"({shares}) * on (run) group_left () {self._computing()}",
        )
        return f"sum by (run, cause) ({' or '.join(terms)})"

    def time_by_activity(self) -> str:
        others = copied(self._activities("data|startup"), "cause", "activity")
        steps = f"{self._activities('step')} or -{self._pauses_in_steps()}"
        terms = (
            self._pauses(_PAUSES),
            labelled(self._stalls(), "cause", "stalled"),
            others,
            labelled(steps, "cause", "step"),
        )
        return f"sum by (run, cause) ({' or '.join(terms)})"

    def time_by_phase(self) -> str:
        return f"sum by (run, phase) ({self._phases()})"


def _total(name: str, comment: str, amount: OverSpan) -> Record:
    """Return a rate, which panels read with sum_over_time."""
    rate = f"({amount(_WINDOW)}) / {_WINDOW_SECONDS}"
    return Record(name, comment, rate, lambda span: f"({amount(span)}) / {INTERVAL_SECONDS}")


RECORDS = (
    _total(
        "run:perfd_used:devices",
        "Devices that the run holds, start-up included.",
        lambda span: _Usage(span).all_time(),
    ),
    _total("run:perfd_model:flops", "Model FLOP/s.", lambda span: _Usage(span).flops("model")),
    _total(
        "run:perfd_hardware:flops",
        "The same with padding and recomputation.",
        lambda span: _Usage(span).all_flops(),
    ),
    _total(
        "run:perfd_capacity:flops",
        "The peak FLOP/s that those are divided by.",
        lambda span: _Usage(span).flops("capacity"),
    ),
    _total(
        "run_cause:perfd_time:devices",
        "Devices by what they did after start-up. The cause that computes includes the FLOPs' time.",
        lambda span: _Usage(span).time_by_cause(),
    ),
    _total(
        "run:perfd_after_startup:devices",
        "The devices that those are divided by.",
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
        lambda span: _Usage(span).time_by_phase(),
    ),
)
