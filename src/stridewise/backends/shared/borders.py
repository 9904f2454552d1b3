"""Where the cells of a border come from."""

from __future__ import annotations

from ...lang.builder import Int, Value, select
from ...lang.vectors import at_least, at_most
from ...primitives.pad import Mode


def source_element(mode: Mode, element: Value, length: Int) -> Value:
    """Where a cell takes its value from, when counted from the input's first."""
    if mode in ("constant", "edge"):
        return at_most(at_least(element, 0), length - 1)
    if mode == "wrap":
        return select(element < 0, length - 1 - (-1 - element) % length, abs(element) % length)
    if mode == "reflect":
        phase = abs(element) % at_least(2 * length - 2, 1)
        return at_most(phase, 2 * length - 2 - phase)
    phase = select(element < 0, -1 - element, element) % (2 * length)
    return at_most(phase, 2 * length - 1 - phase)
