"""Depthwise and narrow-group convolution with both gradients, and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....ir.dtypes import name_of
from ....ir.layout import Shape, Strides, ceil_div, channels_last, merge_axes
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Operand, Step, is_light
from ....primitives.contraction import Convolution
from ....primitives.elementwise import in_order
from ....primitives.pool import Pool
from ....primitives.reduction import Kind
from ....primitives.views import cut, reshape, transpose
from .. import isa
from ..kernels.access import Tensor
from ..kernels.loops import Cut, Grid
from ..kernels.reduce import Reducer
from ..kernels.strips import Stream, StripArguments, StripSchedule, strip_gradients, strips
from ..launch import Fixed, Launch
from .base import (
    MANY_TASKS,
    CpuAlgorithm,
    bind,
    identity_of,
    is_channels_first,
    lanes_for,
    reading,
    stride_along,
    with_channels_inside,
)
from .pad import padded
from .reduce import is_side_sum, sum_parts
from .strip_tables import Axis, Tables, cut_into_blocks, other_axes

# Enough independent sums for two pipes with a latency of four cycles. More would only lengthen the code.
_OUTPUTS = 8
# The columns of a chunk are flags in one 64-bit word.
_MOST_COLUMNS = 62
# Vector operations in the smallest task, about 2 µs.
_LEAST_WORK = 8_000
# A turned block of this size stays in the second cache beside its sources. One far larger is not turned.
_TURNED_BYTES, _MOST_TURNED_BYTES = 128 << 10, 4 << 20
# Arrays this large come from beyond the caches.
_PREFETCHED_BYTES = 8 << 20
# With this many taps a copy that fills the cache's sets evenly repays itself, even from channels-last.
_WIDE_WINDOW = 80
# The most outputs that one side sum or one part of a weight gradient adds up, which bounds the rounding error.
_MOST_TERMS = 4096


class Strips(CpuAlgorithm):
    """Inputs: x, and packed weights unless it pools."""

    axes: tuple[Axis, ...]
    schedule: StripSchedule
    images: int
    channels: int

    @property
    def name(self) -> str:
        return "turned strips" if self.schedule.is_turned else "strips"

    def takes_load(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        if self.schedule.is_turned:  # Each value is loaded once, but for the edges of blocks.
            x = node.inputs[0]
            return (
                is_channels_first(x)
                and all(s[-1] in (0, 1) for s in operands)
                and _is_flat(x.shape, operands)
            )
        is_depthwise = self.schedule.group_inputs == 1
        return is_depthwise and is_light(operations) and all(strides[1] in (0, 1) for strides in operands)

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return not self.schedule.is_turned or _is_flat(node.shape, operands)

    def takes_sum(self, node: Node, reduction: Node) -> bool:
        return is_side_sum(node, reduction)

    def partial_sums(self, node: Node) -> int | None:
        return None if self.schedule.is_turned else len(self.tables().blocks)

    @property
    def vectors(self) -> int:
        return ceil_div(self.channels, self.schedule.channels)

    @property
    def _cell_work(self) -> int:
        return self.schedule.group_inputs * math.prod(axis.size for axis in self.axes)

    def tables(self, slides: bool = False) -> Tables:
        """A block is as large as the cache allows when turned, and otherwise as small as is worth a task."""
        s, cells = self.schedule, math.prod(axis.outputs for axis in self.axes)
        if s.is_turned:
            inputs_each = math.prod(axis.length for axis in self.axes) / cells
            cell_bytes = (inputs_each * s.turned_width + s.reducer.lanes) * self.result.dtype.itemsize
            most, wanted = int(_TURNED_BYTES / cell_bytes), ceil_div(MANY_TASKS, self.images * self.vectors)
            size = max(min(most, max(cells // wanted, _LEAST_WORK // self._cell_work)), s.reducer.lanes)
        else:
            size = min(
                _MOST_TERMS,
                max(
                    self.axes[-1].outputs if self.axes[1:] else cells * self.images // MANY_TASKS,
                    _LEAST_WORK // (self._cell_work * self.vectors),
                    1,
                ),
            )
        return cut_into_blocks(self.axes, s.outputs, size, s.reducer.lanes if s.is_turned else 0, slides)

    def scratch_bytes(self, tables: Tables) -> int:
        s, spans = self.schedule, tables.blocks[:, 5::2] - tables.blocks[:, 4::2]
        return (
            int((spans @ (s.turned_width, s.reducer.lanes)).max()) * self.result.dtype.itemsize * s.is_turned
        )

    def _vector_blocks(self, parts: int, cells: int) -> int:
        if self.schedule.is_turned:
            return self.vectors
        worthwhile = cells * self._cell_work * self.vectors // (parts * _LEAST_WORK)
        return max(1, min(ceil_div(MANY_TASKS, parts), worthwhile, self.vectors // 4))

    def launch(self, step: Step, load: Expression) -> Launch:
        tables, w = self.tables(), step.weights[0] if step.weights else None
        parts = self.images * len(tables.blocks)
        weights = Tensor(w, (Fixed(0), w.strides[0] if w else Fixed(0)))
        arguments, tasks = self._arguments(
            tables, load, step.epilogue, weights, parts, self._vector_blocks(parts, step_cells(step.shape))
        )
        return Launch(
            strips, self.schedule, arguments, tasks, self.scratch_bytes(tables), flushes_denormals=bool(w)
        )

    def _streams(self, x: Operand, y: Operand, covers_lines: bool) -> tuple[Stream, Stream]:
        if self.schedule.is_turned or not covers_lines or x.nbytes + y.nbytes < _PREFETCHED_BYTES:
            return Stream(0, 0), Stream(0, 0)
        *others, last = self.axes
        visits = (
            math.prod(y.shape[2:-1])
            * ceil_div(last.outputs, self.schedule.outputs)
            * self.vectors
            * y.shape[0]
        )
        # The first row of x that this line does not need, or in one dimension two strips ahead.
        x_lead = sum(
            (a.size - 1) * a.dilation // a.spread * stride for a, stride in zip(others, x.strides[2:])
        )
        x_lead += (
            x.strides[-2]
            if others
            else (2 * _OUTPUTS * last.stride + last.size) * last.dilation * x.strides[-1]
        )
        y_lead = y.strides[-2] if others else 2 * _OUTPUTS * last.spacing * y.strides[-1]
        return Stream(x_lead, ceil_div(x.nbytes, visits)), Stream(y_lead, ceil_div(y.nbytes, visits))

    def _arguments(
        self, tables: Tables, x: Expression, y: Expression, w: Tensor, parts: int, vector_blocks: int
    ) -> tuple[StripArguments, int]:
        def strides(array: Operand) -> Strides:
            image, channel, *spatial = array.strides
            if self.schedule.is_turned:
                return (
                    image,
                    Fixed(1) if channel == 1 else channel,
                    stride_along(array, tuple(range(2, len(array.shape)))),
                )
            return image, *spatial, channel

        last, blocks = self.axes[-1], len(tables.blocks)
        # Turned, neighbouring tasks go on through the same planes. Otherwise they share their lines of x.
        order = (1, 0) if self.schedule.is_turned and blocks > 1 else (0, 1)
        arguments = StripArguments(
            bind(x, strides),
            bind(y, strides, tiled=not self.schedule.is_turned),
            w,
            Grid.of((parts, vector_blocks), order),
            parts=Cut.of(self.images * blocks, parts),
            vector_blocks=Cut.of(self.vectors, vector_blocks),
            blocks=tables.blocks,
            block_count=blocks,
            others=other_axes(self.axes),
            strips=tables.strips,
            spacing=Fixed(1) if last.dilation == 1 else last.spacing,
            dilation=Fixed(1) if last.dilation == 1 else last.dilation,
            vectors=self.vectors,
            streams=self._streams(x.operands[0], (y.results or y.operands)[0], vector_blocks == 1),
        )
        return arguments, parts * vector_blocks


class StripGradients(Strips):
    """Inputs: x and dy. The result is packed weights for each part."""

    def takes_load(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return False

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def takes_sum(self, node: Node, reduction: Node) -> bool:
        return False

    def partial_sums(self, node: Node) -> None:
        return None

    def division(self) -> tuple[int, int]:
        """Parts, and blocks of vectors. A block's weights stay in the second cache."""
        units, cells = (
            self.images * len(self.tables(slides=True).blocks),
            self.images * math.prod(a.outputs for a in self.axes),
        )
        vector_bytes = self._cell_work * isa.current().vector_bytes
        blocks = (
            self.vectors
            if self.schedule.is_turned
            else ceil_div(self.vectors, max(2, _TURNED_BYTES // vector_bytes))
        )
        wanted = min(
            ceil_div(MANY_TASKS, blocks),
            cells * self._cell_work * self.vectors // (blocks * _LEAST_WORK),
            cells // 64,
        )
        return min(units, max(1, wanted, ceil_div(cells, _MOST_TERMS))), blocks

    def launch(self, step: Step, load: Expression) -> Launch:
        tables, (dw,) = self.tables(slides=True), step.epilogue.results
        arguments, tasks = self._arguments(
            tables, load, reading(step.weights[0]), Tensor(dw, dw.strides[:2]), *self.division()
        )
        return Launch(
            strip_gradients,
            self.schedule,
            arguments,
            tasks,
            self.scratch_bytes(tables),
            flushes_denormals=True,
        )


def step_cells(shape: Shape) -> int:
    return shape[0] * math.prod(shape[2:])


def _is_flat(shape: Shape, arrays: Sequence[Strides]) -> bool:
    return len(merge_axes(shape, range(2, len(shape)), arrays)) <= 1


def _schedule(
    y: Spec, kind: Kind, axis: Axis, group: tuple[int, int], most_outputs: int = _OUTPUTS
) -> StripSchedule:
    lanes, (inputs, outputs) = lanes_for(y.dtype), group
    # Beside the strip, registers hold a chunk's weights, the column, and the column permuted.
    most_taps = (
        min(isa.current().registers - _OUTPUTS - 1 - (inputs * outputs > 1), 16) // axis.spread * axis.spread
    )
    chunk = (
        axis.size
        if axis.size <= most_taps
        else most_taps
        if axis.spread > 1
        else ceil_div(axis.size, ceil_div(axis.size, most_taps))
    )
    strip = min(most_outputs // axis.spread * axis.spread, (_MOST_COLUMNS - chunk) // axis.column_stride + 1)
    channels = lanes // outputs * outputs or lanes
    return StripSchedule(
        Reducer(kind, name_of(y.dtype), lanes),
        strip,
        axis.column_stride,
        axis.size,
        chunk,
        axis.spread,
        axis.before % axis.spread,
        inputs,
        outputs,
        channels,
        tail=y.shape[1] % channels,
        is_turned=False,
    )


def _turned(algorithm: Strips, keep_order: bool, *arrays: Node) -> Strips | None:
    """The algorithm that works on copies, if the arrays call for it and their planes are neither tiny nor vast."""
    s, axes = algorithm.schedule, algorithm.axes
    cells = min(math.prod(axis.length for axis in axes), math.prod(axis.outputs for axis in axes))
    is_wide = math.prod(axis.size // axis.spread for axis in axes) >= _WIDE_WINDOW
    is_wanted = is_wide or (keep_order and any(map(is_channels_first, arrays)))
    is_possible = all(1 in (x.strides[1], x.strides[-1]) and _is_flat(x.shape, [x.strides]) for x in arrays)
    if not (is_wanted and is_possible and cells >= s.reducer.lanes):
        return None
    turned = replace(algorithm, schedule=s._replace(is_turned=True))
    return turned if turned.scratch_bytes(turned.tables()) <= _MOST_TURNED_BYTES else None


def _lower(
    node: Node, x: Node, axes: Sequence[Axis], schedule: StripSchedule, keep_order: bool, *w: Node
) -> Node:
    algorithm = Strips(*identity_of(node, channels_last(node.ndim)), tuple(axes), schedule, *node.shape[:2])
    if not (turned := _turned(algorithm, keep_order, x)):
        return apply(algorithm, with_channels_inside(x), *w)
    if keep_order and is_channels_first(x):
        turned = replace(turned, result=Spec.dense(node.shape, node.dtype))
    return apply(turned, x, *w)


def suits(groups: int, inputs: int, outputs: int, lanes: int) -> bool:
    """Whether groups of that size are too narrow for a product's tile, which spreads one input over all lanes."""
    if groups == 1:
        return False
    if outputs > lanes:
        return outputs % lanes == 0 and inputs < lanes // 2
    return inputs <= lanes or 2 * outputs > lanes


def lower_conv(node: Node, x: Node, w: Node, axes: Sequence[Axis], groups: int, keep_order: bool) -> Node:
    """`node` is a convolution of x with w along these axes, or a transposed one that amounts to it."""
    outputs, inputs, *window = w.shape
    s = _schedule(node.spec, "sum", axes[-1], (inputs, outputs // groups))
    vectors = ceil_div(outputs, s.channels)
    w = reshape(padded(w, {0: (0, vectors * s.channels - outputs)}), (vectors, s.channels, inputs, *window))
    w = padded(w, {1: (0, s.reducer.lanes - s.channels)})
    w = in_order(transpose(w, (0, *range(3, w.ndim - 1), 2, w.ndim - 1, 1)))
    return _lower(node, x, axes, s, keep_order, w)


def lower_pool(node: Node, pool: Pool, keep_order: bool) -> Node:
    axes = [Axis.of(window) for window in pool.windows]
    return _lower(node, node.inputs[0], axes, _schedule(node.spec, pool.kind, axes[-1], (1, 1)), keep_order)


def lower_grad_weight(node: Node, conv: Convolution) -> Node:
    (dy, x), (outputs, inputs, *window), axes = node.inputs, node.shape, tuple(map(Axis.of, conv.windows))
    shortest = max(1, axes[-1].outputs // axes[-1].spacing)
    s = _schedule(dy.spec, "sum", axes[-1], (inputs, outputs // conv.groups), min(_OUTPUTS, shortest))
    algorithm: Strips = StripGradients(*identity_of(node), axes, s, *dy.shape[:2])
    if turned := _turned(algorithm, True, x, dy):
        algorithm = turned
    else:
        x, dy = with_channels_inside(x), with_channels_inside(dy)
    assert isinstance(algorithm, StripGradients)
    packed = (algorithm.vectors, *window[:-1], inputs, window[-1], s.reducer.lanes)
    algorithm = replace(algorithm, result=Spec.dense((algorithm.division()[0], *packed), node.dtype))
    dw = cut(sum_parts(apply(algorithm, x, dy)), {-1: range(s.channels)})
    dw = transpose(dw, (0, dw.ndim - 1, dw.ndim - 3, *range(1, dw.ndim - 3), dw.ndim - 2))
    return cut(reshape(dw, (algorithm.vectors * s.channels, inputs, *window)), {0: range(outputs)})
