"""3×3 windows by Winograd's F(4×4, 3×3), which takes 36 multiplications for 16 outputs where the plain sum
takes 144, or by F(2×2, 3×3), which takes 16 for 4 and has smaller transformed weights.

A *square* is those outputs with the inputs under them. A task transforms a block of squares, multiplies each
*position* of a square by its own transformed weights, and transforms back. Where few blocks share many
weights, the inputs are transformed in a step before. Taps along a third spatial axis count as channels.

The transforms spread a NaN or an infinity over a whole square, so such a square is summed again directly.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....lang.builder import Builder
from ....lang.program import Type
from ....lang.values import Int, Value, at_most, fma, select, split
from ...shared.access import Fused, Tensor
from ..launch import Tasks
from .loops import Cut, Grid, unravel
from .product import Tile, WindowAxis, add_step, fetch

# By the side of a square's outputs. They interpolate at 0, ±1 and infinity, and the larger also at ±2.
WEIGHT_TRANSFORMS = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
}


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    even, odd = fma(d[2], -4, d[4]), fma(d[1], -4, d[3])
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0], 4, fma(d[2], -5, d[4])), fma(d[1], 4, fma(d[3], -5, d[5]))
    return [first, even + odd, even - odd, fma(far, 2, near), fma(far, -2, near), last]


def _transform_outputs(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        fma(far_gap, 2, near_gap),
        fma(far_sum, 4, near_sum),
        fma(far_gap, 8, near_gap) + m[5],
    ]


class WinogradSchedule(NamedTuple):
    outputs: int  # Along a side of a square.
    tile: Tile
    element: str
    input_tail: int  # Channels in a last vector that has fewer.
    output_tail: int
    unroll: int

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def positions(self) -> int:
        return self.inputs**2


class Image(NamedTuple):
    x: Tensor  # Axes (group, image, depth, row, column, channel)
    squares: tuple[Int, ...]  # (image, depth, row, column)
    square_count: Int
    windows: tuple[WindowAxis, ...]
    channels: Int
    zeros: Any


def transform(k: Builder, tasks: Tasks, s: WinogradSchedule, arguments: tuple[Image, Tensor]) -> None:
    """A task is one square of one group. The result has axes (group, position, square, channel)."""
    a, result = arguments
    with k.loop(tasks.first, tasks.end) as task:
        group, number = unravel(task, (0, a.square_count))
        target = result.at(group).moved(0, number)
        _transform_square(k, s, a, a.x.at(group), unravel(number, a.squares), target)


class WinogradArguments(NamedTuple):
    image: Image
    y: Fused  # Axes as x.
    inputs: Tensor  # As `transform` leaves them. With no data, each task makes its own block in scratch.
    transformed: Tensor  # (group, panel, position, packed weights)
    plain: Tensor  # (group, channel, depth tap, tap, output)
    grid: Grid  # (group, block of squares, block of panels)
    square_blocks: Cut  # In tiles.
    panel_blocks: Cut
    outputs: Int
    product_pitch: Int  # Scratch starts with the products, as (position, square, column).
    prefetch_bytes: Int  # Of the next position's weights, at each step of depth.


def winograd(k: Builder, tasks: Tasks, s: WinogradSchedule, a: WinogradArguments) -> None:
    image, tile, epilogue = a.image, s.tile, a.y.with_scalars_loaded()
    products = Tensor(tasks.scratch.viewed_as(s.element), (a.product_pitch, tile.columns, 1))
    with k.loop(tasks.first, tasks.end) as task:
        group, square_block, panel_block = a.grid.coordinates(task)
        first, end = (at_most(n * tile.rows, image.square_count) for n in a.square_blocks.span(square_block))
        count, x, y = end - first, image.x.at(group), epilogue.at(group)
        if a.inputs.data is None:
            inputs = Tensor(products.moved(s.positions).data, a.inputs.strides[1:])
            with k.loop(count) as number:
                _transform_square(
                    k, s, image, x, unravel(first + number, image.squares), inputs.moved(0, number)
                )
        else:
            inputs = a.inputs.at(group).moved(0, first)
        with k.loop(*a.panel_blocks.span(panel_block)) as panel:
            with k.loop(s.positions) as position:
                w = a.transformed.at(group, panel).moved(position)
                _multiply(k, s, a, inputs.at(position), count, w, products.at(position))
            left = panel * tile.columns
            with k.loop(count) as number:
                square = unravel(first + number, image.squares)
                with k.loop(0, at_most(a.outputs - left, tile.columns), tile.lanes) as column:
                    outputs = _outputs_of(k, s, products.moved(0, number, column))
                    with k.when(_is_spoiled(s, outputs)):
                        w, lanes = a.plain.at(group).moved(0, 0, 0, left + column), a.outputs - left - column
                        _sum_directly(k, s, image, x, square, w, at_most(lanes, tile.lanes), outputs)
                    _store(k, s, a, y, square, left + column, outputs)


def _multiply(
    k: Builder,
    s: WinogradSchedule,
    a: WinogradArguments,
    inputs: Tensor,
    count: Value,
    w: Tensor,
    products: Tensor,
) -> None:
    """One position of a block, by one panel."""
    tile, ahead = s.tile, k.variable(w.moved(1).data.address)
    with k.loop(0, count, tile.rows) as top:
        totals = [
            [k.variable(0.0, Type(s.element, tile.lanes)) for _ in range(tile.vectors)]
            for _ in range(tile.rows)
        ]
        starts = [inputs.at(at_most(top + i, count - 1)).data for i in range(tile.rows)]
        with k.loop(0, a.image.channels * a.image.windows[0].size, s.unroll) as step:
            for i in range(s.unroll):
                fetch(ahead, a.prefetch_bytes)
                add_step(
                    totals,
                    [start + step + i for start in starts],
                    w.data + step * tile.columns + i * tile.columns,
                )
        for i, line in enumerate(totals):
            for j, total in enumerate(line):
                products.moved(top + i, j * tile.lanes).store(total.value)


def _corner(s: WinogradSchedule, a: Image, square: Sequence[Value]) -> list[Value]:
    _, depth, row, column = square
    deep, down, across = a.windows
    return [
        depth * deep.stride - deep.before,
        row * s.outputs - down.before,
        column * s.outputs - across.before,
    ]


def _transform_square(
    k: Builder, s: WinogradSchedule, a: Image, x: Tensor, square: Sequence[Value], target: Tensor
) -> None:
    (deep, down, across), (front, top, left), lanes = a.windows, _corner(s, a, square), s.tile.lanes
    cells = Tensor(k.array("pointer", s.positions), (s.inputs, 1))
    halfway = Tensor(k.array(s.element, s.positions * lanes), (s.inputs * lanes, lanes, 1))
    with k.loop(deep.size) as tap:
        depth = front + tap * deep.dilation
        with k.loop(s.inputs) as row:
            is_inside = depth.within(deep.length) & (top + row).within(down.length)
            for column in range(s.inputs):
                cell = x.at(square[0], depth, top + row).moved(left + column).data.address
                cells.moved(row, column).store(
                    select(is_inside & (left + column).within(across.length), cell, a.zeros.address)
                )

        def transform(channel: Value, count: int) -> None:
            with k.loop(s.inputs) as column:
                loaded = [
                    (cells.moved(i, column).data.follow(s.element) + channel).load(lanes, count)
                    for i in range(s.inputs)
                ]
                for i, value in enumerate(_transform_inputs(loaded)):
                    halfway.moved(i, column).store(value)
            with k.loop(s.inputs) as row:
                loaded = [halfway.moved(row, j).load(lanes) for j in range(s.inputs)]
                place = target.moved(row * s.inputs, 0, tap * a.channels + channel)
                for value in _transform_inputs(loaded):
                    place.store(value, count)
                    place = place.moved(1)

        with k.loop(0, a.channels - s.input_tail, lanes) as channel:
            transform(channel, lanes)
        if s.input_tail:
            transform(k.convert(a.channels - s.input_tail), s.input_tail)


def _outputs_of(k: Builder, s: WinogradSchedule, products: Tensor) -> Tensor:
    """One vector of a square's outputs, as (row, column, lane)."""
    lanes = s.tile.lanes
    halfway = Tensor(k.array(s.element, s.outputs * s.inputs * lanes), (s.inputs * lanes, lanes, 1))
    outputs = Tensor(k.array(s.element, s.outputs * s.outputs * lanes), (s.outputs * lanes, lanes, 1))
    with k.loop(s.inputs) as column:
        loaded = [products.moved(i * s.inputs).moved(column).load(lanes) for i in range(s.inputs)]
        for i, value in enumerate(_transform_outputs(loaded)):
            halfway.moved(i, column).store(value)
    for i in range(s.outputs):
        for j, value in enumerate(
            _transform_outputs([halfway.moved(i, j).load(lanes) for j in range(s.inputs)])
        ):
            outputs.moved(i, j).store(value)
    return outputs


