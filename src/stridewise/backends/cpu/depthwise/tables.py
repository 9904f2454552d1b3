"""The tables that tell the depthwise kernels which inputs each row and tile reads, borders included."""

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
    """A window with input dilation: input i stands at column i * input_dilation, with nothing between."""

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

    def inputs_under(self, first: int, end: int) -> tuple[int, int]:
        """The first and end of the inputs that a range of outputs can read."""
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
        for _ in range(tap_step - 1):  # On to a tap that lands on an input, not between two.
            first = first + ((origins + first * axis.dilation) % axis.input_dilation != 0)
        inputs, between = np.divmod(origins + first * axis.dilation, axis.input_dilation)
        counts = np.maximum(-((first - end) // tap_step), 0) * (between == 0)
        taps = np.stack([inputs, first, counts], axis=1)
        pitches = math.prod(a.length for a in inner), math.prod(a.outputs for a in inner)
        steps = axis.dilation // common, tap_step
        others.append(OtherAxis(taps.astype(np.int64), axis.outputs, axis.size, *steps, *pitches))
    return tuple(others)


@functools.lru_cache(maxsize=64)
def cut_into_blocks(
    axes: tuple[DepthwiseAxis, ...], most: int, size: int, packed: int, overlaps: bool
) -> Tables:
    """Blocks of about `size` outputs, and tiles of up to `most`.

    If `packed` is not 0, blocks are for packing: each is a contiguous range of at least that many pixels, in
    the input and in the output. With `overlaps` every tile is full, and the last overlaps the one before.
    """
    first, last = axes[0], axes[-1]
    rows = math.prod(axis.outputs for axis in axes[:-1])
    # A row is cut only at whole tiles of every phase, so each piece holds a full one of each.
    unit = round_up(max(packed, 1), most * last.spacing)
    pieces = 1 if packed and axes[1:] else max(1, last.outputs // max(size, unit))
    edges = [last.outputs // unit * i // pieces * unit for i in range(pieces)] + [last.outputs]
    tiles = [list(_tiles(last, most, *span, overlaps)) for span in itertools.pairwise(edges)]
    ends = [0, *itertools.accumulate(map(len, tiles))]

    blocks: list[tuple[int, ...]] = []
    if packed:
        inputs_each = math.prod(axis.length for axis in axes[1:])
        outputs_each = math.prod(axis.outputs for axis in axes[1:])
        # The halo is packed again by the next band, so a band is several times that.
        halo = (first.size - 1) * first.dilation
        bands = max(1, first.outputs // max(ceil_div(size, outputs_each), min(2 * halo, 16)))
        tops = [first.outputs * i // bands for i in range(bands + 1)] if axes[1:] else edges
        for number, (top, bottom) in enumerate(itertools.pairwise(tops)):
            low, high = (edge * inputs_each for edge in first.inputs_under(top, bottom))
            low = min(low, first.length * inputs_each - packed)
            each = rows // first.outputs
            where = (top * each, bottom * each, *ends) if axes[1:] else (0, 1, *ends[number : number + 2])
            blocks.append((*where, low, max(high, low + packed), top * outputs_each, bottom * outputs_each))
    else:
        bands = ceil_div(rows, max(1, size // last.outputs))
        for span in itertools.pairwise(rows * i // bands for i in range(bands + 1)):
            blocks += [(*span, *piece, 0, 0, 0, 0) for piece in itertools.pairwise(ends)]
    return Tables(np.array(blocks, np.int64), np.array([t for piece in tiles for t in piece], np.int64))


def _tiles(axis: DepthwiseAxis, most: int, first: int, end: int, overlaps: bool) -> Iterator[tuple[int, ...]]:
    """Tiles of nearly equal length, unless they must be full or aligned to a dilated input."""
    for phase in range(first, min(first + axis.spacing, end)):
        outputs = range(phase, end, axis.spacing)
        count = ceil_div(len(outputs), most)
        is_aligned = overlaps or axis.input_dilation > 1
        edges = [i * most if is_aligned else i * len(outputs) // count for i in range(count)]
        for start, stop in itertools.pairwise([*edges, len(outputs)]):
            repeated = most - (stop - start) if overlaps else 0
            own = outputs[start - repeated : stop]
            origin = own[0] * axis.stride - axis.before
            needed = (len(own) - 1) * axis.column_stride + axis.size
            bounds = (0, (axis.length - 1) * axis.input_dilation + 1)
            low, high = (
                min(max(ceil_div(edge - origin, axis.dilation), repeated * axis.column_stride), needed)
                for edge in bounds
            )
            first_input = ceil_div(origin, axis.input_dilation)
            yield own[0], repeated if overlaps else len(own), first_input, low, high
