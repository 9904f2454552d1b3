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
from ...shared.steps import identity_of, reading
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import MANY_TASKS, with_channels_inside
from ..gemm.tiling import FAR_BYTES, SUMS_IN_FLIGHT
from ..launch import Launch
from ..reduce.schedule import sum_parts
from .kernel import strip_gradients
from .schedule import LEAST_WORK, StripAlgorithm, schedule_for
from .tables import Axis

# A part's weights are cleared, and later summed. With this many outputs to a part that cost is small.
_LEAST_TERMS = 128


class StripGradients(StripAlgorithm):
    """Inputs: x and dy. The result is packed weights for each part."""

    def grid(self) -> tuple[int, int]:
        """Parts, and blocks of vectors. A block's weights stay in the second cache."""
        units, cells = self.images * len(self.tables(slides=True).blocks), self.images * self.cells
        fitting = max(2, FAR_BYTES // (self.cell_work * isa.current().vector_bytes))
        blocks = self.vectors if self.schedule.is_turned else ceil_div(self.vectors, fitting)
        tasks = max(1, min(MANY_TASKS, cells * self.cell_work * self.vectors // LEAST_WORK))
        wanted = min(ceil_div(tasks, blocks), cells // _LEAST_TERMS)
        most = MOST_TERMS * ceil_div(self.schedule.outputs, 2)  # A strip's outputs are summed first.
        parts = min(units, max(wanted, ceil_div(cells, most)))
        return parts, max(blocks, min(tasks // (2 * parts), self.vectors // 4))

    def launch(self, step: Step, load: Expression) -> Launch:
        tables, (dw,), grid = self.tables(slides=True), step.epilogue.results, self.grid()
        arguments = self.arguments(tables, load, reading(step.weights[0]), Tensor(dw, dw.strides[:2]), grid)
        scratch = self.scratch_bytes(tables)
        return Launch(
            strip_gradients, self.schedule, arguments, math.prod(grid), scratch, flushes_denormals=True
        )


def lower(node: Node, conv: ConvGradWeight) -> Node:
    (dy, x), (outputs, inputs, *window), axes = node.inputs, node.shape, tuple(map(Axis.of, conv.windows))
    shortest = max(1, axes[-1].outputs // axes[-1].spacing)  # Every strip must be full.
    s = schedule_for(dy, axes[-1], (inputs, outputs // conv.groups), min(SUMS_IN_FLIGHT, shortest))
    algorithm = StripGradients(*identity_of(node), axes, s, *dy.shape[:2])
    if turned := algorithm.turned(True, x, dy):
        algorithm = turned
    else:
        x, dy = with_channels_inside(x), with_channels_inside(dy)
    packed = (algorithm.vectors, *window[:-1], inputs, window[-1], s.reducer.lanes)
    algorithm = replace(algorithm, result=Spec.dense((algorithm.grid()[0], *packed), node.dtype))
    dw = cut(sum_parts(apply(algorithm, x, dy)), {-1: range(s.channels)})
    dw = transpose(dw, (0, dw.ndim - 1, dw.ndim - 3, *range(1, dw.ndim - 3), dw.ndim - 2))
    return cut(reshape(dw, (algorithm.vectors * s.channels, inputs, *window)), {0: range(outputs)})
