"""Which kernel runs a convolution, one of its gradients or a GEMM, and in what layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ...ir.dtypes import name_of
from ...ir.layout import ceil_div, channels_last
from ...ir.node import Argument, Node, Spec, apply
from ...ir.symbolic import is_static, maximum, minimum
from ...primitives.contraction import Conv, ConvGradInput, ConvGradWeight, Convolution
from ...primitives.elementwise import in_order
from ...primitives.reduction import Reduce
from ...primitives.views import broadcast, reshape
from ..shared import long_sums, transposed
from ..shared.steps import dot_of, standing_for
from .algorithm import GPU_LANES, GpuAlgorithm, is_channels_last, lanes_for, power_of_two_above, typical
from .contraction import loop_nest
from .contraction.kernel import DirectSchedule
from .contraction.loop_nest import CHANNEL, GROUP, OUTPUT, LoopNest
from .contraction.schedule import Direct, Tiled, tile_count, tile_schedule
from .driver import Properties
from .reduce.schedule import reduce_splits
from .reference import Reference
from .register_tile import schedule as register_tile
from .resample import schedule as resample

# A tile has at least this many rows, columns and steps of depth, so narrower groups would leave it empty.
_TILE_SIDE = 16
# With several groups it takes this many channels in each to repay shared memory, whose tiles are 16 × 4 wide.
_WIDE_GROUP = 64
# The most taps that are unrolled, or kept as accumulators in a weight gradient.
_MOST_TAPS = 7
# A split of a weight gradient sums at most this many pixels, and at least this many, which keeps the partial
# results smaller than the image.
_MOST_TERMS, _FEWEST_TERMS = 4096, 32


def lower(device: Properties, node: Node, keep_order: bool) -> Node:
    conv = node.primitive
    assert isinstance(conv, Convolution)
    again = functools.partial(lower, device, keep_order=keep_order)
    if conv.algorithm == "reference":
        return apply(Reference(*standing_for(node), device, conv), *node.inputs)
    if isinstance(conv, ConvGradInput):
        in_one_pass = _input_gradient(device, node, conv, keep_order)
        fold = functools.partial(resample.lower, device)
        return in_one_pass or transposed.lower(node, conv, node.inputs[0], again, fold, keep_order)
    if isinstance(conv, ConvGradWeight):
        return _weight_gradient(device, node, conv)
    assert isinstance(conv, Conv)
    if long_sums.is_too_long(node):
        return long_sums.lower(node, conv, again)
    (x, w), identity = node.inputs, standing_for(node, None if keep_order else channels_last(node.ndim))
    y, tiles = _placeholder(identity[2]), _takes_tiles(device, conv, w.shape)
    # Pack the weights so that their loads are contiguous: output channels last, and the depth in x's order.
    if not device.has_shared_memory or (is_channels_last(x) if tiles else _has_vectors(conv, w, y)):
        w = in_order(w, (*range(2, w.ndim), 1, 0))
    nest = loop_nest.of_convolution(conv, x, w.shape, y)
    if tiles:
        shape = conv.groups, typical(nest.size("row")), nest.size("column")
        tiling = tile_schedule(device, nest, x, w, y, shape)._replace(dot=conv.dot)
        return apply(Tiled(*identity, device, nest, tiling, 1), x, w)
    if device.has_shared_memory:
        tile = register_tile.forward(device, nest, x, w, y)._replace(dot=conv.dot)
        return apply(register_tile.RegisterTiled(*identity, device, nest, tile), x, w)
    # A tile runs across the axis of neighbouring work-items, which is the width if channels are first.
    row_axis = nest.having("row")[-1 if is_channels_last(y) else -2]
    schedule = _direct_schedule(device, nest, x, y, row_axis, (GROUP, OUTPUT))
    return apply(
        Direct(*identity, device, nest, schedule._replace(dot=conv.dot), (1,) * len(nest.axes)), x, w
    )


def lower_matmul(device: Properties, node: Node) -> Node:
    a, b = node.inputs
    if b.ndim == 2 < a.ndim:  # One tall GEMM, rather than a batch of them.
        rows = reshape(a, (a.size // a.shape[-1], a.shape[-1]))
        return reshape(lower_matmul(device, apply(node.primitive, rows, b)), node.shape)
    tiles = device.has_shared_memory and a.shape[-2] >= _TILE_SIDE // 2
    b = b if tiles or b.strides[-1] == 1 else in_order(b)
    a, b = (broadcast(x, node.shape[:-2] + x.shape[-2:]) for x in (a, b))
    nest, identity = loop_nest.of_matmul(a, b), standing_for(node)
    if tiles:
        count, height, width = nest.gemm_shape
        # In a batch the columns may vary as the rows do: attention has one for each token.
        shape = typical(count), typical(height), power_of_two_above(width) if b.ndim > 2 else width
        tiling = tile_schedule(device, nest, a, b, node, shape)._replace(dot=dot_of(node))
        return apply(Tiled(*identity, device, nest, tiling, 1), a, b)
    # Vectors must divide the columns, so where those vary, each remainder would need a plan of its own.
    is_scalar, (row_axis,) = b.ndim > 2 and not is_static(b.shape[-1]), nest.having("row")
    schedule = _direct_schedule(device, nest, a, node, row_axis, nest.having("column"), is_scalar)
    return apply(
        Direct(*identity, device, nest, schedule._replace(dot=dot_of(node)), (1,) * len(nest.axes)), a, b
    )


def _input_gradient(device: Properties, node: Node, conv: ConvGradInput, keep_order: bool) -> Node | None:
    """If a register tile holds all the phases of the stride, dy is read once and not once for each."""
    dy, w = node.inputs[0], transposed.swapped(node.inputs[1], conv.groups)
    is_strided = any(window.stride > 1 for window in conv.windows)
    if not (device.has_shared_memory and is_strided) or _takes_tiles(device, conv, w.shape):
        return None
    identity = standing_for(node, dy.order if keep_order else channels_last(node.ndim))
    dx = _placeholder(identity[2])
    w = in_order(w, (*range(2, w.ndim), 1, 0)) if _has_vectors(conv, w, dx) else w
    nest = loop_nest.of_input_gradient(conv, dy, w.shape, dx)
    if long_sums.is_too_long(node) or not register_tile.holds_all_phases(nest, dy, dx):
        return None
    tile = register_tile.forward(device, nest, dy, w, dx)._replace(dot=conv.dot)
    return apply(register_tile.RegisterTiled(*identity, device, nest, tile), dy, w)


def _weight_gradient(device: Properties, node: Node, conv: ConvGradWeight) -> Node:
    (dy, x), (title, work, _) = node.inputs, standing_for(node)
    nest, weights = loop_nest.of_weight_gradient(conv, x, node.shape, dy), range(1, node.ndim + 1)
    terms, order = nest.size("depth"), (0, *weights[2:], 2, 1)
    dw = _placeholder(Spec.dense((1, *node.shape), x.dtype, order))
    algorithm: GpuAlgorithm
    if _takes_tiles(device, conv, node.shape):
        fewest = 8 * _FEWEST_TERMS
        tiles = tile_schedule(device, nest, x, dy, dw, nest.gemm_shape, ceil_div(typical(terms), fewest))
        count = _split_count(device, terms, tile_count(nest, tiles) * device.group_size, fewest)
        spec = Spec.dense((count, *node.shape), x.dtype, order)
        algorithm = Tiled(title, work, spec, device, nest, tiles, count)
    elif device.has_shared_memory:
        tile, counts, team, is_inner = register_tile.weight_gradient(device, nest, x, dy, dw)
        spec = Spec.dense((ceil_div(math.prod(counts), team), *node.shape), x.dtype, order)
        algorithm = register_tile.RegisterTiled(title, work, spec, device, nest, tile, counts, team, is_inner)
    else:
        candidates = (CHANNEL, *nest.having("row")[1:][-1:])
        row_axis = max(candidates, key=lambda axis: (nest.axes[axis].extent > 1, axis))
        along = (GROUP, OUTPUT) if dy.strides[1] == 1 else ()
        s = _direct_schedule(device, nest, x, dw, row_axis, along)
        splits, items = [1] * len(nest.axes), ceil_div(node.size, s.rows * s.vectors * s.lanes)
        wanted = _split_count(device, terms, items, _FEWEST_TERMS)
        for axis in s.depth:
            splits[axis] = minimum(nest.axes[axis].extent, ceil_div(wanted, math.prod(splits)))
        cut = tuple(axis for axis in s.depth if nest.axes[axis].extent > 1)
        s = s._replace(threads=(*cut, *s.threads))
        spec = Spec.dense((math.prod(splits), *node.shape), x.dtype, order)
        algorithm = Direct(title, work, spec, device, nest, s, tuple(splits))
    return reduce_splits(device, apply(algorithm, x, dy), Reduce("sum", (0,)))


def _has_vectors(conv: Convolution, w: Node, y: Node) -> bool:
    """Whether a register tile takes its weights as vectors of output channels."""
    return is_channels_last(y) or w.shape[0] // conv.groups % GPU_LANES == 0


def _split_count(device: Properties, terms: int, items: int, fewest: int) -> int:
    filling = minimum(ceil_div(device.items_to_fill, items), terms // fewest)
    return maximum(ceil_div(terms, _MOST_TERMS), filling)


def _takes_tiles(device: Properties, conv: Convolution, w: tuple[int, ...]) -> bool:
    if conv.algorithm in ("direct", "matmul"):
        return conv.algorithm == "matmul"
    is_depthwise, least = w[1] == 1 < conv.groups, _TILE_SIDE if conv.groups == 1 else _WIDE_GROUP
    return device.has_shared_memory and not is_depthwise and max(w[1], w[0] // conv.groups) >= least


def _direct_schedule(
    device: Properties,
    nest: LoopNest,
    a: Node,
    y: Node,
    row_axis: int,
    channels: Sequence[int],
    is_scalar: bool = False,
) -> DirectSchedule:
    """Vectors may run along one of `channels`: the columns, or the groups if each has just one channel."""
    (vector_axis,), itemsize = nest.having("column"), a.dtype.itemsize
    threads = nest.by_stride(tuple(n for n, axis in enumerate(nest.axes) if axis.role != "depth"), "y", y)
    if GROUP in channels[:-1] and nest.axes[vector_axis].extent == 1 == nest.strides("a", a)[GROUP]:
        vector_axis = GROUP
    width, length = 1 if is_scalar else nest.axes[vector_axis].extent, nest.axes[row_axis].extent
    lanes = lanes_for(device, width, itemsize) if vector_axis in channels else 1
    if device.has_shared_memory:  # A GEMM of a few rows. Neighbouring work-items take neighbouring columns.
        most_vectors, accumulators = 1, 4
    elif vector_axis == GROUP:
        most_vectors, accumulators = 1, 8
    else:  # A CPU has 32 vector registers if they are 64 bytes wide, and 16 otherwise.
        most_vectors, accumulators = (4, 24) if device.vector_bytes >= 64 else (3, 12)
    vectors = next(n for n in range(most_vectors, 0, -1) if width // lanes % n == 0)
    most = min(accumulators // vectors, 8)
    rows = minimum(most, power_of_two_above(length))
    window = next((w for output, _, w in nest.windows if output == row_axis), None)
    taps = window.size if window and window.size * vectors <= 2 * _MOST_TAPS else 0
    if any(tap == row_axis for _, tap, _ in nest.windows):
        rows = minimum(length, _MOST_TAPS, accumulators)
    depth = tuple(n for n in nest.by_stride(nest.having("depth"), "a", a) if not (taps and n == row_axis + 1))
    element = name_of(a.dtype)
    return DirectSchedule(element, threads, depth, row_axis, int(rows), vector_axis, vectors, lanes, taps)


def _placeholder(spec: Spec) -> Node:
    return apply(Argument(0, spec))
