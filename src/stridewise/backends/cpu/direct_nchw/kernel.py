"""Direct convolution with vectors along the width: for NCHW arrays, and for any with only a few channels.

A task takes a *patch* of one output plane: a band of rows, and a range of their columns. It first *packs*
the input under that patch into scratch, with its padding written out and a strided row de-interleaved into
phases. Then every tap of every channel is one unit-stride load at an offset from a table. A *slot* is one
vector of the patch, and a register tile is a few slots by a few output channels. Arrays have 3 spatial axes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....ir.memory import CACHE_LINE
from ....lang.builder import Builder, Int, Value, Variable, select
from ....lang.memory import Pointer, local_array
from ....lang.program import Type
from ....lang.vectors import at_least, at_most, first_lanes
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.summation import BlockedSums
from ..gemm.kernel import WindowAxis
from ..launch import Tasks
from ..loops import Grid, Partition, unravel


class DirectNchwSchedule(NamedTuple):
    reducer: Reducer
    outputs: int  # Channels in a tile.
    width: int  # Slots in a tile. In the weight gradient, taps.
    is_packed: bool
    is_narrow: bool  # Whether rows are shorter than a vector.
    is_long: bool = False  # Whether the sums need blocked summation.


class DirectNchwArguments(NamedTuple):
    x: Tensor  # Axes (image, group, channel, depth, row, column)
    y: Fused  # Likewise. For the weight gradient it loads dy.
    w: Tensor  # (split, group, output, tap of a channel)
    grid: Grid  # (split, group, block of outputs)
    splits: Partition  # Of the patches. Only the weight gradient puts several in one split.
    patches: tuple[Int, ...]  # (image, depth, band, range of columns)
    bands: Partition
    ranges: Partition
    output_blocks: Partition  # In tiles.
    windows: tuple[WindowAxis, ...]
    column_step: Int  # Between the input elements of one phase.
    inputs: Int
    outputs: Int
    pass_outputs: Int  # Those that one pass over a patch writes, in whole tiles.
    offsets: Any
    taps: Int
    packed_rows: Int
    pitch: Int  # Of one phase of a packed row.


class _Patch(NamedTuple):
    x: Pointer  # Under the first output, to add the table's offsets to.
    row_step: Int
    y: Fused  # Axes (channel, row, column)
    w: Tensor  # (output, tap)
    rows: Value
    columns: Value
    outputs: tuple[Value, Value]


@contextmanager
def _patches(k: Builder, tasks: Tasks, s: DirectNchwSchedule, a: DirectNchwArguments) -> Iterator[_Patch]:
    target = a.y.with_scalars_loaded()
    with k.loop(tasks.first, tasks.end) as task:
        split, group, output_block = a.grid.coordinates(task)
        first, end = (tile * s.outputs for tile in a.output_blocks.span(output_block))
        with k.loop(*a.splits.span(split)) as patch:
            image, depth, band, columns = unravel(patch, a.patches)
            corner, rows = (depth, a.bands.start(band), a.ranges.start(columns)), a.bands.length(band)
            origin = [at * axis.stride - axis.before for at, axis in zip(corner, a.windows)]
            x = a.x.at(image, group)
            if s.is_packed:
                start = tasks.scratch.viewed_as(s.reducer.element)
                row_step = a.pitch * a.windows[2].stride * a.windows[1].stride
                _pack(k, s, a, x, origin, rows, start)
            else:
                start, row_step = x.moved(0, *origin).data, x.strides[2] * a.windows[1].stride
            y = target.at(image, group).moved(0, *corner).without_axis(1)
            w, width = a.w.at(split, group), a.ranges.length(columns)
            yield _Patch(start, row_step, y, w, rows, width, (first, at_most(end, a.outputs)))


def _pack(
    k: Builder,
    s: DirectNchwSchedule,
    a: DirectNchwArguments,
    x: Tensor,
    origin: list[Value],
    rows: Value,
    copy: Pointer,
) -> None:
    """The copy is (channel, depth tap, row, phase, column). Zeros may overrun into what follows."""
    (deep, down, across), (front, top, left), lanes = a.windows, origin, s.reducer.lanes
    fill = k.convert(0, Type(s.reducer.element, lanes))
    needed = (rows - 1) * down.stride + (down.size - 1) * down.dilation + 1
    with k.loop(a.inputs) as channel, k.loop(deep.size) as tap, k.loop(needed) as row:
        depth = front + tap * deep.dilation
        is_inside = depth.within(deep.length) & (top + row).within(down.length)
        with k.loop(across.stride) as phase:
            packed_row = (channel * deep.size + tap) * a.packed_rows + row
            line = copy + (packed_row * across.stride + phase) * a.pitch
            source = Tensor(x.moved(channel, depth, top + row, left + phase).data, (a.column_step,))
            steps = (_steps_to(edge - left - phase, across.stride) for edge in (0, across.length))
            low, high = (at_most(step, a.pitch) for step in steps)
            high = select(is_inside, high, low)
            with k.loop(0, low, lanes) as at:
                (line + at).store(fill)
            with k.when(high - low >= lanes), k.loop(low, high, lanes) as column:
                at = at_most(column, high - lanes)
                (line + at).store(source.moved(at).load(lanes).splat(lanes))
            with k.when(high - low < lanes), k.loop(low, high) as at:
                (line + at).store(source.moved(at).load())
            with k.loop(high, a.pitch, lanes) as at:
                (line + at).store(fill)


def _steps_to(distance: Value, stride: Int) -> Value:
    return (at_least(distance, 0) + stride - 1) // stride


def _spilled(k: Builder, s: DirectNchwSchedule, totals: list[list[Variable]]) -> Tensor:
    """A tile's accumulators on the stack, where a run-time loop can index them."""
    element, lanes = s.reducer.element, s.reducer.lanes
    tile = Tensor(local_array(k, element, s.outputs * s.width * lanes), (s.width * lanes, lanes, 1))
    for i, line in enumerate(totals):
        for j, total in enumerate(line):
            tile.moved(i, j).store(total.value)
    return tile


