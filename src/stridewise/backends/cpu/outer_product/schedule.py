"""The weight gradient of a pointwise convolution on channels-last arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from ....ir.dots import Dot
from ....ir.layout import Range, Strides, ceil_div, merge_inner_axes, round_up
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import deferred
from ....primitives.contraction import ConvGradWeight
from ....primitives.views import cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.steps import extent, reading, stride_along
from ..algorithm import MANY_TASKS, CpuAlgorithm, bind, lanes_for
from ..gemm.kernel import RegisterTile
from ..gemm.tiling import L2_BYTES, LEAST_WORK, odd_lines, step_cost, tiles_for
from ..launch import Launch
from ..loops import Grid, Partition
from ..reduce.schedule import partial_sums, sum_splits
from .kernel import OuterArguments, OuterOperand, outer_products

# Pixels that are packed at once. A panel of them and a tile's rows of the narrow array fit L1 together.
_CHUNK = 96
# The most chunks that one partial sum adds up, which bounds its rounding error.
_MOST_CHUNKS = 256
# In multiply-adds: packing a vector of the narrow operand and of the wide, and summing one of a split.
_NARROW_COST, _WIDE_COST, _PARTIAL_COST = 6, 8, 12


class OuterProducts(CpuAlgorithm):
    """Inputs: the wide array and the narrow one. The result is (split, row, column), in whole tiles."""

    tile: RegisterTile
    dot: Dot | None
    grid: tuple[int, int, int]  # Splits, blocks of rows and blocks of columns.

    @property
    def name(self) -> str:
        return "outer products"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return all(strides[1] in (0, 1) for strides in operands)

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (narrow,), (y,), tile = step.weights, step.epilogue.results, self.tile
        shape, itemsize = narrow.shape, y.dtype.itemsize
        strides = [x.strides for x in (narrow, *prologue.operands)]
        runs = merge_inner_axes(shape, (0, *range(2, len(shape))), strides) or [()]
        pixels, grid = tuple(extent(shape, run) for run in runs), self.grid

        def along(x: MemRef) -> Strides:
            return *(stride_along(x, run) for run in runs), x.strides[1]

        def operand(source: Expression, blocks: int, each: int, packed_at: int, pitch: int) -> OuterOperand:
            channels = source.operands[0].shape[1]
            tiles = Partition.of(ceil_div(channels, each), blocks)
            return OuterOperand(bind(source, along, tiled=True), channels, tiles, packed_at, pitch)

        height = ceil_div(y.shape[1] // tile.rows, grid[1]) * tile.rows
        pitch = odd_lines(round_up(height, tile.lanes), itemsize)
        chunks = ceil_div(math.prod(pixels), _CHUNK)
        arguments = OuterArguments(
            narrow=operand(reading(narrow), grid[1], tile.rows, _CHUNK * tile.columns, pitch),
            wide=operand(prologue, grid[2], tile.columns, Fixed(0), Fixed(tile.columns)),
            y=Tensor(y, (*y.strides[:2], Fixed(1))),
            grid=Grid.of(grid),
            pixels=pixels,
            chunks=Partition.of(math.prod(pixels), chunks),
            splits=Partition.of(chunks, grid[0]),
        )
        schedule, scratch = (tile, self.dot), _CHUNK * (tile.columns + pitch) * itemsize
        return Launch(outer_products, schedule, arguments, math.prod(grid), scratch, flushes_denormals=True)


def suits(node: Node, conv: ConvGradWeight) -> bool:
    is_pointwise = all(window.size == 1 and window.padded == window.length for window in conv.windows)
    is_wide = max(node.shape[:2]) >= lanes_for(node.dtype)
    return is_pointwise and is_wide and conv.groups == 1 and all(x.strides[1] == 1 for x in node.inputs)


def lower(node: Node, conv: ConvGradWeight) -> Node:
    dy, x = node.inputs
    x = cut(x, {axis: Range(0, w.length, w.stride) for axis, w in enumerate(conv.windows, 2)})
    wide, narrow = (dy, x) if dy.shape[1] > x.shape[1] else (x, dy)
    rows, columns = narrow.shape[1], wide.shape[1]

    def cost(tile: RegisterTile) -> float:
        tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        return tiles * step_cost(tile.rows, tile.vectors)

    tile = min(tiles_for(columns, lanes_for(node.dtype)), key=cost)
    padded = round_up(rows, tile.rows), round_up(columns, tile.columns)
    grid = _grid(tile, wide.size // columns, *padded, node.dtype.itemsize)
    result = partial_sums(grid[0], (padded[0], odd_lines(padded[1], node.dtype.itemsize)), node.dtype)
    algorithm = OuterProducts(conv.label(), conv.flops(node), result, tile, conv.dot, grid)
    dw = sum_splits(cut(apply(algorithm, wide, narrow), {1: Range(rows), 2: Range(columns)}), grid[0])
    return reshape(transpose(dw, (1, 0)) if wide is dy else dw, node.shape)


@deferred
@functools.lru_cache(maxsize=256)
def _grid(tile: RegisterTile, pixels: int, rows: int, columns: int, itemsize: int) -> tuple[int, int, int]:
    """The splits, blocks of rows and blocks of columns that make enough tasks for the least extra work."""
    chunks = ceil_div(pixels, _CHUNK)
    wanted = max(1, min(MANY_TASKS, pixels * rows * columns // (tile.lanes * LEAST_WORK)))

    def with_splits(blocks: tuple[int, ...]) -> tuple[int, int, int]:
        splits = max(ceil_div(wanted, math.prod(blocks)), ceil_div(chunks, _MOST_CHUNKS))
        return min(splits, chunks), blocks[0], blocks[1]

    def cost(grid: tuple[int, int, int]) -> tuple[bool, int, float]:
        depth, height, width = (whole / pieces for whole, pieces in zip((pixels, rows, columns), grid))
        is_large = (height * width + _CHUNK * (height + width)) * itemsize > 3 * L2_BYTES
        extra = _NARROW_COST / width + _WIDE_COST / height + _PARTIAL_COST / depth
        return is_large, -min(math.prod(grid), wanted), extra

    def halvings(tiles: int) -> list[int]:
        return sorted({ceil_div(tiles, 1 << i) for i in range(tiles.bit_length() + 1)})

    choices = itertools.product(halvings(rows // tile.rows), halvings(columns // tile.columns))
    return min(map(with_splits, choices), key=cost)