def _is_spoiled(s: WinogradSchedule, outputs: Tensor) -> Value:
    lanes = s.tile.lanes
    rows = ([outputs.moved(i, j).load(lanes) for j in range(s.outputs)] for i in range(s.outputs))
    total = functools.reduce(operator.add, (functools.reduce(operator.add, row) for row in rows))
    while total.type.lanes > 1:
        total = operator.add(*split(total, 2))
    return total - total != 0


def _sum_directly(
    k: Builder,
    s: WinogradSchedule,
    a: Image,
    x: Tensor,
    square: Sequence[Value],
    w: Tensor,
    count: Value,
    outputs: Tensor,
) -> None:
    deep, lanes = a.windows[0], s.tile.lanes
    with k.loop(s.outputs * s.outputs) as output:
        total = k.variable(0.0, Type(s.element, lanes))
        with k.loop(9) as tap, k.loop(deep.size) as layer:
            shifts = layer * deep.dilation, output // s.outputs + tap // 3, output % s.outputs + tap % 3
            cell = [start + shift for start, shift in zip(_corner(s, a, square), shifts)]
            is_inside = functools.reduce(
                operator.and_, (at.within(axis.length) for at, axis in zip(cell, a.windows))
            )
            with k.when(is_inside), k.loop(a.channels) as channel:
                weights = w.moved(channel, layer, tap).load(lanes, count)
                total.add_product(x.moved(square[0], *cell, channel).load(), weights)
        outputs.moved(0, output).store(total.value)


def _store(
    k: Builder,
    s: WinogradSchedule,
    a: WinogradArguments,
    y: Fused,
    square: Sequence[Value],
    channel: Value,
    outputs: Tensor,
) -> None:
    image, depth, row, column = square
    lanes, top, left = s.tile.lanes, row * s.outputs, column * s.outputs
    y = y.at(image, depth).moved(top, left, channel)

    def store(count: int) -> None:
        with (
            k.loop(at_most(a.image.windows[1].outputs - top, s.outputs)) as i,
            k.loop(at_most(a.image.windows[2].outputs - left, s.outputs)) as j,
        ):
            y.moved(i, j).store(k, lanes, count, outputs.moved(i, j).load(lanes))

    with k.when(channel + lanes <= a.outputs):
        store(lanes)
    if s.output_tail:
        with k.otherwise():
            store(s.output_tail)
