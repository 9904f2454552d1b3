"""The weight gradient of depthwise and narrow-group convolution."""

from __future__ import annotations

import math
from dataclasses import replace

from ....ir.layout import ceil_div
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Step
from ....primitives.contraction import ConvGradWeight
from ....primitives.views import cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.steps import reading, standing_for
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import MANY_TASKS, with_channels_inside
from ..gemm.tiling import L2_BYTES, SUMS_IN_FLIGHT
from ..launch import Launch
from ..reduce.schedule import sum_splits
from .kernel import depthwise_weight_gradient
from .schedule import LEAST_WORK, DepthwiseAlgorithm, schedule_for
from .tables import DepthwiseAxis

# A split's weights are cleared, and later summed. With this many outputs to a split that cost is small.
_LEAST_TERMS = 128


class DepthwiseWeightGradient(DepthwiseAlgorithm):
    """Inputs: x and dy. The result is packed weights for each split."""

    def grid(self) -> tuple[int, int]:
        """Splits, and blocks of vectors. A block's weights stay in L2."""
        units, pixels = self.images * len(self.tables(overlaps=True).blocks), self.images * self.pixels
        fitting = max(2, L2_BYTES // (self.pixel_work * isa.current().vector_bytes))
        blocks = self.vectors if self.schedule.is_packed else ceil_div(self.vectors, fitting)
        tasks = max(1, min(MANY_TASKS, pixels * self.pixel_work * self.vectors // LEAST_WORK))
        wanted = min(ceil_div(tasks, blocks), pixels // _LEAST_TERMS)
        most = MOST_TERMS * ceil_div(self.schedule.outputs, 2)  # A tile's outputs are summed first.
        splits = min(units, max(wanted, ceil_div(pixels, most)))
        return splits, max(blocks, min(tasks // (2 * splits), self.vectors // 4))

    def launch(self, step: Step, prologue: Expression) -> Launch:
        tables, (dw,), grid = self.tables(overlaps=True), step.epilogue.results, self.grid()
        dy, w = reading(step.weights[0]), Tensor(dw, dw.strides[:2])
        arguments, scratch = self.arguments(tables, prologue, dy, w, grid), self.scratch_bytes(tables)
        kernel = depthwise_weight_gradient
        return Launch(kernel, self.schedule, arguments, math.prod(grid), scratch, flushes_denormals=True)


def lower(node: Node, conv: ConvGradWeight) -> Node:
    (dy, x), (outputs, inputs, *window) = node.inputs, node.shape
    axes = tuple(map(DepthwiseAxis.of, conv.windows))
    shortest = max(1, axes[-1].outputs // axes[-1].spacing)  # Every tile must be full.
    s = schedule_for(dy, axes[-1], (inputs, outputs // conv.groups), min(SUMS_IN_FLIGHT, shortest))
    algorithm = DepthwiseWeightGradient(*standing_for(node), axes, s, *dy.shape[:2])
    if packed := algorithm.with_packing(True, x, dy):
        algorithm = packed
    else:
        x, dy = with_channels_inside(x), with_channels_inside(dy)
    shape = (algorithm.vectors, *window[:-1], inputs, window[-1], s.reducer.lanes)
    algorithm = replace(algorithm, result=Spec.dense((algorithm.grid()[0], *shape), node.dtype))
    dw = cut(sum_splits(apply(algorithm, x, dy)), {-1: range(s.channels)})
    dw = transpose(dw, (0, dw.ndim - 1, dw.ndim - 3, *range(1, dw.ndim - 3), dw.ndim - 2))
    return cut(reshape(dw, (algorithm.vectors * s.channels, inputs, *window)), {0: range(outputs)})
