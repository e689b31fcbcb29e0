"""Turns snapshots into rates, MFU, states and findings. It is pure: time is an argument."""

from perfd._compat import forward
from perfd.accounting._state.process import Limits
from perfd.accounting._state.validation import InvalidSnapshotError
from perfd.accounting.ledger import Ledger, LimitError

__all__ = ["InvalidSnapshotError", "Ledger", "LimitError", "Limits"]


forward(__name__)
