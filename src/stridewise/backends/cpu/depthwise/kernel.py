"""Depthwise and narrow-group convolution, with vectors along the channels.

A register *tile* is a few outputs along the last spatial axis, for one vector of channels. Neighbouring
outputs read the same input *columns*: 8 outputs of 3 taps read only 10. So each column is loaded once, and
added to every output whose window holds it. Columns on padding are skipped by a branch, which is why one
kernel serves every width and border. An output *row* is all the tiles at one position of the other spatial
axes, and a *block* is a *strip* of rows, or a *piece* of one row.

- With dilation, a tile takes outputs that lie a dilation apart, in one *phase*: those share columns again.
- A transposed convolution has *input dilation*: only every nth column exists, and no zeros are inserted.
- The weight gradient swaps the roles: the tile holds dy, and each product adds to a weight.
- Channels-first arrays are *packed*: one vector's channels of a block are transposed into scratch and back,
  which stays in cache and wastes no lane on any width. A wide window is worth such a copy in either layout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from ....ir.dots import Dot
from ....ir.layout import round_up
from ....lang.builder import Builder, Int, Value
from ....lang.memory import Pointer
from ....lang.narrow import multiply_add
from ....lang.program import Type
from ....lang.vectors import at_least, at_most
from ...shared.access import Fused, Tensor, is_fixed
from ...shared.reducer import Reducer
from ...shared.summation import BlockedSums
from ..launch import Tasks
from ..loops import Grid, Partition, Prefetcher, Span, stepping, unravel
from .cuts import Blocks, DepthwiseAxis, Taps, steps_over
from .packing import PackedBlock


class DepthwiseSchedule(NamedTuple):
    reducer: Reducer
    outputs: int  # In a full tile.
    stride: int  # In columns.
    size: int  # Taps along the tile.
    chunk: int  # Taps whose weights are in registers at once.
    input_dilation: int
    group_inputs: int
    group_outputs: int
    channels: int  # Output channels in a vector: whole groups, or part of one.
    tail: int  # Output channels in a last vector that has fewer.
    is_packed: bool
    is_long: bool = False  # Whether an output's sum needs blocked summation.
    dot: Dot | None = None  # If x and w hold words, which then count as the input channels.

    def inputs(self, channels: int) -> int:
        """The input channels of a vector with that many outputs."""
        return max(1, channels // self.group_outputs) * self.group_inputs

    def first_input(self, vector: Value) -> Value:
        return vector * self.channels // self.group_outputs * self.group_inputs

    def lanes_of(self, channels: int, member: int) -> list[int]:
        """The input channel for each output lane. In groups of 3, member 1 gives 1 1 1 4 4 4 and so on."""
        last = self.inputs(channels) - self.group_inputs
        groups = (lane // self.group_outputs for lane in range(self.reducer.lanes))
        return [min(group * self.group_inputs, last) + member for group in groups]

    @property
    def deinterleaves_groups(self) -> bool:
        """Whether packing also sorts the channels by their place in the group.

        With groups of 3, channels a0 a1 a2 b0 b1 b2 become the vectors a0 a0 a0 b0 b0 b0, a1 a1 a1 b1 b1 b1
        and a2 a2 a2 b2 b2 b2, so the inner loop needs no shuffle. That pays where the shuffle would cross
        vectors, or their 128-bit halves in an irregular way.
        """
        is_awkward = self.group_inputs > self.group_outputs or self.group_outputs.bit_count() > 1
        return is_awkward and self.channels > self.group_outputs and self.group_inputs > 1

    def packed_lanes(self, channels: int) -> list[int]:
        """Which of a vector's input channels each lane of a packed pixel holds."""
        if self.deinterleaves_groups:
            return [lane for member in range(self.group_inputs) for lane in self.lanes_of(channels, member)]
        inputs, lanes = self.inputs(self.channels), self.reducer.lanes
        width = inputs if lanes % inputs == 0 else round_up(inputs, lanes)
        return [min(lane, self.inputs(channels) - 1) for lane in range(width)]

    @property
    def packed_width(self) -> int:
        return len(self.packed_lanes(self.channels))


class DepthwiseArguments(NamedTuple):
    x: Fused  # Axes (image, *spatial, channel), or when packed (image, channel, pixel of the plane).
    y: Fused  # Likewise. For the weight gradient it loads dy.
    w: Tensor  # (split, vector), to weights packed as (*other taps, input of a group, tap, lane).
    grid: Grid  # (split, block of vectors)
    splits: Partition  # Of (image, block). Only the weight gradient puts several in one split.
    vector_blocks: Partition
    blocks: Blocks
    axes: tuple[DepthwiseAxis, ...]
    spacing: Int  # Between the outputs of a tile.
    first_column: Int  # Of a tile, the first that exists.
    first_input: Int  # At that column of a row's first tile. It may lie in the padding.
    vectors: Int
    prefetchers: tuple[Prefetcher, ...]  # Of x, and of y's results and its operands that vary in a tile.


