"""Sums and maxima over tables of taps: resizing, pooling and folding, with their gradients.

A *line* is the innermost run of memory. Where it is not itself resampled, as with many channels last, each of
its vectors is combined over the taps of the outer axes. Where it is, that combination is *packed* in scratch,
and each vector of outputs is then made of *terms*: a vector of the packed line, permuted and weighted.
A *position* is an element's flat index in its plane, which is what argmax gives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.memory import Pointer
from ....lang.vectors import at_least, at_most, permute
from ...shared.access import Fused, Tensor
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ..launch import Tasks
from ..loops import Prefetcher, Span, runs, table_row, vector_loop


class TapAxis(NamedTuple):
    starts: Any
    sources: Any
    weights: Any
    most: Int  # Taps to an output. They are unrolled if it is fixed, and the tables end in spare entries.

    def entries(self, output: Value) -> Span:
        return (self.starts + output).load(), (self.starts + output + 1).load()

    def tap(self, entry: Value) -> tuple[Value, Value | None]:
        """Its source and its weight."""
        return (self.sources + entry).load(), (self.weights + entry).load()


class SlidingAxis(NamedTuple):
    """In place of a table, for windows of neighbouring elements. An entry is its own source."""

    length: Int
    most: Int  # The window's size.
    stride: Int
    before: Int
    repeats: Int

    def entries(self, output: Value) -> Span:
        origin = output // self.repeats * self.stride - self.before
        return at_least(origin, 0), at_most(origin + self.most, self.length)

    def tap(self, entry: Value) -> tuple[Value, Value | None]:
        return entry, None


class Terms(NamedTuple):
    pieces: Any  # Of a line. Rows of first and end for: vectors of outputs, and packed elements.
    piece_count: Int
    starts: Any  # For each vector of outputs, its first term.
    offsets: Any
    lanes: Any
    weights: Any  # 0 in a lane that takes nothing.
    positions: Any  # For argmax: of each packed element.
    outputs: Int
    packed_bytes: int
    each: Int  # If it is not 0, every vector has this many terms, and they are unrolled.


class ResampleArguments(NamedTuple):
    x: Fused  # Axes (*outer, line)
    y: Fused
    indices: Tensor | None
    argmax: Tensor | None  # Like x. For unpooling: a tap counts only for the output at that position.
    extents: tuple[Int, ...]  # The outer axes, and the pieces of a line.
    axes: tuple[TapAxis | SlidingAxis | None, ...]
    position_steps: tuple[Int, ...]  # How far along a plane each outer axis moves.
    elements: Int  # In a plane.
    piece: Int  # Elements in a piece of a line that is not resampled.
    length: Int
    terms: Terms | None
    prefetcher: Prefetcher  # Of x, while a line is permuted.
    size: Int
    task_size: Int


class _Tap(NamedTuple):
    x: Fused
    weight: Value | None
    position: Value
    argmax: Tensor | None


# Takes a tap's value, its weight, and a function that gives its position.
_Visit = Callable[[Value, Value | None, Callable[[], Value]], None]


def resample(k: Builder, tasks: Tasks, reducer: Reducer, a: ResampleArguments) -> None:
    y, span = a.y.with_scalars_loaded(), tasks.span(a.task_size, a.size)
    if a.terms or not isinstance(a.extents[-1], Fixed):
        with runs(k, *span, a.extents) as (index, first, end), k.loop(first, end) as piece:
            _Line(k, reducer, a, y, index).run(piece, tasks.scratch)
    else:
        with runs(k, *span, a.extents[:-1]) as (index, first, end), k.loop(first, end) as last:
            _Line(k, reducer, a, y, [*index, last]).run(k.convert(0), tasks.scratch)


class _Line:
    def __init__(
        self, k: Builder, reducer: Reducer, a: ResampleArguments, y: Fused, index: Sequence[Value]
    ) -> None:
        self.k, self.reducer, self.a = k, reducer, a
        self.y, self.indices = y.at(*index), a.indices and a.indices.at(*index)
        kept = [0 if axis else i for axis, i in zip(a.axes, index)]
        self.corner = _Tap(a.x.moved(*kept), None, self._position(kept), a.argmax and a.argmax.moved(*kept))
        self.position = self._position(index)
        self.tapped = [(n, axis, *axis.entries(index[n])) for n, axis in enumerate(a.axes) if axis]
        self.unrolled: list[tuple[Value, Value, Value | None]] = []
        if self.tapped and isinstance(most := self.tapped[-1][1].most, Fixed):
            _, axis, first, end = self.tapped[-1]
            self.unrolled = [(first + tap < end, *axis.tap(first + tap)) for tap in range(most)]

    def _position(self, index: Sequence[Int]) -> Value:
        return self.k.convert(sum(i * step for i, step in zip(index, self.a.position_steps)))

    def run(self, piece: Value, scratch: Pointer) -> None:
        k, a = self.k, self.a
        if a.terms:
            self._resampled(a.terms, piece, scratch)
            return

        def vector(at: Value, width: int, count: Value | None) -> None:
            self._store(at, width, count, *self._across_axes(at, width, count))

        unrolls = a.y.formula.is_light and not a.indices
        first, end = piece * a.piece, at_most((piece + 1) * a.piece, a.length)
        vector_loop(k, first, end, self.reducer.lanes, vector, unrolls)

    def _resampled(self, terms: Terms, piece: Value, scratch: Pointer) -> None:
        k, lanes = self.k, self.reducer.lanes
        first, end, low, high = table_row(terms.pieces, piece, 4)
        values = scratch.viewed_as(self.reducer.element) + -low
        index_type = self.indices.data.storage if self.indices else "int32"
        positions = (scratch + terms.packed_bytes).viewed_as(index_type) + -low

        def pack(at: Value, width: int, count: Value | None) -> None:
            value, position = self._across_axes(at, width, count)
            (values + at).store(value)
            if position is not None:
                target = positions + at
                target.store(at_most(position + (terms.positions + at).load(width), self._past_end()))

        vector_loop(k, low, high, lanes, pack, unrolls=not self.indices)
        fetched = k.variable((self._last_line().data + (low + self.a.prefetcher.lead)).address)
        with k.loop(first, end) as vector:
            self.a.prefetcher.advance(fetched)

            def one_term(visit: _Visit, term: Value) -> None:
                offset, chosen = (terms.offsets + term).load(), (terms.lanes + term * lanes).load(lanes)
                weight = (terms.weights + term * lanes).load(lanes)

                def taken(packed: Pointer, other: Value) -> Value:
                    return select(weight != 0, permute((packed + offset).load(lanes), chosen), other)

                value = taken(values, self._identity(lanes))
                visit(value, weight, lambda: taken(positions, self._past_end()))

            def each_term(visit: _Visit) -> None:
                assert isinstance(terms.each, Fixed)
                for number in range(terms.each):
                    one_term(visit, vector * terms.each + number)
                if not terms.each:
                    with k.loop(*table_row(terms.starts + vector, k.convert(0), 2)) as term:
                        one_term(visit, term)

            at, (value, position) = vector * lanes, self._combined(each_term, lanes)
            with k.when(at + lanes <= terms.outputs):
                self._store(at, lanes, None, value, position)
            with k.otherwise():
                self._store(at, lanes, terms.outputs - at, value, position)

    def _last_line(self) -> Tensor:
        x = self.corner.x.operands[0]
        for number, axis, _, end in self.tapped:
            x = x.moved(*[0] * number, axis.tap(at_least(end - 1, 0))[0])
        return x

    def _store(
        self, at: Value, width: int, count: Value | None, value: Value, position: Value | None
    ) -> None:
        self.y.moved(at).store(self.k, width, count, value)
        if self.indices and position is not None:
            self.indices.moved(at).store(position, count)

    def _across_axes(self, at: Value, width: int, count: Value | None) -> tuple[Value, Value | None]:
        def each_tap(visit: _Visit, tap: _Tap = self.corner, depth: int = 0) -> None:
            if depth == len(self.tapped):
                value = tap.x.moved(*[0] * len(self.a.axes), at).load(self.k, width, count)
                if tap.argmax:
                    named = tap.argmax.moved(*[0] * len(self.a.axes), at).load(width, count)
                    value = select(named == self.position.cast(named.type.element), value, 0.0)
                visit(value, tap.weight, lambda: tap.position.cast(self._past_end().type.element))
                return
            number, axis, first, end = self.tapped[depth]

            def descend(source: Value, weight: Value | None) -> None:
                x = tap.x.moved(*[0] * number, source)
                position = tap.position + source * self.a.position_steps[number]
                argmax = tap.argmax and tap.argmax.moved(*[0] * number, source)
                if tap.weight is not None:
                    weight = tap.weight if weight is None else weight * tap.weight
                each_tap(visit, _Tap(x, weight, position, argmax), depth + 1)

            if self.unrolled and depth + 1 == len(self.tapped):
                for is_present, source, weight in self.unrolled:
                    with self.k.when(is_present):
                        descend(source, weight)
            else:
                with self.k.loop(first, end) as entry:
                    descend(*axis.tap(entry))

        return self._combined(each_tap, width)

    def _combined(self, each: Callable[[_Visit], None], width: int) -> tuple[Value, Value | None]:
        """The taps' sum or maximum. For argmax they are visited again, for the first that equals it."""
        total = self.k.variable(self._identity(width))

        def add(value: Value, weight: Value | None, _: object) -> None:
            if self.reducer.kind == "sum" and weight is not None:
                total.add_product(value, weight)
            else:
                total.value = self.reducer.combine(total.value, value)

        each(add)
        if not self.indices:
            return total.value, None
        best, first = total.value, self.k.variable(self._past_end().splat(width))

        def find(value: Value, _: object, position: Callable[[], Value]) -> None:
            is_best = (value == best) | (value != value)
            first.value = select(is_best, at_most(first.value, position()), first.value)

        each(find)
        return best, first.value

    def _identity(self, width: int) -> Value:
        return self.reducer.identity(self.k, width)

    def _past_end(self) -> Value:
        assert self.indices
        return self.k.convert(self.a.elements).cast(self.indices.data.storage)
