"""Gather and scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....ir.dtypes import compute_dtype, name_of
from ....ir.layout import Strides, broadcast_strides, ceil_div
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Step
from ....ir.symbolic import maximum, minimum
from ....lang.memory import compute_element
from ....primitives.elementwise import cast
from ....primitives.gather import Indexed, Scatter
from ....primitives.reduction import Reduce
from ....primitives.views import broadcast, reshape
from ...shared.reducer import Reducer
from ...shared.steps import standing_for
from ...shared.summation import needs_compensation
from ..algorithm import GpuAlgorithm, Walk, over_items, power_of_two_above
from ..driver import Properties
from ..launch import Launch, fault
from ..reduce.schedule import reduce_splits
from .kernel import IndexArguments, IndexSchedule, gather, scatter

# A split of a scatter's indices has at least this many, or a quarter of the elements that it must clear.
_LEAST_SPLIT = 64
# With this few indices, each element can have a work-item of its own that reads them all.
_FEW_INDICES = 8


class Indexing(GpuAlgorithm):
    """A scatter's result gains a first axis, with a partial result for each split of its indices.

    If it `compensates`, as many again follow, which hold the remainders and are summed with the rest.
    """

    indexed: Indexed
    compensates: bool = False
    can_fault: bool = True  # If so, the call waits to hear whether an index was out of range.

    @property
    def name(self) -> str:
        return "scatter" if isinstance(self.indexed, Scatter) else "gather"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return not isinstance(self.indexed, Scatter)

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        (x,), (indices,), y, indexed = prologue.operands, step.weights, step.epilogue, self.indexed
        scatters, shape = isinstance(indexed, Scatter), list(step.shape)
        axis, sizes = indexed.axis + scatters, list[int]()
        index_shape = x.shape if scatters else step.shape
        strides = broadcast_strides(indices.shape, indices.strides, index_shape)
        indices = replace(indices, shape=index_shape, strides=strides)
        if scatters:
            shape[0] = x.shape[0]
            count, others = x.shape[axis], math.prod(shape) // indexed.length
            filling = indexed.length if count <= _FEW_INDICES else ceil_div(self.device.items_to_fill, others)
            shape[axis] = power_of_two_above(minimum(filling, indexed.length))
            sizes = [count, ceil_div(count, shape[0]), shape[axis]]
            sizes += [shape[0] * y.results[0].strides[0]] * self.compensates
        apart, arrays = {0, axis} if scatters else {axis}, (x, indices, *y.arrays)
        walk = Walk.over(tuple(shape), step.main.order, (array.strides for array in arrays), apart)
        varying = {a for a, stride in enumerate(indices.strides) if stride}
        if not (scatters and self.device.has_shared_memory):  # Its splits count on an item for each element.
            walk = walk.in_vectors(self.device, prologue, y, unless=apart | varying)
        reducer = Reducer(getattr(indexed, "kind", "sum"), compute_element(name_of(x.dtype)), walk.lanes)
        schedule = IndexSchedule(reducer, walk.runs.index((axis,)), indexed.wraps)
        tensors = walk.tensor(x), walk.tensor(indices), walk.bind(y)
        report = fault(number) if self.can_fault else None
        arguments = IndexArguments(*tensors, walk.space, indexed.length, report, *sizes)
        kernel = scatter if scatters else gather
        launch = over_items(self.device, kernel, schedule, arguments, walk.space.size)
        return replace(launch, error=indexed.error if self.can_fault else None)


def lower(device: Properties, node: Node, indexed: Indexed) -> Node:
    x, indices = node.inputs
    if not isinstance(indexed, Scatter):
        return apply(Indexing(*standing_for(node), device, indexed), x, indices)
    count, others = x.shape[indexed.axis], node.size // indexed.length
    most = count // maximum(_LEAST_SPLIT, indexed.length // 4)
    splits = maximum(1, minimum(most, ceil_div(device.items_to_fill, others)))
    x = cast(x, compute_dtype(x.dtype))
    compensates = needs_compensation(indexed, x, splits)
    order = 0, *(axis + 1 for axis in node.order)
    spec = Spec.dense((splits * (1 + compensates), *node.shape), x.dtype, order)
    inputs = (broadcast(reshape(a, (1, *a.shape)), (splits, *a.shape)) for a in (x, indices))
    algorithm = Indexing(indexed.label(), indexed.flops(node), spec, device, indexed, compensates)
    partial = apply(algorithm, *inputs)
    return cast(reduce_splits(device, partial, Reduce(indexed.kind, (0,))), node.dtype)