def depthwise(k: Builder, tasks: Tasks, s: DepthwiseSchedule, a: DepthwiseArguments) -> None:
    _walk(k, tasks, s, a, _convolve, reads_y=False)


def convolve_strips(
    k: Builder, s: DepthwiseSchedule, a: DepthwiseArguments, image: Value, strips: Span, vectors: Span
) -> None:
    """Without packing. `a.x` is that image alone."""
    y = a.y.with_scalars_loaded()
    together = 1 if y.sums else strips[1] - strips[0]  # Only partial sums need the strips apart.
    with k.loop(a.blocks.pieces.parts) as piece:
        columns, top = a.blocks.pieces.span(piece), k.variable(a.blocks.strips.start(strips[0]))
        with k.loop(*strips, together) as strip:
            part = y.for_split(strip * a.blocks.pieces.parts + piece).at(image)
            rows = top.value, a.blocks.strips.start(strip + together)
            _Block(k, s, a, a.x, part, a.w.at(0), rows, columns, vectors).run_in_place(_convolve)
            top.value = rows[1]


def _convolve(tile: _Tile, y: Fused, count: Value, is_first: Value) -> None:
    """`count` is the tile's outputs."""
    k, s = tile.k, tile.s
    totals = [s.reducer.start(k, s.reducer.lanes) for _ in range(s.outputs)]
    sums = BlockedSums(k, totals, s.is_long)

    def chunk(w: Pointer, size: int, columns: Iterator[_Column]) -> None:
        weights = [(w + tap * s.reducer.lanes).load(s.reducer.lanes) for tap in range(size)]
        for value, uses in columns:
            for output, tap in uses:
                multiply_add(totals[output], value, weights[tap], s.dot)
        sums.count(size)

    tile.for_each_chunk(chunk)
    sums.finish()
    y.store_tile(k, [[total.value] for total in totals], count, tile.channels, is_first)


def depthwise_weight_gradient(k: Builder, tasks: Tasks, s: DepthwiseSchedule, a: DepthwiseArguments) -> None:
    """Each split sums into weights of its own.

    Tiles are full here, so the last of a row overlaps the one before. Its count is the outputs to leave out.
    """
    lanes = s.reducer.lanes
    with k.loop(tasks.first, tasks.end) as task:
        split, vector_block = a.grid.coordinates(task)
        first, end = (a.w.moved(split, vector).data for vector in a.vector_blocks.span(vector_block))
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
_Column = tuple[Value, list[tuple[int, int]]]  # A column's value, and each (output, tap) that reads it.


def _walk(
    k: Builder, tasks: Tasks, s: DepthwiseSchedule, a: DepthwiseArguments, compute: _Compute, reads_y: bool
) -> None:
    """Calls `compute(tile, y at the tile, its count, whether it is its block's first)` for each tile."""
    source, target = a.x, a.y if reads_y else a.y.with_scalars_loaded()
    with k.loop(tasks.first, tasks.end) as task:
        split, vector_block = a.grid.coordinates(task)
        with k.loop(*a.splits.span(split)) as unit:
            image, number = unravel(unit, (0, a.blocks.number))
            strip, piece = unravel(number, (0, a.blocks.pieces.parts))
            arrays = source.at(image), target.for_split(number).at(image), a.w.at(split)
            spans = a.blocks.strips.span(strip), a.blocks.pieces.span(piece)
            block = _Block(k, s, a, *arrays, *spans, a.vector_blocks.span(vector_block), reads_y)
            if s.is_packed:
                block.each_vector(functools.partial(block.run_packed, compute, tasks.scratch, block.pixels()))
            else:
                block.run_in_place(compute)


class _TilePosition(NamedTuple):
    """Where a tile lies. All the vectors of channels share it."""

    x: Fused
    y: Fused
    taps: list[Taps]
    inside: list[Value]
    outputs: Value
    starts_row: Value
    starts_block: Value


