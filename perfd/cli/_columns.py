"""Lays out a table as plain lines, which stay whole in a pipe or in a CI log."""

from collections.abc import Sequence

from perfd.protocol import printable


def columns(rows: Sequence[Sequence[str]], aligns: str) -> list[str]:
    """`aligns` has a < or a > for each column."""
    from rich.cells import cell_len  # here, because --help does not need it

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, align: str) -> str:
        padding = " " * (width - cell_len(cell))
        return cell + padding if align == "<" else padding + cell

    return ["  ".join(map(padded, row, widths, aligns)).rstrip() for row in cells]
