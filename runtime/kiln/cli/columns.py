"""Formats plain-text tables that are never truncated to the terminal's width."""

from collections.abc import Sequence

from rich.cells import cell_len

from kiln.utils.printing import on_one_line


def in_columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [[on_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)