class _Block(NamedTuple):
    k: Builder
    s: DepthwiseSchedule
    a: DepthwiseArguments
    x: Fused
    y: Fused
    w: Tensor
    strip: Span
    piece: Span
    vectors: Span
    reads_y: bool = False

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
        fetched = [k.variable(self.x.operands[0].data.address) for _ in a.prefetchers]
        with self._tile_positions(self.x, self.y) as where:
            arrays = where.x.operands[0], *where.y.results, *where.y.along_rows
            with k.when(where.starts_row):
                for position, array, prefetcher in zip(fetched, arrays, a.prefetchers):
                    position.value = (array.data + prefetcher.lead).address

            def run(vector: Value, channels: int) -> None:
                with k.when(a.prefetchers[0].bytes_each > 0 if fetched else False):  # All or none are idle.
                    for position, prefetcher in zip(fetched, a.prefetchers):
                        prefetcher.advance(position)
                x = where.x.moved(*[0] * len(a.axes), s.first_input(vector))
                tile = _Tile(k, s, a, x, where.taps, where.inside, self.w.at(vector).data, channels)
                compute(tile, where.y.moved(0, vector * s.channels), where.outputs, where.starts_block)

            self.each_vector(run)

    def pixels(self) -> tuple[Span, Span]:
        """Those of x and those of y that are packed. Each span is at least a vector's worth."""
        (first, *inner), lanes = self.a.axes, self.s.reducer.lanes
        top, bottom = self.strip if inner else self.piece
        x_each, y_each = math.prod(axis.length for axis in inner), math.prod(axis.outputs for axis in inner)
        low, high = (edge * x_each for edge in first.inputs_under(top, bottom))
        low = at_most(low, first.length * x_each - lanes)
        return (low, at_least(high, low + lanes)), (top * y_each, bottom * y_each)

    def run_packed(
        self, compute: _Compute, scratch: Pointer, pixels: tuple[Span, Span], vector: Value, channels: int
    ) -> None:
        k, s, a, lanes = self.k, self.s, self.a, self.s.reducer.lanes
        (x_first, x_end), y_pixels = pixels
        x_copy = PackedBlock(scratch.viewed_as(s.reducer.element), x_first, x_end, s.packed_width, lanes)
        y_copy = PackedBlock(x_copy.data + (x_end - x_first) * s.packed_width, *y_pixels, lanes, lanes)
        planes = self.y.moved(vector * s.channels)
        x_copy.pack(k, self.x.moved(s.first_input(vector)), s.packed_lanes(channels))
        if self.reads_y:
            y_copy.pack(k, planes, [min(lane, channels - 1) for lane in range(lanes)])
        x = x_copy.image([axis.length for axis in a.axes])
        y = y_copy.image([axis.outputs for axis in a.axes])
        arrays = Fused.reading(x), Fused.reading(y) if self.reads_y else Fused.writing(y)
        with self._tile_positions(*arrays) as where:
            tile = _Tile(k, s, a, where.x, where.taps, where.inside, self.w.at(vector).data, s.channels)
            compute(tile, where.y, where.outputs, where.starts_block)
        if not self.reads_y:
            y_copy.unpack(k, planes, channels)

    @contextmanager
    def _tile_positions(self, x: Fused, y: Fused) -> Iterator[_TilePosition]:
        k, s, a, (*others, last), (left, right) = self.k, self.s, self.a, self.a.axes, self.piece
        rows_each = math.prod(axis.outputs for axis in others[1:]) if s.is_packed else 1
        first_row, end_row = (edge * rows_each for edge in self.strip)
        width = right - left
        phases = Partition(width // a.spacing, width % a.spacing)
        edges = [Partition(n // last.dilation, n % last.dilation) for n in last.distances(left)]
        with k.loop(first_row, end_row) as row:
            positions = unravel(row, [axis.outputs for axis in others])
            taps = [axis.taps(position) for axis, position in zip(others, positions)]
            x, y = x.moved(*(first_input for first_input, _, _ in taps)), y.at(*positions)
            one_phase = nullcontext(k.convert(0))
            with one_phase if is_fixed(a.spacing, 1) else k.loop(at_most(width, a.spacing)) as phase:
                if s.stride == 1:  # The phases start within one column, which spares each the divisions.
                    inside = [edge.length(phase * last.stride) for edge in edges]
                else:
                    inside = [steps_over(n, last.dilation) for n in last.distances(left + phase)]
                with k.loop(0, phases.length(phase), s.outputs) as done:
                    first, count, columns = self._tile(done, phases.length(phase), inside)
                    output = left + phase + first * a.spacing
                    pixel = output * last.stride // s.input_dilation + a.first_input
                    arrays = x.moved(*[0] * len(others), pixel), y.moved(output).every(a.spacing)
                    starts_row = done + phase == 0
                    starts_block = starts_row & (row == first_row)
                    yield _TilePosition(*arrays, taps, columns, count, starts_row, starts_block)

    def _tile(self, done: Value, outputs: Value, inside: list[Value]) -> tuple[Value, Value, list[Value]]:
        """After `done` of a phase's `outputs`: the next tile's first, its count, and its columns inside x."""
        s, own = self.s, at_most(outputs - done, self.s.outputs)
        repeated = s.outputs - own if self.reads_y else self.k.convert(0)
        needed = (own - 1) * s.stride + s.size
        edges = [at_most(at_least(edge - done * s.stride, 0), needed) for edge in inside]
        return done - repeated, repeated if self.reads_y else own, [e + repeated * s.stride for e in edges]


def _neighbours(x: Fused) -> Iterator[Fused]:
    """x at each place along its first axis. Three share a register, as x86 can scale an index by 1 or 2."""
    while True:
        yield from map(x.moved, range(3))
        x = x.moved(3)


class _Tile(NamedTuple):
    k: Builder
    s: DepthwiseSchedule
    a: DepthwiseArguments
    x: Fused
    taps: Sequence[Taps]
    inside: Sequence[Value]
    w: Pointer
    channels: int

    def for_each_chunk(self, body: Callable[[Pointer, int, Iterator[_Column]], None]) -> None:
        """Calls `body(weights, taps, columns)` for each chunk, window row and input of a group."""
        k, s, lanes = self.k, self.s, self.s.reducer.lanes

        def window_row(x: Fused, w: Pointer, member: int) -> None:
            def chunk(start: Int, size: int) -> None:
                body(w + start * lanes, size, self._columns(x, start, size, member))

            whole = s.size // s.chunk * s.chunk
            if whole == s.chunk:
                chunk(0, s.chunk)
            else:
                with k.loop(0, whole, s.chunk) as start:
                    chunk(start, s.chunk)
            if s.size > whole:
                chunk(whole, s.size - whole)

        is_deinterleaved = s.is_packed and s.deinterleaves_groups
        needs_no_shuffle = is_deinterleaved or (self.channels <= s.group_outputs and s.group_inputs > 1)
        with self._other_taps(self.x, self.w, 0) as (x, w):
            if needs_no_shuffle:
                with k.loop(s.group_inputs) as member:
                    own = x.moved(0, member * (lanes if is_deinterleaved else 1))
                    window_row(own, w + member * (s.size * lanes), 0)
            else:
                for fixed in range(s.group_inputs):
                    window_row(x, w + fixed * s.size * lanes, fixed)

    @contextmanager
    def _other_taps(self, x: Fused, w: Pointer, axis: int) -> Iterator[tuple[Fused, Pointer]]:
        if axis == len(self.taps):
            yield x, w
            return
        s, (other, *inner, _), (_, first, count) = self.s, self.a.axes[axis:], self.taps[axis]
        tap_step, input_step = other.tap_steps
        each = math.prod([a.size for a in inner], start=s.group_inputs * s.size * s.reducer.lanes)
        weights = Tensor(w, (each,)).moved(first).every(tap_step)
        with (
            stepping(self.k, count, weights, *x.every(input_step).operands) as (own, *operands),
            self._other_taps(x._replace(operands=tuple(operands)), own.data, axis + 1) as innermost,
        ):
            yield innermost

    def _columns(self, x: Fused, start: Int, size: int, member: int) -> Iterator[_Column]:
        """Yields each column inside a branch that skips padding, so the caller's code lands there too."""
        k, s, a = self.k, self.s, self.a
        count = (s.outputs - 1) * s.stride + size
        low, high = (at_most(at_least(edge - start, 0), count) for edge in self.inside)
        present = (k.convert(1) << high) - (k.convert(1) << low)
        x = x.every(a.axes[-1].dilation).moved(start // s.input_dilation)
        for first in [a.first_column] if isinstance(a.first_column, int) else range(s.input_dilation):
            with k.when(a.first_column == first):
                for column, here in zip(range(first, count, s.input_dilation), _neighbours(x)):
                    taps = ((output, column - output * s.stride) for output in range(s.outputs))
                    if uses := [(output, tap) for output, tap in taps if 0 <= tap < size]:
                        with k.when(present & (1 << column) != 0):
                            yield self._value(here, member), uses

    def _value(self, x: Fused, member: int) -> Value:
        """A vector in which each output channel finds that input channel of its own group."""
        s, lanes, inputs = self.s, self.s.reducer.lanes, self.s.inputs(self.channels)
        if s.is_packed and s.deinterleaves_groups:
            return x.load(self.k, lanes)
        if inputs == s.group_inputs:
            return x.load(self.k)
        vector = x.load(self.k, max(lanes, inputs), inputs)
        is_depthwise = s.group_inputs == s.group_outputs == 1
        return vector if is_depthwise else vector.shuffle(s.lanes_of(self.channels, member))
