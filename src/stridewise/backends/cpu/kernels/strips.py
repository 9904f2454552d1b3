"""Windows in which a channel meets few others: depthwise and narrow-group convolution, and pooling.

Vectors run along the channels. A *strip* is a few outputs along the last spatial axis, for one vector of
channels, held in registers. Neighbouring outputs see the same input *columns*, so each column is loaded
once and meets every output whose window holds it. Columns on padding are skipped by a branch, which is why
one kernel serves every width and border. A *line* is all the strips of one position on the other spatial
axes, and a *block* is some lines, or some strips of one.

- With dilation, a strip takes outputs that lie a dilation apart: those share their columns again.
- A transposed convolution sees its input *spread*: only every so many columns exist, and no others are made.
- The weight gradient swaps the roles: the strip holds dy, and each meeting adds to a weight.
- Channels-first arrays are *turned*: one vector's channels of a block are transposed into scratch and back,
  which stays in cache and wastes no lane on any width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....ir.layout import round_up
from ....lang.builder import Builder, Variable
from ....lang.memory import Pointer
from ....lang.program import Type
from ....lang.values import Int, Value, at_least, at_most
from ..launch import Tasks
from .access import Fused, Tensor
from .loops import Cut, Grid, table_row, unravel
from .reduce import Reducer
from .turn import turn_in, turn_out


class StripSchedule(NamedTuple):
    reducer: Reducer
    outputs: int  # In a full strip.
    stride: int  # In columns.
    size: int  # Taps along the strip.
    chunk: int  # Taps whose weights are in registers at once.
    spread: int
    phase: int  # The first column that exists.
    group_inputs: int
    group_outputs: int
    channels: int  # Output channels in a vector: whole groups, or part of one.
    tail: int  # Output channels in a last vector that has fewer.
    is_turned: bool

    def inputs(self, channels: int) -> int:
        """The input channels of a vector with that many outputs."""
        return max(1, channels // self.group_outputs) * self.group_inputs

    def first_input(self, vector: Value) -> Value:
        return vector * self.channels // self.group_outputs * self.group_inputs

    @property
    def turned_width(self) -> int:
        return round_up(self.inputs(self.channels), self.reducer.lanes)


class OtherAxis(NamedTuple):
    taps: Any  # For each output, a row of (first cell, its tap, taps that land on cells).
    outputs: Int
    size: Int
    cell_step: Int
    tap_step: Int
    input_pitch: Int  # Cells of a plane from one position to the next, for turning.
    output_pitch: Int


class StripArguments(NamedTuple):
    x: Fused  # Axes (image, *spatial, channel), or when turned (image, channel, cell of the plane).
    y: Fused  # Likewise. For the weight gradient it loads dy.
    w: Tensor  # (part, vector), to weights packed as (*other taps, input of a group, tap, lane).
    grid: Grid  # (part, block of vectors)
    parts: Cut  # Of (image, block). Each is a part of its own, but in the weight gradient.
    vector_blocks: Cut
    blocks: Any  # Rows of first and end for: lines, strips, cells of x's plane, cells of y's.
    block_count: Int
    others: tuple[OtherAxis, ...]
    strips: Any  # Rows of (first output, a count, first cell, first column inside x, end).
    spacing: Int  # Between the outputs of a strip.
    dilation: Int
    vectors: Int


def strips(k: Builder, tasks: Tasks, s: StripSchedule, a: StripArguments) -> None:
    """A strip's count is that of its outputs."""

    def compute(strip: _Strip, y: Fused, count: Value, is_first: Value) -> None:
        totals = [s.reducer.start(k, s.reducer.lanes) for _ in range(s.outputs)]

        def chunk(w: Pointer | None, size: int, columns: Iterator[_Column]) -> None:
            weights = [(w + tap * s.reducer.lanes).load(s.reducer.lanes) for tap in range(size)] if w else []
            for value, meetings in columns:
                for output, tap in meetings:
                    if weights:
                        totals[output].add_product(value, weights[tap])
                    else:
                        totals[output].value = s.reducer.combine(totals[output].value, value)

        strip.for_each_chunk(chunk)
        y.store_tile(k, [[total.value] for total in totals], count, strip.channels, is_first)

    _walk(k, tasks, s, a, compute, reads_y=False)


