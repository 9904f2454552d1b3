"""Windows in which a channel meets few others: depthwise and narrow-group convolution.

Vectors run along the channels. A *strip* is a few outputs along the last spatial axis, for one vector of
channels, held in registers. Neighbouring outputs see the same input *columns*, so each column is loaded
once and meets every output whose window holds it. Columns on padding are skipped by a branch, which is why
one kernel serves every width and border. A *line* is all the strips of one position on the other spatial
axes, and a *block* is some lines, or some strips of one.

- With dilation, a strip takes outputs that lie a dilation apart: those share their columns again.
- A transposed convolution sees its input *spread*: only every so many columns exist, and no others are made.
- The weight gradient swaps the roles: the strip holds dy, and each meeting adds to a weight.
- Channels-first arrays are *turned*: one vector's channels of a block are transposed into scratch and back,
  which stays in cache and wastes no lane on any width. A wide window is worth such a copy in either layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....ir.layout import round_up
from ....lang.builder import Builder, Int, Value
from ....lang.memory import Pointer
from ....lang.program import Type
from ....lang.vectors import at_least, at_most
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.summation import BlockedSums
from ..launch import Tasks
from ..loops import Grid, Partition, Prefetcher, Span, table_row, unravel
from .packing import PackedBlock


class DepthwiseSchedule(NamedTuple):
    reducer: Reducer
    outputs: int  # In a full strip.
    stride: int  # In columns.
    size: int  # Taps along the strip.
    chunk: int  # Taps whose weights are in registers at once.
    input_dilation: int
    phase: int  # The first column that exists.
    group_inputs: int
    group_outputs: int
    channels: int  # Output channels in a vector: whole groups, or part of one.
    tail: int  # Output channels in a last vector that has fewer.
    is_packed: bool
    is_long: bool = False  # Whether an output's sum needs blocks.

    def inputs(self, channels: int) -> int:
        """The input channels of a vector with that many outputs."""
        return max(1, channels // self.group_outputs) * self.group_inputs

    def first_input(self, vector: Value) -> Value:
        return vector * self.channels // self.group_outputs * self.group_inputs

    def lanes_of(self, channels: int, member: int) -> list[int]:
        """For each lane of a vector of outputs, which of its input channels is that member of its group."""
        last = self.inputs(channels) - self.group_inputs
        groups = (lane // self.group_outputs for lane in range(self.reducer.lanes))
        return [min(group * self.group_inputs, last) + member for group in groups]

    @property
    def deinterleaves_groups(self) -> bool:
        """Whether turning also deals each member of the groups to a vector of its own, to shuffle only once.

        That is for groups whose shuffle crosses vectors, or their 128-bit halves in an irregular way.
        """
        is_awkward = self.group_inputs > self.group_outputs or self.group_outputs.bit_count() > 1
        return is_awkward and self.channels > self.group_outputs and self.group_inputs > 1

    def packed_lanes(self, channels: int) -> list[int]:
        """Which of a vector's input channels each lane of a turned cell holds."""
        if self.deinterleaves_groups:
            return [lane for member in range(self.group_inputs) for lane in self.lanes_of(channels, member)]
        inputs, lanes = self.inputs(self.channels), self.reducer.lanes
        width = inputs if lanes % inputs == 0 else round_up(inputs, lanes)
        return [min(lane, self.inputs(channels) - 1) for lane in range(width)]

    @property
    def packed_width(self) -> int:
        return len(self.packed_lanes(self.channels))


class OtherAxis(NamedTuple):
    taps: Any  # For each output, a row of (first cell, its tap, taps that land on cells).
    outputs: Int
    size: Int
    element_step: Int
    tap_step: Int
    input_pitch: Int  # Cells of a plane from one position to the next, for turning.
    output_pitch: Int


