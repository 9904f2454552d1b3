"""How the outputs are cut into blocks, and which inputs a block or a row reads, borders included.

The host gives a few integers, by arithmetic that symbolic sizes can follow. The kernels work out the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ir.layout import ceil_div, round_up
from ....ir.symbolic import maximum, minimum
from ....lang.builder import Int, Value, select
from ....lang.vectors import at_least, at_most
from ....primitives.geometry import Window
from ...shared.access import is_fixed
from ...shared.arguments import Fixed
from ..algorithm import FEWEST_SPLITS
from ..loops import Span

Taps = tuple[Value, Value, Value]  # Of those that land on inputs: the first's input, the first, and how many.


class DepthwiseAxis(NamedTuple):
    """A window with input dilation: input i stands at column i * input_dilation, with nothing between."""

    length: Any
    outputs: Any
    size: Any
    stride: Any
    dilation: Any
    before: Any
    input_dilation: int = 1

    @staticmethod
    def of(w: Window) -> DepthwiseAxis:
        return DepthwiseAxis(w.length, w.outputs, w.size, w.stride, w.dilation, w.before)

    @staticmethod
    def transposed(w: Window) -> DepthwiseAxis:
        """From dy to dx, with the weights flipped."""
        return DepthwiseAxis(w.outputs, w.length, w.size, 1, w.dilation, w.reach - 1 - w.before, w.stride)

    @property
    def halo(self) -> Any:
        return (self.size - 1) * self.dilation

    @property
    def spacing(self) -> Any:
        """Outputs this far apart have windows on the same lattice of columns."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def column_stride(self) -> Any:
        return self.stride * self.spacing // self.dilation

    @property
    def tap_steps(self) -> tuple[int, Any]:
        """From one tap that lands on an input to the next: in taps, and in inputs."""
        common = math.gcd(self.input_dilation, self.dilation) if self.input_dilation > 1 else 1
        return self.input_dilation // common, self.dilation // common

    def most_inputs(self, outputs: int) -> int:
        """That so many neighbouring outputs read."""
        columns = (outputs - 1) * self.stride + self.halo + 1
        return minimum(ceil_div(columns, self.input_dilation), self.length)

    def as_argument(self) -> DepthwiseAxis:
        """For a kernel, which calls the methods below. The usual divisors are compiled in."""
        dilation = Fixed(self.dilation) if self.dilation == 1 or self.input_dilation > 1 else self.dilation
        return self._replace(dilation=dilation, input_dilation=Fixed(self.input_dilation))

    def distances(self, output: Value) -> Span:
        """The columns from an output's first tap on to the start of the input, and to its end."""
        padding = self.before - output * self.stride
        return at_least(padding, 0), at_least(padding + self.length * self.input_dilation, 0)

    def taps(self, output: Value) -> Taps:
        first, end = (steps_over(distance, self.dilation) for distance in self.distances(output))
        origin, (step, input_step) = output * self.stride - self.before, self.tap_steps
        if step > 1:  # On to a tap that lands on an input, not between two.
            remainder = (origin + first * self.dilation) % self.input_dilation
            first += remainder // (self.input_dilation // step) * pow(-input_step, -1, step) % step
        column, count = origin + first * self.dilation, steps_over(at_most(end, self.size) - first, step)
        return column // self.input_dilation, first, select(column % self.input_dilation == 0, count, 0)

    def inputs_under(self, first: Value, end: Value) -> Span:
        """The first and end of the inputs that a range of outputs can read."""
        columns = first * self.stride, (end - 1) * self.stride + self.halo + 1
        low, high = (steps_over(column - self.before, self.input_dilation) for column in columns)
        return at_most(low, self.length), at_most(high, self.length)


def steps_over(distance: Value, step: Int) -> Value:
    return (at_least(distance, 0) + (step - 1)) // step


class Cut(NamedTuple):
    """A range in nearly equal parts of whole units. The last part also takes what is short of a unit.

    Unlike a `Partition` it spreads the longer parts evenly, so that half of the parts are half of the work.
    """

    total: Any
    parts: Any
    unit: Any = Fixed(1)

    def start(self, part: Value) -> Value:
        start: Value = self.total // self.unit * part // self.parts * self.unit
        return start if is_fixed(self.unit, 1) else select(part == self.parts, self.total, start)

    def span(self, part: Value) -> Span:
        return self.start(part), self.start(part + 1)

    def longest(self, parts: int = 1) -> int:
        """On the host: a bound on the length of so many neighbouring parts."""
        units, rest = divmod(self.total, self.unit)
        bound: int = minimum(ceil_div(units * parts, self.parts) * self.unit + rest, self.total)
        return bound


class Blocks(NamedTuple):
    """A block is one piece of each row in a strip. The pieces of a strip are numbered one after another."""

    strips: Cut  # Of the rows, or when packed of the first axis.
    pieces: Cut  # Of the last axis.

    @staticmethod
    def of(axes: Sequence[DepthwiseAxis], tile: int, size: int, packed: int) -> Blocks:
        """Blocks of about `size` outputs, for tiles of `tile`.

        If `packed` is not 0, each is a contiguous range of at least that many outputs.
        """
        first, last, inner = axes[0], axes[-1], math.prod(axis.outputs for axis in axes[1:])
        if packed and axes[1:]:
            # The halo is packed again by the next strip, so a strip is several times that.
            strips = maximum(1, first.outputs // maximum(ceil_div(size, inner), min(2 * first.halo, 16)))
            return Blocks(Cut(first.outputs, strips), Cut(last.outputs, Fixed(1)))
        rows = math.prod(axis.outputs for axis in axes[:-1])
        strips = maximum(minimum(FEWEST_SPLITS, rows), ceil_div(rows, maximum(1, size // last.outputs)))
        unit = round_up(max(packed, 1), tile * last.spacing)  # Whole tiles of every phase.
        pieces = maximum(1, last.outputs // maximum(size, unit))
        return Blocks(Cut(rows, strips), Cut(last.outputs, pieces, unit))

    @property
    def number(self) -> Any:
        """In one image."""
        return self.strips.parts * self.pieces.parts
