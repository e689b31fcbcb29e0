"""Reads torch's flight recorder, which is private. If that fails, only the collectives are lost."""

import contextlib
import json
import math
import sys
from dataclasses import replace
from typing import Any

from perfd._evidence import MAX_GROUPS, Collectives
from perfd.client._options import clean_text
from perfd.protocol import MAX_INTEGER

# NCCL has a recorder of its own, in CUDA builds. The other one has gloo's collectives.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


class FlightRecorder:
    """Reads the counters at each look, and the entries only once the counters stand still.

    The counters take 0.1 ms. The 2,000 entries take 0.1 s with the GIL, and NCCL's recorder asks
    the device about each unfinished one. So a process that still makes progress is left alone.
    """

    def __init__(self) -> None:
        self._counters: dict[str, object] = {}  # by dump, as of the previous look
        self._known: dict[str, list[Collectives]] = {}  # by dump, for those counters

    def look(self, *, may_read_entries: bool) -> tuple[Collectives, ...] | None:
        c10d = sys.modules.get("torch._C._distributed_c10d")
        for name in _DUMPS:
            earlier, known = self._counters.pop(name, None), self._known.pop(name, None)
            with contextlib.suppress(Exception):
                dump = getattr(c10d, name)
                self._counters[name] = counters = json.loads(dump(False))["pg_status"]
                if counters and counters == earlier and (known or may_read_entries):
                    self._known[name] = known or _by_group(json.loads(dump(True))["entries"])
        groups = [group for each in self._known.values() for group in each]
        return tuple(sorted(groups, key=lambda each: not each.pending)[:MAX_GROUPS]) or None


def _by_group(entries: list[dict[str, Any]]) -> list[Collectives]:
    """Return each group's state: first the waiting ones by age, then the latest used."""
    groups: dict[str, Collectives] = {}
    order: dict[str, int] = {}
    for position, entry in enumerate(entries):
        backend, _, operation = entry["profiling_name"].rpartition(":")
        name = clean_text(f"{backend}:{entry['process_group'][0]}")
        group = groups.get(name) or Collectives(group=name, entered=0)
        number = None if entry["is_p2p"] else _natural(entry["collective_seq_id"])
        entered = max(group.entered, number or 0)
        # The parts of a batch of sends never retire. So a finished entry ends all before it.
        if entry["retired"] or entry["state"] == "completed":
            group, order[name] = Collectives(group=name, entered=0), -position
        elif group.pending is None:
            elements = _natural(sum(map(math.prod, entry["input_sizes"])))
            group = replace(group, pending=clean_text(operation), number=number, elements=elements)
            order[name] = position
        groups[name] = replace(group, entered=entered)
    return sorted(groups.values(), key=lambda each: (not each.pending, order[each.group]))


def _natural(value: Any) -> int:
    """The daemon would refuse the whole snapshot for a number outside this range."""
    return min(max(int(value), 0), MAX_INTEGER)
