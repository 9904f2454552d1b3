"""Steps that are elementwise alone, and padding."""

from __future__ import annotations

import math

from ....ir.layout import ceil_div, order_of
from ....ir.plan import Expression, Step
from ....primitives.pad import Pad
from ...shared.steps import crossing_run, extent
from ..driver import Properties
from ..kernels.map import SIDE, MapArguments, PadArguments, TransposeArguments, elementwise, pad, transposing
from ..kernels.space import Space
from ..launch import Launch
from .base import GpuAlgorithm, Walk, over_items, tensor

# With a shorter side most of a square would be empty, and neighbouring items share cache lines anyway.
_LEAST_SIDE = 8


def launch_map(device: Properties, step: Step) -> Launch:
    shape, y = step.shape, step.epilogue
    walk = Walk.over(shape, order_of(shape, y.results[0].strides), (array.strides for array in y.arrays))
    can_transpose = device.has_shared_memory and device.group_size >= SIDE and walk.extents[-1] >= _LEAST_SIDE
    if can_transpose and (across := crossing_run(y.operands, walk.runs, _LEAST_SIDE)):
        outer = [run for run in walk.runs[:-1] if run != across]
        rows, columns = extent(shape, across), walk.extents[-1]
        walk = Walk(shape, [*outer, across, walk.runs[-1]])
        groups = [*walk.extents[:-2], ceil_div(rows, SIDE), ceil_div(columns, SIDE)]
        squares = TransposeArguments(walk.bind(y), Space.of(groups), rows, columns)
        return Launch(transposing, None, squares, math.prod(groups), device.group_size)
    walk = walk.in_vectors(device, y)
    arguments = MapArguments(walk.bind(y), walk.space)
    return over_items(device, elementwise, walk.lanes, arguments, walk.space.size)


class Border(GpuAlgorithm):
    padding: Pad

    @property
    def name(self) -> str:
        return "copy"

    def launch(self, step: Step, load: Expression, number: int) -> Launch:
        assert step.anchor
        (x,), (fill,), y, widths = load.operands, step.weights, step.epilogue, self.padding.widths
        padded = {axis for axis, width in enumerate(widths) if any(width)}
        walk = Walk.over(step.shape, step.anchor.order, (array.strides for array in (x, *y.arrays)), padded)
        walk = walk.in_vectors(self.device, load, y, unless=padded)
        borders = tuple((widths[r[0]][0], x.shape[r[0]]) if r and r[0] in padded else None for r in walk.runs)
        arguments = PadArguments(walk.tensor(x), tensor(fill, (0,)), walk.bind(y), walk.space, borders)
        return over_items(self.device, pad, (self.padding.mode, walk.lanes), arguments, walk.space.size)
