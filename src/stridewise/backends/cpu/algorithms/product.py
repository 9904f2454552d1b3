"""Matrix products, and convolutions whose groups are at least a vector wide."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....ir.layout import Strides, broadcast_strides, ceil_div, channels_last, merge_axes, round_up
from ....ir.node import Host, Node, apply
from ....ir.plan import Expression, Operand, Step
from ....primitives.contraction import Conv
from ....primitives.elementwise import in_order
from ....primitives.geometry import Windows
from ....primitives.pad import pad
from ....primitives.views import Slice, broadcast, reshape, transpose
from .. import isa
from ..kernels.access import Tensor
from ..kernels.loops import Cut, Grid
from ..kernels.product import ProductArguments, ProductSchedule, Reading, Tile, WindowAxis, product
from ..launch import Fixed, Launch
from . import pad as padding
from .base import (
    MANY_TASKS,
    CpuAlgorithm,
    Run,
    bind,
    extent,
    identity_of,
    lanes_for,
    stride_along,
    with_channels_inside,
)
from .reduce import is_side_sum

# Each row of a tile keeps a pointer in a general register, and x86-64 has only 15 of them.
_MOST_ROWS = 8
# Two fused multiply-add pipes with a latency of four cycles need this many independent sums.
_SUMS_IN_FLIGHT = 8
# With fewer channels than this, finding each tap's rows costs more than padding the input first.
_FEW_CHANNELS = 16
# What a task may keep in the first and in the second cache: half of the smallest in current CPUs.
_NEAR_BYTES, _FAR_BYTES = 16 << 10, 128 << 10
# Vector multiply-adds in the smallest task, about 2 µs.
_LEAST_WORK = 12_000


def choose_tile(columns: int, lanes: int) -> Tile:
    """The tile that spends the fewest cycles on a row of that many columns."""
    registers, needed = isa.current().registers, ceil_div(columns, lanes)

    def tile(vectors: int) -> Tile:
        # Beside the sums, registers hold one step's weights and one broadcast value: on AVX2 that makes
        # 6 rows of 2 vectors or 4 of 3, on AVX-512 and NEON 8 rows of 3 or 6 of 4.
        return Tile(min(_MOST_ROWS, (registers - vectors - 1) // vectors), vectors, lanes)

    def cost(tile: Tile) -> float:
        def panel(vectors: int) -> float:  # A load is cheap, and one of weights comes from further away.
            return (
                max(vectors * tile.rows, vectors + tile.rows, _SUMS_IN_FLIGHT)
                + 0.3 * vectors
                + 0.1 * tile.rows
            )

        full, tail = divmod(needed, tile.vectors)
        return (full * panel(tile.vectors) + (panel(tail) + 2 if tail else 0)) / tile.rows

    return min(map(tile, range(1, min(needed, 3 if registers < 32 else 4) + 1)), key=cost)


class _Blocks(NamedTuple):
    tiles: int
    tile_blocks: int
    panel_blocks: int
    panels_first: bool  # Whether threads divide the weights between them, rather than the rows.


@dataclass(frozen=True)
class Product(CpuAlgorithm):
    """Inputs: x, and weights packed as (*stack, panel, *taps, depth, column). A convolution stacks its groups."""

    tile: Tile
    conv: Conv | None
    reading: Reading

    @property
    def name(self) -> str:
        return "product" if self.reading == "rows" else "direct"

    def takes_load(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        along_depth = all(strides[self._column_axis] in (0, 1) for strides in operands)
        return self.reading == "rows" and along_depth and self.takes_epilogue(node, operands)

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        """A convolution's rows run over all pixels, so each operand must step through them evenly."""
        return not self.conv or len(merge_axes(node.shape, range(2, node.ndim), operands)) <= 1

    def takes_sum(self, node: Node, reduction: Node) -> bool:
        return is_side_sum(node, reduction)

    def partial_sums(self, node: Node) -> int | None:
        return self._blocks(node, node.shape[0], math.prod(node.shape[2:])).tile_blocks if self.conv else None

    @property
    def _column_axis(self) -> int:
        return 1 if self.conv else -1

    @property
    def _groups(self) -> int:
        return self.conv.groups if self.conv else 1

    def _tile(self, rows: int) -> Tile:
        return self.tile._replace(rows=1) if rows == 1 else self.tile

    def _blocks(self, node: Node, stacked: int, rows: int) -> _Blocks:
        """Cuts each of `stacked` products of `rows` rows into tasks."""
        x, w = node.inputs
        tile, itemsize = self._tile(rows), x.dtype.itemsize
        tiles, panels = (
            ceil_div(rows, tile.rows),
            ceil_div(node.shape[self._column_axis] // self._groups, tile.columns),
        )
        depth = self.work // (2 * node.size)
        weight_bytes = panels * depth * tile.columns * itemsize
        # Small weights stay in the second cache while a few rows in the first meet them all. Large ones come
        # from memory, so as many rows as the second cache holds share the cost of fetching each panel.
        tile_bytes = tile.rows * itemsize * max(x.nbytes // (itemsize * stacked * rows * self._groups), 1)
        tile_blocks = ceil_div(
            tiles, max(1, (_NEAR_BYTES if weight_bytes <= _FAR_BYTES else _FAR_BYTES) // tile_bytes)
        )
        work = tiles * panels * depth * max(tile.rows * tile.vectors, _SUMS_IN_FLIGHT)
        wanted = max(1, min(ceil_div(MANY_TASKS, stacked * self._groups), work // _LEAST_WORK))
        panels_first = w.nbytes > x.nbytes
        if panels_first or weight_bytes > _FAR_BYTES:
            panel_blocks = min(panels, ceil_div(wanted, tile_blocks))
            tile_blocks = min(tiles, max(tile_blocks, wanted // panel_blocks))
        else:
            tile_blocks = min(tiles, max(tile_blocks, wanted))
            panel_blocks = min(panels, max(1, wanted // tile_blocks))
        return _Blocks(tiles, tile_blocks, panel_blocks, panels_first and x.nbytes <= 2 * _FAR_BYTES)

    def _runs(self, step: Step, load: Expression, weight_strides: Strides) -> tuple[list[Run], Run]:
        """The axes that tasks run over, and those that are rows. Images join the rows where they can."""
        ndim = len(step.shape)
        if self.conv and (self.reading != "rows" or step.epilogue.sums):
            return [(0,)], tuple(range(2, ndim))
        arrays = [weight_strides, *(array.strides for array in load.arrays + step.epilogue.arrays)]
        outer = merge_axes(step.shape, (0, *range(2, ndim)) if self.conv else range(ndim - 1), arrays)
        rows = outer.pop() if outer and not weight_strides[outer[-1][-1]] else ()
        return outer or [()], rows

    def launch(self, step: Step, load: Expression) -> Launch:
        assert step.anchor
        (w,), x, axis = step.weights, step.anchor.inputs[0], self._column_axis
        stack = 1 if self.conv else len(w.shape) - 3
        stack_shape = step.shape[: len(step.shape) - 2]
        weight_strides = (
            (0,) * len(step.shape)
            if self.conv
            else (*broadcast_strides(w.shape[:stack], w.strides[:stack], stack_shape), 0, 0)
        )
        outer, row_run = self._runs(step, load, weight_strides)
        extents, rows = [extent(step.shape, run) for run in outer], extent(step.shape, row_run)
        columns, depth = step.shape[axis] // self._groups, x.shape[axis] // self._groups
        windows = self.conv.windows if self.conv and self.reading != "rows" else ()

        def x_strides(array: Operand) -> Strides:
            along = array.strides[2:] if windows else (stride_along(array, row_run),)
            step = array.strides[axis]
            return (
                *(stride_along(array, run) for run in outer),
                depth * step,
                *along,
                step if depth > 1 else 1,
            )

        def y_strides(array: Operand) -> Strides:
            column = array.strides[axis]
            return (
                *(stride_along(array, run) for run in outer),
                columns * column,
                stride_along(array, row_run),
                column,
            )

        tile, blocks = self._tile(rows), self._blocks(step.anchor, math.prod(extents), rows)
        reading = "staged" if len(load.formula.terms) > 1 else self.reading
        table = np.zeros(depth, x.dtype) if reading == "windows" else None
        if reading == "offsets":
            table = _offsets(windows, depth, load.operands[0].strides)
        steps = len(table) if table is not None else depth
        unroll = next(n for n in (4, 3, 2, 1) if steps % n == 0) if tile.rows > 1 else 1
        grid = [*extents, self._groups, blocks.tile_blocks, blocks.panel_blocks]
        *images, group, tile_block, panel_block = range(len(grid))
        order = (
            [group, panel_block, *images, tile_block]
            if blocks.panels_first and reading != "staged"
            else [*images, tile_block, group, panel_block]
        )
        stack_strides = [weight_strides[run[-1]] if run else 0 for run in outer]
        arguments = ProductArguments(
            bind(load, x_strides),
            Tensor(w, (*stack_strides, w.strides[0] if self.conv else 0, w.strides[stack], Fixed(1))),
            bind(step.epilogue, y_strides, tiled=True),
            Grid.of(grid, order),
            Cut.of(rows, blocks.tiles),
            Cut.of(blocks.tiles, blocks.tile_blocks),
            Cut.of(w.shape[stack], blocks.panel_blocks),
            prefetch_bytes=min(
                64, ceil_div(unroll * tile.columns * x.dtype.itemsize, blocks.tiles // blocks.tile_blocks)
            ),
            depth=steps,
            panels=w.shape[stack],
            windows=tuple(
                WindowAxis(a.outputs, a.length, a.size, a.stride, a.dilation, a.before) for a in windows
            ),
            table=table,
        )
        schedule = ProductSchedule(tile, reading, columns >= tile.columns, columns % tile.columns, unroll)
        staged_rows = ceil_div(blocks.tiles, blocks.tile_blocks) * tile.rows if reading == "staged" else 0
        scratch = staged_rows * depth * x.dtype.itemsize
        return Launch(product, schedule, arguments, math.prod(grid), scratch, flushes_denormals=True)


def _offsets(windows: Windows, channels: int, strides: Strides) -> Host:
    """From a window's corner to each of its values, in the order of the packed weights."""
    steps = [np.arange(w.size) * (w.dilation * stride) for w, stride in zip(windows, strides[2:])]
    table: Host = functools.reduce(np.add.outer, [*steps, np.arange(channels) * strides[1]])
    return table.ravel().astype(np.int64)


def _pack(w: Node, stack: int, tile: Tile) -> Node:
    """From (*stack, column, *depth) to (*stack, panel, *depth, column of the panel), with zeros at the end."""
    columns, depth = w.shape[stack], w.shape[stack + 1 :]
    widths = [(0, 0)] * w.ndim
    widths[stack] = 0, round_up(columns, tile.columns) - columns
    w = padding.lower(pad(w, widths)) if any(widths[stack]) else w
    w = reshape(w, (*w.shape[:stack], w.shape[stack] // tile.columns, tile.columns, *depth))
    return in_order(transpose(w, (*range(stack + 1), *range(stack + 2, w.ndim), stack + 1)))


def lower_matmul(node: Node) -> Node:
    a, b = node.inputs
    tile = choose_tile(b.shape[-1], lanes_for(node.dtype))
    w = _pack(transpose(b, (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)), b.ndim - 2, tile)
    a = broadcast(a if a.strides[-1] == 1 else in_order(a), (*node.shape[:-1], a.shape[-1]))
    return apply(Product(*identity_of(node), tile, None, "rows"), a, w)


def lower_conv(node: Node, conv: Conv) -> Node:
    x, w = node.inputs
    tile = choose_tile(w.shape[0] // conv.groups, lanes_for(node.dtype))
    reading: Reading
    if all(a.size == 1 and a.padded == a.length for a in conv.windows):
        # A stride only picks pixels. Gathered first, they fill the cache's sets evenly and tiles need no taps.
        picked = Slice((*map(range, x.shape[:2]), *(range(0, a.length, a.stride) for a in conv.windows)))
        reading, x = "rows", with_channels_inside(x if x.shape[2:] == node.shape[2:] else apply(picked, x))
        if len(merge_axes(x.shape, range(2, x.ndim), [x.strides])) > 1:
            x = in_order(x, channels_last(x.ndim))
    elif w.shape[1] >= _FEW_CHANNELS:
        reading, x = "windows", with_channels_inside(x)
    else:
        reading, x = (
            "offsets",
            padding.lower(pad(x, [(0, 0), (0, 0), *((a.before, a.after) for a in conv.windows)])),
        )
        conv = replace(
            conv, windows=tuple(replace(a, length=a.padded, before=0, after=0) for a in conv.windows)
        )
    w = reshape(w, (conv.groups, w.shape[0] // conv.groups, *w.shape[1:]))
    w = _pack(transpose(w, (0, 1, *range(3, w.ndim), 2)), 1, tile)
    return apply(Product(*identity_of(node, channels_last_result=True), tile, conv, reading), x, w)
