"""The weight gradient of depthwise and narrow-group convolution."""

from __future__ import annotations

import math
from dataclasses import replace

from ....ir.layout import Range, ceil_div
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....ir.symbolic import maximum, minimum
from ....primitives.contraction import ConvGradWeight
from ....primitives.views import cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.steps import reading, standing_for
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import MANY_TASKS, with_channels_inside
from ..gemm.tiling import L2_BYTES, SUMS_IN_FLIGHT
from ..launch import Launch
from ..reduce.schedule import partial_sums, sum_splits
from .cuts import DepthwiseAxis
from .kernel import depthwise_weight_gradient
from .schedule import LEAST_WORK, DepthwiseAlgorithm, schedule_for

# A split's weights are cleared, and later summed. With this many outputs to a split that cost is small.
_LEAST_TERMS = 128
# Every tile must be full, so a short row takes a narrower one. Each width is a kernel and a class of sizes.
_TILES = SUMS_IN_FLIGHT, SUMS_IN_FLIGHT - 1, 4, 2


class DepthwiseWeightGradient(DepthwiseAlgorithm):
    """Inputs: x and dy. The result is packed weights for each split."""

    def grid(self) -> tuple[int, int]:
        """Splits, and blocks of vectors. A block's weights stay in L2."""
        units, pixels = self.images * self.blocks().number, self.images * self.pixels
        fitting = max(2, L2_BYTES // (self.pixel_work * isa.current().vector_bytes))
        blocks = self.vectors if self.schedule.is_packed else ceil_div(self.vectors, fitting)
        tasks = maximum(1, minimum(MANY_TASKS, pixels * self.pixel_work * self.vectors // LEAST_WORK))
        wanted = minimum(ceil_div(tasks, blocks), pixels // _LEAST_TERMS)
        most = MOST_TERMS * ceil_div(self.schedule.outputs, 2)  # A tile's outputs are summed first.
        splits = minimum(units, maximum(wanted, ceil_div(pixels, most)))
        return splits, maximum(blocks, minimum(tasks // (2 * splits), self.vectors // 4))

    def launch(self, step: Step, prologue: Expression) -> Launch:
        blocks, (dw,), grid = self.blocks(), step.epilogue.results, self.grid()
        dy, w = reading(step.weights[0]), Tensor(dw, dw.strides[:2])
        arguments, scratch = self.arguments(blocks, prologue, dy, w, grid), self.scratch_bytes(blocks)
        kernel = depthwise_weight_gradient
        return Launch(kernel, self.schedule, arguments, math.prod(grid), scratch, flushes_denormals=True)


def lower(node: Node, conv: ConvGradWeight) -> Node:
    (dy, x), (outputs, inputs, *window) = node.inputs, node.shape
    axes = tuple(map(DepthwiseAxis.of, conv.windows))
    shortest = axes[-1].outputs // axes[-1].spacing
    tile = next((n for n in _TILES if n <= shortest), 1)
    s = schedule_for(dy, axes[-1], (inputs, outputs // conv.groups), tile)
    algorithm = DepthwiseWeightGradient(*standing_for(node), axes, s, *dy.shape[:2])
    if packed := algorithm.with_packing(True, x, dy):
        algorithm = packed
    else:
        x, dy = with_channels_inside(x), with_channels_inside(dy)
    shape = (algorithm.vectors, *window[:-1], inputs, window[-1], s.reducer.lanes)
    splits, _ = algorithm.grid()
    algorithm = replace(algorithm, result=partial_sums(splits, shape, node.dtype))
    dw = cut(sum_splits(apply(algorithm, x, dy), splits), {-1: Range(s.channels)})
    dw = transpose(dw, (0, dw.ndim - 1, dw.ndim - 3, *range(1, dw.ndim - 3), dw.ndim - 2))
    return cut(reshape(dw, (algorithm.vectors * s.channels, inputs, *window)), {0: Range(outputs)})
