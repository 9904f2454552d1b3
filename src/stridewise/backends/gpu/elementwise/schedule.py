"""Steps that are elementwise alone."""

from __future__ import annotations

import math

from ....ir.layout import ceil_div, order_of
from ....ir.plan import Step
from ...shared.steps import crossing_run, extent
from ..algorithm import Walk, over_items
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from .kernel import SIDE, ElementwiseArguments, TransposeArguments, elementwise, transposing

# With a shorter side most of a tile would be empty, and neighbouring work-items share cache lines anyway.
_LEAST_SIDE = 8


def launch_elementwise(device: Properties, step: Step) -> Launch:
    shape, y = step.shape, step.epilogue
    walk = Walk.over(shape, order_of(shape, y.results[0].strides), (array.strides for array in y.arrays))
    can_transpose = device.has_shared_memory and device.group_size >= SIDE and walk.extents[-1] >= _LEAST_SIDE
    if can_transpose and (across := crossing_run(y.operands, walk.runs, _LEAST_SIDE)):
        outer = [run for run in walk.runs[:-1] if run != across]
        rows, columns = extent(shape, across), walk.extents[-1]
        walk = Walk(shape, [*outer, across, walk.runs[-1]])
        groups = [*walk.extents[:-2], ceil_div(rows, SIDE), ceil_div(columns, SIDE)]
        tiles = TransposeArguments(walk.bind(y), IndexSpace.of(groups), rows, columns)
        return Launch(transposing, None, tiles, math.prod(groups), device.group_size)
    walk = walk.in_vectors(device, y)
    arguments = ElementwiseArguments(walk.bind(y), walk.space)
    return over_items(device, elementwise, walk.lanes, arguments, walk.space.size)
