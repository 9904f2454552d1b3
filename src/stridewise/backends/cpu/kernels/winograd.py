"""3×3 windows by Winograd's F(4×4, 3×3): 36 multiplications for 16 outputs, where the plain sum has 144.

A *square* is 4×4 outputs with the 6×6 inputs under them. A task transforms a block of squares, multiplies
each of the 36 *positions* by its own transformed weights, and transforms back. Taps along a third spatial
axis count as further channels.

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
from .product import Tile, WindowAxis, add_step

OUTPUTS, INPUTS, POSITIONS = 4, 6, 36

# The transforms interpolate at 0, 1, -1, 2, -2 and infinity. This one is for the weights.
WEIGHT_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    even, odd = fma(d[2], -4, d[4]), fma(d[1], -4, d[3])
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0], 4, fma(d[2], -5, d[4])), fma(d[1], 4, fma(d[3], -5, d[5]))
    return [first, even + odd, even - odd, fma(far, 2, near), fma(far, -2, near), last]


def _transform_outputs(m: Sequence[Value]) -> list[Value]:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        fma(far_gap, 2, near_gap),
        fma(far_sum, 4, near_sum),
        fma(far_gap, 8, near_gap) + m[5],
    ]


class WinogradSchedule(NamedTuple):
    tile: Tile
    element: str
    input_tail: int  # Channels in a last vector that has fewer.
    output_tail: int
    unroll: int


class WinogradArguments(NamedTuple):
    x: Tensor  # Axes (group, image, depth, row, column, channel)
    y: Fused  # Likewise.
    transformed: Tensor  # (group, panel, position, packed weights)
    plain: Tensor  # (group, panel, tap, packed weights)
    grid: Grid  # (group, block of squares, block of panels)
    square_blocks: Cut  # In tiles.
    panel_blocks: Cut
    squares: tuple[Int, ...]  # (image, depth, row, column)
    square_count: Int
    windows: tuple[WindowAxis, ...]
    inputs: Int
    outputs: Int
    zeros: Any
    # Scratch has the transformed inputs as (position, square, channel), then the products likewise.
    input_pitches: tuple[Int, Int]
    product_pitch: Int


def winograd(k: Builder, tasks: Tasks, s: WinogradSchedule, a: WinogradArguments) -> None:
    tile, epilogue, depth = s.tile, a.y.with_scalars_loaded(), a.inputs * a.windows[0].size
    inputs = Tensor(tasks.scratch.viewed_as(s.element), (*a.input_pitches, 1))
    products = Tensor(inputs.moved(POSITIONS).data, (a.product_pitch, tile.columns, 1))
    with k.loop(tasks.first, tasks.end) as task:
        group, square_block, panel_block = a.grid.coordinates(task)
        first, end = (at_most(n * tile.rows, a.square_count) for n in a.square_blocks.span(square_block))
        count = end - first
        x, y = a.x.at(group), epilogue.at(group)
        with k.loop(count) as number:
            _transform_square(k, s, a, x, unravel(first + number, a.squares), inputs.moved(0, number))

        with k.loop(*a.panel_blocks.span(panel_block)) as panel:
            with k.loop(POSITIONS) as position, k.loop(0, count, tile.rows) as top:
                w = a.transformed.at(group, panel, position).data
                vector = Type(s.element, tile.lanes)
                totals = [[k.variable(0.0, vector) for _ in range(tile.vectors)] for _ in range(tile.rows)]
                starts = [inputs.at(position, at_most(top + i, count - 1)).data for i in range(tile.rows)]
                # Each of the first tiles fetches every fourth line of the next position's weights.
                ahead = w + depth * tile.columns + (top // tile.rows & 3) * tile.columns
                with k.loop(0, depth, s.unroll) as step:
                    (ahead + step * tile.columns).prefetch()
                    for i in range(s.unroll):
                        add_step(
                            totals,
                            [start + step + i for start in starts],
                            w + step * tile.columns + i * tile.columns,
                        )
                for i, line in enumerate(totals):
                    for j, total in enumerate(line):
                        products.moved(position, top + i, j * tile.lanes).store(total.value)

            left = panel * tile.columns
            with k.loop(count) as number:
                square = unravel(first + number, a.squares)
                with k.loop(0, at_most(a.outputs - left, tile.columns), tile.lanes) as column:
                    outputs = _outputs_of(k, s, products.moved(0, number, column))
                    with k.when(_is_spoiled(outputs, tile.lanes)):
                        _sum_directly(k, s, a, x, square, a.plain.at(group, panel).moved(0, column), outputs)
                    _store(k, s, a, y, square, left + column, outputs)


def _corner(a: WinogradArguments, square: Sequence[Value]) -> list[Value]:
    _, depth, row, column = square
    deep, down, across = a.windows
    return [depth * deep.stride - deep.before, row * OUTPUTS - down.before, column * OUTPUTS - across.before]


def _transform_square(
    k: Builder, s: WinogradSchedule, a: WinogradArguments, x: Tensor, square: Sequence[Value], target: Tensor
) -> None:
    (deep, down, across), (front, top, left), lanes = a.windows, _corner(a, square), s.tile.lanes
    cells = Tensor(k.array("pointer", POSITIONS), (INPUTS, 1))
    halfway = Tensor(k.array(s.element, POSITIONS * lanes), (INPUTS * lanes, lanes, 1))
    with k.loop(deep.size) as tap:
        depth = front + tap * deep.dilation
        with k.loop(INPUTS) as row:
            is_inside = depth.within(deep.length) & (top + row).within(down.length)
            for column in range(INPUTS):
                cell = x.at(square[0], depth, top + row).moved(left + column).data.address
                cells.moved(row, column).store(
                    select(is_inside & (left + column).within(across.length), cell, a.zeros.address)
                )

        def transform(channel: Value, count: int) -> None:
            with k.loop(INPUTS) as column:
                loaded = [
                    (cells.moved(i, column).data.follow(s.element) + channel).load(lanes, count)
                    for i in range(INPUTS)
                ]
                for i, value in enumerate(_transform_inputs(loaded)):
                    halfway.moved(i, column).store(value)
            with k.loop(INPUTS) as row:
                loaded = [halfway.moved(row, j).load(lanes) for j in range(INPUTS)]
                place = target.moved(row * INPUTS, 0, tap * a.inputs + channel)
                for value in _transform_inputs(loaded):
                    place.store(value, count)
                    place = place.moved(1)

        with k.loop(0, a.inputs - s.input_tail, lanes) as channel:
            transform(channel, lanes)
        if s.input_tail:
            transform(k.convert(a.inputs - s.input_tail), s.input_tail)


def _outputs_of(k: Builder, s: WinogradSchedule, products: Tensor) -> Tensor:
    """One vector of a square's outputs, as (row, column, lane)."""
    lanes = s.tile.lanes
    halfway = Tensor(k.array(s.element, OUTPUTS * INPUTS * lanes), (INPUTS * lanes, lanes, 1))
    outputs = Tensor(k.array(s.element, OUTPUTS * OUTPUTS * lanes), (OUTPUTS * lanes, lanes, 1))
    with k.loop(INPUTS) as column:
        loaded = [products.moved(i * INPUTS).moved(column).load(lanes) for i in range(INPUTS)]
        for i, value in enumerate(_transform_outputs(loaded)):
            halfway.moved(i, column).store(value)
    for i in range(OUTPUTS):
        for j, value in enumerate(
            _transform_outputs([halfway.moved(i, j).load(lanes) for j in range(INPUTS)])
        ):
            outputs.moved(i, j).store(value)
    return outputs


