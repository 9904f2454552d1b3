"""Convolution with vectors along the width: for channels-first arrays, and for a few channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ....ir.dtypes import name_of
from ....ir.layout import Shape, Strides, ceil_div, round_up
from ....ir.node import Host, Node, Spec, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import deferred, hint, less, maximum, minimum, select
from ....primitives.contraction import Convolution
from ....primitives.elementwise import in_order
from ....primitives.geometry import Window, Windows
from ....primitives.views import reshape
from ...shared.access import Tensor
from ...shared.arguments import Fixed, offsets
from ...shared.reducer import Reducer
from ...shared.steps import has_even_pixels, reading, standing_for, stride_along
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import MANY_TASKS, CpuAlgorithm, bind, in_three_axes, lanes_for, small_stride, tensor
from ..gemm.kernel import WindowAxis
from ..gemm.tiling import L2_BYTES, LEAST_WORK
from ..launch import Launch
from ..loops import Grid, Partition
from ..reduce.schedule import partial_sums, sum_splits
from .kernel import DirectNchwArguments, DirectNchwSchedule, direct_nchw, direct_nchw_weight_gradient

# Wider rows are cut, so that a patch has a few rows even when it must fit the cache.
_MOST_COLUMNS = 1024
# Beyond this a patch is not worth packing, as with a huge dilation.
_MOST_SCRATCH = 4 << 20
# With fewer taps than this, writing the result takes longest. It is quicker a few planes at a time.
_SHALLOW = 64
# Such a pass takes so many tiles of outputs, which share the work of finding their slots.
_PASS_TILES = 4
# In a tile. With two slots they fill the 16 registers of AVX2.
MOST_OUTPUTS = 6
# Each slot or tap of a tile keeps a pointer in a general register.
_MOST_WIDTH = 6


class DirectNchw(CpuAlgorithm):
    """Inputs: x, and row-major weights."""

    windows: Windows
    schedule: DirectNchwSchedule
    images: int
    groups: int
    inputs: int  # Of a group, as are the outputs.
    outputs: int
    is_flat: bool  # Whether a plane is taken as one row, which a pointwise convolution allows.

    @property
    def name(self) -> str:
        return "direct nchw"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return not self.is_flat or has_even_pixels(node.shape, operands)

    @property
    def taps(self) -> int:
        return self.inputs * math.prod(window.size for window in self.windows)

    @property
    def terms(self) -> int:
        """What one accumulator adds up."""
        return self.taps

    @property
    def _most_output_blocks(self) -> int:
        """Each packs its patch again, so it takes enough outputs to hide that. A strided row packs slower."""
        (deep, down, across), tiles = self.windows, ceil_div(self.outputs, self.schedule.outputs)
        packed = self.inputs * deep.size * down.stride * across.stride * min(across.stride, 2)
        return maximum(1, minimum(self.taps * tiles // (16 * packed), tiles))

    @property
    def _wanted_patches(self) -> int:
        return MANY_TASKS

    @functools.cached_property
    def _cuts(self) -> tuple[int, int]:
        """Bands, and ranges of columns."""
        (deep, down, across), lanes = self.windows, self.schedule.reducer.lanes
        column_bytes = self.inputs * deep.size * across.stride * self.result.dtype.itemsize
        # As large as L2 allows, but never so small that its edges are most of a patch.
        widest = maximum(
            minimum(L2_BYTES // (column_bytes * down.reach), _MOST_COLUMNS), 6 * lanes, across.reach
        )
        ranges = ceil_div(across.outputs, widest)
        fitting = L2_BYTES // (column_bytes * (ceil_div(across.outputs, ranges) + across.reach))
        fewest = min(down.reach // down.stride, 4 * down.dilation)
        rows = maximum((fitting - down.reach) // down.stride + 1, fewest, 1)
        # Then smaller, until there are enough tasks.
        work = down.outputs * ceil_div(across.outputs, lanes) * self.taps * self.outputs
        wanted = minimum(
            ceil_div(self._wanted_patches, self.images * self.groups * deep.outputs), work // LEAST_WORK
        )
        bands = maximum(ceil_div(down.outputs, rows), minimum(wanted // ranges, down.outputs // down.reach))
        shortest = select(less(self.taps, _SHALLOW), 48, 12)  # In vectors. Writing wants long runs.
        return bands, maximum(ranges, minimum(wanted // bands, across.outputs // (shortest * lanes)))

    @property
    def patches(self) -> tuple[int, ...]:
        return self.images, self.windows[0].outputs, *self._cuts

    @property
    def _packed_shape(self) -> tuple[int, int]:
        """The rows of a channel's copy, and the elements of one phase of a row."""
        (_, down, across), (bands, ranges), lanes = self.windows, self._cuts, self.schedule.reducer.lanes
        columns = maximum(ceil_div(across.outputs, ranges), lanes) + (across.reach - 1) // across.stride
        pitch = round_up(columns, lanes)
        pitch += lanes * less(pitch % 64, 1)  # Rows a large power of two apart would share a few cache sets.
        return (ceil_div(down.outputs, bands) - 1) * down.stride + down.reach, pitch

    @property
    def scratch_bytes(self) -> int:
        elements = self.inputs * self.windows[0].size * self.windows[2].stride * math.prod(self._packed_shape)
        return (elements + self.schedule.reducer.lanes) * self.result.dtype.itemsize * self.schedule.is_packed

    def _offsets(self, x: Strides) -> Host:
        """Of each input and tap."""
        (deep, down, across), (rows, pitch) = self.windows, self._packed_shape
        extents = self.inputs, deep.size, down.size, across.size
        if not self.schedule.is_packed:
            return offsets(extents, (x[2], deep.dilation * x[3], down.dilation * x[4], across.dilation))
        row = across.stride * pitch
        steps = deep.size * rows * row, rows * row, down.dilation * row, 0
        return _with_phases(extents, steps, across.stride, across.dilation, pitch)

    def _strides(self, array: MemRef, channels: int) -> Strides:
        image, channel, *spatial = array.strides
        if self.is_flat:
            spatial = [stride_along(array, tuple(range(2, len(array.shape))))]
        return image, channel * channels, channel, *(0,) * (3 - len(spatial)), *spatial

    def _launch(
        self, kernel: Callable[..., None], x: MemRef, y: Expression, w: Tensor, splits: int
    ) -> Launch:
        (_, down, across), (bands, ranges), strides = self.windows, self._cuts, self._strides(x, self.inputs)
        tiles = ceil_div(self.outputs, self.schedule.outputs)
        output_blocks = minimum(ceil_div(MANY_TASKS, splits * self.groups), self._most_output_blocks)
        grid = (splits, self.groups, output_blocks)
        axes = list(map(WindowAxis.of, self.windows))
        axes[2] = axes[2]._replace(stride=small_stride(across.stride))
        arguments = DirectNchwArguments(
            tensor(x, strides),
            bind(y, lambda array: self._strides(array, self.outputs)),
            w,
            Grid.of(grid, (1, 0, 2) if self.groups > 1 and self.images == 1 else None),
            splits=Partition.of(math.prod(self.patches), splits),
            patches=self.patches,
            bands=Partition.of(down.outputs, bands),
            ranges=Partition.of(across.outputs, ranges),
            output_blocks=Partition.of(tiles, output_blocks),
            windows=tuple(axes),
            column_step=small_stride(strides[-1] * across.stride),
            inputs=self.inputs,
            outputs=self.outputs,
            pass_outputs=self.schedule.outputs * select(less(self.taps, _SHALLOW), _PASS_TILES, tiles),
            offsets=self._offsets(strides),
            taps=self.taps,
            packed_rows=self._packed_shape[0],
            pitch=self._packed_shape[1],
        )
        tasks = math.prod(grid)
        return Launch(kernel, self.schedule, arguments, tasks, self.scratch_bytes, flushes_denormals=True)

    def launch(self, step: Step, prologue: Expression) -> Launch:
        w = Tensor(step.weights[0], (Fixed(0), self.outputs * self.taps, self.taps, Fixed(1)))
        return self._launch(direct_nchw, prologue.operands[0], step.epilogue, w, math.prod(self.patches))


