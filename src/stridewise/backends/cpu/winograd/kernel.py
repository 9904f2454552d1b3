"""3×3 convolution by Winograd's F(4×4, 3×3) or F(2×2, 3×3).

The first takes 36 multiplications for 16 outputs, where the direct sum takes 144. The second takes 16 for 4,
and has smaller transformed weights.

A *tile* is those outputs with the inputs under them. A task transforms a block of tiles, multiplies each
*position* of a tile by its own transformed weights, and transforms back. Where few blocks share many
weights, the inputs are transformed in a step before. Taps along a third spatial axis count as channels.

The transforms spread the rounding error of a tile's largest input over all its outputs. That would drown
the neighbours of a no-data marker such as -9999, and turn the zeros beside a mask into noise. So each output
must show that its own terms are large beside that error, or the tile is summed again directly. So is a
tile that is not finite.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, Variable, fma, select
from ....lang.memory import Pointer, local_array
from ....lang.program import Type
from ....lang.vectors import all_lanes, at_most, first_lanes, split
from ...shared.access import Fused, Tensor
from ...shared.summation import BlockedSums
from ..gemm.kernel import RegisterTile, WindowAxis, microkernel_step, prefetch_line, select_pointer
from ..launch import Tasks
from ..loops import INTERLEAVED, Grid, Partition, unravel

_NEAR, _FAR = math.sqrt(1 / 2), math.sqrt(2)
# By the side of a tile's outputs. The smaller interpolates at 0, ±1 and infinity. The larger has ±_NEAR and
# ±_FAR in place of ±1, with which its worst output errs a quarter as much as with the usual ±1 and ±2.
WEIGHT_TRANSFORMS = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (1, 0, 0),
        (-2 / 3, -2 / 3 * _NEAR, -1 / 3),
        (-2 / 3, 2 / 3 * _NEAR, -1 / 3),
        (1 / 6, _FAR / 6, 1 / 3),
        (1 / 6, -_FAR / 6, 1 / 3),
        (0, 0, 1),
    ),
}
# An output that is in doubt must show this many times as much, which costs little since it is rare.
_MARGIN = 4


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    inner: list[Value] = []
    for point, other_squared in ((_NEAR, 2), (_FAR, 1 / 2)):
        even, odd = fma(d[2], -other_squared, d[4]), fma(d[1], -other_squared, d[3])
        inner += fma(odd, point, even), fma(odd, -point, even)
    return [fma(d[2], -2.5, d[0] + d[4]), *inner, fma(d[3], -2.5, d[1] + d[5])]


def _transform_outputs(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        fma(far_gap, _FAR, near_gap * _NEAR),
        fma(far_sum, 2, near_sum * (1 / 2)),
        fma(far_gap, 2 * _FAR, fma(near_gap, _NEAR / 2, m[5])),
    ]


class WinogradSchedule(NamedTuple):
    outputs: int  # Along a side of a tile.
    register_tile: RegisterTile
    element: str
    input_tail: int  # Channels in a last vector that has fewer.
    output_tail: int
    unroll: int
    is_long: bool  # Whether the GEMMs' sums need blocked summation.
    least_share: float  # Of its tile's scale, which an output's terms must reach to pass the check.

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def positions(self) -> int:
        return self.inputs**2

    @property
    def lanes(self) -> int:
        return self.register_tile.lanes

    @property
    def columns(self) -> int:
        return self.register_tile.columns


class Image(NamedTuple):
    x: Tensor  # Axes (group, image, depth, row, column, channel)
    tiles: tuple[Int, ...]  # (image, depth, row, column)
    tile_count: Int
    windows: tuple[WindowAxis, ...]
    channels: Int
    zeros: Any


def transform(k: Builder, tasks: Tasks, s: WinogradSchedule, arguments: tuple[Image, Tensor]) -> None:
    """A task is one tile of one group. The result has axes (group, position, tile, channel).

    After the last position comes one more, whose first channel holds the tile's largest input.
    """
    a, result = arguments
    with k.loop(tasks.first, tasks.end) as task:
        group, number = unravel(task, (0, a.tile_count))
        target = result.at(group).moved(0, number)
        _transform_tile(k, s, a, a.x.at(group), unravel(number, a.tiles), target)


class WinogradArguments(NamedTuple):
    image: Image
    y: Fused  # Axes as x.
    inputs: Tensor  # As `transform` leaves them.
    is_shared: Int  # If not, each task makes its own block of inputs in scratch, with those strides.
    transformed: Tensor  # (group, panel, position, packed weights)
    plain: Tensor  # (group, channel, depth tap, tap, output)
    gains: Tensor  # (group, output): how much a filter magnifies the error of its inputs.
    grid: Grid  # (group, block of tiles, block of panels)
    tile_blocks: Partition  # In register tiles.
    panel_blocks: Partition
    outputs: Int
    product_pitch: Int  # Scratch starts with the products, as (position, tile, column).
    packed_at: Int  # Scratch ends with space for a panel of plain weights.
    prefetch_bytes: Int  # Of the next position's weights, at each step of depth.


def winograd(k: Builder, tasks: Tasks, s: WinogradSchedule, a: WinogradArguments) -> None:
    image, rows, epilogue = a.image, s.register_tile.rows, a.y.with_scalars_loaded()
    products = Tensor(tasks.scratch.viewed_as(s.element), (a.product_pitch, s.columns, 1))
    is_shared = k.convert(a.is_shared) != 0
    with k.loop(tasks.first, tasks.end) as task:
        group, tile_block, panel_block = a.grid.coordinates(task)
        first, end = (at_most(n * rows, image.tile_count) for n in a.tile_blocks.span(tile_block))
        count, x, y = end - first, image.x.at(group), epilogue.at(group)
        shared, own = a.inputs.at(group).moved(0, first), products.moved(s.positions)
        inputs = Tensor(select_pointer(is_shared, shared.data, own.data), shared.strides)
        with k.loop(select(is_shared, 0, count)) as number:
            _transform_tile(k, s, image, x, unravel(first + number, image.tiles), inputs.moved(0, number))
        with k.loop(*a.panel_blocks.span(panel_block)) as panel:
            with k.loop(s.positions) as position:
                w = a.transformed.at(group, panel).moved(position)
                _multiply(k, s, a, inputs.at(position), count, w, products.at(position))
            left = panel * s.columns
            weights = a.transformed.at(group, panel), a.plain.at(group).moved(0, 0, 0, left)
            width = at_most(a.outputs - left, s.columns)
            checker = _Checker(k, s, a, x, *weights, width, products.data + a.packed_at)
            with k.loop(count) as number:
                peak = inputs.moved(s.positions, number).load()
                tile = unravel(first + number, image.tiles)
                with k.loop(0, width, s.lanes) as column:
                    outputs = _outputs_of(k, s, products.moved(0, number, column))
                    scale = peak * a.gains.moved(group, left + column).load(s.lanes)
                    checker.check(tile, column, outputs, scale)
                    _store(k, s, a, y, tile, left + column, outputs)


def _multiply(
    k: Builder,
    s: WinogradSchedule,
    a: WinogradArguments,
    inputs: Tensor,
    count: Value,
    w: Tensor,
    products: Tensor,
) -> None:
    """The GEMM of one position: a block of tiles by one panel."""
    (rows, vectors, lanes), ahead = s.register_tile, k.variable(w.moved(1).data.address)
    with k.loop(0, count, rows) as top:
        totals = [[k.variable(0.0, Type(s.element, lanes)) for _ in range(vectors)] for _ in range(rows)]
        starts = [inputs.at(at_most(top + i, count - 1)).data for i in range(rows)]
        sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)
        with sums.loop(a.image.channels * a.image.windows[0].size, s.unroll) as step:
            for i in range(s.unroll):
                prefetch_line(ahead, a.prefetch_bytes)
                values = [start + step + i for start in starts]
                microkernel_step(totals, values, w.data + step * s.columns + i * s.columns)
        sums.finish()
        for i, line in enumerate(totals):
            for j, total in enumerate(line):
                products.moved(top + i, j * lanes).store(total.value)


def _corner(s: WinogradSchedule, a: Image, tile: Sequence[Value]) -> list[Value]:
    _, depth, row, column = tile
    deep, down, across = a.windows
    front = depth * deep.stride - deep.before
    return [front, row * s.outputs - down.before, column * s.outputs - across.before]


def _transform_tile(
    k: Builder, s: WinogradSchedule, a: Image, x: Tensor, tile: Sequence[Value], target: Tensor
) -> None:
    (deep, down, across), (front, top, left), lanes = a.windows, _corner(s, a, tile), s.lanes
    pixels = Tensor(local_array(k, "pointer", s.positions), (s.inputs, 1))
    halfway = Tensor(local_array(k, s.element, s.positions * lanes), (s.inputs * lanes, lanes, 1))
    peaks = k.variable(0.0, Type(s.element, lanes))
    with k.loop(deep.size) as tap:
        depth = front + tap * deep.dilation
        with k.loop(s.inputs) as row:
            is_inside = depth.within(deep.length) & (top + row).within(down.length)
            for column in range(s.inputs):
                pixel = x.at(tile[0], depth, top + row).moved(left + column).data.address
                entry = pixels.moved(row, column)
                entry.store(select(is_inside & (left + column).within(across.length), pixel, a.zeros.address))

        def transform(channel: Value, count: int) -> None:
            with k.loop(s.inputs) as column:
                starts = (pixels.moved(i, column).data.follow(s.element) for i in range(s.inputs))
                loaded = [(start + channel).load(lanes, count) for start in starts]
                peak = functools.reduce(_larger, map(abs, loaded))
                peak = peak if count == lanes else select(first_lanes(k.convert(count), lanes), peak, 0.0)
                peaks.value = _larger(peak, peaks.value)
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
    peak = peaks.value
    while peak.type.lanes > 1:
        peak = _larger(*split(peak, 2))
    target.moved(s.positions).store(peak)


def _larger(a: Value, b: Value) -> Value:
    """Of two magnitudes. Compared as integers, a NaN is the largest, and hides no other."""
    bits = f"int{a.type.bits}"
    return select(a.bitcast(bits) > b.bitcast(bits), a.bitcast(bits), b.bitcast(bits)).bitcast(a.type.element)


def _outputs_of(k: Builder, s: WinogradSchedule, products: Tensor) -> Tensor:
    """One vector of a tile's outputs, as (row, column, lane)."""
    lanes = s.lanes
    halfway = Tensor(local_array(k, s.element, s.outputs * s.inputs * lanes), (s.inputs * lanes, lanes, 1))
    outputs = Tensor(local_array(k, s.element, s.outputs * s.outputs * lanes), (s.outputs * lanes, lanes, 1))
    with k.loop(s.inputs) as column:
        loaded = [products.moved(i * s.inputs).moved(column).load(lanes) for i in range(s.inputs)]
        for i, value in enumerate(_transform_outputs(loaded)):
            halfway.moved(i, column).store(value)
    for i in range(s.outputs):
        loaded = [halfway.moved(i, j).load(lanes) for j in range(s.inputs)]
        for j, value in enumerate(_transform_outputs(loaded)):
            outputs.moved(i, j).store(value)
    return outputs


