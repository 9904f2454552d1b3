"""Running totals. Each line is added up in order, so the sums of values that are not negative never fall."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.dtypes import FLOAT32, name_of
from ....ir.layout import Strides, ceil_div, merge_axes, round_up
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step, is_light
from ....primitives.scan import Scan
from ...shared.scanner import Scanner
from ...shared.steps import extent, standing_for, stride_along
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, bind, lanes_for_formulas
from ..launch import Launch
from .kernel import STATE_BYTES, ScanArguments, ScanSchedule, scan_inner, scan_outer

# A task takes this many neighbouring lines, so that it reads enough of each row for the hardware to prefetch.
_LEAST_COLUMNS = 512


class Scanning(CpuAlgorithm):
    scan: Scan

    @property
    def name(self) -> str:
        return "scan"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return is_light(operations)  # Along the innermost axis it has no vectors.

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        (kind, axis), shape, order = (self.scan.kind, self.scan.axis), step.shape, step.main.order
        arrays = [array.strides for array in (*prologue.arrays, *step.epilogue.arrays)]
        others = merge_axes(shape, (a for a in order if a != axis), arrays)
        is_inner = not others or order.index(others[-1][-1]) < order.index(axis)
        others = [()] * (2 - len(others)) + others  # One kernel serves up to two other axes.
        walked = [*others, (axis,)] if is_inner else [*others[:-1], (axis,), others[-1]]

        def strides(array: MemRef) -> Strides:
            return tuple(stride_along(array, run) for run in walked)

        extents = tuple(extent(shape, run) for run in others)
        lines, task_size = math.prod(extents), ceil_div(TASK_ELEMENTS, shape[axis])
        task_size = task_size if is_inner else round_up(task_size, _LEAST_COLUMNS)
        x, y = bind(prologue, strides), bind(step.epilogue, strides)
        element = name_of(step.main.dtype)
        scanner = Scanner(
            kind, element, "float64" if (kind, step.main.dtype) == ("sum", FLOAT32) else element
        )
        schedule = ScanSchedule(scanner, 1 if is_inner else lanes_for_formulas(prologue, step.epilogue))
        arguments = ScanArguments(x, y, extents, shape[axis], lines, task_size)
        kernel, scratch = (scan_inner, 0) if is_inner else (scan_outer, 2 * STATE_BYTES)
        return Launch(kernel, schedule, arguments, ceil_div(lines, task_size), scratch)


def lower(node: Node, scan: Scan) -> Node:
    return apply(Scanning(*standing_for(node), scan), *node.inputs)
