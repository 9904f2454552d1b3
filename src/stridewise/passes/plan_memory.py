"""Buffer reuse: gives each intermediate array a place in one block of memory, for as long as it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.layout import round_up
from ..ir.memory import CACHE_LINE

# An odd number of lines, after each array of a megabyte or more.
_STAGGER = 17 * CACHE_LINE


class LiveRange(NamedTuple):
    """An array's bytes, and the first and last step that touch it."""

    size: int
    first: int
    last: int


def footprint(size: int) -> int:
    """Large arrays that lie a round number of pages apart can halve the speed of a step that walks both."""
    return round_up(size, CACHE_LINE) + _STAGGER * (size >= 1 << 20)


def place(
    ranges: Sequence[LiveRange], fixed: Sequence[tuple[int, LiveRange]] = (), edge: int = 0
) -> list[int]:
    """An offset for each array, beside the `fixed` ones. None crosses `edge`, where the workspace ends.

    What a step writes never overlaps what it reads, and kernels rely on that. The largest arrays go first.
    Each is centred on a larger one if it can be: threads share out arrays from front to back, so the memory
    then stays with the same cores, and taking a line from a distant one costs more than computing it.
    """
    order = sorted(range(len(ranges)), key=lambda number: -ranges[number].size)
    table = np.zeros((4, len(fixed) + len(ranges)), np.int64)
    for column, (offset, live) in enumerate(fixed):
        table[:, column] = offset, offset + footprint(live.size), live.first, live.last
    offsets, centres = [0] * len(ranges), list[int]()
    for column, number in enumerate(order, len(fixed)):
        (size, first, last), (starts, ends, firsts, lasts) = ranges[number], table[:, :column]
        size, is_live = footprint(size), (firsts <= last) & (lasts >= first)
        # Live arrays may overlap each other, at other times. Gap i is from lows[i] to highs[i].
        starts, ends = (np.sort(np.append(edges[is_live], edge)) for edges in (starts, ends))
        lows, highs = np.append(0, ends), np.append(starts, np.iinfo(np.int64).max)
        centred = np.array(centres, np.int64) - size // (2 * CACHE_LINE) * CACHE_LINE
        fits = centred + size <= highs[np.searchsorted(lows, centred, "right") - 1]
        if fits.any():
            offsets[number] = int(centred[fits.argmax()])
        else:
            offsets[number] = int(lows[(highs - lows >= size).argmax()])
            centres.append(offsets[number] + size // (2 * CACHE_LINE) * CACHE_LINE)
        table[:, column] = offsets[number], offsets[number] + size, first, last
    return offsets
