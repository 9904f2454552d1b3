"""Taps that a kernel computes, so that an axis needs no table. Each is a rule of `primitives`, over again.

An output has a range of *entries*, and an entry gives one tap. Outputs and entries are scalars or vectors.
A range may hold entries that turn out to be no tap.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from ...lang.builder import Int, Value, select
from ...lang.vectors import all_lanes, at_least, at_most
from ...primitives import interpolation
from .access import is_fixed
from .arguments import Fixed

T = TypeVar("T")

MOST_UNROLLED = 4  # Taps of one output.
# Adding it to a float64 rounds off the fraction, and leaves the integer in the low bits.
_SHIFTER = 1.5 * 2**52


class Tap(NamedTuple):
    source: Value
    weight: Value | None = None  # None is 1. A tap with a weight is present unless that is 0.
    is_present: Value | None = None  # None is true. If it is not, the source may lie anywhere.


def _floor(x: Value, like: Value) -> Value:
    """As an index. A cast would saturate, which x86 does a lane at a time."""
    shifted = x + _SHIFTER
    below = shifted.bitcast("int64") - (shifted - _SHIFTER > x).cast("int64")
    return (below - int(np.float64(_SHIFTER).view(np.int64))).cast(like.type.element)


def _quotient(a: Value, b: Int, factor: Int = 1) -> Value:
    """`a * factor // b`. Vectors have no integer division, so narrow ones divide floats."""
    if a.type.bits == 64 or (isinstance(b, int) and is_fixed(factor, 1)):
        return a if is_fixed(b, 1) else a * factor // b
    above, below = (n.cast("float64") if isinstance(n, Value) else n for n in (factor, b))
    return _floor(a.cast("float64") * above / below, a)


class Sliding(NamedTuple):
    """Windows, each of which serves `repeats` outputs. With no dilation an entry is its own source."""

    length: Int
    most: Int  # The window's size.
    stride: Int
    dilation: Int
    before: Int
    repeats: Int

    def origin(self, output: Value) -> Value:
        return _quotient(output, self.repeats) * self.stride - self.before

    def entries(self, output: Value) -> tuple[Value, Value]:
        origin = self.origin(output)
        if is_fixed(self.dilation, 1):
            return at_least(origin, 0), at_most(origin + self.most, self.length)
        first, end = (at_least(n - origin + self.dilation - 1, 0) for n in (0, self.length))
        return _quotient(first, self.dilation), at_most(_quotient(end, self.dilation), self.most)

    def tap(self, output: Value, entry: Value) -> Tap:
        return Tap(entry if is_fixed(self.dilation, 1) else self.origin(output) + entry * self.dilation)


class Covering(NamedTuple):
    """The windows that hold an element. In `fold`, the values for a window's places lie `pitch` apart."""

    windows: Int
    most: Int
    reach: Int
    stride: Int
    dilation: Int
    before: Int
    pitch: Int
    by_place: bool  # Whether the entries are the places in a window, and not the windows.

    def entries(self, output: Value) -> tuple[Value, Value]:
        if self.by_place:
            return output * 0, output * 0 + self.most
        first = _quotient(at_least(output + self.before - self.reach + self.stride, 0), self.stride)
        return first, at_most(_quotient(output + self.before, self.stride) + 1, self.windows)

    def tap(self, output: Value, entry: Value) -> Tap:
        known, other = (self.dilation, self.stride) if self.by_place else (self.stride, self.dilation)
        rest = output + self.before - entry * known
        found = rest if is_fixed(self.dilation, 1) else _quotient(at_least(rest, 0), other)
        window, place = (found, entry) if self.by_place else (entry, found)
        source = window + place * self.pitch
        if is_fixed(self.dilation, 1):
            return Tap(source)
        return Tap(source, None, (found * other == rest) & (window < self.windows))


class Unfolding(NamedTuple):
    """The element that each pair of a place and a window reads."""

    length: Int
    windows: Int
    stride: Int
    dilation: Int
    before: Int
    padded: Int  # Bounds the arithmetic.
    most: Int = Fixed(1)

    def entries(self, output: Value) -> tuple[Value, Value]:
        place = _quotient(output, self.windows)
        source = (output - place * self.windows) * self.stride + place * self.dilation - self.before
        return at_least(source, 0), at_most(source + 1, self.length)

    def tap(self, output: Value, entry: Value) -> Tap:
        return Tap(entry)


class Adaptive(NamedTuple):
    """Its transpose is the same, with the two lengths exchanged."""

    length: Int
    outputs: Int
    most: Int

    def entries(self, output: Value) -> tuple[Value, Value]:
        first, rest = (_quotient(n, self.outputs, self.length) for n in (output, self.outputs - 1 - output))
        return first, self.length - rest

    def tap(self, output: Value, entry: Value) -> Tap:
        return Tap(entry)


