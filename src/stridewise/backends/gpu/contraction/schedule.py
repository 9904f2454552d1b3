"""The two ways to run a nest: directly in registers, and by tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div, dense_strides, round_up
from ....ir.node import Node
from ....ir.plan import Expression, MemRef, Step, is_light
from ...shared.arguments import Fixed
from ...shared.summation import MOST_TERMS
from ..algorithm import GpuAlgorithm, bind, over_items, tensor
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from .kernel import (
    DEPTH_STEP,
    DirectArguments,
    DirectSchedule,
    SlidingWindow,
    TileArguments,
    TileDimension,
    TileSchedule,
    direct,
    tiled,
)
from .loop_nest import LoopNest


class Contraction(GpuAlgorithm):
    """Inputs: a and b."""

    nest: LoopNest

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return is_light(operations) and self.nest.fits("a", node.inputs[0].shape, list(operands))

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return self.nest.fits("y", node.shape, list(operands))

    def _is_long(self, parts: int) -> bool:
        return math.prod(self.nest.extents(self.nest.having("depth"))) > MOST_TERMS * parts

    def _slides(self, unrolled_tap: int | None = None) -> tuple[SlidingWindow, ...]:
        def slide(output: int, tap: int, *numbers: int) -> SlidingWindow:
            stride, dilation, before, length = numbers
            steps = (Fixed(n) if tap == unrolled_tap or n == 1 else n for n in (stride, dilation))
            return SlidingWindow(Fixed(output), Fixed(tap), next(steps), next(steps), before, length)

        return tuple(slide(*axes, w.stride, w.dilation, w.before, w.length) for *axes, w in self.nest.slides)


class Direct(Contraction):
    schedule: DirectSchedule
    # For each axis. If any of the depth has several, the result's first axis counts them.
    parts: tuple[int, ...]

    @property
    def name(self) -> str:
        return "direct"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        (b,), s, nest = step.weights, self.schedule, self.nest
        spans = {s.strip: s.rows, s.across: s.vectors * s.lanes}
        cut = [axis for axis in s.threads if nest.axes[axis].role == "depth"]
        part_steps = dict(zip(cut, dense_strides(tuple(self.parts[axis] for axis in cut))))

        def strides(side: str, array: MemRef) -> Strides:
            steps = nest.strides(side, array)
            if side == "y":
                steps = tuple(
                    part_steps[n] * array.strides[0] if n in cut else own for n, own in enumerate(steps)
                )
            return *steps, steps[s.across] if s.lanes > 1 else 0

        extents = [
            self.parts[n] if n in cut else ceil_div(nest.axes[n].extent, spans.get(n, 1)) for n in s.threads
        ]
        arguments = DirectArguments(
            bind(prologue, lambda array: (nest.padding(array), *strides("a", array))),
            tensor(b, strides("b", b)),
            bind(step.epilogue, lambda array: strides("y", array)),
            IndexSpace.of(extents),
            extents=tuple(axis.extent for axis in nest.axes),
            parts=tuple(parts if n in cut else Fixed(1) for n, parts in enumerate(self.parts)),
            slides=self._slides(s.strip + 1 if s.taps else None),
        )
        s = s._replace(is_long=self._is_long(math.prod(self.parts)))
        return over_items(self.device, direct, s, arguments, math.prod(extents))


class Tiled(Contraction):
    schedule: TileSchedule
    parts: int  # Of the depth. If there are several, the result's first axis counts them.

    @property
    def name(self) -> str:
        return "matmul"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        (b,), s, nest = step.weights, self.schedule, self.nest
        rows, columns, depth = (nest.extents(axes) for axes in (s.rows.axes, s.columns.axes, s.depth))
        tiles = ceil_div(math.prod(rows), s.rows.length), ceil_div(math.prod(columns), s.columns.length)
        groups = [self.parts, *nest.extents(s.batch), *tiles]
        arguments = TileArguments(
            bind(prologue, lambda array: (nest.padding(array), *nest.strides("a", array), 0)),
            tensor(b, (*nest.strides("b", b), 0)),
            bind(step.epilogue, lambda y: (y.strides[0] if self.parts > 1 else 0, *nest.strides("y", y), 0)),
            IndexSpace.of(groups),
            IndexSpace.of(rows),
            IndexSpace.of(columns),
            IndexSpace.of(depth),
            part=round_up(ceil_div(math.prod(depth), self.parts), DEPTH_STEP),
            slides=self._slides(),
        )
        s = s._replace(is_long=self._is_long(self.parts))
        return Launch(tiled, s, arguments, math.prod(groups), s.rows.items * s.columns.items)


def tile_schedule(
    device: Properties, nest: LoopNest, a: Node, b: Node, y: Node, parts: int = 1
) -> TileSchedule:
    """The largest tile that wastes little and fills the device, if the depth is cut into up to `parts`."""
    rows, depth = nest.by_stride(nest.having("row"), "a", a), nest.by_stride(nest.having("depth"), "a", a)
    columns, batch = nest.having("column"), nest.having("batch")
    height, width, count = (math.prod(nest.extents(axes)) for axes in (rows, columns, batch))
    size = min(device.group_size, 256)
    across = 1 << (size.bit_length() - 1) // 2  # Items along the columns: 16 of 256.

    def cost(tile: tuple[int, int]) -> float:
        """An item loads a value of each of its rows and columns for all their products."""
        groups = count * ceil_div(height, tile[0] * (size // across)) * ceil_div(width, tile[1] * across)
        busy = max(groups * size, device.items_to_fill // (2 * parts))
        return busy * (math.prod(tile) + 2 * sum(tile) + 4)

    # 32 sums of float32, with their addresses, leave room for three groups in a unit's registers.
    tiles = [(m, n) for m in (1, 2, 4, 8) for n in (1, 2, 4) if m * n * a.dtype.itemsize <= 128]
    tall, wide = min(tiles, key=cost)

    def nearest(axes: tuple[int, ...], side: str, array: Node) -> float:
        strides = nest.strides(side, array)
        return min(
            (abs(strides[n]) for n in axes if nest.axes[n].extent > 1 and strides[n]), default=math.inf
        )

    # Neighbouring taps lie as near as neighbouring pixels, but are too few to fill a request.
    def along_depth(axes: tuple[int, ...], side: str, array: Node) -> bool:
        taps = {tap for _, tap, _ in nest.slides}
        ours, others = (tuple(n for n in part if n not in taps) for part in (depth, axes))
        if nearest(ours, side, array) < nearest(others, side, array):
            return True
        return nearest(axes, side, array) > 4 > nearest(depth, side, array)

    return TileSchedule(
        name_of(a.dtype),
        batch,
        TileDimension(rows, size // across, tall, along_depth(rows, "a", a)),
        TileDimension(columns, across, wide, along_depth(columns, "b", b)),
        depth,
        stores_along_rows=nearest(rows, "y", y) < nearest(columns, "y", y),
    )


def tile_count(nest: LoopNest, s: TileSchedule) -> int:
    sides = (ceil_div(math.prod(nest.extents(side.axes)), side.length) for side in (s.rows, s.columns))
    return math.prod(nest.extents(s.batch)) * math.prod(sides)
