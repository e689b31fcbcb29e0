"""Multiplies the series of a Prometheus block, by writing its index anew.

A backfill of 2,048 nodes' three hours would be 900 million lines. The copies share their chunks.
The format is in tsdb/docs/format/index.md of Prometheus's source.
"""

import struct
from collections import defaultdict

from crc32c import crc32c

from tests.support.remote_write import varint


def _read_varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _text(text):
    return varint(len(encoded := text.encode())) + encoded


def _checked(body):
    return body + struct.pack(">I", crc32c(body))


def _section(count, entries):
    body = struct.pack(">I", count) + entries
    return struct.pack(">I", len(body)) + _checked(body)


def read_series(index):
    """Yields each one's labels, and its list of chunks as it is encoded."""
    symbols_at, at, *others = struct.unpack(">6Q", index[-52:-4])
    end, symbols = min(filter(None, others)), []
    (count,), symbols_at = struct.unpack_from(">I", index, symbols_at + 4), symbols_at + 8
    for _ in range(count):
        size, symbols_at = _read_varint(index, symbols_at)
        symbols.append(index[symbols_at : (symbols_at := symbols_at + size)].decode())
    while (at := at + -at % 16) < end:
        size, start = _read_varint(index, at)
        (count, at), words = _read_varint(index, start), []
        for _ in range(2 * count):
            symbol, at = _read_varint(index, at)
            words.append(symbols[symbol])
        yield dict(zip(words[::2], words[1::2], strict=True)), index[at : start + size]
        at = start + size + 4


def index_of(series):
    """`series` are pairs as `read_series` gives them."""
    series = sorted((sorted(labels.items()), chunks) for labels, chunks in series)
    symbols = sorted({word for labels, _ in series for pair in labels for word in pair})
    references = {word: varint(number) for number, word in enumerate(symbols)}
    out = bytearray(struct.pack(">IB", 0xBAAAD700, 2))
    out += _section(len(symbols), b"".join(map(_text, symbols)))

    series_at, postings = len(out), defaultdict(list)
    for labels, chunks in series:
        out += bytes(-len(out) % 16)
        for pair in (("", ""), *labels):
            postings[pair].append(len(out) // 16)
        pairs = b"".join([references[name] + references[value] for name, value in labels])
        body = varint(len(labels)) + pairs + chunks
        out += varint(len(body)) + _checked(body)

    postings_at, table = len(out), []
    for (name, value), ids in sorted(postings.items()):
        out += bytes(-len(out) % 4)
        table.append(b"\x02" + _text(name) + _text(value) + varint(len(out)))
        out += _section(len(ids), struct.pack(f">{len(ids)}I", *ids))
    labels_at = len(out)
    out += _section(0, b"")  # the table of label indices, which nothing reads
    table_at = len(out)
    out += _section(len(table), b"".join(table))
    contents = (5, series_at, postings_at, labels_at, postings_at, table_at)
    return out + _checked(struct.pack(">6Q", *contents))
