"""The two ways to run a loop nest: directly in registers, and by tiles in shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ....ir.dtypes import name_of
from ....ir.layout import Shape, Strides, ceil_div, dense_strides, round_up
from ....ir.node import Node
from ....ir.plan import Expression, MemRef, Step, is_light
from ....ir.symbolic import deferred, specialised
from ...shared.arguments import Fixed
from ...shared.summation import MOST_TERMS
from ..algorithm import GpuAlgorithm, bind, over_items, tensor
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from . import kernel
from .kernel import DirectArguments, DirectSchedule, SlidingWindow, TileArguments, TileDimension, TileSchedule
from .loop_nest import LoopNest


class Contraction(GpuAlgorithm):
    """Inputs: a and b."""

    nest: LoopNest

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return is_light(operations) and self.nest.fits("a", node.inputs[0].shape, list(operands))

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return self.nest.fits("y", node.shape, list(operands))

    def _is_long(self, splits: int) -> bool:
        return self.nest.size("depth") > MOST_TERMS * splits

    def _windows(self, unrolled_tap: int | None = None) -> tuple[SlidingWindow, ...]:
        def bound(output: int, tap: int, *numbers: int) -> SlidingWindow:
            stride, dilation, before, length = numbers
            steps = (Fixed(n) if tap == unrolled_tap or n == 1 else n for n in (stride, dilation))
            return SlidingWindow(Fixed(output), Fixed(tap), next(steps), next(steps), before, length)

        return tuple(bound(*axes, w.stride, w.dilation, w.before, w.length) for *axes, w in self.nest.windows)


class Direct(Contraction):
    schedule: DirectSchedule
    splits: tuple[int, ...]  # Split-K, for each axis. If there are several, y's first axis counts them.

    @property
    def name(self) -> str:
        return "direct"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        (b,), s, nest = step.weights, self.schedule, self.nest
        spans = {s.row_axis: s.rows, s.vector_axis: s.vectors * s.lanes}
        cut = [axis for axis in s.threads if nest.axes[axis].role == "depth"]
        offsets = dict(zip(cut, dense_strides(tuple(self.splits[axis] for axis in cut))))

        def strides(operand: str, array: MemRef) -> Strides:
            steps = nest.strides(operand, array)
            if operand == "y":
                steps = tuple(offsets[n] * array.strides[0] if n in cut else x for n, x in enumerate(steps))
            return *steps, steps[s.vector_axis] if s.lanes > 1 else 0

        extents = [
            self.splits[n] if n in cut else ceil_div(nest.axes[n].extent, spans.get(n, 1)) for n in s.threads
        ]
        arguments = DirectArguments(
            bind(prologue, lambda array: (nest.padding(array), *strides("a", array))),
            tensor(b, strides("b", b)),
            bind(step.epilogue, lambda array: strides("y", array)),
            IndexSpace.of(extents),
            extents=tuple(axis.extent for axis in nest.axes),
            splits=tuple(splits if n in cut else Fixed(1) for n, splits in enumerate(self.splits)),
            windows=self._windows(s.row_axis + 1 if s.taps else None),
        )
        s = s._replace(is_long=self._is_long(math.prod(self.splits)))
        return over_items(self.device, kernel.direct, s, arguments, math.prod(extents))


class Tiled(Contraction):
    schedule: TileSchedule
    splits: int  # Split-K. If there are several, the result's first axis counts them.

    @property
    def name(self) -> str:
        return "matmul"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        (b,), s, nest = step.weights, self.schedule, self.nest
        rows, columns, depth = (nest.extents(axes) for axes in (s.rows.axes, s.columns.axes, s.depth))
        tiles = ceil_div(math.prod(rows), s.rows.length), ceil_div(math.prod(columns), s.columns.length)
        groups = [self.splits, *nest.extents(s.batch), *tiles]
        arguments = TileArguments(
            bind(prologue, lambda array: (nest.padding(array), *nest.strides("a", array), 0)),
            tensor(b, (*nest.strides("b", b), 0)),
            bind(step.epilogue, lambda y: (y.strides[0] if self.splits > 1 else 0, *nest.strides("y", y), 0)),
            IndexSpace.of(groups),
            IndexSpace.of(rows),
            IndexSpace.of(columns),
            IndexSpace.of(depth),
            split_depth=round_up(ceil_div(math.prod(depth), self.splits), kernel.DEPTH_STEP),
            windows=self._windows(),
        )
        s = s._replace(is_long=self._is_long(self.splits))
        return Launch(kernel.tiled, s, arguments, math.prod(groups), s.rows.items * s.columns.items)


@deferred
@functools.lru_cache(maxsize=256)
def _cheapest_tile(items: tuple[int, int], shape: Shape, itemsize: int, enough: int) -> tuple[int, int]:
    """Rows and columns for each of `items`, in a batch of GEMMs. Under `enough` work-items, some idle."""
    (down, across), (count, height, width) = items, shape

    def cost(tile: tuple[int, int]) -> float:
        """For each step of depth, a work-item with an m × n tile does m * n FMAs and m + n loads."""
        groups = count * ceil_div(height, tile[0] * down) * ceil_div(width, tile[1] * across)
        return max(groups * down * across, enough) * (math.prod(tile) + 2 * sum(tile) + 4)

    # 32 float32 accumulators and their addresses let three work-groups fit in a compute unit's registers.
    return min(((m, n) for m in (1, 2, 4, 8) for n in (1, 2, 4) if m * n * itemsize <= 128), key=cost)


def tile_schedule(
    device: Properties, nest: LoopNest, a: Node, b: Node, y: Node, shape: Shape, splits: int = 1
) -> TileSchedule:
    """The largest tile that wastes little and fills the device, with the depth split up to `splits` ways.

    It is chosen for `shape`, which is the nest's `gemm_shape` or one that stands for it.
    """
    rows, depth = nest.by_stride(nest.having("row"), "a", a), nest.by_stride(nest.having("depth"), "a", a)
    columns, batch = nest.having("column"), nest.having("batch")
    size = min(device.group_size, 256)
    across = 1 << (size.bit_length() - 1) // 2  # Work-items along the columns: 16 of 256.
    items, enough = (size // across, across), device.items_to_fill // (2 * splits)
    tall, wide = specialised(_cheapest_tile(items, shape, a.dtype.itemsize, enough))

    def least_stride(axes: tuple[int, ...], operand: str, array: Node) -> float:
        strides = nest.strides(operand, array)
        moving = (abs(strides[n]) for n in axes if nest.axes[n].extent > 1 and strides[n])
        return min(moving, default=math.inf)

    # Taps are left out: their stride is as small as the pixels', but they are too few for a coalesced load.
    def along_depth(axes: tuple[int, ...], operand: str, array: Node) -> bool:
        taps = {tap for _, tap, _ in nest.windows}
        ours, others = (tuple(n for n in group if n not in taps) for group in (depth, axes))
        if least_stride(ours, operand, array) < least_stride(others, operand, array):
            return True
        return least_stride(axes, operand, array) > 4 > least_stride(depth, operand, array)

    return TileSchedule(
        name_of(a.dtype),
        batch,
        TileDimension(rows, size // across, tall, along_depth(rows, "a", a)),
        TileDimension(columns, across, wide, along_depth(columns, "b", b)),
        depth,
        stores_along_rows=least_stride(rows, "y", y) < least_stride(columns, "y", y),
    )


def tile_count(nest: LoopNest, s: TileSchedule) -> int:
    counts = (ceil_div(math.prod(nest.extents(dim.axes)), dim.length) for dim in (s.rows, s.columns))
    return math.prod(nest.extents(s.batch)) * math.prod(counts)
