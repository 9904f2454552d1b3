"""y[row, column] = sum over depth of x[row, depth] * w[depth, column].

This is the matrix product, and convolution with pixels as rows and output channels as columns. The weights
are packed in *panels* of a few vectors' width. A *tile* is some rows of one panel, summed in registers: for
each step of depth it loads the panel's vectors, and multiplies them by one broadcast value of each row.
A task is a block of tiles by a block of panels.

Only the way to a row's values differs from one use to the next, and no use unfolds its input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from ....ir.layout import ceil_div
from ....lang.builder import Builder, Variable
from ....lang.memory import Pointer
from ....lang.program import Type
from ....lang.values import Int, Value, at_most, select
from ..launch import Tasks
from .access import Fused, Tensor
from .loops import Grid, share, sweep, unravel

# "rows":    each row is a run of memory.
# "staged":  likewise, once the load expression has been computed into scratch for a block of rows.
# "windows": a row is a run of channels at each tap of a window, or of zeros where the tap is on padding.
# "offsets": a row is a window with few channels and no padding, read through a table of offsets.
Reading = Literal["rows", "staged", "windows", "offsets"]


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class ProductSchedule(NamedTuple):
    tile: Tile
    reading: Reading
    has_full_panels: bool
    tail: int  # Columns in a last, narrower panel.


class WindowAxis(NamedTuple):
    outputs: Int
    length: Int
    size: Int
    stride: Int
    dilation: Int
    before: Int


class ProductArguments(NamedTuple):
    x: Fused  # Axes (*outer, row, depth), or (*outer, *spatial, depth) with windows.
    w: Tensor  # (*outer, panel, packed weights)
    y: Fused  # (*outer, row, column)
    grid: Grid  # (*outer, block of tiles, block of panels)
    tiles: Int
    rows_each: Int
    longer_tiles: Int  # So many tiles, the first ones, have one row more.
    depth: Int
    panels: Int
    windows: tuple[WindowAxis, ...]
    table: Any  # Zeros for "windows", and the offsets for "offsets".

    def first_row(self, tile: Value) -> Value:
        return tile * self.rows_each + at_most(tile, self.longer_tiles)


def product(k: Builder, tasks: Tasks, schedule: ProductSchedule, a: ProductArguments) -> None:
    source, epilogue = a.x.with_scalars_loaded(), a.y.with_scalars_loaded()
    staged = k.variable(-1)
    with k.loop(tasks.first, tasks.end) as task:
        *outer, tile_block, panel_block = a.grid.coordinates(task)
        first_tile, end_tile = share(tile_block, a.grid.extents[-2], a.tiles)
        first_panel, end_panel = share(panel_block, a.grid.extents[-1], a.panels)
        w, y = a.w.at(*outer), epilogue.for_part(tile_block).at(*outer)
        x = source.at(*outer).operands[0]
        if schedule.reading == "staged":
            top, bottom = a.first_row(first_tile), a.first_row(end_tile)
            x = Tensor(tasks.scratch.viewed_as(w.data.storage), (a.depth, 1)).moved(-top)
            block = task - panel_block * a.grid.steps[-1]
            with k.when(block != staged.value):  # The tasks of one claim often share their rows.
                staged.value = block
                _stage(k, source.at(*outer), x, top, bottom, a.depth, schedule.tile.lanes)

        def panel(number: Value, columns: int) -> None:
            with k.loop(first_tile, end_tile) as tile:
                row = a.first_row(tile)
                rows = a.first_row(tile + 1) - row
                totals = _accumulate(k, schedule, a, x, w.at(number).data, row, rows, columns)
                y.moved(row, number * schedule.tile.columns).store_tile(
                    k, totals, rows, columns, tile == first_tile
                )

        if schedule.has_full_panels:
            with k.loop(first_panel, at_most(end_panel, a.panels - bool(schedule.tail))) as number:
                panel(number, schedule.tile.columns)
        if schedule.tail:
            with k.when(end_panel == a.panels):
                panel(end_panel - 1, schedule.tail)


def _stage(k: Builder, source: Fused, x: Tensor, top: Value, bottom: Value, depth: Int, lanes: int) -> None:
    with k.loop(top, bottom) as row:

        def copy(at: Value, width: int, count: Value | None) -> None:
            x.moved(row, at).store(source.moved(row, at).load(k, width, count), count)

        sweep(k, k.convert(0), k.convert(depth), lanes, copy)


def _accumulate(
    k: Builder,
    schedule: ProductSchedule,
    a: ProductArguments,
    x: Tensor,
    panel: Pointer,
    row: Value,
    rows: Value,
    columns: int,
) -> list[list[Value]]:
    """One tile. Rows that it lacks read the last one that it has."""
    tile = schedule.tile
    vectors = ceil_div(columns, tile.lanes)
    totals = [
        [k.variable(0.0, Type(panel.storage, tile.lanes)) for _ in range(vectors)] for _ in range(tile.rows)
    ]

    def run(starts: Sequence[Pointer], w: Pointer) -> None:
        offset = (
            (lambda step: (a.table + step).load())
            if schedule.reading == "offsets"
            else (lambda step: step * x.strides[-1])
        )
        with k.when(rows == tile.rows):
            _multiply(k, totals, starts, w, a.depth, tile, offset)
        if tile.rows > 1:
            with k.otherwise():
                _multiply(k, totals[:-1], starts, w, a.depth, tile, offset)

    if schedule.reading in ("rows", "staged"):
        run([x.at(row + at_most(rows - 1, i)).data for i in range(tile.rows)], panel)
    else:
        origins = _window_origins(row, rows, tile.rows, a.windows)
        corners = [x.at(*origin).data for origin in origins]
        if schedule.reading == "offsets":
            run(corners, panel)
        else:
            with _taps(k, a.windows, x.strides, origins) as (tap, offset, inside):
                starts = [_choose(ok, corner + offset, a.table) for ok, corner in zip(inside, corners)]
                run(starts, panel + tap * (a.depth * tile.columns))
    return [[total.value for total in line] for line in totals]


def _multiply(
    k: Builder,
    totals: Sequence[Sequence[Variable]],
    starts: Sequence[Pointer],
    w: Pointer,
    depth: Int,
    tile: Tile,
    offset: Callable[[Value], Value],
) -> None:
    with k.loop(depth) as step:
        at, weights_at = offset(step), w + step * tile.columns
        weights = [(weights_at + vector * tile.lanes).load(tile.lanes) for vector in range(len(totals[0]))]
        for line, start in zip(totals, starts):
            value = (start + at).load()
            for total, weight in zip(line, weights):
                total.add_product(value, weight)


def _window_origins(row: Value, rows: Value, height: int, windows: Sequence[WindowAxis]) -> list[list[Value]]:
    """For each row of a tile, the input cell under its window's first tap. It divides once, and then counts."""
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
    k: Builder, windows: Sequence[WindowAxis], strides: Sequence[Int], origins: Sequence[Sequence[Value]]
) -> Iterator[tuple[Int, Int, list[Value]]]:
    """Loops over a window. Yields the tap's number, its offset, and whether it is inside x for each origin."""
    if not windows:
        yield 0, 0, [k.convert(True, Type("bool"))] * len(origins)
        return
    *outer, axis = windows
    with _taps(k, outer, strides, origins) as (tap, offset, inside), k.loop(axis.size) as position:
        shift = position * axis.dilation
        inside = [
            ok & (origin[len(outer)] + shift).within(axis.length) for ok, origin in zip(inside, origins)
        ]
        yield position + axis.size * tap, shift * strides[len(outer)] + offset, inside


def _choose(condition: Value, chosen: Pointer, other: Pointer) -> Pointer:
    return Pointer(select(condition, chosen.address, other.address), chosen.storage)
