"""Shares each GPU's energy out among the runs that are on it."""

from collections import Counter
from dataclasses import dataclass, field

from perfd.accounting._state.attempts import RankProcess
from perfd.accounting.views import Counters

_MOST_USERS = 64  # of one GPU. Each snapshot takes time for each of them
_GONE_AFTER_SNAPSHOTS = 2.5  # a rank that was killed must not go on paying until it is silent


@dataclass
class _Account:
    joules: float
    # Each with its run's counters, and the SMs of its slice.
    users: dict[RankProcess, tuple[Counters, float | None]] = field(default_factory=dict)


class Energy:
    """Keeps an account for each GPU, and settles it at each snapshot of a rank on that GPU."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def settle(self, process: RankProcess, counters: Counters, now: float) -> None:
        readings, snapshot = process.device_peak.energy, process.snapshot
        was_metered = process.metered_tokens is not None
        for uuid, joules, sms in readings:
            account = self._accounts.setdefault(uuid, _Account(joules))
            account.users = {
                user: terms
                for user, terms in account.users.items()
                if user is process or _is_there(user, now)
            }
            if joules > account.joules:  # an estimate between two polls may have run ahead
                _share(account, joules - account.joules)
                account.joules = joules
            if len(account.users) < _MOST_USERS:
                account.users[process] = (counters, sms)
            counters.energy_joules = counters.energy_joules or 0

        is_metered = len(readings) == snapshot.devices
        if is_metered and was_metered:
            process.tokens_with_energy += snapshot.total.tokens - (process.metered_tokens or 0)
        process.metered_tokens = snapshot.total.tokens if is_metered else None


def _is_there(process: RankProcess, now: float) -> bool:
    limit = _GONE_AFTER_SNAPSHOTS * process.snapshot.interval_seconds
    return not process.has_ended and now - process.last_seen <= limit


def _share(account: _Account, joules: float) -> None:
    """Share energy equally among the runs on a GPU. Under MIG, share it by their slices' SMs."""
    are_sliced = all(sms for _, sms in account.users.values())

    def payer(user: RankProcess) -> object:
        if not are_sliced:
            return user.snapshot.run
        is_named = (
            user.device_peak.uuids != user.device_peak.gpu_uuids
        )  # torch may name only the GPU
        return user.device_peak.uuids if is_named else user

    sizes = Counter(map(payer, account.users))
    weights = {
        user: (sms if sms and are_sliced else 1) / sizes[payer(user)]
        for user, (_, sms) in account.users.items()
    }
    whole = sum(weights.values())
    for user, (counters, _) in account.users.items():
        part = joules * weights[user] / whole
        counters.energy_joules = (counters.energy_joules or 0) + part
        user.joules += part
        if user.metered_tokens is not None:
            user.joules_with_tokens += part
