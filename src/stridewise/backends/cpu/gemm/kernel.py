"""y[row, column] = sum over depth of x[row, depth] * w[depth, column].

This is GEMM, and convolution with pixels as rows and output channels as columns. The weights are packed in
*panels* of a few vectors' width. The *microkernel*, `_Panel.microkernel`, sums one register *tile*: a few
rows of one panel. For each step of depth (K) it loads the panel's vectors, and multiplies them by one
broadcast value of each row. A task is a block of tiles by a block of panels.

Rows are cut into tiles of full height and of one row less, so that 49 rows waste no work on a 50th.
The uses differ only in how they address a row's values.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

from ....ir.dots import Dot
from ....ir.layout import round_up
from ....ir.memory import CACHE_LINE
from ....lang.builder import Builder, Int, Value, Variable, select
from ....lang.matrices import SIDE
from ....lang.memory import Pointer
from ....lang.narrow import multiply_add
from ....lang.program import ANY_LANE, Type
from ....lang.vectors import at_most, front
from ....primitives.geometry import Window
from ...shared.access import Fused, Tensor, local_rows
from ...shared.summation import BlockedSums
from ..launch import Tasks
from ..loops import Grid, Partition, Prefetcher, Span, runs, unravel, vector_loop
from .matrix_tile import MatrixTile, matrix_tile

# "rows":     each row is contiguous.
# "packed":   likewise, once a block of rows has been packed into scratch, by im2col or through the prologue.
# "indirect": indirect convolution. A row is the channels at each tap of a window, or zeros on padding.
# "offsets":  a row is a window with few channels and no padding, read through a table of offsets.
Addressing = Literal["rows", "packed", "indirect", "offsets"]

# A long epilogue waits for so many tiles. On each alone, a quarter of its time goes to filling the pipeline.
_HELD_TILES = 8


class RegisterTile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def is_matrix(self) -> bool:
        """Whether it lies in matrix registers, and not in vectors."""
        return self.rows > SIDE


class GemmSchedule(NamedTuple):
    tile: RegisterTile
    addressing: Addressing
    has_full_panels: bool
    tails: tuple[int, ...]  # The widths that a last, narrower panel may have.
    unroll: int  # Steps of depth in one iteration of the inner loop. It divides the depth.
    is_long: bool  # Whether the sums need blocked summation.
    dot: Dot | None  # If x and w hold words.


class WindowAxis(NamedTuple):
    outputs: Int
    length: Int
    size: Int
    stride: Int
    dilation: Int
    before: Int

    @staticmethod
    def of(window: Window) -> WindowAxis:
        return WindowAxis(*(getattr(window, name) for name in WindowAxis._fields))


class GemmArguments(NamedTuple):
    x: Fused  # Axes (*outer, row, depth), or (*outer, *spatial, depth) with windows.
    w: Tensor  # (*outer, panel, packed weights)
    y: Fused  # (*outer, row, column)
    grid: Grid  # (*outer, block of tiles, block of panels)
    tiles: Partition
    tile_blocks: Partition
    panel_blocks: Partition
    depth: Int
    panels: Int
    windows: tuple[WindowAxis, ...]
    table: Any  # Zeros for "indirect", and the offsets for "offsets".
    tail: Int | None  # The columns of that last panel, where the schedule has rounded them up to vectors.
    prefetch_bytes: Int = 0  # Of the next panel, for every second step of depth.
    prefetchers: tuple[tuple[Tensor, Prefetcher], ...] = ()  # Axes (*outer, row). They fetch the next block.
    fetched_rows: Int = 0  # Where a block is not contiguous, each tile prefetches for its own epilogue.
    prefetch_lead: Int = 0  # Weights for each tile, where a panel's tasks share out fetching the next.
    streams_x: Int = 0  # Whether x is prefetched in the next panel's place, as the weights stay in cache.
    channels: Int = 0  # At each tap of a window in im2col.
    pitch: Int | None = None  # From one step of depth to the next in w, if it is not packed.


def gemm(k: Builder, tasks: Tasks, schedule: GemmSchedule, a: GemmArguments) -> None:
    source, epilogue = a.x, a.y.with_scalars_loaded()
    with k.loop(tasks.first, tasks.end) as task:
        *outer, tile_block, panel_block = a.grid.coordinates(task)
        first_tile, end_tile = a.tile_blocks.span(tile_block)
        w, y = a.w.at(*outer), epilogue.for_split(tile_block).at(*outer)
        x = source.at(*outer).operands[0]
        if schedule.addressing == "packed":
            top, bottom = a.tiles.start(first_tile), a.tiles.start(end_tile)
            x = Tensor(tasks.scratch.viewed_as(w.data.storage), (a.depth, 1)).moved(-top)
            # Panels are the fastest coordinate here, so the task before has often packed the same rows.
            with k.when((panel_block == 0) | ((task == tasks.first) & ~tasks.resumes)):
                _pack_rows(k, a, source.at(*outer), x, top, bottom, schedule.tile.lanes)

        row = a.tiles.start(first_tile)
        fetched = [k.variable((t.at(*outer, row).data + p.lead).address) for t, p in a.prefetchers]

        def prefetch(tile: Value, column: Value, columns: int) -> None:
            for position, (_, prefetcher) in zip(fetched, a.prefetchers):
                prefetcher.advance(position)
            prefetch_rows(k, y.moved(a.tiles.start(tile), column), a.fetched_rows, columns)

        panels = a.panel_blocks.span(panel_block)
        multiply_block(k, schedule, a, (x, w, y), (first_tile, end_tile), panels, prefetch, fetched[0])


class Pixels(NamedTuple):
    """A range of the places in a box, counted row-major."""

    first: Int
    end: Int
    extents: tuple[Int, ...]
    steps: tuple[Int, ...]  # In x.


def split_k_gemm(
    k: Builder, tasks: Tasks, schedule: GemmSchedule, arguments: tuple[Pixels, GemmArguments]
) -> None:
    """The depth runs over pixels. Each split takes `depth` of them, or the rest, and lists their offsets."""
    pixels, a = arguments
    table, listed = tasks.scratch.viewed_as("int64"), k.variable(-1)
    with k.loop(tasks.first, tasks.end) as task:
        first = pixels.first + a.grid.coordinates(task)[0] * a.depth
        end = at_most(first + a.depth, pixels.end)
        with k.when(first != listed.value):
            listed.value, entry = first, k.variable(0)
            with runs(k, first, end, pixels.extents) as (index, low, high), k.loop(low, high) as last:
                (table + entry.value).store(
                    k.convert(sum(i * n for i, n in zip([*index, last], pixels.steps)))
                )
                entry.value += 1
        gemm(
            k, tasks._replace(first=task, end=task + 1), schedule, a._replace(depth=end - first, table=table)
        )


def multiply_block(
    k: Builder,
    schedule: GemmSchedule,
    a: GemmArguments,
    arrays: tuple[Tensor, Tensor, Fused],
    tiles: Span,
    panels: Span,
    prefetch: Callable[[Value, Value, int], None],
    next_x: Variable | None = None,
) -> None:
    """`arrays` are x, w and y less their outer axes. Each tile calls `prefetch(tile, column, columns)`."""
    (x, w, y), (first_panel, end_panel) = arrays, panels
    ahead = k.variable(next_x.value if next_x else w.data.address)

    def run_panel(unit: MatrixTile | None, number: Value, columns: int, last: Int | None = None) -> None:
        with k.when(k.convert(a.streams_x) == 0):
            ahead.value = (w.at(number + 1).data + tiles[0] * a.prefetch_lead).address
        panel = _Panel(k, schedule, a, w.at(number).data, columns, ahead)
        column, (height, _, lanes) = number * schedule.tile.columns, schedule.tile

        def multiply(tile: Value) -> list[list[Value]]:
            prefetch(tile, column, columns)
            return panel.microkernel(x, a.tiles.start(tile), a.tiles.length(tile))

        def multiply_into(copy: Tensor, tile: Value) -> None:
            if unit is None:
                copy.store_tile(multiply(tile))
                return
            prefetch(tile, column, columns)
            factors = x.moved(a.tiles.start(tile)), Tensor(panel.weights, (schedule.tile.columns, 1))
            fetch = functools.partial(prefetch_line, ahead, a.prefetch_bytes)
            unit.for_columns(columns).multiply(*factors, a.tiles.length(tile), a.depth, copy, fetch)

        if unit is None and ((y.formula.is_light and not y.sums) or height == 1):
            with k.loop(*tiles) as tile:
                here = y.moved(a.tiles.start(tile), column)
                here.store_tile(k, multiply(tile), a.tiles.length(tile), columns, tile == tiles[0], last)
            return
        held = _HELD_TILES if unit is None else 1
        copy = local_rows(k, w.data.storage, held * height, round_up(columns, lanes))
        with k.loop(*tiles, held) as first:
            end = at_most(first + held, tiles[1])
            top, bottom = a.tiles.start(first), a.tiles.start(end)
            with k.loop(first, end) as tile:
                multiply_into(copy.moved(a.tiles.start(tile) - top), tile)
            here = y.moved(top, column)
            here.store_rows(k, copy, bottom - top, height, (columns, lanes, last), first == tiles[0])

    lanes, dot = schedule.tile.lanes, schedule.dot
    with matrix_tile(k, dot, a.tiles.each) if dot and schedule.tile.is_matrix else nullcontext() as unit:
        if schedule.has_full_panels:
            with k.loop(first_panel, at_most(end_panel, a.panels - bool(schedule.tails))) as number:
                run_panel(unit, number, schedule.tile.columns)
        for width in schedule.tails:
            last = None if a.tail is None else a.tail - (width - lanes)
            fits = k.convert(last - 1).within(lanes) if last is not None and schedule.tails[1:] else True
            with k.when(end_panel == a.panels), k.when(fits):
                run_panel(unit, end_panel - 1, width, last)


def prefetch_rows(k: Builder, y: Fused, rows: Int, columns: int) -> None:
    """Prefetches what an epilogue will write and read."""
    with k.loop(rows) as row:
        for number, tensor in enumerate((*y.results, *y.along_rows)):
            for column in range(0, columns, CACHE_LINE // tensor.data.itemsize):
                tensor.moved(row, column).data.prefetch(to_write=number < len(y.results))


def _pack_rows(
    k: Builder, a: GemmArguments, source: Fused, x: Tensor, top: Value, bottom: Value, lanes: int
) -> None:
    """Copies rows into `x`. With windows this is im2col."""

    def copy(target: Tensor, values: Fused | None, length: Int) -> None:
        def vector(at: Value, width: int, count: Value | None) -> None:
            zero = k.convert(0, Type(target.data.storage, width))
            target.moved(at).store(values.moved(at).load(k, width, count) if values else zero, count)

        vector_loop(k, k.convert(0), k.convert(length), lanes, vector)

    with k.loop(top, bottom) as row:
        if not a.windows:
            copy(x.at(row), source.at(row), a.depth)
            return
        origins = _window_origins(row, k.convert(1), 1, a.windows)
        with _taps(k, a.windows, source.operands[0].strides, origins) as (tap, offset, (is_inside,)):
            data = source.at(*origins[0]).operands[0].data + offset
            pixel = Tensor(data, source.operands[0].strides[-1:])
            with k.when(is_inside):
                copy(x.at(row).moved(tap * a.channels), Fused.reading(pixel), a.channels)
            with k.otherwise():
                copy(x.at(row).moved(tap * a.channels), None, a.channels)


class _Panel(NamedTuple):
    k: Builder
    schedule: GemmSchedule
    a: GemmArguments
    weights: Pointer
    columns: int
    ahead: Variable  # How far the next panel has been prefetched, a little by each tile of this one.

    def microkernel(self, x: Tensor, row: Value, rows: Value) -> list[list[Value]]:
        """Sums one tile in registers. In a short tile, the missing rows point at the last real one."""
        k, a, tile = self.k, self.a, self.schedule.tile
        # Half a vector takes half the time on cores that split the widest in two.
        left = range(self.columns, 0, -tile.lanes)
        widths = [tile.lanes // 2 if 2 * n <= tile.lanes >= 16 else tile.lanes for n in left]
        totals = [[k.variable(0, Type(self.weights.storage, n)) for n in widths] for _ in range(tile.rows)]
        sums = BlockedSums(k, [total for line in totals for total in line], self.schedule.is_long)

        def add(starts: Sequence[Pointer], w: Pointer) -> None:
            with k.when(rows == tile.rows if tile.rows > 1 else True):
                self._add_depth(sums, totals, starts, x.strides[-1], w)
            if tile.rows > 1:
                with k.otherwise():
                    self._add_depth(sums, totals[:-1], starts, x.strides[-1], w)

        if self.schedule.addressing in ("rows", "packed"):
            starts = [x.at(row).data]
            for i in range(1, tile.rows):
                starts.append(starts[-1] + select(i < rows, x.strides[0], 0))
            add(starts, self.weights)
        else:
            origins = _window_origins(row, rows, tile.rows, a.windows)
            corners = [x.at(*origin).data for origin in origins]
            if self.schedule.addressing == "offsets":
                add(corners, self.weights)
            else:
                with _taps(k, a.windows, x.strides, origins, skips=True) as (tap, offset, inside):
                    starts = [
                        select_pointer(ok, corner + offset, a.table) for ok, corner in zip(inside, corners)
                    ]
                    add(starts, self.weights + tap * (a.depth * tile.columns))
        sums.finish()
        lanes = [[lane if lane < n else ANY_LANE for lane in range(tile.lanes)] for n in widths]
        return [[total.value.shuffle(own) for total, own in zip(line, lanes)] for line in totals]

    def _add_depth(
        self,
        sums: BlockedSums,
        totals: Sequence[Sequence[Variable]],
        starts: Sequence[Pointer],
        stride: Int,
        w: Pointer,
    ) -> None:
        a, (tile, addressing, *_, unroll, _, dot) = self.a, self.schedule
        pitch = tile.columns if a.pitch is None else a.pitch
        with sums.loop(a.depth, unroll) as first:
            for step in range(unroll):
                if tile.rows > 1 and step % 2 == 0:
                    prefetch_line(self.ahead, a.prefetch_bytes)
                at = (a.table + first + step).load() if addressing == "offsets" else (first + step) * stride
                values = [start + at for start in starts]
                microkernel_step(totals, values, w + first * pitch + step * pitch, dot)


def prefetch_line(position: Variable, step: Int) -> None:
    """Prefetches the cache line at an address, and moves that on by so many bytes."""
    ahead = Pointer(position.value, "uint8")
    ahead.prefetch()
    position.value = (ahead + step).address


def microkernel_step(
    totals: Sequence[Sequence[Variable]], values: Sequence[Pointer], w: Pointer, dot: Dot | None = None
) -> None:
    """One step of depth, a rank-1 update: a value of each row times the panel's vectors."""
    lanes = totals[0][0].value.type.lanes
    weights = [(w + i * lanes).load(total.value.type.lanes) for i, total in enumerate(totals[0])]
    for line, place in zip(totals, values):
        value = place.load().splat(lanes)
        for total, weight in zip(line, weights):
            multiply_add(total, front(value, weight.type.lanes), weight, dot)