class DepthwiseArguments(NamedTuple):
    x: Fused  # Axes (image, *spatial, channel), or when turned (image, channel, cell of the plane).
    y: Fused  # Likewise. For the weight gradient it loads dy.
    w: Tensor  # (part, vector), to weights packed as (*other taps, input of a group, tap, lane).
    grid: Grid  # (part, block of vectors)
    parts: Partition  # Of (image, block). Each is a part of its own, but in the weight gradient.
    vector_blocks: Partition
    blocks: Any  # Rows of first and end for: lines, strips, cells of x's plane, cells of y's.
    block_count: Int
    others: tuple[OtherAxis, ...]
    tiles: Any  # Rows of (first output, a count, first cell, first column inside x, end).
    spacing: Int  # Between the outputs of a strip.
    dilation: Int
    vectors: Int
    streams: tuple[Prefetcher, ...]  # Of x, and of y's results and its operands that change along a strip.


def depthwise(k: Builder, tasks: Tasks, s: DepthwiseSchedule, a: DepthwiseArguments) -> None:
    _walk(k, tasks, s, a, _convolve, reads_y=False)


def convolve_block(
    k: Builder,
    s: DepthwiseSchedule,
    a: DepthwiseArguments,
    x: Fused,
    y: Fused,
    image: Value,
    number: Value,
    vectors: Span,
) -> None:
    """One block, in place. x is that image alone."""
    bounds = table_row(a.blocks, number, 8)
    _Block(k, s, a, x, y.for_part(number).at(image), a.w.at(0), bounds, vectors).run_in_place(_convolve)


def _convolve(tile: _Tile, y: Fused, count: Value, is_first: Value) -> None:
    """A strip's count is that of its outputs."""
    k, s = tile.k, tile.s
    totals = [s.reducer.start(k, s.reducer.lanes) for _ in range(s.outputs)]
    sums = BlockedSums(k, totals, s.is_long)

    def chunk(w: Pointer, size: int, columns: Iterator[_Column]) -> None:
        weights = [(w + tap * s.reducer.lanes).load(s.reducer.lanes) for tap in range(size)]
        for value, uses in columns:
            for output, tap in uses:
                totals[output].add_product(value, weights[tap])
        sums.count(size)

    tile.for_each_chunk(chunk)
    sums.finish()
    y.store_tile(k, [[total.value] for total in totals], count, tile.channels, is_first)


def depthwise_weight_gradient(k: Builder, tasks: Tasks, s: DepthwiseSchedule, a: DepthwiseArguments) -> None:
    """Each part sums into weights of its own.

    Strips are full here. One that slides back over the one before counts the outputs to leave out.
    """
    lanes = s.reducer.lanes
    with k.loop(tasks.first, tasks.end) as task:
        part, vector_block = a.grid.coordinates(task)
        first, end = (a.w.moved(part, vector).data for vector in a.vector_blocks.span(vector_block))
        with k.loop(0, a.vector_blocks.length(vector_block) * a.w.strides[1], lanes) as at:
            (first + at).store(k.convert(0, Type(end.storage, lanes)))

    def compute(tile: _Tile, dy: Fused, repeated: Value, _: Value) -> None:
        held = [s.reducer.start(k, lanes) for _ in range(s.outputs)]
        for output, variable in enumerate(held):
            with k.when(output >= repeated if output < s.outputs - 1 else True):
                variable.value = dy.load(k, lanes, tile.channels)
            dy = dy.moved(1)

        def chunk(w: Pointer, size: int, columns: Iterator[_Column]) -> None:
            totals = [s.reducer.start(k, lanes) for _ in range(size)]
            for value, uses in columns:
                for output, tap in uses:
                    totals[tap].add_product(value, held[output].value)
            for tap, total in enumerate(totals):
                (w + tap * lanes).store((w + tap * lanes).load(lanes) + total.value)

        tile.for_each_chunk(chunk)

    _walk(k, tasks, s, a, compute, reads_y=True)


_Compute = Callable[["_Tile", Fused, Value, Value], None]
_Column = tuple[Value, list[tuple[int, int]]]  # A column's value, and each (output, tap) that it meets.


