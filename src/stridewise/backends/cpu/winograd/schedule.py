"""Convolution whose last two axes have a 3×3 window with no stride or dilation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ....ir.dtypes import DType, name_of
from ....ir.layout import Strides, ceil_div, channels_last, round_up
from ....ir.memory import CACHE_LINE
from ....ir.node import Constant, Node, Spec, apply, scalar
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import is_static, less, maximum, may_be_nonzero, minimum, select
from ....primitives.contraction import Conv, Matmul
from ....primitives.elementwise import elementwise, in_order
from ....primitives.geometry import Windows
from ....primitives.reduction import Reduce
from ....primitives.views import reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.steps import standing_for
from ...shared.summation import MOST_TERMS
from ..algorithm import MANY_TASKS, CpuAlgorithm, bind, in_three_axes, lanes_for, with_channels_inside
from ..gemm.kernel import RegisterTile, WindowAxis
from ..gemm.schedule import lower_matmul, pack
from ..gemm.tiling import L2_BYTES, choose_tile, odd_lines, unroll_for
from ..launch import Launch
from ..loops import Grid, Partition
from ..reduce import schedule as reduce
from .kernel import WEIGHT_TRANSFORMS, Image, WinogradArguments, WinogradSchedule, transform, winograd

# With fewer blocks of tiles than this, tasks divide the weights too, and share one transform of the inputs.
_FEW_BLOCKS = 8
# A larger share tightens the bound on the error, but puts more outputs in doubt: 1/256 slows a trained
# ResNet-18 by 6%.
_LEAST_SHARE = 1 / 1024
# With fewer input channels, a window's terms are often all small by chance, and the error would reach 5,000
# epsilons of them. The smaller tile errs a tenth as much, and this share leaves an eighth of that.
_FEW_INPUTS, _SHARE_WITH_FEW_INPUTS = 8, 1 / 128
# Reading what another core has just written takes so many times as long as reading a constant.
_REMOTE_COST = 4
# In vector multiply-adds, measured on AMD EPYCs: a vector's transform either way, by the side of a tile.
_TRANSFORM_COSTS = {2: 130, 4: 500}
# Finding a tile's pixels, once for each group.
_TILE_COST = 300
# Fetching 64 bytes of weights from memory, and transforming a vector of them on each call.
_FETCH_COST, _WEIGHT_COST = 18, 30


class WinogradStep(CpuAlgorithm):
    """What the two steps share."""

    windows: Windows
    groups: int
    schedule: WinogradSchedule

    @property
    def name(self) -> str:
        return "winograd"

    def image(self, x: MemRef) -> Image:
        channels = x.shape[1] // self.groups
        tiles = _tiles(x.shape[0], self.windows, self.schedule.outputs)
        view = Tensor(x, (*_strides(x, channels)[:-1], Fixed(1)))
        windows = tuple(map(WindowAxis.of, self.windows))
        return Image(view, tiles, math.prod(tiles), windows, channels, np.zeros(channels, x.dtype))

    def tile_count(self, x: Node | MemRef) -> int:
        return math.prod(_tiles(x.shape[0], self.windows, self.schedule.outputs))

    def depth(self, x: Node | MemRef) -> int:
        return x.shape[1] // self.groups * self.windows[0].size

    def blocks(self, x: Node | MemRef, is_shared: int = 0) -> int:
        """How many blocks of tiles. Each fits L2, and is large enough to repay fetching the weights."""
        s, depth = self.schedule, self.depth(x)
        register_tiles = ceil_div(self.tile_count(x), s.register_tile.rows)
        fitting = 2 * L2_BYTES // (s.positions * depth * x.dtype.itemsize * s.register_tile.rows)
        most = minimum(maximum(minimum(fitting, register_tiles // MANY_TASKS), 2 if depth < 128 else 3), 8)
        return ceil_div(register_tiles, select(is_shared, 8, most))

    def is_shared(self, x: Node | MemRef) -> int:
        """Whether a step before transforms the inputs, if there are several panels to share them."""
        return less(self.groups * self.blocks(x), _FEW_BLOCKS)

    def shared_tiles(self, x: Node | MemRef) -> int:
        """For that step. Where only some of a plan's sizes need it, it transforms one tile at the others."""
        return select(self.is_shared(x), self.tile_count(x), 1)


