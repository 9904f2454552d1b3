"""Between a few channels-first planes and a channels-last copy of them in scratch, by transposing squares.

The range of cells is at least a vector long, and the last square slides back over the one before.
"""

from __future__ import annotations

from ....lang.builder import Builder
from ....lang.memory import Pointer
from ....lang.values import Value, at_most, transpose
from .access import Fused


def turn_in(
    k: Builder, planes: Fused, channels: int, first: Value, end: Value, copy: Pointer, width: int, lanes: int
) -> None:
    """Each cell of the copy is `width` wide. Lanes past the channels repeat the last."""
    with k.loop(first, end, lanes) as cell:
        at = at_most(cell, end - lanes)
        rows = [planes.at(channel).moved(at).load(k, lanes) for channel in range(channels)]
        for start in range(0, width, lanes):
            square = transpose([rows[min(start + lane, channels - 1)] for lane in range(lanes)])
            for i, vector in enumerate(square):
                (copy + (at - first) * width + (i * width + start)).store(vector)


def turn_out(
    k: Builder, copy: Pointer, planes: Fused, channels: int, first: Value, end: Value, lanes: int
) -> None:
    """Runs the epilogue on the way."""
    with k.loop(first, end, lanes) as cell:
        at = at_most(cell, end - lanes)
        square = transpose([(copy + (at - first) * lanes + i * lanes).load(lanes) for i in range(lanes)])
        for channel in range(channels):
            planes.at(channel).moved(at).store(k, lanes, anchor=square[channel])
