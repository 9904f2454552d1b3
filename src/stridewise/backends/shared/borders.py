"""Where the elements of a border come from."""

from __future__ import annotations

from ...lang.builder import Int, Value, select
from ...lang.vectors import at_least, at_most
from ...primitives.pad import Mode


def source_element(mode: Mode, index: Value, length: Int) -> Value:
    """The input index that padding copies at `index`. With "reflect", -1 gives 1, and with "edge", 0."""
    if mode in ("constant", "edge"):
        return at_most(at_least(index, 0), length - 1)
    if mode == "wrap":
        return select(index < 0, length - 1 - (-1 - index) % length, abs(index) % length)
    if mode == "reflect":
        phase = abs(index) % at_least(2 * length - 2, 1)
        return at_most(phase, 2 * length - 2 - phase)
    phase = select(index < 0, -1 - index, index) % (2 * length)
    return at_most(phase, 2 * length - 1 - phase)
