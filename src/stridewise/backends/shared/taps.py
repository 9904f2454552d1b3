"""Taps that a kernel computes, so that an axis needs no table. Each is a rule of `primitives`, over again.

An output has a range of *entries*, and an entry gives one tap. Outputs and entries are scalars or vectors.
A range may hold entries that turn out to be no tap.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from ...ir.layout import ceil_div
from ...ir.nested import leaves
from ...ir.node import Host
from ...ir.symbolic import deferred, is_integer, maximum, specialised
from ...lang.builder import Int, Value, select
from ...lang.vectors import all_lanes, at_least, at_most
from ...primitives import interpolation
from ...primitives import taps as rules
from ...primitives.geometry import Window
from ...primitives.taps import Taps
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
    numbers: Any  # See `_numbers`, and `with_numbers_loaded`.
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


def computed(taps: Taps) -> Computed:
    """For taps that have a `bound`."""
    assert taps.bound is not None
    if taps.rule is rules.even_parts:
        whole, count, most = taps.arguments
        return Parts(computed(whole), count, most)
    if sliding := taps.sliding:
        w, repeats = sliding
        return Sliding(
            w.length, unrolled(w.size), w.stride, _one(w.dilation), w.before, Fixed(specialised(repeats))
        )
    original, most = taps.original, taps.bound
    is_transposed = original is not taps
    if original.rule is rules.adaptive:
        return Adaptive(taps.length, taps.outputs, most)
    if original.rule is rules.bordered:
        return _copies(*original.arguments)
    if original.rule is rules.folding and is_transposed:
        (w,) = original.arguments
        return Unfolding(w.length, w.outputs, w.stride, w.dilation, w.before, w.padded)
    if original.rule in (rules.folding, rules.under_windows):
        return _covering(original.arguments[0], most, folds=not is_transposed)
    mode, length, outputs = original.rule.__name__, original.length, original.outputs
    real = interpolation.nearest_type(length, outputs) if mode == "nearest" else "float64"
    numbers, most = _numbers(mode, *original.arguments), most if is_transposed else Fixed(most)
    return Interpolating(length, outputs, most, numbers, mode, real, is_transposed)


def _copies(length: int, width: tuple[int, int], mode: str) -> Copies:
    before, shared = width[0], int(mode == "reflect")  # Which does not repeat the ends.
    sizes = length, before, length + sum(width)
    if mode == "wrap":
        return Copies(*sizes, before - length, before + length, Fixed(1))
    return Copies(*sizes, before - 1 + shared, before + 2 * length - 1 - shared, Fixed(-1))


def _covering(w: Window, most: int, folds: bool) -> Covering:
    by_place, pitch = w.size < ceil_div(w.reach, w.stride), w.outputs if folds else Fixed(0)
    stride = unrolled(w.stride)
    return Covering(w.outputs, unrolled(most), w.reach, stride, _one(w.dilation), w.before, pitch, by_place)


@deferred
def _numbers(mode: str, length: int, outputs: int, step: float, detail: Any) -> Host:
    """Output i lies at `(i + offset) * step - shift`. These three are followed by `readers`."""
    offset, shift = (detail, 0) if mode == "nearest" else (0, 0) if detail else (0.5, 0.5)
    return np.array([step, offset, shift, *interpolation.readers(mode, length, outputs, step, detail)])


def unrolled(number: int) -> int:
    return Fixed(specialised(number)) if number <= MOST_UNROLLED else number


def _one(number: int) -> int:
    return Fixed(1) if number == 1 else number


def has_neighbouring_sources(axis: Computed) -> bool:
    """Whether each entry is its own source."""
    if isinstance(axis, Parts):
        return has_neighbouring_sources(axis.whole)
    if isinstance(axis, Copies) or (isinstance(axis, Covering) and not is_fixed(axis.pitch, 0)):
        return False
    return is_fixed(getattr(axis, "dilation", 1), 1)


def is_plain(axis: Computed) -> bool:
    """Whether outputs with the same entries have the same taps."""
    if isinstance(axis, Interpolating):
        return axis.mode == "nearest" and not axis.is_transposed
    return isinstance(axis, Covering | Adaptive) and has_neighbouring_sources(axis)


def needs_float64(taps: Taps) -> bool:
    """Whether scalar indices do."""
    return isinstance(computed(taps.arguments[0] if taps.rule is rules.even_parts else taps), Interpolating)


def index_type(axis: Computed, length: int, outputs: int, step: int) -> str:
    """For vectors of indices, which are multiplied by `step`. With 32 bits, `_quotient` is still exact."""
    largest = maximum(length, outputs, *filter(is_integer, leaves(axis))) * step
    is_inexact = isinstance(getattr(axis, "whole", axis), Adaptive) and largest >= 1 << 26
    return "int64" if is_inexact or largest >= 1 << 29 else "int32"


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
