"""GEMM for matrix products, and for convolutions whose groups are at least a vector wide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ....ir.dots import INT16, Dot
from ....ir.layout import Range, Strides, ceil_div, channels_last, merge_axes
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import hint, is_static, less, maximum, minimum, select
from ....primitives.assemble import assemble_in_place
from ....primitives.contraction import Conv
from ....primitives.elementwise import in_order
from ....primitives.geometry import Windows, pads_cheaply
from ....primitives.views import broadcast, cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed, offsets
from ...shared.steps import Run, dot_of, extent, has_even_pixels, standing_for, stride_along
from ...shared.summation import MOST_TERMS
from ..algorithm import FEWEST_SPLITS, MANY_TASKS, CpuAlgorithm, bind, lanes_for, with_channels_inside
from ..launch import Launch
from ..loops import Grid, Partition
from ..pad.schedule import padded, padded_windows
from .kernel import Addressing, GemmArguments, GemmSchedule, RegisterTile, WindowAxis, gemm
from .prefetching import Prefetching, Rows
from .tiling import (
    L2_BYTES,
    MATRIX_TILE,
    Blocks,
    choose_tile,
    cut_blocks,
    matmul_tile,
    panel_widths,
    suits_matrices,
    unroll_for,
    windows_suit_matrices,
)

# With fewer channels than this, finding each tap's rows costs more than padding the input first.
FEW_CHANNELS = 16


class Gemm(CpuAlgorithm):
    """Inputs: x, and weights packed as (*stack, group, panel, depth, column)."""

    tile: RegisterTile
    dot: Dot | None
    groups: int = 1
    addressing: Addressing = "rows"
    windows: Windows = ()
    column_axis: ClassVar[int] = -1

    @property
    def name(self) -> str:
        return "direct" if self.addressing in ("indirect", "offsets") else "matmul"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        along_depth = all(strides[self.column_axis] in (0, 1) for strides in operands)
        return not self.windows and along_depth and self.takes_epilogue(node, operands)

    def repeats_prologue(self, node: Node) -> bool:
        return hint(node.inputs[1].nbytes) > L2_BYTES and bool(hint(_divides_weights(node)))

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def _runs(self, step: Step, arrays: list[Strides], stack: Strides) -> tuple[list[Run], Run]:
        """The axes that tasks run over, and those that are rows: as many as share the same weights."""
        axes = [axis for axis in range(len(step.shape)) if axis != self.column_axis % len(step.shape)]
        outer = merge_axes(step.shape, axes, [stack, *arrays])
        rows = outer.pop() if outer and not stack[outer[-1][-1]] else ()
        return outer or [()], rows

    def _panels(self, node: Node) -> int:
        return ceil_div(node.shape[self.column_axis] // self.groups, self.tile.columns)

    def _blocks(self, node: Node, batch: int, rows: int, has_sums: bool) -> Blocks:
        (x, w), panels = node.inputs, self._panels(node)
        batch *= self.groups
        is_packed = self.addressing == "packed"
        row_bytes = w.shape[-2] * x.dtype.itemsize if is_packed else maximum(x.nbytes // (batch * rows), 1)
        least = FEWEST_SPLITS if has_sums else 1
        # A packed block goes through all the panels, so each further one would fetch large weights again.
        tasks = MANY_TASKS
        if is_packed and self.tile.is_matrix:
            tasks = select(less(L2_BYTES, w.nbytes) * _divides_weights(node), minimum(panels, tasks), tasks)
        sizes = batch, rows, row_bytes, w.shape[-2], panels, x.dtype.itemsize
        return cut_blocks(self.tile, *sizes, least, tasks)

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        (w,), x, axis = step.weights, step.main.inputs[0], self.column_axis
        stack = (*w.strides[:-4], *(0,) * len(step.shape))[: len(step.shape)]
        outer, row_run = self._runs(step, [a.strides for a in prologue.arrays + step.epilogue.arrays], stack)
        extents, rows = [extent(step.shape, run) for run in outer], extent(step.shape, row_run)
        columns, channels = step.shape[axis] // self.groups, x.shape[axis] // self.groups

        def strides(array: MemRef, is_input: bool) -> Strides:
            along = array.strides[2:] if is_input and self.windows else (stride_along(array, row_run),)
            inner, width = array.strides[axis], channels if is_input else columns
            return *(stride_along(array, run) for run in outer), width * inner, *along, inner

        blocks = self._blocks(step.main, math.prod(extents), rows, bool(step.epilogue.sums))
        (tile, tiles, tile_blocks, panel_blocks), panels = blocks, self._panels(step.main)
        is_apart = tile.is_matrix and prologue.operands[0].strides[axis] != 1
        addressing = "packed" if len(prologue.formula.terms) > 1 or is_apart else self.addressing
        table, depth = None, w.shape[-2]
        if addressing == "indirect":
            table, depth = np.zeros(int(channels), x.dtype), channels
        if addressing == "offsets":
            channel, *spatial = prologue.operands[0].strides[1:]
            steps = (window.dilation * stride for window, stride in zip(self.windows, spatial))
            table = offsets((*(window.size for window in self.windows), channels), (*steps, channel))

        # Threads take neighbouring tasks, so they divide the first of these coordinates between them.
        grid = [*extents, self.groups, tile_blocks, panel_blocks]
        *images, group, tile_block, panel_block = range(len(grid))
        orders = [group, panel_block, *images, tile_block], [*images, tile_block, group, panel_block]
        by_panel = _divides_weights(step.main) * (addressing != "packed")

        has_full_panels, tails, tail = panel_widths(tile, columns)
        # Unrolled, LLVM would make all the products of pairs before it adds one, and spill them.
        unroll, is_long = 1 if self.dot == INT16 else unroll_for(tile, depth), w.shape[-2] > MOST_TERMS
        schedule = GemmSchedule(tile, addressing, has_full_panels, tails, unroll, is_long, self.dot)
        arguments = GemmArguments(
            bind(prologue, lambda array: strides(array, is_input=True)),
            Tensor(w, (*(stack[run[-1]] if run else 0 for run in outer), *w.strides[-4:-2], Fixed(1))),
            bind(step.epilogue, lambda array: strides(array, is_input=False), tiled=True),
            Grid.either(by_panel, grid, *orders),
            tiles=Partition.of(rows, tiles),
            tile_blocks=Partition.of(tiles, tile_blocks),
            panel_blocks=Partition.of(panels, panel_blocks),
            depth=depth,
            panels=panels,
            windows=tuple(map(WindowAxis.of, self.windows)),
            table=table,
            tail=tail,
            channels=channels,
        )

        def walked(array: MemRef, is_input: bool) -> Rows:
            width = (0 if self.windows else channels) if is_input else columns
            return Rows(array, strides(array, is_input)[: len(outer) + 2], width)

        full = [array for array in step.epilogue.operands if stride_along(array, row_run)]
        outputs = [walked(array, False) for array in (*step.epilogue.results, *full)]
        is_scattered, nbytes = less(1, panel_blocks * self.groups), math.prod(step.shape) * x.dtype.itemsize
        prefetching = Prefetching(schedule, blocks, rows, depth, panels, by_panel, is_scattered)
        arguments = prefetching.added_to(arguments, walked(prologue.operands[0], True), outputs, nbytes)
        packed_rows = ceil_div(tiles, tile_blocks) * tile.rows if addressing == "packed" else 0
        scratch = packed_rows * depth * x.dtype.itemsize
        return Launch(gemm, schedule, arguments, math.prod(grid), scratch, flushes_denormals=True)


class ConvGemm(Gemm):
    """Pixels are the rows, and channels the columns."""

    column_axis = 1

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return has_even_pixels(node.shape, operands)

    def reduction_splits(self, node: Node) -> int:
        return self._blocks(node, node.shape[0], math.prod(node.shape[2:]), has_sums=True).tile_blocks

    def _runs(self, step: Step, arrays: list[Strides], stack: Strides) -> tuple[list[Run], Run]:
        if self.windows or step.epilogue.sums or step.epilogue.results[0].buffer.kind == "scratch":
            return [(0,)], tuple(range(2, len(step.shape)))
        return super()._runs(step, arrays, stack)


def _divides_weights(node: Node) -> int:
    """Where x fits each thread's cache, the threads take different weights, and not different rows."""
    x, w = node.inputs
    return less(x.nbytes, minimum(w.nbytes, 4 * L2_BYTES))