class Copies(NamedTuple):
    """Where `pad` puts an element: entry 0 is in the border before, 1 inside, and 2 in the border after."""

    length: Int
    before: Int
    padded: Int
    left: Int  # Where those borders would put element 0.
    right: Int
    direction: Int
    most: Int = 3

    def _in_borders(self, output: Value) -> tuple[Value, Value]:
        return output * self.direction + self.left, output * self.direction + self.right

    def entries(self, output: Value) -> tuple[Value, Value]:
        (left, right), element = self._in_borders(output), output.type.element
        after = (right - self.before - self.length).within(self.padded - self.before - self.length)
        return 1 - left.within(self.before).cast(element), after.cast(element) + 2

    def tap(self, output: Value, entry: Value) -> Tap:
        return Tap(select(entry == 1, output + self.before, select(entry == 0, *self._in_borders(output))))


class Interpolating(NamedTuple):
    """Resizing from `length` to `outputs`, or its transpose. It rounds exactly as the tables' rules do."""

    length: Int
    outputs: Int
    most: Int
    numbers: Any  # Six: see `tap_arguments.py`.
    mode: str
    real: str  # The type that positions are computed in.
    is_transposed: bool

    def _position(self, output: Value) -> Value:
        step, offset, shift = (number.cast(self.real) for number in self.numbers[:3])
        position: Value = ((output.cast(self.real) + offset) * step).cast("float64")
        if self.mode == "cubic":
            return cast(Value, position - shift)
        position = position if self.mode == "nearest" else at_least(position - shift, 0.0)
        return at_most(position, _real(self.length - 1))

    def entries(self, output: Value) -> tuple[Value, Value]:
        if self.is_transposed:
            inverse, low, high = self.numbers[3:]
            middle, last = output.cast("float64") * inverse, _real(self.outputs - 1)
            first, end = (_floor(at_most(middle + side, last), output) + 1 for side in (low, high))
            return at_least(first, 0), end
        below = _floor(self._position(output), output)
        if self.mode == "nearest":
            return below, below + 1
        first = at_least(below - 1, 0) if self.mode == "cubic" else below
        return first, at_most(below + 2 + (self.mode == "cubic"), self.length)

    def tap(self, output: Value, entry: Value) -> Tap:
        if self.mode == "nearest" and not self.is_transposed:
            return Tap(entry)
        target, source = (entry, output) if self.is_transposed else (output, entry)
        position, place = self._position(target), source.cast("float64")
        if self.mode == "nearest":
            return Tap(entry, None, (place <= position) & (position < place + 1))
        if self.mode == "linear":
            weight = at_least(1 - abs(place - position), 0.0)
        else:
            weight = self._cubic_weight(place, position)
        return Tap(entry, weight, weight != 0)

    def _cubic_weight(self, place: Value, position: Value) -> Value:
        """An element at an end also stands for the two beyond it."""
        k, last = place.k, _real(self.length - 1)
        total = k.variable(_cubic(place - position))
        with k.when(any_lane((position < 1) | (position > last - 1))), k.loop(4) as number:
            side = select(number < 2, k.convert(0).cast("float64"), last)
            beyond = side + select(number < 2, number - 2, number - 1).cast("float64")
            total.value += select(place == side, _cubic(beyond - position), 0.0)
        return total.value


def _real(number: Int) -> Value:
    assert isinstance(number, Value)
    return number.cast("float64")


def _cubic(offset: Value) -> Value:
    distance = at_most(abs(offset), 2.0)
    return select(distance <= 1, *interpolation.cubic_pieces(distance))


def any_lane(condition: Value) -> Value:
    return condition if condition.type.lanes == 1 else ~all_lanes(~condition)


class Parts(NamedTuple):
    """The entries of each output of `whole`, cut into `each` parts that are outputs of their own."""

    whole: Any
    each: Int
    most: Int

    def entries(self, output: Value) -> tuple[Value, Value]:
        owner = _quotient(output, self.each)
        first, end = self.whole.entries(owner)
        first += (output - owner * self.each) * self.most
        return first, at_most(first + self.most, end)

    def tap(self, output: Value, entry: Value) -> Tap:
        tap: Tap = self.whole.tap(_quotient(output, self.each), entry)
        return tap


Computed: TypeAlias = Sliding | Covering | Unfolding | Adaptive | Copies | Interpolating | Parts


def in_type(axis: T, element: str) -> T:
    """Inside a kernel: the same taps, for indices of that type."""
    if isinstance(axis, tuple):
        return type(axis)(*(in_type(field, element) for field in axis))
    return cast(T, axis.cast(element)) if isinstance(axis, Value) and not axis.type.is_float else axis


def with_numbers_loaded(axis: T) -> T:
    """A kernel calls it before it asks for any tap."""
    if isinstance(axis, Parts):
        return cast(T, axis._replace(whole=with_numbers_loaded(axis.whole)))
    if isinstance(axis, Interpolating):
        return cast(T, axis._replace(numbers=[(axis.numbers + index).load() for index in range(6)]))
    return axis
