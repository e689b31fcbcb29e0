"""Rules that keep a run's last figures, for the time after its daemons have removed it."""

from tools.rules.promql import ANY_PAUSE, STATE_CODES, OverSpan, Record

NO_END_CODE = 0  # of a run whose series stopped without an end
_WINDOW = "[10m]"  # longer than the time for which a daemon keeps an ended run
_ENDS = ("exited", "finished", "cancelled")


def _last(series: str, span: str) -> str:
    return f"last_over_time(perfd_run_{series}{span})"


def _each_run(span: str) -> str:
    return f"group by (run) ({_last('start_time_seconds', span)})"


def _latest(name: str, comment: str, value: OverSpan) -> Record:
    """Return a series that panels read with last_over_time. It ends soon after the run's."""
    seen = _last("start_time_seconds", "[2m]")
    return Record(name, comment, f"({value(_WINDOW)}) and on (run) {seen}", value)


def _part(name: str, comment: str, value: OverSpan) -> tuple[Record, OverSpan]:
    """Return a rule that others share, and the way to refer to it."""
    record = Record(name, comment, value(_WINDOW))
    return record, lambda span: name if span == _WINDOW else f"({value(span)})"


def _last_attempt(span: str) -> str:
    start = _last("start_time_seconds", span)
    return f"{start} >= on (run) group_left () max by (run) ({start}) - 60"


_ATTEMPT, _of_the_last_attempt = _part(
    "instance_run:perfd_last_attempt:timestamp_seconds",
    "The daemons of each run's last attempt.",
    _last_attempt,
)


def _ending(span: str) -> str:
    states = " or ".join(
        f"""{STATE_CODES[state]} * ({_last(f'state{{state="{state}"}}', span)} == 1)"""
        for state in ("failed", *_ENDS)
    )
    return f"""min by (run) (({states}) and ignoring (state) {_of_the_last_attempt(span)})
        or {NO_END_CODE} * {_each_run(span)}"""


def _best_informed(series: str, label: str, daemons: str, span: str) -> str:
    """Of these daemons, return the one that knows of the most pauses."""
    pauses = _last(f'{series}{{{label}=~"{ANY_PAUSE}"}}', span)
    return f"topk by (run) (1, sum by (run, instance) ({pauses} and on (run, instance) {daemons}))"


def _know_the_lifetime(span: str) -> str:
    return f"({_last('goodput_known', span)} == 1 and {_of_the_last_attempt(span)})"


_FOR_ATTEMPT, _knows_the_attempt = _part(
    "instance_run:perfd_most_pauses:ratio",
    "The daemon that knows of the most pauses in the last attempt.",
    lambda span: _best_informed("peak_share_ratio", "use", _of_the_last_attempt(span), span),
)
_FOR_LIFETIME, _knows_the_lifetime = _part(
    "instance_run:perfd_most_pauses:seconds",
    "The same since the run's first start, if a daemon knows that time.",
    lambda span: _best_informed("lifetime_seconds", "activity", _know_the_lifetime(span), span),
)


def _of_the_lifetime(series: str, by: str, span: str) -> str:
    return (
        f"max by ({by}) ({_last(series, span)} and on (run, instance) {_knows_the_lifetime(span)})"
    )


def _since_warmup(name: str, series: str) -> Record:
    def value(span: str) -> str:
        of_one = f"{_last(series, span)} and on (run, instance) {_knows_the_attempt(span)}"
        return f"max by (run) ({of_one}) or avg by (run) ({_last(series, span)})"

    return _latest(name, f"perfd_run_{series}, from that daemon.", value)


def _shares(span: str) -> str:
    """Each daemon scales its ranks up to the whole run. Its share of the devices undoes that."""
    devices = (
        f"max_over_time(perfd_{name}{span})" for name in ("local_devices", "run_world_devices")
    )
    return f"({' / '.join(devices)} > 0)"


_SHARE, _share = _part(
    "instance_run:perfd_share:ratio", "Each daemon's share of the devices.", _shares
)


def _resumed_shares(span: str) -> str:
    """Return the shares of daemons that know all that was kept, from their ranks' states."""
    return f"({_share(span)} and {_know_the_lifetime(span)} and {_last('restarts', span)} > 0)"


_RESUMED, _resumed = _part(
    "instance_run:perfd_resumed:ratio",
    "The same, if its ranks have loaded a state.",
    _resumed_shares,
)


def _trained(span: str) -> str:
    tokens, share, resumed = _last("trained_tokens", span), _share(span), _resumed(span)
    return f"""sum by (run) ({tokens} * {resumed}) / sum by (run) ({resumed})
        or sum by (run) ({tokens} * {share}) / clamp_max(sum by (run) ({share}), 1)"""


RECORDS = (
    _ATTEMPT,
    _FOR_ATTEMPT,
    _FOR_LIFETIME,
    _SHARE,
    _RESUMED,
    _latest(
        "run:perfd_ending:code",
        f"The state in which the run has ended, or {NO_END_CODE} if it has not.",
        _ending,
    ),
    _latest(
        "run:perfd_last_goodput:ratio",
        "The goodput, or -1 if it is unknown. Otherwise an earlier attempt's would stay in view.",
        lambda span: f"{_of_the_lifetime('goodput_ratio', 'run', span)} or -{_each_run(span)}",
    ),
    _latest(
        "run_activity:perfd_lifetime:seconds",
        "The time behind the goodput.",
        lambda span: _of_the_lifetime("lifetime_seconds", "run, activity", span),
    ),
    _since_warmup("run:perfd_mean_tokens:per_second", "overall_tokens_per_second"),
    _since_warmup(
        "run:perfd_mean_tokens_without_checkpoints:per_second",
        "overall_tokens_per_second_without_checkpoints",
    ),
    _since_warmup("run:perfd_update_mfu:ratio", "update_mfu_ratio"),
    _latest("run:perfd_trained:tokens", "The tokens of the whole run.", _trained),
    _latest(
        "run:perfd_trained_resumed:bool",
        "1 if those include the earlier attempts, because the ranks have loaded a state.",
        lambda span: f"group by (run) ({_resumed(span)}) or 0 * {_each_run(span)}",
    ),
)