def pack(w: Node, stack: int, tile: RegisterTile, least: int = 1) -> Node:
    """From (*stack, column, *depth) to (*stack, panel, depth, column of the panel), ending in zeros.

    There is room for at least `least` panels.
    """
    columns, depth = w.shape[stack], w.shape[stack + 1 :]

    def in_panels(w: Node) -> Node:
        panels = maximum(ceil_div(w.shape[stack], tile.columns), least)
        w = padded(w, {stack: (0, panels * tile.columns - w.shape[stack])})
        w = reshape(w, (*w.shape[:stack], panels, tile.columns, *depth))
        return transpose(w, (*range(stack + 1), *range(stack + 2, w.ndim), stack + 1))

    full, tail = divmod(columns, tile.columns)
    if w.is_constant or not (is_static(columns) and full and tail) or hint(w.nbytes) <= L2_BYTES:
        packed = in_order(in_panels(w))
    else:  # Only the last panel is copied twice.
        split = full * tile.columns
        parts = [in_panels(cut(w, {stack: span})) for span in (Range(split), Range(split, columns))]
        shape = (*w.shape[:stack], full + 1, *depth, tile.columns)
        spans = (Range(full), Range(full, full + 1))
        regions = [tuple(span if a == stack else Range(n) for a, n in enumerate(shape)) for span in spans]
        packed = assemble_in_place(shape, regions, parts, tuple(range(len(shape))))
    return reshape(packed, (*packed.shape[: stack + 1], math.prod(depth), tile.columns))