def direct_nchw(k: Builder, tasks: Tasks, s: DirectNchwSchedule, a: DirectNchwArguments) -> None:
    """The last slot of a row overlaps the one before, and slots past the patch repeat its last."""
    lanes = s.reducer.lanes
    with _patches(k, tasks, s, a) as patch, k.loop(*patch.outputs, a.pass_outputs) as first_output:
        end_output = at_most(first_output + a.pass_outputs, patch.outputs[1])
        last_column = at_least(patch.columns - lanes, 0)
        row, column = k.variable(0), k.variable(0)
        with k.repeat():
            k.leave_if(row.value == patch.rows)
            slots = []
            for _ in range(s.width):
                slots.append((at_most(row.value, patch.rows - 1), at_most(column.value, last_column)))
                is_last = column.value >= last_column
                row.value = at_most(row.value + is_last.cast("int64"), patch.rows)
                column.value = select(is_last, 0, column.value + lanes)
            starts = [patch.x + down * patch.row_step + across for down, across in slots]

            with k.loop(first_output, end_output, s.outputs) as first:
                count = at_most(end_output - first, s.outputs)
                totals = [[s.reducer.start(k, lanes) for _ in slots] for _ in range(s.outputs)]
                if s.outputs > 1:  # A tile writes to too many places for hardware to foresee.
                    _prefetch(s, patch.y.results[0].moved(first, *slots[-1]))
                filters = [patch.w.at(first + at_most(count - 1, i)).data for i in range(s.outputs)]
                sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)
                with sums.loop(a.taps) as tap:
                    offset = (a.offsets + tap).load()
                    vectors = [(start + offset).load(lanes) for start in starts]
                    for line, weights in zip(totals, filters):
                        weight = (weights + tap).load()
                        for total, vector in zip(line, vectors):
                            total.add_product(weight, vector)
                sums.finish()

                _store(k, s, patch, slots, totals, first, count)


