"""Buffer reuse: gives each intermediate array a place in one block of memory, for as long as it is needed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.layout import round_up
from ..ir.memory import CACHE_LINE
from ..ir.node import Host
from ..ir.symbolic import hint, less, maximum

# An odd number of lines, after each array of a megabyte or more.
_STAGGER = 17 * CACHE_LINE


class LiveRange(NamedTuple):
    """An array's bytes, and the first and last step that touch it."""

    size: int
    first: int
    last: int


def footprint(size: int) -> int:
    """Large arrays that lie a round number of pages apart can halve the speed of a step that walks both."""
    return round_up(size, CACHE_LINE) + _STAGGER * (1 - less(size, 1 << 20))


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
        centred = np.array(centres, np.int64) - _half(size)
        fits = centred + size <= highs[np.searchsorted(lows, centred, "right") - 1]
        if fits.any():
            offsets[number] = int(centred[fits.argmax()])
        else:
            offsets[number] = int(lows[(highs - lows >= size).argmax()])
            centres.append(offsets[number] + _half(size))
        table[:, column] = offsets[number], offsets[number] + size, first, last
    return offsets


def place_symbolic(ranges: Sequence[LiveRange]) -> tuple[list[int], int]:
    """`place`, as formulas that hold at every size. It also gives where the block ends.

    The arrays keep the order in memory that they get at the hints. Each starts after those that lie just
    below it while it lives, and stays centred on a larger one if it is so at the hints.
    """
    sizes = [footprint(live.size) for live in ranges]
    hinted = place([live._replace(size=hint(live.size)) for live in ranges])
    offsets = [0] * len(ranges)
    highest = np.full(max((live.last for live in ranges), default=0) + 1, -1)  # So far, at each step.
    centres: dict[int, int] = {}
    under = [0] * len(ranges)  # A bit for each array that lies below it at every size.

    def ends(numbers: Host) -> tuple[list[int], int]:
        """Of those that lie below none of the others, and the bits of all that are then covered."""
        arrays = set(numbers.tolist()) - {-1}
        covered = functools.reduce(operator.or_, (under[n] for n in arrays), 0)
        tops = [n for n in arrays if not covered >> n & 1]
        return [offsets[n] + sizes[n] for n in tops], covered | sum(1 << n for n in tops)

    for number in sorted(range(len(ranges)), key=hinted.__getitem__):
        steps, half = slice(ranges[number].first, ranges[number].last + 1), _half(sizes[number])
        bounds, under[number] = ends(highest[steps])
        bounds = bounds or [0]
        if (centre := hinted[number] + hint(half)) in centres:
            bounds.append(centres[centre] - half)
        offsets[number], highest[steps] = maximum(*bounds), number
        centres.setdefault(centre, offsets[number] + half)
    return offsets, maximum(0, *ends(highest)[0])


def _half(size: int) -> int:
    return size // (2 * CACHE_LINE) * CACHE_LINE