def lower_matmul(node: Node) -> Node:
    (a, b), dot = node.inputs, dot_of(node)
    *stack, depth, columns = b.shape
    in_matrices = suits_matrices(dot, depth, depth)
    tile = MATRIX_TILE if in_matrices else matmul_tile(columns, lanes_for(node.dtype), dot)
    w = reshape(transpose(b, (*range(len(stack)), b.ndim - 1, b.ndim - 2)), (*stack, 1, columns, depth))
    w = pack(w, len(stack) + 1, tile, 1 if is_static(columns) else 2)  # An axis of 1 would need a guard.
    # Rows are read value by value, so any strides do. But a cache line for each is too slow to repeat.
    is_read_in_place = a.strides[-1] == 1 or (w.shape[-3] == 1 and not in_matrices)
    a = broadcast(a if is_read_in_place else in_order(a), (*node.shape[:-1], depth))
    return apply(Gemm(*standing_for(node), tile, dot), a, broadcast(w, (*node.shape[:-2], *w.shape[-4:])))


def lower_conv(node: Node, conv: Conv, im2col: bool = False) -> Node:
    """With `im2col`, each task packs its windows into scratch as the rows of a matrix."""
    x, w = node.inputs
    # The tile decides the splits of fused sums, so a symbol must not get another than a plain int.
    tile = choose_tile(int(w.shape[0] // conv.groups), lanes_for(node.dtype), conv.dot)
    if windows_suit_matrices(conv.dot, w.shape[1], conv.windows):
        tile, im2col = MATRIX_TILE, True  # A matrix's rows must be evenly spaced.
    algorithm = ConvGemm(*standing_for(node, channels_last(node.ndim)), tile, conv.dot, conv.groups)
    if all(window.size == 1 and window.padded == window.length for window in conv.windows):
        # A stride only picks pixels. Gathered first, they fill the cache's sets evenly and need no taps.
        strided = {axis: Range(0, a.length, a.stride) for axis, a in enumerate(conv.windows, 2)}
        x = with_channels_inside(cut(x, strided))
        if not has_even_pixels(x.shape, [x.strides]):
            x = in_order(x, channels_last(x.ndim))
    elif im2col or w.shape[1] >= FEW_CHANNELS or not pads_cheaply(conv.windows):
        x = with_channels_inside(x)
        algorithm = replace(algorithm, addressing="packed" if im2col else "indirect", windows=conv.windows)
    else:
        x, windows = padded_windows(x, conv.windows)
        algorithm = replace(algorithm, addressing="offsets", windows=windows)
    w = reshape(w, (conv.groups, w.shape[0] // conv.groups, *w.shape[1:]))
    return apply(algorithm, x, pack(transpose(w, (0, 1, *range(3, w.ndim), 2)), 1, tile))
