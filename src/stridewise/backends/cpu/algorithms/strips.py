"""Depthwise and narrow-group convolution, and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div
from ....ir.node import Host, Node, apply
from ....ir.plan import Expression, Operand, Step, is_light
from ....primitives.contraction import Conv
from ....primitives.elementwise import in_order
from ....primitives.geometry import Window, Windows
from ....primitives.reduction import Kind, Pool
from ....primitives.views import reshape, transpose
from .. import isa
from ..kernels.loops import Cut, Grid
from ..kernels.reduce import Reducer
from ..kernels.strips import StripArguments, StripSchedule, strips
from ..launch import Launch
from .base import MANY_TASKS, CpuAlgorithm, bind, identity_of, lanes_for, with_channels_inside
from .pad import padded
from .reduce import is_side_sum

# Enough independent sums for two pipes with a latency of four cycles. More would only lengthen the code.
_OUTPUTS = 8
# The columns of a chunk are flags in one 64-bit word.
_MOST_COLUMNS = 62
# Vector operations in the smallest task, about 2 µs.
_LEAST_WORK = 8_000


@dataclass(frozen=True)
class Strips(CpuAlgorithm):
    windows: Windows
    schedule: StripSchedule

    @property
    def name(self) -> str:
        return "strips"

    def takes_load(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        is_depthwise = self.schedule.group_inputs == 1
        return is_depthwise and is_light(operations) and all(strides[1] in (0, 1) for strides in operands)

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def takes_sum(self, node: Node, reduction: Node) -> bool:
        return is_side_sum(node, reduction)

    def partial_sums(self, node: Node) -> int:
        return math.prod(self._grid(node)[1:-1])

    def _grid(self, node: Node) -> list[int]:
        """A task is one line, or where lines are few, some of a line's channels and then of its strips."""
        images, channels, *lines, _ = node.shape
        s, window = self.schedule, self.windows[-1]
        vectors, count = ceil_div(channels, s.channels), len(_strips(window, s.outputs))
        line_work = vectors * window.outputs * s.group_inputs * math.prod(w.size for w in self.windows)
        wanted = max(1, min(ceil_div(MANY_TASKS, images * math.prod(lines)), line_work // _LEAST_WORK))
        vector_blocks = min(wanted, ceil_div(vectors, 8))
        # A side sum adds up a block's strips one by one, so a very long line is always cut.
        strip_blocks = min(count, max(wanted // vector_blocks, ceil_div(count, 256)))
        return [images, *lines, strip_blocks, vector_blocks]

    def launch(self, step: Step, load: Expression) -> Launch:
        assert step.anchor
        *others, window = self.windows
        grid, table = self._grid(step.anchor), _strips(window, self.schedule.outputs)
        vectors = ceil_div(step.shape[1], self.schedule.channels)
        w = step.weights[0] if step.weights else None

        def strides(array: Operand) -> Strides:
            return array.strides[0], *array.strides[2:], array.strides[1]

        arguments = StripArguments(
            bind(load, strides),
            w,
            bind(step.epilogue, strides, tiled=True),
            Grid.of(grid),
            taps=tuple(map(_taps, others)),
            sizes=tuple(other.size for other in others),
            dilations=tuple(other.dilation for other in others),
            strips=table,
            strip_blocks=Cut.of(len(table), grid[-2]),
            vector_blocks=Cut.of(vectors, grid[-1]),
            spacing=_spacing(window),
            dilation=window.dilation,
            vectors=vectors,
            vector_weights=math.prod(w.shape[1:]) if w else 0,
        )
        return Launch(strips, self.schedule, arguments, math.prod(grid), flushes_denormals=w is not None)


def _spacing(window: Window) -> int:
    """Outputs this far apart have windows on the same lattice of columns."""
    return window.dilation // math.gcd(window.stride, window.dilation)


def _column_stride(window: Window) -> int:
    return window.stride * _spacing(window) // window.dilation


def _taps(window: Window) -> Host:
    origins = np.arange(window.outputs) * window.stride - window.before
    return np.stack([origins, *window.taps_between(0, window.length)], axis=1).astype(np.int64)


def _strips(window: Window, most: int) -> Host:
    """Cuts a line into strips of nearly equal length."""
    rows = []
    for phase in range(min(_spacing(window), window.outputs)):
        outputs = range(phase, window.outputs, _spacing(window))
        count = ceil_div(len(outputs), most)
        for strip in range(count):
            cells = outputs[strip * len(outputs) // count : (strip + 1) * len(outputs) // count]
            origin = cells[0] * window.stride - window.before
            needed = (len(cells) - 1) * _column_stride(window) + window.size
            first, end = (
                min(max(ceil_div(edge - origin, window.dilation), 0), needed) for edge in (0, window.length)
            )
            rows.append((cells[0], len(cells), origin, first, end))
    return np.array(rows, np.int64)


def _schedule(
    node: Node, kind: Kind, window: Window, group_inputs: int = 1, group_outputs: int = 1
) -> StripSchedule:
    lanes, stride = lanes_for(node.dtype), _column_stride(window)
    # Beside the sums, registers hold a chunk's weights, the column, and the column permuted.
    most_taps = min(isa.current().registers - _OUTPUTS - 1 - (group_inputs * group_outputs > 1), 16)
    chunk = ceil_div(window.size, ceil_div(window.size, most_taps))
    outputs = min(_OUTPUTS, (_MOST_COLUMNS - chunk) // stride + 1)
    channels = lanes // group_outputs * group_outputs or lanes
    return StripSchedule(
        Reducer(kind, name_of(node.dtype), lanes),
        outputs,
        stride,
        window.size,
        chunk,
        group_inputs,
        group_outputs,
        channels,
        tail=node.shape[1] % channels,
    )


def suits(node: Node, conv: Conv) -> bool:
    """Whether the groups are too narrow for a product's tile, which spreads one input over all lanes."""
    outputs, inputs, *_ = node.inputs[1].shape
    outputs, lanes = outputs // conv.groups, lanes_for(node.dtype)
    if conv.groups == 1:
        return False
    if outputs > lanes:
        return outputs % lanes == 0 and inputs < lanes // 2
    return inputs <= lanes or 2 * outputs > lanes


def lower_conv(node: Node, conv: Conv) -> Node:
    x, w = node.inputs
    outputs, inputs, *window = w.shape
    schedule = _schedule(node, "sum", conv.windows[-1], inputs, outputs // conv.groups)
    vectors = ceil_div(outputs, schedule.channels)
    w = padded(w, {0: (0, vectors * schedule.channels - outputs)})
    w = reshape(w, (vectors, schedule.channels, inputs, *window))
    w = padded(w, {1: (0, schedule.reducer.lanes - schedule.channels)})
    w = in_order(transpose(w, (0, *range(3, w.ndim - 1), 2, w.ndim - 1, 1)))
    algorithm = Strips(*identity_of(node, channels_last_result=True), conv.windows, schedule)
    return apply(algorithm, with_channels_inside(x), w)


def lower_pool(node: Node, pool: Pool) -> Node:
    schedule = _schedule(node, pool.kind, pool.windows[-1])
    algorithm = Strips(*identity_of(node, channels_last_result=True), pool.windows, schedule)
    return apply(algorithm, with_channels_inside(node.inputs[0]))