def strip_gradients(k: Builder, tasks: Tasks, s: StripSchedule, a: StripArguments) -> None:
    """Each part sums into weights of its own.

    Strips are full here. One that slides back over the one before counts the outputs to leave out.
    """
    lanes = s.reducer.lanes
    with k.loop(tasks.first, tasks.end) as task:
        part, vector_block = a.grid.coordinates(task)
        first, end = (a.w.moved(part, vector).data for vector in a.vector_blocks.span(vector_block))
        with k.loop(0, a.vector_blocks.length(vector_block) * a.w.strides[1], lanes) as at:
            (first + at).store(k.convert(0, Type(end.storage, lanes)))

    def compute(strip: _Strip, dy: Fused, repeated: Value, _: Value) -> None:
        held = [s.reducer.start(k, lanes) for _ in range(s.outputs)]
        for output, variable in enumerate(held):
            with k.when(output >= repeated if output < s.outputs - 1 else True):
                variable.value = dy.load(k, lanes, strip.channels)
            dy = dy.moved(1)

        def chunk(w: Pointer | None, size: int, columns: Iterator[_Column]) -> None:
            assert w
            totals: list[Variable] = [k.variable((w + tap * lanes).load(lanes)) for tap in range(size)]
            for value, meetings in columns:
                for output, tap in meetings:
                    totals[tap].add_product(value, held[output].value)
            for tap, total in enumerate(totals):
                (w + tap * lanes).store(total.value)

        strip.for_each_chunk(chunk)

    _walk(k, tasks, s, a, compute, reads_y=True)


_Compute = Callable[["_Strip", Fused, Value, Value], None]
_Column = tuple[Value, list[tuple[int, int]]]  # A column's value, and each (output, tap) that it meets.


def _walk(
    k: Builder, tasks: Tasks, s: StripSchedule, a: StripArguments, compute: _Compute, reads_y: bool
) -> None:
    """Calls `compute(strip, y at the strip, its count, whether it is its block's first)` for each strip."""
    source, target, lanes = a.x.with_scalars_loaded(), a.y.with_scalars_loaded(), s.reducer.lanes
    with k.loop(tasks.first, tasks.end) as task:
        part, vector_block = a.grid.coordinates(task)
        first_vector, end_vector = a.vector_blocks.span(vector_block)

        def each_vector(body: Callable[[Value, int], None]) -> None:
            with k.loop(first_vector, at_most(end_vector, a.vectors - bool(s.tail))) as vector:
                body(vector, s.channels)
            if s.tail:
                with k.when(end_vector == a.vectors):
                    body(end_vector - 1, s.tail)

        with k.loop(*a.parts.span(part)) as unit:
            image, block = unravel(unit, (0, a.block_count))
            *bounds, x_first, x_end, y_first, y_end = table_row(a.blocks, block, 8)
            x, y, w = source.at(image), target.for_part(block).at(image), a.w.at(part)

            def turned(vector: Value, channels: int) -> None:
                x_copy = tasks.scratch.viewed_as(s.reducer.element)
                y_copy, y_planes = x_copy + (x_end - x_first) * s.turned_width, y.moved(vector * s.channels)
                turn_in(
                    k,
                    x.moved(s.first_input(vector)),
                    s.inputs(channels),
                    x_first,
                    x_end,
                    x_copy,
                    s.turned_width,
                    lanes,
                )
                if reads_y:
                    turn_in(k, y_planes, channels, y_first, y_end, y_copy, lanes, lanes)
                x_view = _view(x_copy, x_first, s.turned_width, [axis.input_pitch for axis in a.others])
                y_view = _view(y_copy, y_first, lanes, [axis.output_pitch for axis in a.others])
                views = Fused.reading(x_view), Fused.reading(y_view) if reads_y else Fused.writing(y_view)
                with _strips_of(k, a, bounds, *views) as (place, *rest):
                    compute(_Strip(k, s, a, *place, w.at(vector).data, s.channels), *rest)
                if not reads_y:
                    turn_out(k, y_copy, y_planes, channels, y_first, y_end, lanes)

            if s.is_turned:
                each_vector(turned)
                return
            with _strips_of(k, a, bounds, x, y) as ((x_here, *place), y_here, *rest):

                def in_place(vector: Value, channels: int) -> None:
                    inputs = x_here.moved(*[0] * len(a.others), 0, s.first_input(vector))
                    strip = _Strip(k, s, a, inputs, *place, w.at(vector).data, channels)
                    compute(strip, y_here.moved(0, vector * s.channels), *rest)

                each_vector(in_place)


