"""Sampling at a grid."""

from __future__ import annotations

from ....ir.dtypes import name_of
from ....ir.layout import Strides
from ....ir.plan import Expression, MemRef, Step
from ...shared.access import Tensor
from ...shared.reducer import Reducer
from ...shared.steps import reading
from ..algorithm import GpuAlgorithm, Walk, over_items, tensor
from ..launch import Launch
from .kernel import SampleArguments, sample


class Sampling(GpuAlgorithm):
    @property
    def name(self) -> str:
        return "sample"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        (x,), (indices, weights), y = prologue.operands, step.weights, step.epilogue
        walk = Walk.over(step.shape, step.main.order, (), range(3))
        walk = walk.in_vectors(self.device, reading(x), y, unless=(0, 2))

        def view(array: MemRef, first: int, strides: Strides) -> Tensor:
            return tensor(array, (array.strides[first], *(strides[axis] for (axis,) in walk.runs)))

        taps = (view(array, 2, (array.strides[0], 0, array.strides[3])) for array in (indices, weights))
        tensors = view(x, 2, (*x.strides[:2], 0)), next(taps), next(taps)
        arguments = SampleArguments(*tensors, walk.bind(y), walk.space, x.shape[2], indices.shape[2])
        reducer = Reducer("sum", name_of(x.dtype), walk.lanes)
        return over_items(self.device, sample, reducer, arguments, walk.space.size)
