"""Steps that are elementwise alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.layout import ceil_div, merge_inner_axes, order_of
from ....ir.plan import MemRef, Step
from ....ir.symbolic import hint, is_static, maximum
from ...shared.arguments import Fixed
from ...shared.steps import Run, crossing_run, extent, stride_along
from ..algorithm import TASK_ELEMENTS, bind, lanes_for_formulas
from ..launch import Launch
from ..loops import Grid, Partition
from .kernel import ElementwiseArguments, TransposeArguments, elementwise, interleaving, transposing

# A transposing task covers this many rows and columns: 32 KB of float32 each way, in whole cache lines.
_BLOCK = 64, 128
# Interleaving unrolls the formula once for each element of the innermost axis.
_MOST_INTERLEAVED = 4


def launch_elementwise(step: Step) -> Launch:
    shape, y = step.shape, step.epilogue
    lanes = lanes_for_formulas(y)
    order = order_of(shape, y.results[0].strides)
    runs = merge_inner_axes(shape, order, [array.strides for array in y.arrays]) or [()]
    members, outer_length = extent(shape, runs[-1]), extent(shape, runs[-2]) if runs[1:] else 1
    # These kernels are right for any length, so one that varies is taken for long, with no guard.
    if (
        is_static(members)
        and members <= lanes // 2
        and (not is_static(outer_length) or outer_length >= lanes)
    ):
        steps = ((stride_along(result, runs[-2]), stride_along(result, runs[-1])) for result in y.results)
        if members <= _MOST_INTERLEAVED and all(pair == (members, 1) for pair in steps):
            return _launch_interleaving(step, runs, lanes)
        runs[-2:] = runs[-1], runs[-2]  # Strided lanes that are all used beat a vector that is mostly masked.
    # The general kernel is right for any length, so only a long one needs a guard.
    elif (across := crossing_run(y.operands, runs, lanes)) and hint(members) >= lanes and members >= lanes:
        outer = [run for run in runs[:-1] if run != across]
        return _launch_transposing(step, [*outer, across, runs[-1]], lanes)
    runs = [()] * (2 - len(runs)) + runs  # One kernel serves one and two axes.
    fused = bind(y, lambda array: tuple(stride_along(array, run) for run in runs), streams=True)
    size = math.prod(shape)
    arguments = ElementwiseArguments(fused, tuple(extent(shape, run) for run in runs), size, TASK_ELEMENTS)
    return Launch(elementwise, lanes, arguments, ceil_div(size, TASK_ELEMENTS))


def _launch_interleaving(step: Step, runs: Sequence[Run], lanes: int) -> Launch:
    *walked, inner = [()] * (3 - len(runs)) + list(runs)
    fused = bind(step.epilogue, lambda array: tuple(stride_along(array, run) for run in (inner, *walked)))
    extents, members = tuple(extent(step.shape, run) for run in walked), extent(step.shape, inner)
    arguments = ElementwiseArguments(fused, extents, math.prod(extents), TASK_ELEMENTS // 4)
    return Launch(interleaving, (lanes, members), arguments, ceil_div(math.prod(extents), TASK_ELEMENTS // 4))


def _launch_transposing(step: Step, runs: Sequence[Run], side: int) -> Launch:
    runs = [()] * (3 - len(runs)) + list(runs)
    *outer, rows, columns = (extent(step.shape, run) for run in runs)

    def strides(array: MemRef) -> tuple[int, ...]:
        *others, row, column = (stride_along(array, run) for run in runs)
        return *others, Fixed(1) if row == 1 else row, column

    extents = [*outer, *(maximum(1, length // block) for length, block in zip((rows, columns), _BLOCK))]
    cuts = Partition.of(rows // side, extents[-2]), Partition.of(columns // side, extents[-1])
    arguments = TransposeArguments(bind(step.epilogue, strides), Grid.of(extents), rows, columns, *cuts)
    return Launch(transposing, side, arguments, math.prod(extents))
