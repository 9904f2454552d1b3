"""The weight gradient of a pointwise convolution on channels-last arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from ....ir.arrays import CACHE_LINE
from ....ir.layout import Strides, ceil_div, merge_axes, round_up
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Step
from ....primitives.contraction import ConvGradWeight
from ....primitives.views import cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.steps import extent, reading, stride_along
from ..kernels.loops import Cut, Grid
from ..kernels.outer import OuterArguments, Side, outer_products
from ..kernels.product import Tile
from ..launch import Launch
from .base import MANY_TASKS, CpuAlgorithm, bind, lanes_for
from .reduce import sum_parts
from .tiling import FAR_BYTES, LEAST_WORK, step_cost, tiles_for

# Pixels that are staged at once.
_CHUNK = 128
# The most chunks that one partial sum adds up, which bounds its rounding error.
_MOST_CHUNKS = 256
# In multiply-adds: staging a vector of the narrow side and of the wide, and summing one of a partial result.
_NARROW_COST, _WIDE_COST, _PARTIAL_COST = 4, 10, 12


class OuterProducts(CpuAlgorithm):
    """Inputs: the wide array and the narrow one. The result is (part, row, column), in whole tiles."""

    tile: Tile
    blocks: tuple[int, int]  # Of rows and of columns.

    @property
    def name(self) -> str:
        return "outer products"

    def takes_load(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return all(strides[1] in (0, 1) for strides in operands)

    def launch(self, step: Step, load: Expression) -> Launch:
        (narrow,), (y,), tile = step.weights, step.epilogue.results, self.tile
        shape, line = narrow.shape, CACHE_LINE // y.dtype.itemsize
        runs = merge_axes(shape, (0, *range(2, len(shape))), [x.strides for x in (narrow, *load.operands)])
        pixels = tuple(extent(shape, run) for run in runs or [()])
        chunks = ceil_div(math.prod(pixels), _CHUNK)
        sides, staged = [], 0
        for source, each, padded, blocks in zip(
            (reading(narrow), load), (tile.rows, tile.columns), y.shape[1:], self.blocks
        ):
            widest = round_up(ceil_div(padded // each, blocks) * each, tile.lanes)
            pitch = (
                ceil_div(widest, line) | 1
            ) * line  # An odd number of lines fills the cache's sets evenly.
            fused = bind(
                source, lambda x: (*(stride_along(x, run) for run in runs or [()]), x.strides[1]), tiled=True
            )
            sides.append(
                Side(fused, source.operands[0].shape[1], Cut.of(padded // each, blocks), staged, pitch)
            )
            staged += _CHUNK * pitch
        grid = (y.shape[0], *self.blocks)
        arguments = OuterArguments(
            narrow=sides[0],
            wide=sides[1],
            y=Tensor(y, (*y.strides[:2], Fixed(1))),
            grid=Grid.of(grid),
            pixels=pixels,
            chunks=Cut.of(math.prod(pixels), chunks),
            parts=Cut.of(chunks, grid[0]),
        )
        scratch = staged * y.dtype.itemsize
        few_tiles = y.shape[1] // tile.rows * line < tile.columns * self.blocks[0]
        return Launch(
            outer_products, (tile, 1 + few_tiles), arguments, math.prod(grid), scratch, flushes_denormals=True
        )


def suits(node: Node, conv: ConvGradWeight) -> bool:
    is_pointwise = all(window.size == 1 and window.padded == window.length for window in conv.windows)
    is_wide = max(node.shape[:2]) >= lanes_for(node.dtype)
    return is_pointwise and is_wide and conv.groups == 1 and all(x.strides[1] == 1 for x in node.inputs)


def lower(node: Node, conv: ConvGradWeight) -> Node:
    dy, x = node.inputs
    x = cut(x, {axis: range(0, w.length, w.stride) for axis, w in enumerate(conv.windows, 2)})
    wide, narrow = (dy, x) if dy.shape[1] > x.shape[1] else (x, dy)
    rows, columns = narrow.shape[1], wide.shape[1]

    def cost(tile: Tile) -> float:
        return (
            ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * step_cost(tile.rows, tile.vectors)
        )

    tile = min(tiles_for(columns, lanes_for(node.dtype)), key=cost)
    padded = round_up(rows, tile.rows), round_up(columns, tile.columns)
    parts, *blocks = _grid(tile, wide.size // columns, *padded, node.dtype.itemsize)
    result = Spec.dense((parts, *padded), node.dtype)
    algorithm = OuterProducts(conv.label(), conv.flops(node), result, tile, (blocks[0], blocks[1]))
    dw = sum_parts(cut(apply(algorithm, wide, narrow), {1: range(rows), 2: range(columns)}))
    return reshape(transpose(dw, (1, 0)) if wide is dy else dw, node.shape)


@functools.lru_cache(maxsize=256)
def _grid(tile: Tile, pixels: int, rows: int, columns: int, itemsize: int) -> tuple[int, int, int]:
    """The parts, blocks of rows and blocks of columns that make enough tasks for the least extra work."""
    chunks = ceil_div(pixels, _CHUNK)
    wanted = max(1, min(MANY_TASKS, pixels * rows * columns // (tile.lanes * LEAST_WORK)))

    def with_parts(blocks: tuple[int, ...]) -> tuple[int, int, int]:
        parts = max(ceil_div(wanted, math.prod(blocks)), ceil_div(chunks, _MOST_CHUNKS))
        return min(parts, chunks), blocks[0], blocks[1]

    def cost(grid: tuple[int, int, int]) -> tuple[bool, int, float]:
        depth, height, width = (whole / pieces for whole, pieces in zip((pixels, rows, columns), grid))
        is_large = (height * width + _CHUNK * (height + width)) * itemsize > 3 * FAR_BYTES
        extra = _NARROW_COST / width + _WIDE_COST / height + _PARTIAL_COST / depth
        return is_large, -min(math.prod(grid), wanted), extra

    counts = (
        {ceil_div(tiles, 1 << i) for i in range(12)} for tiles in (rows // tile.rows, columns // tile.columns)
    )
    return min(map(with_parts, itertools.product(*map(sorted, counts))), key=cost)
