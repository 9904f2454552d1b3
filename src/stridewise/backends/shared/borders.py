"""Where the cells of a border come from."""

from __future__ import annotations

from ...lang.builder import Int, Value, select
from ...lang.vectors import at_least, at_most
from ...primitives.pad import Mode


def source_cell(mode: Mode, cell: Value, length: Int) -> Value:
    """Where a cell takes its value from, when counted from the input's first."""
    if mode in ("constant", "edge"):
        return at_most(at_least(cell, 0), length - 1)
    if mode == "wrap":
        return select(cell < 0, length - 1 - (-1 - cell) % length, abs(cell) % length)
    if mode == "reflect":
        phase = abs(cell) % at_least(2 * length - 2, 1)
        return at_most(phase, 2 * length - 2 - phase)
    phase = select(cell < 0, -1 - cell, cell) % (2 * length)
    return at_most(phase, 2 * length - 1 - phase)
