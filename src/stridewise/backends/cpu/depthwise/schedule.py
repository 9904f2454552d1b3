"""Depthwise and narrow-group convolution, transposed too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div, channels_last
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, MemRef, Step, is_light
from ....ir.symbolic import is_static, less, maximum, minimum, select, specialised
from ....primitives.elementwise import in_order
from ....primitives.views import reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ...shared.steps import dot_of, has_even_pixels, standing_for, stride_along
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import MANY_TASKS, CpuAlgorithm, bind, is_channels_first, lanes_for, with_channels_inside
from ..fused_depthwise import schedule as fused_depthwise
from ..gemm.schedule import ConvGemm
from ..gemm.tiling import L2_BYTES, SUMS_IN_FLIGHT
from ..launch import Launch
from ..loops import Grid, Partition, Prefetcher
from ..pad.schedule import padded
from .cuts import Blocks, DepthwiseAxis
from .kernel import DepthwiseArguments, DepthwiseSchedule, depthwise

# The columns of a chunk are flags in one 64-bit word.
_MOST_COLUMNS = 62
# Vector operations in the smallest task, about 2 µs.
LEAST_WORK = 8_000
# Where even the smallest block takes more scratch than this, nothing is packed.
_MOST_SCRATCH = 4 << 20
# A block of this many outputs is worth a partial sum of its own.
_SUMMED_TERMS = 48
# A fused producer's scratch holds a few windows of whole rows. Beyond this size it is in no cache.
_MOST_PRODUCER_BYTES = 16 * L2_BYTES
# Packing is unrolled over a vector's inputs, for at most this many transposes of lanes × lanes.
_MOST_TRANSPOSES = 16
# Arrays this large come from beyond the caches.
_PREFETCHED_BYTES = 4 << 20
# With this many taps a copy that fills the cache's sets evenly repays itself, even from channels-last.
_WIDE_WINDOW = 80


class DepthwiseAlgorithm(CpuAlgorithm):
    """What the forward kernel and the weight gradient's share."""

    axes: tuple[DepthwiseAxis, ...]
    schedule: DepthwiseSchedule
    images: int
    channels: int

    @property
    def name(self) -> str:
        return "packed depthwise" if self.schedule.is_packed else "depthwise"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        x = node.inputs[0]
        if self.schedule.is_packed:  # Each value is loaded once, but for the edges of blocks.
            along_rows = is_channels_first(x) and all(strides[-1] in (0, 1) for strides in operands)
            return along_rows and has_even_pixels(x.shape, operands)
        is_depthwise = self.schedule.group_inputs == 1
        return is_depthwise and is_light(operations) and all(strides[1] in (0, 1) for strides in operands)

    @property
    def vectors(self) -> int:
        return ceil_div(self.channels, self.schedule.channels)

    @property
    def pixels(self) -> int:
        """The outputs of one plane."""
        return math.prod(axis.outputs for axis in self.axes)

    @property
    def pixel_work(self) -> int:
        """Vector operations for one vector of outputs."""
        return self.schedule.group_inputs * math.prod(axis.size for axis in self.axes)

    def blocks(self) -> Blocks:
        """A packed block is as large as fits L2, unless that leaves too few tasks.

        Any other is one output row, or several if a row is too little work for a task or for a partial sum.
        """
        s, lanes, pixels = self.schedule, self.schedule.reducer.lanes, self.pixels
        if s.is_packed:
            plane = math.prod(axis.length for axis in self.axes) * s.packed_width + pixels * lanes
            fitting = L2_BYTES * pixels // (plane * self.result.dtype.itemsize)
            shared = pixels // ceil_div(MANY_TASKS, self.images * self.vectors)
            wanted = maximum(shared, LEAST_WORK // self.pixel_work)
            return Blocks.of(
                self.axes, s.outputs, maximum(minimum(fitting, MOST_TERMS, wanted), lanes), lanes
            )
        row = self.axes[-1].outputs if self.axes[1:] else pixels * self.images // MANY_TASKS
        summed = minimum(_SUMMED_TERMS, 2 * pixels * self.images // MANY_TASKS)
        wanted = maximum(LEAST_WORK // (self.pixel_work * self.vectors), 1, row, summed)
        return Blocks.of(self.axes, s.outputs, minimum(MOST_TERMS, wanted), 0)

    def scratch_bytes(self, blocks: Blocks) -> int:
        s, lanes, (first, *inner) = self.schedule, self.schedule.reducer.lanes, self.axes
        if not s.is_packed:
            return 0
        longest = (blocks.strips if inner else blocks.pieces).longest()
        x_pixels = maximum(first.most_inputs(longest) * math.prod(axis.length for axis in inner), lanes)
        y_pixels = longest * math.prod(axis.outputs for axis in inner)
        return (x_pixels * s.packed_width + y_pixels * lanes) * self.result.dtype.itemsize

    def with_packing(self, keep_order: bool, *arrays: Node) -> Self | None:
        """The variant that packs its blocks into scratch, or None if that does not pay or cannot be done.

        It pays for a wide window, or for channels-first arrays that are to stay so. A plane must have at
        least a vector of pixels, and a block must fit the scratch.
        """
        s = self.schedule
        taps = math.prod(a.size for a in self.axes) / math.prod(a.input_dilation for a in self.axes)
        if taps < _WIDE_WINDOW and not (keep_order and any(map(is_channels_first, arrays))):
            return None
        for x in arrays:
            if 1 not in (x.strides[1], x.strides[-1]) or not has_even_pixels(x.shape, [x.strides]):
                return None
        pixels = minimum(self.pixels, math.prod(a.length for a in self.axes))
        if s.packed_width > _MOST_TRANSPOSES * s.reducer.lanes or pixels < s.reducer.lanes:
            return None
        packed = replace(self, schedule=s._replace(is_packed=True))
        return packed if packed.scratch_bytes(packed.blocks()) <= _MOST_SCRATCH else None

    def arguments(
        self, blocks: Blocks, x: Expression, y: Expression, w: Tensor, grid: tuple[int, int]
    ) -> DepthwiseArguments:
        """`grid` is the splits, and the blocks of vectors."""
        is_packed, last = self.schedule.is_packed, self.axes[-1]

        def strides(array: MemRef) -> Strides:
            image, channel, *spatial = array.strides
            if not is_packed:
                return image, *spatial, channel
            pixel = stride_along(array, tuple(range(2, len(array.shape))))
            return image, Fixed(1) if channel == 1 else channel, pixel

        arrays = [x.operands[0], *y.results, *(array for array in y.operands if array.strides[-1])]
        prefetchers = [Prefetcher(0, 0)] * len(arrays) if is_packed else self._prefetchers(grid[1], *arrays)
        # Packed, neighbouring tasks go on through the same planes. Otherwise they share cache lines of x.
        by_plane = less(1, blocks.number) if is_packed else 0
        padding, first_column = divmod(last.before, last.input_dilation)
        return DepthwiseArguments(
            bind(x, strides),
            bind(y, strides, tiled=not is_packed),
            w,
            Grid(grid, (select(by_plane, 1, grid[1]), select(by_plane, grid[0], 1))),
            splits=Partition.of(self.images * blocks.number, grid[0]),
            vector_blocks=Partition.of(self.vectors, grid[1]),
            blocks=blocks,
            axes=tuple(axis.as_argument() for axis in self.axes),
            spacing=Fixed(1) if last.spacing == 1 else last.spacing,
            first_column=Fixed(first_column) if is_static(first_column) else first_column,
            first_input=-padding,
            vectors=self.vectors,
            prefetchers=tuple(prefetchers),
        )

    def _prefetchers(self, vector_blocks: int, x: MemRef, *ys: MemRef) -> list[Prefetcher]:
        """They fetch the first input row that an output row does not need, or in 1-D two tiles ahead.

        They are idle unless the arrays are large, and each task takes all the channels.
        """
        *others, last = self.axes
        if others:
            halos = (a.halo // a.input_dilation for a in others)
            below = sum(halo * step for halo, step in zip(halos, x.strides[2:]))
            leads = [below + x.strides[-2], *(y.strides[-2] for y in ys)]
        else:
            ahead = 2 * self.schedule.outputs * last.spacing
            x_ahead = ahead * last.stride + last.size * last.dilation
            leads = [x_ahead * x.strides[-1], *(ahead * y.strides[-1] for y in ys)]
        rows = self.images * self.pixels // last.outputs
        visits = rows * ceil_div(last.outputs, self.schedule.outputs) * self.vectors
        is_on = less(vector_blocks, 2) * (1 - less(sum(a.nbytes for a in (x, *ys)), _PREFETCHED_BYTES))
        return [Prefetcher(lead, is_on * ceil_div(a.nbytes, visits)) for lead, a in zip(leads, (x, *ys))]


class Depthwise(DepthwiseAlgorithm):
    """Inputs: x, and packed weights."""

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return not self.schedule.is_packed or has_even_pixels(node.shape, operands)

    def takes_producers(self, node: Node, chain: Sequence[Node]) -> bool:
        """One GEMM that expands the channels, if each vector of outputs reads only its own channels."""
        s, x, (producer, *others) = self.schedule, node.inputs[0], chain
        gemm = producer.primitive
        if others or not isinstance(gemm, ConvGemm) or gemm.groups > 1 or gemm.addressing == "packed":
            return False
        is_aligned = s.group_inputs == s.group_outputs and s.channels == s.reducer.lanes >= s.group_inputs
        is_plain = (
            len(self.axes) == 2
            and x.dtype.itemsize == producer.dtype.itemsize
            and not s.is_packed
            and x.spec == producer.spec._replace(dtype=x.dtype)
        )
        expands = producer.inputs[1].shape[-2] < x.shape[1]
        column_bytes = 4 * (self.axes[0].halo + 1) * gemm.tile.columns * x.dtype.itemsize
        return is_aligned and is_plain and expands and x.shape[-1] * column_bytes <= _MOST_PRODUCER_BYTES

    def reduction_splits(self, node: Node) -> int | None:
        return None if self.schedule.is_packed else self.blocks().number

    def launch(self, step: Step, prologue: Expression) -> Launch:
        blocks, (w,) = self.blocks(), step.weights
        splits = self.images * blocks.number
        if self.schedule.is_packed:  # One vector to a task, or several if a plane is too little work.
            vector_blocks = ceil_div(self.vectors, ceil_div(LEAST_WORK, self.pixels * self.pixel_work))
        else:
            work = self.images * self.pixels * self.pixel_work * self.vectors
            worthwhile = work // (splits * LEAST_WORK)
            vector_blocks = maximum(1, minimum(ceil_div(MANY_TASKS, splits), worthwhile, self.vectors // 4))
        weights = Tensor(w, (Fixed(0), w.strides[0]))
        arguments = self.arguments(blocks, prologue, step.epilogue, weights, (splits, vector_blocks))
        tasks, scratch = splits * vector_blocks, self.scratch_bytes(blocks)
        alone = Launch(depthwise, self.schedule, arguments, tasks, scratch, flushes_denormals=True)
        return fused_depthwise.launch(step, alone, self.axes) if step.producers else alone


def schedule_for(
    y: Node, axis: DepthwiseAxis, group: tuple[int, int], most: int = SUMS_IN_FLIGHT
) -> DepthwiseSchedule:
    """`group` is a group's inputs and outputs, and `most` bounds the outputs of a tile."""
    lanes, (inputs, outputs), input_dilation = lanes_for(y.dtype), specialised(group), axis.input_dilation
    # Beside the tile, registers hold a chunk's weights, the column, and the column permuted.
    spare = min(isa.current().registers - SUMS_IN_FLIGHT - 1 - (inputs * outputs > 1), 16)
    chunk = ceil_div(axis.size, ceil_div(axis.size, spare))
    if chunk < axis.size and input_dilation > 1:  # Each chunk must start at the same phase.
        chunk = spare // input_dilation * input_dilation
    channels = lanes // outputs * outputs or lanes
    most = min(most // input_dilation * input_dilation, (_MOST_COLUMNS - chunk) // axis.column_stride + 1)
    return DepthwiseSchedule(
        Reducer("sum", name_of(y.dtype), lanes),
        outputs=most,
        stride=axis.column_stride,
        size=axis.size,
        chunk=chunk,
        input_dilation=input_dilation,
        group_inputs=inputs,
        group_outputs=outputs,
        channels=channels,
        tail=y.shape[1] % channels,
        is_packed=False,
    )


def suits(groups: int, inputs: int, outputs: int, lanes: int) -> bool:
    """Whether such groups are too narrow for the GEMM, whose microkernel splats one input to all lanes."""
    if groups == 1:
        return False
    if outputs > lanes:
        return outputs % lanes == 0 and inputs < lanes // 2
    return inputs <= lanes or 2 * outputs > lanes


def lower_conv(
    node: Node, x: Node, w: Node, axes: Sequence[DepthwiseAxis], groups: int, keep_order: bool
) -> Node:
    """`node` is a convolution of x with w along these axes, or a transposed one that amounts to it."""
    outputs, inputs, *window = w.shape
    s = schedule_for(node, axes[-1], (inputs, outputs // groups))
    s = s._replace(is_long=inputs * math.prod(window) > MOST_TERMS, dot=dot_of(node))
    w = padded(w, {0: (0, -outputs % s.channels)})
    w = reshape(w, (w.shape[0] // s.channels, s.channels, inputs, *window))
    w = padded(w, {1: (0, s.reducer.lanes - s.channels)})
    w = in_order(transpose(w, (0, *range(3, w.ndim - 1), 2, w.ndim - 1, 1)))
    algorithm = Depthwise(*standing_for(node, channels_last(node.ndim)), tuple(axes), s, *node.shape[:2])
    if not (packed := algorithm.with_packing(keep_order, x)):
        return apply(algorithm, with_channels_inside(x), w)
    if keep_order and is_channels_first(x):
        packed = replace(packed, result=Spec.dense(node.shape, node.dtype))
    return apply(packed, x, w)