def _walk(
    k: Builder, tasks: Tasks, s: DepthwiseSchedule, a: DepthwiseArguments, compute: _Compute, reads_y: bool
) -> None:
    """Calls `compute(strip, y at the strip, its count, whether it is its block's first)` for each strip."""
    source, target = a.x, a.y if reads_y else a.y.with_scalars_loaded()
    with k.loop(tasks.first, tasks.end) as task:
        part, vector_block = a.grid.coordinates(task)
        with k.loop(*a.parts.span(part)) as unit:
            image, number = unravel(unit, (0, a.block_count))
            arrays = source.at(image), target.for_part(number).at(image), a.w.at(part)
            block = _Block(
                k, s, a, *arrays, table_row(a.blocks, number, 8), a.vector_blocks.span(vector_block)
            )
            if s.is_packed:
                block.each_vector(functools.partial(block.run_packed, compute, tasks.scratch, reads_y))
            else:
                block.run_in_place(compute)


class _Place(NamedTuple):
    """A strip, for all its vectors."""

    x: Fused
    y: Fused
    taps: list[list[Value]]
    inside: list[Value]
    outputs: Value
    starts_line: Value
    starts_block: Value


@dataclass
class _Block:
    k: Builder
    s: DepthwiseSchedule
    a: DepthwiseArguments
    x: Fused
    y: Fused
    w: Tensor
    bounds: list[Value]
    vectors: Span

    def each_vector(self, body: Callable[[Value, int], None]) -> None:
        """Calls `body(vector, its output channels)`."""
        k, s, (first, end) = self.k, self.s, self.vectors
        with k.loop(first, at_most(end, self.a.vectors - bool(s.tail))) as vector:
            body(vector, s.channels)
        if s.tail:
            with k.when(end == self.a.vectors):
                body(end - 1, s.tail)

    def run_in_place(self, compute: _Compute) -> None:
        k, s, a = self.k, self.s, self.a
        fetched = [k.variable(self.x.operands[0].data.address) for _ in a.streams]
        with self._places(self.x, self.y) as place:
            arrays = place.x.operands[0], *place.y.results, *place.y.along_rows
            with k.when(place.starts_line):
                for position, array, stream in zip(fetched, arrays, a.streams):
                    position.value = (array.data + stream.lead).address

            def run(vector: Value, channels: int) -> None:
                for position, stream in zip(fetched, a.streams):
                    stream.advance(position)
                x = place.x.moved(*[0] * len(a.others), 0, s.first_input(vector))
                tile = _Tile(k, s, a, x, place.taps, place.inside, self.w.at(vector).data, channels)
                compute(tile, place.y.moved(0, vector * s.channels), place.outputs, place.starts_block)

            self.each_vector(run)

    def run_packed(
        self, compute: _Compute, scratch: Pointer, reads_y: bool, vector: Value, channels: int
    ) -> None:
        k, s, a, lanes = self.k, self.s, self.a, self.s.reducer.lanes
        *_, x_first, x_end, y_first, y_end = self.bounds
        x_copy = PackedBlock(scratch.viewed_as(s.reducer.element), x_first, x_end, s.packed_width, lanes)
        y_copy = PackedBlock(x_copy.data + (x_end - x_first) * s.packed_width, y_first, y_end, lanes, lanes)
        planes = self.y.moved(vector * s.channels)
        x_copy.fill(k, self.x.moved(s.first_input(vector)), s.packed_lanes(channels))
        if reads_y:
            y_copy.fill(k, planes, [min(lane, channels - 1) for lane in range(lanes)])
        x = x_copy.image([other.input_pitch for other in a.others])
        y = y_copy.image([other.output_pitch for other in a.others])
        with self._places(Fused.reading(x), Fused.reading(y) if reads_y else Fused.writing(y)) as place:
            tile = _Tile(k, s, a, place.x, place.taps, place.inside, self.w.at(vector).data, s.channels)
            compute(tile, place.y, place.outputs, place.starts_block)
        if not reads_y:
            y_copy.empty(k, planes, channels)

    @contextmanager
    def _places(self, x: Fused, y: Fused) -> Iterator[_Place]:
        k, a, (first_line, end_line, first_tile, end_tile, *_) = self.k, self.a, self.bounds
        with k.loop(first_line, end_line) as line:
            positions = unravel(line, [axis.outputs for axis in a.others])
            taps = [table_row(axis.taps, position, 3) for axis, position in zip(a.others, positions)]
            with k.loop(first_tile, end_tile) as tile:
                output, count, element, *inside = table_row(a.tiles, tile, 5)
                arrays = (
                    x.moved(*(row[0] for row in taps), element),
                    y.at(*positions).moved(output).every(a.spacing),
                )
                starts_line = tile == first_tile
                yield _Place(*arrays, taps, inside, count, starts_line, starts_line & (line == first_line))


