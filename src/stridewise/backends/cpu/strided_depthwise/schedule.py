"""Depthwise convolution at a long stride."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div, channels_last, round_up
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import specialised
from ....primitives.contraction import Conv
from ....primitives.elementwise import in_order
from ....primitives.views import reshape, transpose
from ...shared.reducer import Reducer
from ...shared.steps import standing_for
from ...shared.summation import MOST_TERMS
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, bind, lanes_for, source_of, tensor, with_channels_inside
from ..depthwise.cuts import DepthwiseAxis
from ..gemm.schedule import ConvGemm
from ..gemm.tiling import SUMS_IN_FLIGHT
from ..launch import Launch
from .kernel import StridedArguments, StridedSchedule, strided_depthwise

# From this stride on, a column serves too few outputs to repay the depthwise kernel's branch for it.
_LEAST_STRIDE = 3
# A column serves enough if the window is more strides long than this, unless the stride is a long one.
_MOST_OVERLAP, _LONG_STRIDE = 4, 8
# In a block. Each output of a tile keeps a pointer in a general register, so few outputs are best.
_MOST_VECTORS = 4


class StridedDepthwise(CpuAlgorithm):
    """Inputs: x, and weights as (*window, channel)."""

    axes: tuple[DepthwiseAxis, ...]
    schedule: StridedSchedule

    @property
    def name(self) -> str:
        return "strided depthwise"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return list(operations) == ["cast"] and all(strides[1] == 1 for strides in operands)

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, prologue: Expression) -> Launch:
        def strides(array: MemRef) -> Strides:
            image, channel, *spatial = array.strides
            return image, *spatial, channel

        (w,), (images, channels, *lengths) = step.weights, step.shape
        size = images * math.prod(lengths)
        task_size = round_up(ceil_div(4 * TASK_ELEMENTS, math.prod(w.shape)), self.schedule.outputs)
        axes = tuple(axis.as_argument() for axis in self.axes)
        arrays = bind(prologue, strides), bind(step.epilogue, strides), tensor(w, w.strides)
        arguments = StridedArguments(*arrays, axes, channels, size, task_size)
        tasks = ceil_div(size, task_size)
        return Launch(strided_depthwise, self.schedule, arguments, tasks, flushes_denormals=True)


def suits(node: Node, conv: Conv) -> bool:
    channels, last = node.shape[1], DepthwiseAxis.of(conv.windows[-1])
    if conv.dot or last.column_stride < _LEAST_STRIDE:
        return False
    if last.column_stride < _LONG_STRIDE and last.size > _MOST_OVERLAP * last.column_stride:
        return False
    x = node.inputs[0]
    return conv.groups == channels == x.shape[1] and channels >= lanes_for(node.dtype) and not _is_expanded(x)


def _is_expanded(x: Node) -> bool:
    """Whether a GEMM makes it from fewer channels. The depthwise kernel takes that in, and never stores x."""
    gemm = source_of(x)
    return isinstance(gemm.primitive, ConvGemm) and gemm.inputs[1].shape[-2] < x.shape[1]


def lower(node: Node, conv: Conv) -> Node:
    (x, w), channels, lanes = node.inputs, specialised(node.shape[1]), lanes_for(node.dtype)
    vectors = ceil_div(channels, lanes * ceil_div(channels, lanes * _MOST_VECTORS))
    reducer, outputs = Reducer("sum", name_of(node.dtype), lanes), ceil_div(SUMS_IN_FLIGHT, vectors)
    schedule = StridedSchedule(reducer, outputs, min(channels, vectors * lanes), conv.taps > MOST_TERMS)
    axes = tuple(map(DepthwiseAxis.of, conv.windows))
    algorithm = StridedDepthwise(*standing_for(node, channels_last(node.ndim)), axes, schedule)
    w = transpose(reshape(w, (channels, *w.shape[2:])), (*range(1, w.ndim - 1), 0))
    return apply(algorithm, with_channels_inside(x), in_order(w))
