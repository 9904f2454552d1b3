"""Padding as a step of its own."""

from __future__ import annotations

from ....ir.plan import Expression, Step
from ....ir.symbolic import may_be_nonzero
from ....primitives.pad import Pad
from ..algorithm import GpuAlgorithm, Walk, over_items, tensor
from ..launch import Launch
from .kernel import PadArguments, pad


class Padding(GpuAlgorithm):
    padding: Pad

    @property
    def name(self) -> str:
        return "copy"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        (x,), (fill,), y, widths = prologue.operands, step.weights, step.epilogue, self.padding.widths
        padded = {axis for axis, width in enumerate(widths) if any(map(may_be_nonzero, width))}
        walk = Walk.over(step.shape, step.main.order, (array.strides for array in (x, *y.arrays)), padded)
        walk = walk.in_vectors(self.device, prologue, y, unless=padded)
        borders = tuple((widths[r[0]][0], x.shape[r[0]]) if r and r[0] in padded else None for r in walk.runs)
        arguments = PadArguments(walk.tensor(x), tensor(fill, (0,)), walk.bind(y), walk.space, borders)
        return over_items(self.device, pad, (self.padding.mode, walk.lanes), arguments, walk.space.size)
