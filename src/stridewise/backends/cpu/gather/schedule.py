"""Gather and scatter."""

from __future__ import annotations

import math

from ....ir.dtypes import compute_dtype, name_of
from ....ir.layout import broadcast_strides, ceil_div, merge_axes, order_of
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import maximum, minimum
from ....primitives.elementwise import cast
from ....primitives.gather import Indexed, Scatter
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ...shared.steps import extent, standing_for, stride_along
from ...shared.summation import needs_compensation
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, lanes_for, tensor
from ..launch import FAULT, Launch
from ..loops import Grid, Partition
from .kernel import IndexArguments, IndexSchedule, gather, scatter

# The narrowest range of the inner axis: whole cache lines.
_LEAST_INNER = 32


class Indexing(CpuAlgorithm):
    indexed: Indexed
    compensates: bool

    @property
    def name(self) -> str:
        return "scatter" if isinstance(self.indexed, Scatter) else "gather"

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (indices,), (y,) = prologue.operands, step.weights, step.epilogue.results
        axis = self.indexed.axis
        count, adds = indices.shape[axis], isinstance(self.indexed, Scatter)
        indexed_shape = (*y.shape[:axis], count, *y.shape[axis + 1 :])
        index_strides = broadcast_strides(indices.shape, indices.strides, indexed_shape)
        indices = MemRef(indices.buffer, indices.offset, y.shape, indices.dtype, index_strides)
        order = order_of(y.shape, y.strides)
        outer = merge_axes(y.shape, (a for a in order if a != axis), [x.strides, index_strides, y.strides])
        inner = outer.pop() if outer and order.index(outer[-1][-1]) > order.index(axis) else ()
        outer = outer or [()]

        def view(array: MemRef) -> Tensor:
            along = array.strides[axis]
            strides = *(stride_along(array, run) for run in outer), Fixed(1) if along == 1 else along
            return tensor(array, (*strides, stride_along(array, inner)))

        width = extent(y.shape, inner)
        pieces = ceil_div(maximum(count, y.shape[axis]) * width, TASK_ELEMENTS)
        index_ranges = 1 if adds else minimum(count, pieces)
        inner_ranges = maximum(1, minimum(width // _LEAST_INNER, pieces // index_ranges))
        grid = [*(extent(y.shape, run) for run in outer), index_ranges, inner_ranges]
        tensors = view(x), view(indices), view(y)
        cuts = Partition.of(count, index_ranges), Partition.of(width, inner_ranges)
        pitch = ceil_div(width, inner_ranges)
        arguments = IndexArguments(*tensors, FAULT, Grid.of(grid), *cuts, self.indexed.length, pitch)
        kind = self.indexed.kind if isinstance(self.indexed, Scatter) else "sum"
        reducer = Reducer(kind, name_of(y.dtype), lanes_for(y.dtype))
        schedule = IndexSchedule(reducer, self.indexed.wraps, bool(inner), self.compensates)
        scratch = self.indexed.length * pitch * y.dtype.itemsize * self.compensates
        kernel = scatter if adds else gather
        return Launch(kernel, schedule, arguments, math.prod(grid), scratch, error=self.indexed.error)


def lower(node: Node, indexed: Indexed) -> Node:
    x, indices = node.inputs
    if isinstance(indexed, Scatter) and (wide := compute_dtype(x.dtype)) != x.dtype:
        return cast(lower(apply(indexed, cast(x, wide), indices), indexed), x.dtype)
    compensates = isinstance(indexed, Scatter) and needs_compensation(indexed, x)
    return apply(Indexing(*standing_for(node), indexed, compensates), x, indices)