@dataclass
class _Tile:
    k: Builder
    s: DepthwiseSchedule
    a: DepthwiseArguments
    x: Fused
    taps: Sequence[Sequence[Value]]
    inside: Sequence[Value]
    w: Pointer
    channels: int

    def for_each_chunk(self, body: Callable[[Pointer, int, Iterator[_Column]], None]) -> None:
        """Calls `body(weights, taps, columns)` for each chunk, window row and input of a group."""
        k, s, lanes = self.k, self.s, self.s.reducer.lanes

        def window_row(x: Fused, row: Int, member: int) -> None:
            def chunk(start: Int, size: int) -> None:
                w = self.w + row * (s.size * lanes) + start * lanes
                body(w, size, self._columns(x, start, size, member))

            whole = s.size // s.chunk * s.chunk
            if whole == s.chunk:
                chunk(0, s.chunk)
            else:
                with k.loop(0, whole, s.chunk) as start:
                    chunk(start, s.chunk)
            if s.size > whole:
                chunk(whole, s.size - whole)

        deinterleaves_groups = s.is_packed and s.deinterleaves_groups
        with self._other_taps(self.x, 0, 0) as (x, tap):
            if deinterleaves_groups or (
                self.channels <= s.group_outputs and s.group_inputs > 1
            ):  # Nothing to shuffle.
                with k.loop(s.group_inputs) as member:
                    window_row(
                        x.moved(0, member * (lanes if deinterleaves_groups else 1)),
                        member + tap * s.group_inputs,
                        0,
                    )
            else:
                for fixed in range(s.group_inputs):
                    window_row(x, tap * s.group_inputs + fixed, fixed)

    @contextmanager
    def _other_taps(self, x: Fused, tap: Int, axis: int) -> Iterator[tuple[Fused, Int]]:
        if axis == len(self.taps):
            yield x, tap
            return
        other, (_, first, count) = self.a.others[axis], self.taps[axis]
        with self.k.loop(count) as step:
            number = first + other.size * tap + step * other.tap_step
            with self._other_taps(x.every(other.element_step).at(step), number, axis + 1) as innermost:
                yield innermost

    def _columns(self, x: Fused, start: Int, size: int, member: int) -> Iterator[_Column]:
        """What is done with a column is traced inside the branch that skips it on padding."""
        k, s = self.k, self.s
        count = (s.outputs - 1) * s.stride + size
        low, high = (at_most(at_least(edge - start, 0), count) for edge in self.inside)
        present = (k.convert(1) << high) - (k.convert(1) << low)
        x = x.every(self.a.dilation).moved(start // s.input_dilation)
        for column in range(s.phase, count, s.input_dilation):
            taps = ((output, column - output * s.stride) for output in range(s.outputs))
            if uses := [(output, tap) for output, tap in taps if 0 <= tap < size]:
                with k.when(present & (1 << column) != 0):
                    yield self._value(x, member), uses
            x = x.moved(1)

    def _value(self, x: Fused, member: int) -> Value:
        """A vector in which each output channel finds that input channel of its own group."""
        s, lanes, inputs = self.s, self.s.reducer.lanes, self.s.inputs(self.channels)
        if s.is_packed and s.deinterleaves_groups:
            return x.load(self.k, lanes)
        if inputs == s.group_inputs:
            return x.load(self.k)
        vector = x.load(self.k, max(lanes, inputs), inputs)
        return (
            vector
            if s.group_inputs == s.group_outputs == 1
            else vector.shuffle(s.lanes_of(self.channels, member))
        )
