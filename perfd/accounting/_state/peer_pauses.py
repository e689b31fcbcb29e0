"""Applies a pause that one rank marks to the peers that wait for it.

Each rank gets the pauses of the rank that has the most. Waits for data stay with their own rank.
The daemons of other nodes see only a long step or a stall. The rules and dashboards correct that.
"""

from dataclasses import replace

from perfd.protocol import TimeSpent

PAUSES = ("eval", "checkpoint", "other")
# Two ranks' measures of one pause differ by the jitter of the step that holds it.
_JITTER_RATIO = 0.05


def with_pauses_of(
    own: TimeSpent, peer: TimeSpent, lag_seconds: float, *, is_waiting: bool
) -> TimeSpent:
    """Move the time that a rank waited for `peer`'s pauses under those pauses. The sum is kept.

    Ranks step together, so while one saves, the others wait. A long wait shows as a stall, and a
    short one as step time. `lag_seconds` is how far apart the two ranks' snapshots may be. This
    rank `is_waiting` if the peer has paused since this rank's latest report.
    """
    owed = peer.paused - own.paused
    if owed <= 0:
        return own
    # A state that was taken before the peer's save ended has the rest of it as a restart.
    later = own.restart + own.startup - peer.restart - peer.startup
    from_restart = min(owed, own.restart, max(later, 0))
    owed -= from_restart
    unshared = max(own.stalled - peer.stalled, 0)  # a real stall holds up the peer too
    from_stalled = unshared if unshared <= owed * (1 + _JITTER_RATIO) + lag_seconds else owed
    from_undecided = min(max(owed - from_stalled, 0), own.undecided) if is_waiting else 0
    from_step = min(owed - from_stalled - from_undecided, own.step)
    lacking = [max(getattr(peer, name) - getattr(own, name), 0) for name in PAUSES]
    scale = (from_restart + from_stalled + from_undecided + from_step) / sum(lacking)
    return replace(
        own,
        step=own.step - from_step,
        restart=own.restart - from_restart,
        stalled=own.stalled - from_stalled,
        undecided=own.undecided - from_undecided,
        eval=own.eval + lacking[0] * scale,
        checkpoint=own.checkpoint + lacking[1] * scale,
        other=own.other + lacking[2] * scale,
    )
