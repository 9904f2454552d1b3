"""Sums and maxima over tables of taps: resizing, pooling and folding, with their gradients.

A *line* is the innermost run of memory. Where it is not itself resampled, as with many channels last, each of
its vectors is combined over the taps of the outer axes. Where it is, that combination is *packed* in scratch,
and each vector of outputs is then made of *terms*: a vector of the packed line, permuted and weighted.
A *position* is an element's flat index in its plane, which is what argmax gives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from ....ir.plan import is_light
from ....lang.builder import Builder, Int, Value, select
from ....lang.memory import Pointer
from ....lang.vectors import at_least, at_most, join, permute, split
from ...shared.access import Fused, Tensor
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ...shared.taps import MOST_UNROLLED, Computed, Tap, with_numbers_loaded
from ..launch import Tasks
from ..loops import INTERLEAVED, Prefetcher, Span, runs, table_row, vector_loop

# With no more terms than this, the loop around them would cost as much, so vectors go several at a time.
_FEW_TERMS = 4


class TapAxis(NamedTuple):
    starts: Any
    sources: Any
    weights: Any
    most: Int  # Taps to an output. They are unrolled if it is fixed, and the tables end in spare entries.

    def entries(self, output: Value) -> Span:
        return (self.starts + output).load(), (self.starts + output + 1).load()

    def tap(self, output: Value, entry: Value) -> Tap:
        return Tap((self.sources + entry).load(), (self.weights + entry).load())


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
    axes: tuple[TapAxis | Computed | None, ...]
    position_steps: tuple[Int, ...]  # How far along a plane each outer axis moves.
    elements: Int  # In a plane.
    piece: Int  # Elements in a piece of a line that is not resampled.
    length: Int
    terms: Terms | None = None
    prefetcher: Prefetcher = Prefetcher(0, 0)  # Of x, while a line is permuted.
    size: Int = 0  # In pieces.
    task_size: Int = 0


class Source(NamedTuple):
    """A line of x, as the taps of the outer axes name it."""

    x: Fused
    weight: Value | None
    position: Value
    argmax: Tensor | None


# Takes a tap's value, its weight, and a function that gives its position.
Visit = Callable[[Value, Value | None, Callable[[], Value]], None]


def resample(k: Builder, tasks: Tasks, reducer: Reducer, a: ResampleArguments) -> None:
    y, span = a.y.with_scalars_loaded(), tasks.span(a.task_size, a.size)
    if a.terms or not isinstance(a.extents[-1], Fixed):
        with runs(k, *span, a.extents) as (index, first, end), k.loop(first, end) as piece:
            Line(k, reducer, a, y, index).run(piece, tasks.scratch)
    else:
        with runs(k, *span, a.extents[:-1]) as (index, first, end), k.loop(first, end) as last:
            Line(k, reducer, a, y, [*index, last]).run(k.convert(0), tasks.scratch)


class Line:
    """One line of outputs."""

    def __init__(
        self, k: Builder, reducer: Reducer, a: ResampleArguments, y: Fused, index: Sequence[Value]
    ) -> None:
        self.k, self.reducer, self.a, self.index = k, reducer, a, index
        self.y, self.indices = y.at(*index), a.indices and a.indices.at(*index)
        kept = [0 if axis else i for axis, i in zip(a.axes, index)]
        self.corner = Source(a.x.moved(*kept), None, self._position(kept), a.argmax and a.argmax.moved(*kept))
        self.position = self._position(index)
        axes = map(with_numbers_loaded, a.axes)
        self.tapped = [(n, axis, *axis.entries(index[n])) for n, axis in enumerate(axes) if axis]
        self.unrolled: dict[int, list[tuple[Value, Tap]]] = {}  # By axis: each tap, and whether it is there.
        copies = 1
        for number, axis, first, end in reversed(self.tapped):
            if not isinstance(axis.most, Fixed) or (copies := copies * axis.most) > MOST_UNROLLED:
                break
            entries = [first + n for n in range(axis.most)]
            self.unrolled[number] = [(entry < end, axis.tap(index[number], entry)) for entry in entries]

    @property
    def unrolls(self) -> bool:
        """Whether several vectors may share their taps. A mean's division is slow, but short."""
        operations = (term.operation for term in self.a.y.formula.terms if term.arguments)
        return is_light([name for name in operations if name != "divide"]) and not self.indices

    def _position(self, index: Sequence[Int]) -> Value:
        return self.k.convert(sum(i * step for i, step in zip(index, self.a.position_steps)))

    def run(self, piece: Value, scratch: Pointer) -> None:
        if terms := self.a.terms:
            self._resampled(terms, piece, scratch)
        else:
            self.run_across(piece * self.a.piece, at_most((piece + 1) * self.a.piece, self.a.length))

    def run_across(self, first: Value, end: Value) -> None:
        """Those elements, from the taps of the outer axes alone."""

        def vector(at: Value, width: int, count: Value | None) -> None:
            self.store(at, width, count, *self._across_axes(at, width, count))

        vector_loop(self.k, first, end, self.reducer.lanes, vector, self.unrolls, overlaps=True)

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
                target.store(at_most(position + (terms.positions + at).load(width), self.past_end()))

        vector_loop(k, low, high, lanes, pack, unrolls=not self.indices)
        fetched = k.variable((self._last_line().data + (low + self.a.prefetcher.lead)).address)

        def one_term(visit: Visit, numbers: Sequence[Value]) -> None:
            """Of each of a few vectors."""
            weight = join([(terms.weights + term * lanes).load(lanes) for term in numbers])

            def taken(packed: Pointer, other: Value) -> Value:
                vectors = [(packed + (terms.offsets + term).load()).load(lanes) for term in numbers]
                chosen = [(terms.lanes + term * lanes).load(lanes) for term in numbers]
                return select(weight != 0, join(list(map(permute, vectors, chosen))), other)

            visit(
                taken(values, self.identity(weight.type.lanes)),
                weight,
                lambda: taken(positions, self.past_end()),
            )

        def outputs(vector: Value, count: int) -> tuple[Value, Value | None]:
            def each_term(visit: Visit) -> None:
                assert isinstance(terms.each, Fixed)
                for number in range(terms.each):
                    one_term(visit, [vector * terms.each + (n * terms.each + number) for n in range(count)])
                if not terms.each:
                    with k.loop(*table_row(terms.starts + vector, k.convert(0), 2)) as term:
                        one_term(visit, [term])

            prefetcher = self.a.prefetcher
            prefetcher._replace(bytes_each=prefetcher.bytes_each * count).advance(fetched)
            return self.combined(each_term, count * lanes)

        assert isinstance(terms.each, Fixed)
        if 0 < terms.each <= _FEW_TERMS and self.unrolls:
            whole = at_most(end, k.convert(terms.outputs) >> lanes.bit_length() - 1)
            stop = whole - ((whole - first) & INTERLEAVED - 1)
            with k.loop(first, stop, INTERLEAVED) as vector:
                self.store(vector * lanes, INTERLEAVED * lanes, None, *outputs(vector, INTERLEAVED))
            first = stop
        with k.loop(first, end) as vector:
            self.store_vector(vector * lanes, terms.outputs, *outputs(vector, 1))

    def _last_line(self) -> Tensor:
        x = self.corner.x.operands[0]
        for number, axis, _, end in self.tapped:
            x = x.moved(*[0] * number, axis.tap(self.index[number], at_least(end - 1, 0)).source)
        return x

    def store(self, at: Value, width: int, count: Value | None, value: Value, position: Value | None) -> None:
        self.y.moved(at).store(self.k, width, count, value)
        if self.indices and position is not None:
            self.indices.moved(at).store(position, count)

    def store_vector(self, at: Value, end: Int, value: Value, position: Value | None) -> None:
        """As much of it as lies before `end`."""
        k, lanes = self.k, value.type.lanes
        with k.when(at + lanes <= end):
            self.store(at, lanes, None, value, position)
        with k.otherwise():
            self.store(at, lanes, end - at, value, position)

    def each_source(
        self, use: Callable[[Source], None], source: Source | None = None, depth: int = 0
    ) -> None:
        """For each line of x that the taps of the outer axes name."""
        k, source = self.k, source or self.corner
        if depth == len(self.tapped):
            zeros = [0] * len(self.a.axes)
            use(source._replace(x=source.x.at(*zeros), argmax=source.argmax and source.argmax.at(*zeros)))
            return
        number, axis, first, end = self.tapped[depth]

        def descend(tap: Tap) -> None:
            x = source.x.moved(*[0] * number, tap.source)
            position = source.position + tap.source * self.a.position_steps[number]
            argmax = source.argmax and source.argmax.moved(*[0] * number, tap.source)
            weight = source.weight
            if tap.weight is not None:
                own = tap.weight.cast(self.reducer.element)
                weight = own if weight is None else own * weight
            with nullcontext() if tap.is_present is None else k.when(tap.is_present):
                self.each_source(use, Source(x, weight, position, argmax), depth + 1)

        if number in self.unrolled:
            for is_present, tap in self.unrolled[number]:
                with k.when(is_present):
                    descend(tap)
        else:
            with k.loop(first, end) as entry:
                descend(axis.tap(self.index[number], entry))

    def _across_axes(self, at: Value, width: int, count: Value | None) -> tuple[Value, Value | None]:
        def read(visit: Visit, source: Source) -> None:
            value = source.x.moved(at).load(self.k, width, count)
            if source.argmax:
                named = source.argmax.moved(at).load(width, count)
                value = select(named == self.position.cast(named.type.element), value, 0.0)
            visit(value, source.weight, lambda: source.position.cast(self.past_end().type.element))

        return self.combined(lambda visit: self.each_source(functools.partial(read, visit)), width)

    def combined(
        self, each: Callable[[Visit], None], width: int, across_lanes: bool = False
    ) -> tuple[Value, Value | None]:
        """The taps' sum or maximum. For argmax they are visited again, for the first that equals it."""
        total = self.k.variable(self.identity(width))

        def add(value: Value, weight: Value | None, _: object) -> None:
            if self.reducer.kind == "sum" and weight is not None:
                total.add_product(value, weight)
            else:
                total.value = self.reducer.combine(total.value, value)

        each(add)
        best = self.reducer.halve(total.value, 1 if across_lanes else width)
        if not self.indices:
            return best, None
        first = self.k.variable(self.past_end().splat(width))

        def find(value: Value, _: object, position: Callable[[], Value]) -> None:
            is_best = (value == best) | (value != value)
            first.value = select(is_best, at_most(first.value, position()), first.value)

        each(find)
        earliest = first.value
        while earliest.type.lanes > best.type.lanes:
            earliest = at_most(*split(earliest, 2))
        return best, earliest

    def identity(self, width: int) -> Value:
        return self.reducer.identity(self.k, width)

    def past_end(self) -> Value:
        assert self.indices
        return self.k.convert(self.a.elements).cast(self.indices.data.storage)
