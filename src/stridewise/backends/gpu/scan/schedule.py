"""Running totals. A long axis takes its blocks' totals, scans those, and then scans each block from there."""

from __future__ import annotations

from ....ir.dtypes import name_of
from ....ir.layout import Shape, ceil_div
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Step
from ....primitives.scan import Scan
from ...shared.scanner import Scanner
from ...shared.steps import standing_for
from ..algorithm import GpuAlgorithm, Walk, over_items
from ..driver import Properties
from ..launch import Launch
from .kernel import BLOCK, ScanArguments, ScanSchedule, scan


class Scanning(GpuAlgorithm):
    running: Scan
    only_totals: bool = False

    @property
    def name(self) -> str:
        return "scan"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        (x,), y, axis, element = prologue.operands, step.epilogue, self.running.axis, name_of(step.main.dtype)
        arrays = (array.strides for array in (x, *step.weights, *y.arrays))
        walk = Walk.over(_blocks(x.shape, axis), step.main.order, arrays, {axis})
        scanner = Scanner(self.running.kind, element, element)
        schedule = ScanSchedule(scanner, walk.runs.index((axis,)), self.only_totals)
        carries = walk.tensor(step.weights[0]) if step.weights else None
        arguments = ScanArguments(walk.tensor(x), carries, walk.bind(y), walk.space, x.shape[axis])
        return over_items(self.device, scan, schedule, arguments, walk.space.size)


def _blocks(shape: Shape, axis: int) -> Shape:
    return *shape[:axis], ceil_div(shape[axis], BLOCK), *shape[axis + 1 :]


def lower(device: Properties, node: Node, running: Scan) -> Node:
    (x,), carries = node.inputs, []
    if x.shape[running.axis] > BLOCK:
        spec = Spec.dense(_blocks(x.shape, running.axis), x.dtype, x.order)
        totals = apply(Scanning(running.kind, x.size, spec, device, running, only_totals=True), x)
        carries.append(lower(device, apply(running, totals), running))
    return apply(Scanning(*standing_for(node), device, running), x, *carries)
