"""From a work-item's number to its coordinates. Divisions become multiplications by a reciprocal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...ir.symbolic import unguarded
from ...lang.builder import Int, Value
from ...lang.groups import claim, multiply_high


class Item(NamedTuple):
    """A work-item."""

    group: Value
    local: Value
    group_size: int

    @property
    def number(self) -> Value:
        return self.group * self.group_size + self.local


class Divisor(NamedTuple):
    """Granlund and Montgomery's method, for numbers under 2**31. A kernel with wider indices divides."""

    value: Int
    multiplier: Int
    shift: Int

    @staticmethod
    def of(value: int) -> Divisor:
        shift = _bits_between(1, value)
        return Divisor(value, _multiplier(value, shift), shift)

    def divide(self, number: Value) -> tuple[Value, Value]:
        if number.type.bits == 64:
            return number // self.value, number % self.value
        n, multiplier, shift = (number.k.convert(x).bitcast("uint32") for x in (number, *self[1:]))
        quotient = ((multiply_high(n, multiplier) + n) >> shift).bitcast("int32")
        return quotient, number - quotient * self.value


@unguarded
def _bits_between(low: int, high: int) -> int:
    return (high - low).bit_length()


@unguarded
def _multiplier(value: int, shift: int) -> int:
    """As a signed number of 32 bits."""
    multiplier = ((1 << shift) - value << 32) // value + 1
    return multiplier - 2**32 * (multiplier >= 2**31)


class IndexSpace(NamedTuple):
    """Row-major."""

    size: Int
    inner: tuple[Divisor, ...]  # The extents of all axes but the first.

    @staticmethod
    def of(extents: Sequence[int]) -> IndexSpace:
        return IndexSpace(math.prod(extents), tuple(map(Divisor.of, extents[1:])))

    def coordinates(self, number: Value) -> list[Value]:
        coordinates = []
        for divisor in reversed(self.inner):
            number, coordinate = divisor.divide(number)
            coordinates.append(coordinate)
        return [number, *reversed(coordinates)]

    @contextmanager
    def place_of(self, item: Item, lanes: int = 1) -> Iterator[list[Value]]:
        """Runs its block for the work-items inside the space, each with `lanes` elements of the last axis."""
        with item.local.k.when(item.number < self.size):
            *outer, last = self.coordinates(item.number)
            yield [*outer, last * lanes]


def replaced(index: Sequence[Int], changes: Mapping[int, Int]) -> list[Int]:
    return [changes.get(axis, position) for axis, position in enumerate(index)]


class Fault(NamedTuple):
    """Where the first bad index of a call is reported, with the number of the step that found it."""

    flag: Any
    index: Any
    step: Int

    def report(self, index: Value) -> None:
        with index.k.when(claim(self.flag, index.k.convert(self.step))):
            self.index.store(index)