class DirectNchwWeightGradient(DirectNchw):
    """Inputs: x and dy. The result is weights for each split."""

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    @property
    def _wanted_patches(self) -> int:
        """Each patch sums the lanes of every weight, so tasks divide the outputs first."""
        return ceil_div(MANY_TASKS, self._most_output_blocks)

    @property
    def terms(self) -> int:
        (_, down, across), (bands, ranges) = self.windows, self._cuts
        return ceil_div(down.outputs, bands) * ceil_div(across.outputs, ranges * self.schedule.reducer.lanes)

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (dw,), group = step.epilogue.results, self.outputs * self.taps
        w = Tensor(dw, (self.groups * group, group, self.taps, Fixed(1)))
        dy = reading(step.weights[0])
        return self._launch(direct_nchw_weight_gradient, prologue.operands[0], dy, w, _splits(self))


def _splits(algorithm: DirectNchw) -> int:
    patches = math.prod(algorithm.patches)
    return minimum(patches, maximum(MANY_TASKS, ceil_div(patches, MOST_TERMS)))


@deferred
def _with_phases(extents: Shape, steps: Strides, stride: int, dilation: int, pitch: int) -> Host:
    """`offsets`, where a packed row holds each phase of the stride by itself."""
    columns = np.arange(extents[-1]) * dilation
    table: Host = offsets(extents, steps).reshape(extents) + columns % stride * pitch + columns // stride
    return table.ravel()


