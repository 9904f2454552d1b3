"""Ways to walk an index space that several kernels share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

from ...ir.memory import CACHE_LINE
from ...ir.symbolic import select
from ...lang.builder import Builder, Int, Value, Variable
from ...lang.memory import Pointer
from ...lang.vectors import at_least, at_most
from ..shared.access import Tensor, is_fixed

# `vector_loop` takes this many vectors at once, so that a sum has independent chains to keep two pipes busy.
INTERLEAVED = 4

Span = tuple[Value, Value]  # A first, and an end.


class Grid(NamedTuple):
    """Numbers tasks by several coordinates. Their order is a run-time choice, so it costs no new kernel."""

    extents: tuple[Int, ...]
    steps: tuple[Int, ...]

    @staticmethod
    def of(extents: Sequence[int], order: Sequence[int] | None = None) -> Grid:
        """`order` lists the coordinates from the slowest to the fastest."""
        axes = list(range(len(extents)) if order is None else order)
        steps = (math.prod(extents[a] for a in axes[axes.index(axis) + 1 :]) for axis in range(len(extents)))
        return Grid(tuple(extents), tuple(steps))

    @staticmethod
    def either(flag: int, extents: Sequence[int], order: Sequence[int], otherwise: Sequence[int]) -> Grid:
        """In one order if the flag is 1, and in the other if it is 0."""
        pairs = zip(*(Grid.of(extents, axes).steps for axes in (order, otherwise)))
        return Grid(tuple(extents), tuple(select(flag, *cast("tuple[int, int]", pair)) for pair in pairs))

    def coordinates(self, task: Value) -> list[Value]:
        narrow = task.cast("uint32")  # Dividing 64 bits is slower, and takes LLVM a branch.
        steps = [task.k.convert(n).cast("uint32") for n in self.steps]
        extents = [task.k.convert(n).cast("uint32") for n in self.extents]
        return [(narrow // step % extent).cast("int64") for step, extent in zip(steps, extents)]


def unravel(index: Value, extents: Sequence[Int]) -> list[Value]:
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(index % extent)
        index = index // extent
    return [index, *reversed(coordinates)][: len(extents)]


def table_row(table: Pointer, row: Value, length: int) -> list[Value]:
    return [(table + row * length + column).load() for column in range(length)]


class Partition(NamedTuple):
    """A range in nearly equal parts. The first `longer` of them have one more than `each`."""

    each: Int
    longer: Int

    @staticmethod
    def of(total: int, parts: int) -> Partition:
        return Partition(*divmod(total, parts))

    def start(self, part: Value) -> Value:
        return part * self.each + at_most(part, self.longer)

    def length(self, part: Value) -> Value:
        return (part < self.longer).cast("int64") + self.each

    def span(self, part: Value) -> Span:
        return self.start(part), self.start(part) + self.length(part)


@contextmanager
def runs(
    k: Builder, start: Value, end: Value, extents: Sequence[Int]
) -> Iterator[tuple[list[Value], Value, Value]]:
    """Walks a range of a row-major index space, one run of its last axis at a time.

    Yields the index of the other axes, and where the run starts and ends.
    """
    *outer, length = extents
    if not outer:
        yield [], start, end
        return
    first, last = start // length, (end + length - 1) // length

    def bounds(run: Value) -> tuple[Value, Value]:
        return at_least(start - run * length, 0), at_most(end - run * length, length)

    if len(outer) < 2:
        with k.loop(first, last) as run:
            yield [run], *bounds(run)
        return
    with runs(k, first, last, outer) as (index, top, bottom):  # Dividing for each short run would cost more.
        base = k.convert(0)
        for position, extent in zip(index, outer[1:]):
            base = (base + position) * extent
        with k.loop(top, bottom) as row:
            yield [*index, row], *bounds(base + row)


@contextmanager
def stepping(k: Builder, count: Int, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """A loop that yields each tensor at its index, by adding to the address, which beats multiplying."""
    addresses = [None if is_fixed(t.strides[0], 0) else k.variable(t.data.address) for t in tensors]
    with k.loop(count):
        here = [
            Tensor(replace(t.data, address=address.value), t.strides) if address else t
            for t, address in zip(tensors, addresses)
        ]
        yield [t.at(0) for t in here]
        for t, address in zip(here, addresses):
            if address:
                address.value = t.moved(1).data.address


def vector_loop(
    k: Builder,
    start: Value,
    end: Value,
    lanes: int,
    body: Callable[[Value, int, Value | None], object],
    unrolls: bool = True,
    overlaps: bool = False,
) -> None:
    """Covers a range by `body(position, lanes, count)`: several vectors at once, one, then a masked tail.

    If it `overlaps`, the tail is a whole vector that repeats some elements, unless the range is too short.
    """
    position = start
    for width in (INTERLEAVED * lanes, lanes) if unrolls else (lanes,):
        stop, is_clamped = end - ((end - position) & (width - 1)), overlaps and width == lanes
        if is_clamped:
            stop = position + (end - position) * (end - start >= lanes).cast("int64")
        with k.loop(position, stop, width) as at:
            body(at_most(at, end - lanes) if is_clamped else at, width, None)
        position = stop
    with k.when(position < end):
        body(position, lanes, end - position)


class Prefetcher(NamedTuple):
    """Prefetches an array front to back, for a kernel whose order of access the hardware predicts poorly."""

    lead: Int  # In elements, from where the kernel is.
    bytes_each: Int  # For each tile. None at all for an array that the cache holds.

    def advance(self, position: Variable) -> None:
        start = Pointer(position.value, "uint8")
        with start.address.k.loop(0, self.bytes_each, CACHE_LINE) as offset:
            (start + offset).prefetch()
        position.value = (start + self.bytes_each).address
