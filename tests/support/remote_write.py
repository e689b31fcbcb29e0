"""Encodes series for Prometheus's remote write, which can also mark where a series ends."""

import json
import re
import struct
from functools import cache

STALE = struct.pack("<Q", 0x7FF0000000000002)
_LABEL = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')


def varint(value):
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*out, value))


def labels_of(selector):
    """Reads `name{label="value"}`. To Prometheus, an empty label is no label."""
    name, _, labels = selector.partition("{")
    return {"__name__": name} | {k: json.loads(v) for k, v in _LABEL.findall(labels) if v != '""'}


def _field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


@cache
def _around_a_value(seconds):
    sample = _field(2, b"\x09" + STALE + b"\x10" + varint(round(1000 * seconds)))
    before, _, after = sample.partition(STALE)
    return before, after


def _series(labels, points, step, end):
    """A series that misses a step before `end` gets a staleness marker, as in a real scrape."""
    parts = [
        _field(1, _field(1, name.encode()) + _field(2, value.encode()))
        for name, value in sorted(labels.items())
    ]
    for at, value in points.items():
        parts.append(struct.pack("<d", value).join(_around_a_value(at)))
        if at + step not in points and at + step <= end:
            parts.append(STALE.join(_around_a_value(at + step)))
    return _field(1, b"".join(parts))


def encode(series, step, end):
    """`series` are pairs of labels and {Unix time: value}. The result is one Snappy literal."""
    message = b"".join(_series(labels, points, step, end) for labels, points in series)
    return varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message
