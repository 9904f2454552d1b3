"""Steps that are elementwise alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....ir.layout import Order, ceil_div, merge_inner_axes, order_of
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import hint, is_static, maximum
from ...shared.arguments import Fixed
from ...shared.steps import Run, crossing_run, extent, stride_along
from ..algorithm import TASK_ELEMENTS, bind, lanes_for_formulas
from ..launch import Launch
from ..loops import Partition
from .kernel import ElementwiseArguments, TransposeArguments, elementwise, interleaving, transposing

# A transposing task covers this many rows and columns: 32 KB of float32 each way, in whole cache lines.
_BLOCK = 64, 128
# Interleaving unrolls the formula once for each element of the innermost axis.
_MOST_INTERLEAVED = 4


def launch_elementwise(step: Step) -> Launch:
    shape, order = step.shape, order_of(step.shape, step.epilogue.results[0].strides)
    y = _forwards(step.epilogue, order)
    step, lanes = step._replace(epilogue=y), lanes_for_formulas(y)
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
        if members > 2 and all(stride_along(array, runs[-1]) in (0, 1) for array in y.arrays):
            lanes = 1 << (int(members) - 1).bit_length()  # A narrow vector beats gathering and scattering.
        else:  # Strided lanes that are all used beat a vector that is mostly masked.
            runs[-2:] = runs[-1], runs[-2]
    elif (across := crossing_run(y.operands, runs, lanes // 2 + 1)) and all(
        tile := [_side(extent(shape, run), lanes) for run in (across, runs[-1])]
    ):
        outer = [run for run in runs[:-1] if run != across]
        return _launch_transposing(step, [*outer, across, runs[-1]], lanes, tile)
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


def _forwards(y: Expression, order: Order) -> Expression:
    """For an operand that is contiguous but backwards along an outer axis, as flipped weights are.

    All arrays are then walked from the other end, so that it can be transposed in tiles.
    """
    steps = {axis: hint(array.strides[axis]) for array in y.operands[:1] for axis in order[:-1]}
    if -1 not in steps.values():
        return y
    axes = [axis for axis, step in steps.items() if step < 0]

    def turned(array: MemRef) -> MemRef:
        last = sum((array.shape[axis] - 1) * array.strides[axis] for axis in axes)
        strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(array.strides))
        return replace(array, offset=array.offset + last * array.dtype.itemsize, strides=strides)

    return y._replace(operands=tuple(map(turned, y.operands)), results=tuple(map(turned, y.results)))


def _side(length: int, lanes: int) -> int:
    """Of a tile to transpose, or 0 for the general kernel. That suits any length, and needs no guard."""
    if is_static(length) and lanes // 2 < length < lanes:
        return length
    return lanes if hint(length) >= lanes and length >= lanes else 0


def _launch_transposing(step: Step, runs: Sequence[Run], lanes: int, tile: Sequence[int]) -> Launch:
    runs, y = [()] * (3 - len(runs)) + list(runs), step.epilogue
    *outer, rows, columns = (extent(step.shape, run) for run in runs)

    def strides(array: MemRef) -> tuple[int, ...]:
        *others, row, column = (stride_along(array, run) for run in runs)
        return *others, Fixed(1) if row == 1 else row, column

    extents = [*outer, *(maximum(1, length // block) for length, block in zip((rows, columns), _BLOCK))]
    cuts = Partition.of(rows // tile[0], extents[-2]), Partition.of(columns // tile[1], extents[-1])
    size = math.prod(extents)
    task_size = maximum(1, TASK_ELEMENTS * extents[-2] * extents[-1] // (rows * columns))
    arguments = TransposeArguments(bind(y, strides), tuple(extents), rows, columns, *cuts, size, task_size)
    return Launch(transposing, (lanes, *tile), arguments, ceil_div(size, task_size))