def _tile(outputs: int) -> tuple[int, int]:
    """Outputs and slots. Beside the sums, registers hold a vector for each slot and one weight."""
    if outputs > MOST_OUTPUTS:
        outputs = min((MOST_OUTPUTS, 4, 5), key=functools.partial(round_up, outputs))
    return outputs, min((isa.current().registers - 1) // (outputs + 1), _MOST_WIDTH)


def _gradient_tile(outputs: int, taps: int) -> tuple[int, int]:
    """Outputs and taps. Each step loads a vector for each of them, so a square tile loads least."""
    registers = isa.current().registers
    outputs = outputs if outputs <= 4 else min(outputs, math.isqrt(registers - 4))
    widest = min((registers - 1 - outputs) // outputs, _MOST_WIDTH)
    return outputs, min((widest, widest - 1), key=lambda n: ceil_div(taps, n) * (n + 1))


def _plan(
    kind: type[DirectNchw], node: Node, x: Node, y: Node, windows: Windows, groups: int
) -> DirectNchw | None:
    """`y` is the convolution's result or its gradient."""
    lanes, outputs = lanes_for(x.dtype), y.shape[1] // groups
    is_flat = all(w.is_pointwise for w in windows)
    is_flat &= has_even_pixels(x.shape, [x.strides, y.strides])
    windows = in_three_axes((Window(math.prod(x.shape[2:]), 1),) if is_flat else windows)
    taps = x.shape[1] // groups * math.prod(window.size for window in windows)
    tile, width = _tile(outputs) if kind is DirectNchw else _gradient_tile(outputs, hint(taps))
    is_narrow = windows[2].outputs < lanes
    step = stride_along(x, tuple(range(2, x.ndim))) if is_flat else x.strides[-1]
    in_place = step == 1 == windows[2].stride and all(w.padded == w.length for w in windows)
    is_packed = not in_place or outputs > 2 * tile or (is_narrow and kind is DirectNchw)
    reducer = Reducer("sum", name_of(x.dtype), lanes)
    schedule = DirectNchwSchedule(reducer, tile, width, is_packed, is_narrow)
    images, inputs = x.shape[0], x.shape[1] // groups
    algorithm = kind(*standing_for(node), windows, schedule, images, groups, inputs, outputs, is_flat)
    algorithm = replace(algorithm, schedule=schedule._replace(is_long=algorithm.terms > MOST_TERMS))
    return algorithm if algorithm.scratch_bytes <= _MOST_SCRATCH else None


def lower_conv(node: Node, conv: Convolution, keep_order: bool, x: Node) -> Node | None:
    """A few channels-last outputs are stored lane by lane. Otherwise the result is channels-first."""
    algorithm = _plan(DirectNchw, node, x, node, conv.windows, conv.groups)
    result = node.spec if keep_order and node.shape[1] <= 4 else Spec.dense(node.shape, node.dtype)
    return apply(replace(algorithm, result=result), x, in_order(node.inputs[1])) if algorithm else None


def lower_grad_weight(node: Node, conv: Convolution, x: Node) -> Node | None:
    dy = node.inputs[0] if node.inputs[0].strides[-1] == 1 else in_order(node.inputs[0])
    if not (algorithm := _plan(DirectNchwWeightGradient, node, x, dy, conv.windows, conv.groups)):
        return None
    splits = _splits(algorithm)
    algorithm = replace(algorithm, result=partial_sums(splits, (node.size,), node.dtype))
    return reshape(sum_splits(apply(algorithm, x, dy), splits), node.shape)
