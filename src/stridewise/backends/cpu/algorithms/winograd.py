"""Convolution whose last two axes have a 3×3 window with no stride or dilation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ....ir.arrays import CACHE_LINE
from ....ir.dtypes import DType, name_of
from ....ir.layout import Strides, ceil_div, channels_last, round_up
from ....ir.node import Constant, Node, apply
from ....ir.plan import Expression, Operand, Step
from ....primitives.contraction import Conv, Matmul
from ....primitives.elementwise import in_order
from ....primitives.geometry import Windows
from ....primitives.views import reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.steps import identity_of
from ..kernels.loops import Cut, Grid
from ..kernels.product import Tile, WindowAxis
from ..kernels.winograd import (
    OUTPUTS,
    POSITIONS,
    WEIGHT_TRANSFORM,
    WinogradArguments,
    WinogradSchedule,
    winograd,
)
from ..launch import Launch
from .base import MANY_TASKS, CpuAlgorithm, bind, in_three_axes, lanes_for, with_channels_inside
from .product import lower_matmul, pack
from .tiling import FAR_BYTES, choose_tile, unroll_for


class Winograd(CpuAlgorithm):
    """Inputs: x, then transformed and plain weights as (group, panel, position or tap, packed)."""

    windows: Windows
    groups: int
    tile: Tile

    @property
    def name(self) -> str:
        return "winograd"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, load: Expression) -> Launch:
        (x,), (transformed, plain), tile = load.operands, step.weights, self.tile
        inputs, outputs, panels = x.shape[1] // self.groups, step.shape[1] // self.groups, plain.shape[1]
        depth, line = inputs * self.windows[0].size, CACHE_LINE // x.dtype.itemsize
        squares = _squares(x.shape[0], self.windows)

        # A block's transformed inputs stay in the second cache, and more squares share each fetch of weights.
        fitting = 2 * FAR_BYTES // (POSITIONS * depth * x.dtype.itemsize * tile.rows)
        tiles = ceil_div(math.prod(squares), tile.rows)
        block = tile.rows * min(max(min(fitting, tiles // MANY_TASKS), 2 if depth < 128 else 3), 8)
        blocks = ceil_div(math.prod(squares), block)
        # Each block of panels transforms the inputs again.
        panel_blocks = max(1, min(ceil_div(8, blocks * self.groups), panels // 4))
        grid = (self.groups, blocks, panel_blocks)
        # An odd number of lines from one position to the next spreads them over the cache's sets.
        input_pitch, product_pitch = (
            (ceil_div(block * width, line) | 1) * line for width in (depth, tile.columns)
        )

        def strides(array: Operand, channels: int) -> Strides:
            image, channel, *spatial = array.strides
            return channel * channels, image, *(0,) * (3 - len(spatial)), *spatial, channel

        arguments = WinogradArguments(
            Tensor(x, (*strides(x, inputs)[:-1], Fixed(1))),
            bind(step.epilogue, lambda array: strides(array, outputs)),
            Tensor(transformed, (*transformed.strides[:3], Fixed(1))),
            Tensor(plain, (*plain.strides[:3], Fixed(1))),
            Grid.of(grid),
            square_blocks=Cut.of(tiles, blocks),
            panel_blocks=Cut.of(panels, panel_blocks),
            squares=squares,
            square_count=math.prod(squares),
            windows=tuple(map(WindowAxis.of, self.windows)),
            inputs=inputs,
            outputs=outputs,
            zeros=np.zeros(inputs, x.dtype),
            input_pitches=(input_pitch, depth),
            product_pitch=product_pitch,
        )
        schedule = WinogradSchedule(
            tile, name_of(x.dtype), inputs % tile.lanes, outputs % tile.lanes, unroll_for(depth)
        )
        scratch = POSITIONS * (input_pitch + product_pitch) * x.dtype.itemsize
        return Launch(winograd, schedule, arguments, math.prod(grid), scratch, flushes_denormals=True)


def _squares(images: int, windows: Windows) -> tuple[int, ...]:
    return images, windows[0].outputs, *(ceil_div(window.outputs, OUTPUTS) for window in windows[1:])


def can_run(windows: Windows) -> bool:
    return len(windows) > 1 and all((w.size, w.stride, w.dilation) == (3, 1, 1) for w in windows[-2:])


def cost(node: Node, conv: Conv) -> float:
    """In vector multiply-adds."""
    w, windows, lanes = node.inputs[1], in_three_axes(conv.windows), lanes_for(node.dtype)
    depth, vectors = w.shape[1] * windows[0].size, ceil_div(w.shape[0] // conv.groups, lanes)
    squares = math.prod(_squares(node.shape[0], windows))
    # Measured on AVX2: a vector's transform costs 600 either way, fetching a vector of weights 12, and
    # transforming it on each call 30 more.
    transforms = 600 * (ceil_div(w.shape[1], lanes) * windows[0].size + vectors)
    weights = POSITIONS * depth * vectors * (12 if w.is_constant else 42)
    return conv.groups * (round_up(squares, 6) * (POSITIONS * depth * vectors + transforms) + weights)


@functools.cache
def _weight_transform(dtype: DType) -> Node:
    return apply(Constant(np.kron(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM).astype(dtype)))


def lower(node: Node, conv: Conv) -> Node:
    (x, w), groups, windows = node.inputs, conv.groups, in_three_axes(conv.windows)
    tile = choose_tile(w.shape[0] // groups, lanes_for(node.dtype))
    w = reshape(in_order(w), (groups, w.shape[0] // groups, w.shape[1], windows[0].size, 9))
    plain = pack(transpose(w, (0, 1, 4, 3, 2)), 1, tile)
    plain = reshape(plain, (*plain.shape[:2], 9, plain.shape[2] // 9 * tile.columns))
    transformed = apply(Matmul(), _weight_transform(node.dtype), plain)
    transformed = transformed if transformed.is_constant else lower_matmul(transformed)
    algorithm = Winograd(*identity_of(node, channels_last(node.ndim)), windows, groups, tile)
    return apply(algorithm, with_channels_inside(x), transformed, plain)