def _is_spoiled(outputs: Tensor, lanes: int) -> Value:
    rows = ([outputs.moved(i, j).load(lanes) for j in range(OUTPUTS)] for i in range(OUTPUTS))
    total = functools.reduce(operator.add, (functools.reduce(operator.add, row) for row in rows))
    while total.type.lanes > 1:
        total = operator.add(*split(total, 2))
    return total - total != 0


def _sum_directly(
    k: Builder,
    s: WinogradSchedule,
    a: WinogradArguments,
    x: Tensor,
    square: Sequence[Value],
    w: Tensor,
    outputs: Tensor,
) -> None:
    deep, lanes = a.windows[0], s.tile.lanes
    with k.loop(OUTPUTS * OUTPUTS) as output:
        total = k.variable(0.0, Type(s.element, lanes))
        with k.loop(9) as tap, k.loop(deep.size) as layer:
            shifts = layer * deep.dilation, output // OUTPUTS + tap // 3, output % OUTPUTS + tap % 3
            cell = [start + shift for start, shift in zip(_corner(a, square), shifts)]
            is_inside = functools.reduce(
                operator.and_, (at.within(axis.length) for at, axis in zip(cell, a.windows))
            )
            with k.when(is_inside), k.loop(a.inputs) as channel:
                weights = w.moved(tap, (layer * a.inputs + channel) * s.tile.columns).load(lanes)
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
    lanes, top, left = s.tile.lanes, row * OUTPUTS, column * OUTPUTS
    y = y.at(image, depth).moved(top, left, channel)

    def store(count: int) -> None:
        with (
            k.loop(at_most(a.windows[1].outputs - top, OUTPUTS)) as i,
            k.loop(at_most(a.windows[2].outputs - left, OUTPUTS)) as j,
        ):
            y.moved(i, j).store(k, lanes, count, outputs.moved(i, j).load(lanes))

    with k.when(channel + lanes <= a.outputs):
        store(lanes)
    if s.output_tail:
        with k.otherwise():
            store(s.output_tail)