def _view(copy: Pointer, first: Value, width: int, pitches: Sequence[Int]) -> Tensor:
    """A turned copy of a plane's cells from `first` on, as a channels-last image."""
    return Tensor(copy + -first * width, (*(pitch * width for pitch in pitches), width, 1))


@contextmanager
def _strips_of(k: Builder, a: StripArguments, bounds: Sequence[Value], x: Fused, y: Fused) -> Iterator[Any]:
    """Loops over a block. Yields (x at the strip, taps, columns inside), and the rest of `compute`'s arguments."""
    first_line, end_line, first_strip, end_strip = bounds
    with k.loop(first_line, end_line) as line:
        positions = unravel(line, [axis.outputs for axis in a.others])
        taps = [table_row(axis.taps, position, 3) for axis, position in zip(a.others, positions)]
        with k.loop(first_strip, end_strip) as strip:
            output, count, cell, *inside = table_row(a.strips, strip, 5)
            place = x.moved(*(row[0] for row in taps), cell), taps, inside
            is_first = (line == first_line) & (strip == first_strip)
            yield place, y.at(*positions).moved(output).every(a.spacing), count, is_first


@dataclass
class _Strip:
    k: Builder
    s: StripSchedule
    a: StripArguments
    x: Fused
    taps: Sequence[Sequence[Value]]
    inside: Sequence[Value]
    w: Pointer | None
    channels: int

    def for_each_chunk(self, body: Callable[[Pointer | None, int, Iterator[_Column]], None]) -> None:
        """Calls `body(weights, taps, columns)` for each chunk of each row of the window and input of a group."""
        k, s, lanes = self.k, self.s, self.s.reducer.lanes

        def window_row(x: Fused, row: Int, member: int) -> None:
            def chunk(start: Int, size: int) -> None:
                w = self.w and self.w + row * (s.size * lanes) + start * lanes
                body(w, size, self._columns(x, start, size, member))

            whole = s.size // s.chunk * s.chunk
            if whole == s.chunk:
                chunk(0, s.chunk)
            else:
                with k.loop(0, whole, s.chunk) as start:
                    chunk(start, s.chunk)
            if s.size > whole:
                chunk(whole, s.size - whole)

        with self._other_taps(self.x, 0, 0) as (x, tap):
            if (
                self.channels <= s.group_outputs and s.group_inputs > 1
            ):  # One group: an input fills all lanes.
                with k.loop(s.group_inputs) as member:
                    window_row(x.moved(0, member), member + tap * s.group_inputs, 0)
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
            with self._other_taps(x.every(other.cell_step).at(step), number, axis + 1) as innermost:
                yield innermost

    def _columns(self, x: Fused, start: Int, size: int, member: int) -> Iterator[_Column]:
        """What is done with a column is traced inside the branch that skips it on padding."""
        k, s = self.k, self.s
        count = (s.outputs - 1) * s.stride + size
        low, high = (at_most(at_least(edge - start, 0), count) for edge in self.inside)
        present = (k.convert(1) << high) - (k.convert(1) << low)
        x = x.every(self.a.dilation).moved(start // s.spread)
        for column in range(s.phase, count, s.spread):
            taps = ((output, column - output * s.stride) for output in range(s.outputs))
            if meetings := [(output, tap) for output, tap in taps if 0 <= tap < size]:
                with k.when(present & (1 << column) != 0):
                    yield self._value(x, member), meetings
            x = x.moved(1)

    def _value(self, x: Fused, member: int) -> Value:
        """A vector in which each output channel finds that input channel of its own group."""
        s, lanes, inputs = self.s, self.s.reducer.lanes, self.s.inputs(self.channels)
        if inputs == s.group_inputs:
            return x.load(self.k)
        vector = x.load(self.k, max(lanes, inputs), inputs)
        wanted = [
            min(lane // s.group_outputs * s.group_inputs, inputs - s.group_inputs) for lane in range(lanes)
        ]
        return (
            vector if s.group_inputs == s.group_outputs == 1 else vector.shuffle([i + member for i in wanted])
        )