def _prefetch(s: DirectNchwSchedule, y: Tensor) -> None:
    """In each of a tile's planes, as many cache lines as it writes, two lines further on."""
    line = CACHE_LINE // y.data.itemsize
    for output, column in itertools.product(range(s.outputs), range(0, s.width * s.reducer.lanes, line)):
        y.moved(output, 0, 2 * line + column).data.prefetch()


def _store(
    k: Builder,
    s: DirectNchwSchedule,
    patch: _Patch,
    slots: list[tuple[Value, Value]],
    totals: list[list[Variable]],
    first: Value,
    count: Value,
) -> None:
    """`count` outputs from `first` on. Only a light epilogue is worth compiling for each of them."""
    lanes = s.reducer.lanes

    def store(output: Int, values: list[Value]) -> None:
        for slot, value in zip(slots, values):
            place = patch.y.at(first + output).moved(*slot)
            place.store(k, lanes, patch.columns if s.is_narrow else None, value)

    if patch.y.formula.is_light and not s.is_narrow:
        for i, line in enumerate(totals):
            with k.when(count > i):
                store(i, [total.value for total in line])
    else:
        tile = _spilled(k, s, totals)
        with k.loop(count) as output:
            store(output, [tile.moved(output, j).load(lanes) for j in range(s.width)])


def direct_nchw_weight_gradient(
    k: Builder, tasks: Tasks, s: DirectNchwSchedule, a: DirectNchwArguments
) -> None:
    """A tile is a few outputs by a few taps, each a dot product. Each split has weights of its own."""
    lanes = s.reducer.lanes
    with k.loop(tasks.first, tasks.end) as task:
        split, group, output_block = a.grid.coordinates(task)
        first, end = (at_most(tile * s.outputs, a.outputs) for tile in a.output_blocks.span(output_block))
        with k.loop((end - first) * a.taps) as at:
            a.w.moved(split, group, first, at).store(k.convert(0, Type(s.reducer.element)))

    with (
        _patches(k, tasks, s, a) as patch,
        k.loop(*patch.outputs, s.outputs) as first,
        k.loop(0, a.taps, s.width) as tap,
    ):
        outputs, taps = at_most(patch.outputs[1] - first, s.outputs), at_most(a.taps - tap, s.width)
        planes = [patch.y.at(first + at_most(outputs - 1, i)) for i in range(s.outputs)]
        starts = [patch.x + (a.offsets + tap + at_most(taps - 1, j)).load() for j in range(s.width)]
        totals = [[s.reducer.start(k, lanes) for _ in starts] for _ in planes]
        sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)
        whole = patch.columns & -lanes
        with k.loop(patch.rows) as row:

            def add(column: Value, count: Value | None) -> None:
                def only_counted(vector: Value) -> Value:
                    return vector if count is None else select(first_lanes(count, lanes), vector, 0.0)

                dys = [only_counted(plane.moved(row, column).load(k, lanes, count)) for plane in planes]
                for j, start in enumerate(starts):
                    vector = only_counted((start + row * patch.row_step + column).load(lanes, count))
                    for line, dy in zip(totals, dys):
                        line[j].add_product(vector, dy)

            with k.loop(0, whole, lanes) as column:
                add(column, None)
            with k.when(whole < patch.columns):
                add(whole, patch.columns - whole)
            sums.count(whole // lanes + 1)
        sums.finish()

        tile = _spilled(k, s, totals)
        with k.loop(outputs) as output, k.loop(taps) as number:
            weight = patch.w.moved(first + output, tap + number)
            weight.store(weight.load() + s.reducer.halve(tile.moved(output, number).load(lanes), 1))