@dataclass
class _Checker:
    """Checks the outputs of one panel, and sums a tile directly if its error may be too large."""

    k: Builder
    s: WinogradSchedule
    a: WinogradArguments
    x: Tensor
    transformed: Tensor  # (position, packed weights)
    plain: Tensor  # (channel, depth tap, tap, output)
    width: Value  # Outputs in the panel.
    packed: Pointer  # Scratch for the plain weights as (tap, depth tap, channel, column).

    def __post_init__(self) -> None:
        self.is_packed = self.k.variable(False, Type("bool"))

    def check(self, tile: Sequence[Value], column: Value, outputs: Tensor, scale: Value) -> None:
        """`scale` is what the tile's largest input would give with each lane's whole filter.

        The error is a few epsilons of that, or of the largest output. An output that is not small beside
        those passes, since the sum of its terms' magnitudes is no smaller than it.
        """
        k, s, lanes = self.k, self.s, self.s.lanes
        magnitudes = [abs(outputs.moved(0, number).load(lanes)) for number in range(s.outputs**2)]
        scale = functools.reduce(_larger, magnitudes, scale)
        limit = fma(scale, s.least_share, scale - scale)  # NaN if anything is not finite, so none passes.
        doubtful, count = local_array(k, "int64", len(magnitudes)), k.convert(0)
        for i, size in enumerate(magnitudes):  # With no branch, which would be mispredicted.
            (doubtful + count).store(k.convert(i))
            count += (~all_lanes(size >= limit)).cast("int64")
        passes = k.variable(True, Type("bool"))
        with k.loop(count) as entry:
            number = (doubtful + entry).load()
            with self._window(tile, number) as corner:
                wanted = select(abs(outputs.moved(0, number).load(lanes)) >= limit, 0.0, limit * _MARGIN)
                passes.value &= self._terms_reach(tile[0], corner, column, wanted)
        with k.when(~passes.value), k.loop(len(magnitudes)) as number, self._window(tile, number) as corner:
            outputs.moved(0, number).store(self._direct_sum(tile[0], corner, column))

    @contextmanager
    def _window(self, tile: Sequence[Value], number: Value) -> Iterator[list[Value]]:
        """The first pixel of that output's window, unless the tile overhangs the result there."""
        s, (_, down, across) = self.s, self.a.image.windows
        depth, top, left = _corner(s, self.a.image, tile)
        top, left = top + number // s.outputs, left + number % s.outputs
        with self.k.when((top + down.before < down.outputs) & (left + across.before < across.outputs)):
            yield [depth, top, left]

    def _terms_reach(self, image: Value, corner: Sequence[Value], column: Value, wanted: Value) -> Value:
        """Whether the magnitudes of one tap's terms add up to `wanted`. A few usually do.

        It is a corner tap that lies on the image: the transformed weights hold those as they are.
        """
        k, s, lanes, (deep, *windows) = self.k, self.s, self.s.lanes, self.a.image.windows
        columns, layer, position = s.columns, deep.size // 2, k.convert(0)
        pixel = [corner[0] + layer * deep.dilation]
        for start, axis in zip(corner[1:], windows):
            takes_last = start + 2 < axis.length
            pixel.append(select(takes_last, start + 2, start))
            position = position * s.inputs + select(takes_last, s.inputs - 1, 0)
        channels, x = self.a.image.channels, self.x.at(image, *pixel)
        w = self.transformed.at(position).data + (layer * channels * columns + column)
        end, first = select(self._is_inside(pixel), channels - lanes, -1), k.variable(0)
        total, is_reached = k.variable(0.0, Type(s.element, lanes)), k.variable(False, Type("bool"))
        with k.repeat():
            k.leave_if(is_reached.value | (first.value > end))
            xs, ws = x.moved(first.value), w + first.value * columns
            for half in (range(0, lanes, 2), range(1, lanes, 2)):
                terms = [abs(xs.moved(i).load().splat(lanes) * (ws + i * columns).load(lanes)) for i in half]
                total.value += functools.reduce(operator.add, terms)
            is_reached.value, first.value = all_lanes(total.value >= wanted), first.value + lanes
        return is_reached.value

    def _direct_sum(self, image: Value, corner: Sequence[Value], column: Value) -> Value:
        k, s, deep, channels = self.k, self.s, self.a.image.windows[0], self.a.image.channels
        lanes, columns = s.lanes, s.columns
        w = Tensor(self.packed, (deep.size * channels * columns, channels * columns, columns, 1))
        with k.when(~self.is_packed.value):
            self.is_packed.value = True
            with (
                k.loop(columns) as output,
                k.loop(channels) as channel,
                k.loop(deep.size) as layer,
                k.loop(9) as tap,
            ):
                weight = self.plain.moved(channel, layer, tap, at_most(output, self.width - 1)).load()
                w.moved(tap, layer, channel, output).store(weight)
        totals = [k.variable(0.0, Type(s.element, lanes)) for _ in range(INTERLEAVED)]
        sums, whole = BlockedSums(k, totals, is_long=True), channels - channels % INTERLEAVED
        with k.loop(9) as tap, k.loop(deep.size) as layer:
            shifts = layer * deep.dilation, tap // 3, tap % 3
            pixel = [start + shift for start, shift in zip(corner, shifts)]

            def add(total: Variable, channel: Value) -> None:
                weights = w.moved(tap, layer, channel, column).load(lanes)
                total.add_product(self.x.moved(image, *pixel, channel).load(), weights)

            with k.when(self._is_inside(pixel)):
                with sums.loop(whole, INTERLEAVED) as channel:
                    for i, total in enumerate(totals):
                        add(total, channel + i)
                with k.loop(whole, channels) as channel:
                    add(totals[0], channel)
        sums.finish()
        return functools.reduce(operator.add, (total.value for total in totals))

    def _is_inside(self, pixel: Sequence[Value]) -> Value:
        inside = (at.within(axis.length) for at, axis in zip(pixel, self.a.image.windows))
        return functools.reduce(operator.and_, inside)


def _store(
    k: Builder,
    s: WinogradSchedule,
    a: WinogradArguments,
    y: Fused,
    tile: Sequence[Value],
    channel: Value,
    outputs: Tensor,
) -> None:
    image, depth, row, column = tile
    lanes, top, left = s.lanes, row * s.outputs, column * s.outputs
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
