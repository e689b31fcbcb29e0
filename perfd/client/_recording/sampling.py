"""Chooses steps by their number, so that all ranks choose the same ones without talking."""

_GOLDEN = 0x9E3779B9  # 2**32 divided by the golden ratio
_SMOOTHING = 0.25


def is_chosen(step: int, share: float) -> bool:
    """Return whether a step is among this share of all steps.

    The choice is even, and in step with no period, such as an evaluation at every eighth step.
    A smaller share chooses a part of what a larger one does, so ranks need not agree on it.
    """
    return step * _GOLDEN % 2**32 < share * 2**32


def smoothed(usual: float, latest: float) -> float:
    return usual + _SMOOTHING * (latest - usual) if usual else latest