def _window_origins(row: Value, rows: Value, height: int, windows: Sequence[WindowAxis]) -> list[list[Value]]:
    """For each row of a tile, the input pixel under its window's first tap. It divides once, then counts."""
    pixel, origins = unravel(row, [axis.outputs for axis in windows]), []
    for i in range(height):
        origins.append([p * axis.stride - axis.before for p, axis in zip(pixel, windows)])
        carry = i + 1 < rows
        for number, axis in reversed(list(enumerate(windows))):
            moved = pixel[number] + carry.cast("int64")
            carry = moved == axis.outputs
            pixel[number] = select(carry, 0, moved) if number else moved
    return origins


@contextmanager
def _taps(
    k: Builder,
    windows: Sequence[WindowAxis],
    strides: Sequence[Int],
    origins: Sequence[Sequence[Value]],
    skips: bool = False,
) -> Iterator[tuple[Int, Int, list[Value]]]:
    """Loops over a window. Yields the tap's number, its offset, and for each origin whether it is inside.

    If it `skips`, it leaves out the taps that are padding for every origin, a whole row of them at once.
    """
    if not windows:
        yield 0, 0, [k.convert(True, Type("bool"))] * len(origins)
        return
    *outer, axis = windows
    with _taps(k, outer, strides, origins, skips) as (tap, offset, inside), k.loop(axis.size) as position:
        shift = position * axis.dilation
        indices = [origin[len(outer)] + shift for origin in origins]
        inside = [ok & index.within(axis.length) for ok, index in zip(inside, indices)]
        with k.when(functools.reduce(operator.or_, inside) if skips else True):
            yield position + axis.size * tap, shift * strides[len(outer)] + offset, inside


def select_pointer(condition: Value, chosen: Pointer, other: Pointer) -> Pointer:
    return Pointer(select(condition, chosen.address, other.address), chosen.storage)
