"""The tables that tell the strip kernels where each line and strip meets its input, borders included."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....ir.layout import ceil_div, round_up
from ....ir.node import Host
from ....primitives.geometry import Window
from .kernel import OtherAxis


class DepthwiseAxis(NamedTuple):
    """A window whose input may be spread out: cell i stands at column i * spread, with nothing between."""

    length: int
    outputs: int
    size: int
    stride: int
    dilation: int
    before: int
    input_dilation: int = 1

    @staticmethod
    def of(w: Window) -> DepthwiseAxis:
        return DepthwiseAxis(w.length, w.outputs, w.size, w.stride, w.dilation, w.before)

    @staticmethod
    def transposed(w: Window) -> DepthwiseAxis:
        """From dy to dx, with the weights flipped."""
        return DepthwiseAxis(w.outputs, w.length, w.size, 1, w.dilation, w.reach - 1 - w.before, w.stride)

    @property
    def spacing(self) -> int:
        """Outputs this far apart have windows on the same lattice of columns."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def column_stride(self) -> int:
        return self.stride * self.spacing // self.dilation

    def elements_under(self, first: int, end: int) -> tuple[int, int]:
        """The input cells that a range of outputs can meet."""
        low = first * self.stride - self.before
        high = (end - 1) * self.stride - self.before + (self.size - 1) * self.dilation + 1
        low, high = (min(max(ceil_div(edge, self.input_dilation), 0), self.length) for edge in (low, high))
        return low, high


class Tables(NamedTuple):
    blocks: Host
    tiles: Host


def other_axes(axes: Sequence[DepthwiseAxis]) -> tuple[OtherAxis, ...]:
    others = []
    for number, axis in enumerate(axes[:-1]):
        common, inner = math.gcd(axis.input_dilation, axis.dilation), axes[number + 1 :]
        origins, tap_step = np.arange(axis.outputs) * axis.stride - axis.before, axis.input_dilation // common
        first, end = (
            np.clip(-((origins - edge) // axis.dilation), 0, axis.size)
            for edge in (0, axis.length * axis.input_dilation)
        )
        for _ in range(tap_step - 1):  # On to a tap that lands on a cell, not between two.
            first = first + ((origins + first * axis.dilation) % axis.input_dilation != 0)
        elements, between = np.divmod(origins + first * axis.dilation, axis.input_dilation)
        taps = np.stack(
            [elements, first, np.maximum(-((first - end) // tap_step), 0) * (between == 0)], axis=1
        )
        pitches = math.prod(a.length for a in inner), math.prod(a.outputs for a in inner)
        steps = axis.dilation // common, tap_step
        others.append(OtherAxis(taps.astype(np.int64), axis.outputs, axis.size, *steps, *pitches))
    return tuple(others)


@functools.lru_cache(maxsize=64)
def cut_into_blocks(
    axes: tuple[DepthwiseAxis, ...], most: int, size: int, packed: int, slides: bool
) -> Tables:
    """Blocks of about `size` outputs, and strips of up to `most`.

    Blocks to be `turned` are ranges of a plane, in the input and the output, of at least that many cells.
    """
    first, last = axes[0], axes[-1]
    lines = math.prod(axis.outputs for axis in axes[:-1])
    # A line is cut only at whole strips of every phase, so each piece holds a full one of each.
    unit = round_up(max(packed, 1), most * last.spacing)
    pieces = 1 if packed and axes[1:] else max(1, last.outputs // max(size, unit))
    edges = [last.outputs // unit * i // pieces * unit for i in range(pieces)] + [last.outputs]
    tiles = [list(_tiles(last, most, *span, slides)) for span in itertools.pairwise(edges)]
    ends = [0, *itertools.accumulate(map(len, tiles))]

    blocks: list[tuple[int, ...]] = []
    if packed:
        inputs_each = math.prod(axis.length for axis in axes[1:])
        outputs_each = math.prod(axis.outputs for axis in axes[1:])
        # The halo is staged again by the next band, so a band is several times that.
        halo = (first.size - 1) * first.dilation
        bands = max(1, first.outputs // max(ceil_div(size, outputs_each), min(2 * halo, 16)))
        tops = [first.outputs * i // bands for i in range(bands + 1)] if axes[1:] else edges
        for number, (top, bottom) in enumerate(itertools.pairwise(tops)):
            low, high = (element * inputs_each for element in first.elements_under(top, bottom))
            low = min(low, first.length * inputs_each - packed)
            each = lines // first.outputs
            where = (top * each, bottom * each, *ends) if axes[1:] else (0, 1, *ends[number : number + 2])
            blocks.append((*where, low, max(high, low + packed), top * outputs_each, bottom * outputs_each))
    else:
        bands = ceil_div(lines, max(1, size // last.outputs))
        for span in itertools.pairwise(lines * i // bands for i in range(bands + 1)):
            blocks += [(*span, *piece, 0, 0, 0, 0) for piece in itertools.pairwise(ends)]
    return Tables(np.array(blocks, np.int64), np.array([row for piece in tiles for row in piece], np.int64))


def _tiles(axis: DepthwiseAxis, most: int, first: int, end: int, slides: bool) -> Iterator[tuple[int, ...]]:
    """Strips of nearly equal length, unless they must be full or aligned to a spread input."""
    for phase in range(first, min(first + axis.spacing, end)):
        outputs = range(phase, end, axis.spacing)
        count = ceil_div(len(outputs), most)
        edges = [
            i * most if slides or axis.input_dilation > 1 else i * len(outputs) // count for i in range(count)
        ]
        for start, stop in itertools.pairwise([*edges, len(outputs)]):
            repeated = most - (stop - start) if slides else 0
            elements = outputs[start - repeated : stop]
            origin = elements[0] * axis.stride - axis.before
            needed = (len(elements) - 1) * axis.column_stride + axis.size
            bounds = (0, (axis.length - 1) * axis.input_dilation + 1)
            low, high = (
                min(max(ceil_div(edge - origin, axis.dilation), repeated * axis.column_stride), needed)
                for edge in bounds
            )
            yield (
                elements[0],
                repeated if slides else len(elements),
                ceil_div(origin, axis.input_dilation),
                low,
                high,
            )