class Transform(WinogradStep):
    """The result has axes (group, position, tile and channel)."""

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (y,) = prologue.operands, step.epilogue.results
        image, result = self.image(x), Tensor(y, (*y.strides[:2], self.depth(x), Fixed(1)))
        tasks = select(self.is_shared(x), self.groups * self.tile_count(x), 1)
        return Launch(transform, self.schedule, (image, result), tasks, flushes_denormals=True)


class Winograd(WinogradStep):
    """Inputs: x, weights as (group, panel, position, packed), plain ones, gains, and maybe x transformed."""

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (transformed, plain, gains, *shared), s = prologue.operands, step.weights, self.schedule
        outputs, panels, depth = step.shape[1] // self.groups, transformed.shape[1], self.depth(x)
        register_tiles = ceil_div(self.tile_count(x), s.register_tile.rows)
        is_shared = self.is_shared(x) if shared else 0
        grid = (self.groups, self.blocks(x, is_shared), select(is_shared, panels, 1))
        block, itemsize = ceil_div(register_tiles, grid[1]) * s.register_tile.rows, x.dtype.itemsize
        input_pitch, product_pitch = (odd_lines(block * width, itemsize) for width in (depth, s.columns))
        # Threads divide the blocks of tiles, or else the panels: another core's tiles cost more than weights.
        by_block = less(outputs, _REMOTE_COST * self.tile_count(x))
        source = shared[0] if shared else x
        pitch = select(is_shared, source.strides[1], input_pitch)
        packed_at = s.positions * product_pitch + (s.positions + 1) * select(is_shared, 0, input_pitch)
        arguments = WinogradArguments(
            self.image(x),
            bind(step.epilogue, lambda array: _strides(array, outputs)),
            Tensor(source, (source.strides[0], pitch, depth, Fixed(1))),
            is_shared,
            Tensor(transformed, (*transformed.strides[:3], Fixed(1))),
            Tensor(plain, (plain.strides[0], *plain.strides[2:], plain.strides[1])),
            Tensor(gains, (gains.strides[0], Fixed(1))),
            Grid.either(by_block, grid, (0, 1, 2), (0, 2, 1)),
            tile_blocks=Partition.of(register_tiles, grid[1]),
            panel_blocks=Partition.of(panels, grid[2]),
            outputs=outputs,
            product_pitch=product_pitch,
            packed_at=packed_at,
            prefetch_bytes=minimum(CACHE_LINE, ceil_div(s.columns * itemsize, register_tiles // grid[1])),
        )
        scratch = (packed_at + 9 * depth * s.columns) * itemsize
        return Launch(winograd, s, arguments, math.prod(grid), scratch, flushes_denormals=True)


def _strides(array: MemRef, channels: int) -> Strides:
    image, channel, *spatial = array.strides
    return channel * channels, image, *(0,) * (3 - len(spatial)), *spatial, channel


def _tiles(images: int, windows: Windows, side: int) -> tuple[int, ...]:
    return images, windows[0].outputs, *(ceil_div(window.outputs, side) for window in windows[1:])


def can_run(windows: Windows) -> bool:
    return len(windows) > 1 and all((w.size, w.stride, w.dilation) == (3, 1, 1) for w in windows[-2:])


def cost(node: Node, conv: Conv) -> float:
    """In vector multiply-adds."""
    return functools.reduce(minimum, (_cost(node, conv, side) for side in _sides(node.inputs[1])))


def _sides(w: Node) -> list[int]:
    return [2] if w.shape[1] < _FEW_INPUTS else list(WEIGHT_TRANSFORMS)


def _cost(node: Node, conv: Conv, side: int) -> float:
    w, windows, lanes = node.inputs[1], in_three_axes(conv.windows), lanes_for(node.dtype)
    vectors = ceil_div(w.shape[0] // conv.groups, lanes)
    tiles = math.prod(_tiles(node.shape[0], windows, side))
    weights = (side + 2) ** 2 * w.shape[1] * windows[0].size * vectors
    products = round_up(tiles, _rows_for(tiles, _register_tile(node, conv)))
    fetch = _FETCH_COST * lanes * w.dtype.itemsize // CACHE_LINE
    overlapped = maximum(products, fetch) + minimum(products, fetch) / 4
    each = overlapped + _WEIGHT_COST * (not w.is_constant)
    transforms = _TRANSFORM_COSTS[side] * (ceil_div(w.shape[1], lanes) * windows[0].size + vectors)
    return conv.groups * (weights * each + tiles * (transforms + _TILE_COST))


def _register_tile(node: Node, conv: Conv) -> RegisterTile:
    """Narrow panels make many tasks of a deep layer."""
    lanes = lanes_for(node.dtype)
    return choose_tile(int(minimum(node.shape[1] // conv.groups, 2 * lanes)), lanes)


def _rows_for(tiles: int, register_tile: RegisterTile) -> int:
    """A row less may divide a deep layer's few tiles."""
    rows = register_tile.rows
    return rows - less(tiles % (rows - 1), 1) * less(11 * tiles, 10 * round_up(tiles, rows))


@functools.cache
def _weight_transform(side: int, dtype: DType) -> Node:
    return apply(Constant(np.kron(WEIGHT_TRANSFORMS[side], WEIGHT_TRANSFORMS[side]).astype(dtype)))


def _gains(w: Node) -> Node:
    """For each column of the packed weights, sqrt(n) * sum(w^2) / sum(|w|), over its n weights.

    That is at least the filter's Euclidean norm, which the error grows with. It is far more for a filter
    that is mostly zeros, whose outputs have too few terms to hide any error.
    """
    groups, panels, _, columns = w.shape

    def total(terms: Node) -> Node:
        node = apply(over_filter := Reduce("sum", (2,)), terms)
        return node if node.is_constant else reduce.lower(node, over_filter)

    def by(operation: str, x: Node, number: float) -> Node:
        return elementwise(operation, x, scalar(number, x.dtype))

    sizes, squares = total(elementwise("absolute", w)), total(elementwise("multiply", w, w))
    typical = elementwise("divide", squares, by("maximum", sizes, float(np.finfo(w.dtype).tiny)))
    typical = elementwise("maximum", typical, by("divide", sizes, w.shape[2]))  # Where the squares underflow.
    gains = by("multiply", typical, math.sqrt(w.shape[2]))
    return in_order(reshape(gains, (groups, panels * columns)))


def lower(node: Node, conv: Conv) -> Node:
    (x, w), groups, windows = node.inputs, conv.groups, in_three_axes(conv.windows)
    side = min(_sides(w), key=functools.partial(_cost, node, conv))
    tiles = math.prod(_tiles(x.shape[0], windows, side))
    outputs, inputs = w.shape[0] // groups, w.shape[1]
    register_tile, depth = _register_tile(node, conv), inputs * windows[0].size
    if is_static(tiles):
        register_tile = register_tile._replace(rows=_rows_for(tiles, register_tile))
    x, lanes = with_channels_inside(x), register_tile.lanes
    tails, unroll = (inputs % lanes, outputs % lanes), unroll_for(register_tile, depth)
    share = _SHARE_WITH_FEW_INPUTS if inputs < _FEW_INPUTS else _LEAST_SHARE
    s = WinogradSchedule(side, register_tile, name_of(x.dtype), *tails, unroll, depth > MOST_TERMS, share)
    plain = reshape(w, (groups, outputs, inputs, windows[0].size, 9))
    packed = pack(transpose(plain, (0, 1, 4, 3, 2)), 1, register_tile)
    by_tap = reshape(packed, (*packed.shape[:2], 9, depth * register_tile.columns))
    transformed = apply(Matmul(), _weight_transform(side, node.dtype), by_tap)
    transformed = transformed if transformed.is_constant else lower_matmul(transformed)
    weights = [transformed, plain, _gains(packed)]
    algorithm = Winograd(*standing_for(node, channels_last(node.ndim)), windows, groups, s)
    if outputs > register_tile.columns and may_be_nonzero(algorithm.is_shared(x)):
        pitch = odd_lines(algorithm.shared_tiles(x) * depth, x.dtype.itemsize)
        spec = Spec.dense((groups, s.positions + 1, pitch), x.dtype)
        weights.append(apply(Transform("transform for winograd", 0, spec, windows, groups, s), x))
    return apply(algorithm, x, *weights)
