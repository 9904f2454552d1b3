"""The weight gradient of wide groups, as a GEMM.

dw[c, t, o] = sum over pixels p of x[c, p + t] * dy[p, o]: each (channel, tap) is a row, the pixels are the
depth, and dy is packed as the weights would be. It is split-K: the pixels are cut into *splits* that
fit the cache, each a GEMM of its own, and a later step adds those up.
"""

from __future__ import annotations

import math

from ....ir.dots import Dot
from ....ir.layout import Range, Shape, Strides, ceil_div, channels_last, round_up
from ....ir.node import Node, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import less, minimum, select
from ....primitives.contraction import ConvGradWeight
from ....primitives.elementwise import elementwise, in_order
from ....primitives.geometry import Windows
from ....primitives.views import cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ..algorithm import CpuAlgorithm, bind, lanes_for
from ..launch import Launch
from ..loops import Grid, Partition, Prefetcher
from ..pad.schedule import padded_windows
from ..reduce.schedule import partial_sums, sum_splits
from .kernel import GemmArguments, GemmSchedule, Pixels, RegisterTile, WindowAxis, split_k_gemm
from .prefetching import prefetch_rate
from .schedule import pack
from .tiling import L2_BYTES, PREFETCHED_BYTES, choose_tile, cut_blocks, panel_widths, unroll_for

# Each split has a whole set of weights. Together they may take this much memory.
_MOST_PARTIAL_BYTES = 64 << 20
# For that a split's panel may grow to this size. Beyond it the pixels are halved, into sums of their own.
_MOST_PANEL_BYTES = 4 * L2_BYTES
# Every unrolling divides it, and it divides the pixels of each split but the last.
_UNIT = 12


class WeightGradientGemm(CpuAlgorithm):
    """Inputs: x with its padding, and dy as (group, panel, pixel, column).

    Read in place, dy is one panel as wide as a group. The result is (split, group, row, output).
    """

    windows: Windows
    tile: RegisterTile
    dot: Dot | None
    first: int  # The pixel at which this part of dy starts.
    depth: int  # Pixels in a split.
    is_packed: bool

    @property
    def name(self) -> str:
        return "direct"

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (dy,), (_, groups, rows, outputs) = prologue.operands, step.weights, step.shape
        count, depth, itemsize, pitch = dy.shape[2], self.depth, x.dtype.itemsize, dy.strides[2]
        panels, panel = (
            ceil_div(outputs, self.tile.columns),
            dy.strides[1] if self.is_packed else self.tile.columns,
        )
        channels, (image, channel, *spatial) = x.shape[1] // groups, x.strides
        extents = x.shape[0], *(window.outputs for window in self.windows)
        steps = image, *(stride * window.stride for stride, window in zip(spatial, self.windows))

        def x_strides(_: MemRef) -> Strides:
            taps = (stride * window.dilation for stride, window in zip(spatial, self.windows))
            return 0, channels * channel, channel, *taps, 1

        splits, row_bytes = ceil_div(count, depth), ceil_div(depth * itemsize * channels, rows)
        tile, tiles, tile_blocks, panel_blocks = cut_blocks(
            self.tile, splits * groups, rows, row_bytes, depth, panels, itemsize
        )
        grid = splits, groups, tile_blocks, panel_blocks
        sizes = (channels, *(window.size for window in self.windows))
        # Where a split of x is contiguous, each block of rows fetches its share of the next.
        elements = depth * channels
        is_contiguous = channel == 1 and all(w.is_pointwise for w in self.windows)
        is_fetched = is_contiguous * less(groups * panel_blocks, 2) * (1 - less(x.nbytes, PREFETCHED_BYTES))
        share = elements // rows * is_fetched
        lead = elements + self.first * channels
        prefetcher = Prefetcher(lead, ceil_div(share * itemsize * ceil_div(rows, tiles), panels))
        has_full_panels, tails, tail = panel_widths(tile, outputs)
        schedule = GemmSchedule(
            tile, "offsets", has_full_panels, tails, unroll_for(tile, count), is_long=True, dot=self.dot
        )
        arguments = GemmArguments(
            bind(prologue, x_strides),
            Tensor(dy, (depth * pitch, dy.strides[0], panel, Fixed(1))),
            bind(step.epilogue, lambda array: array.strides, tiled=True),
            Grid.of(grid, (0, 1, 3, 2)),
            tiles=Partition.of(rows, tiles),
            tile_blocks=Partition.of(tiles, tile_blocks),
            panel_blocks=Partition.of(panels, panel_blocks),
            depth=depth,
            panels=panels,
            prefetch_bytes=prefetch_rate(schedule, itemsize, tiles // tile_blocks),
            windows=tuple(WindowAxis(size, size, Fixed(1), Fixed(1), Fixed(1), Fixed(0)) for size in sizes),
            table=None,
            prefetchers=((Tensor(x, (elements, 0, share)), prefetcher),),
            tail=tail,
            pitch=None if self.is_packed else pitch,
        )
        both = Pixels(self.first, self.first + count, extents, steps), arguments
        return Launch(split_k_gemm, schedule, both, math.prod(grid), 8 * depth, flushes_denormals=True)


def _is_read_in_place(dy: Node, rows: int, columns: int) -> bool:
    """A few rows do not repay packing a channels-last dy, if its panels are whole vectors.

    A split then holds all the channels, so it has fewer pixels. They must still outweigh its partial sums.
    """
    is_few = 4 * rows * dy.shape[1] * dy.dtype.itemsize <= L2_BYTES
    return is_few and columns % lanes_for(dy.dtype) == 0 and in_order(dy, channels_last(dy.ndim)) is dy


def lower(node: Node, conv: ConvGradWeight) -> Node:
    (dy, x), (outputs, inputs, *window), groups = node.inputs, node.shape, conv.groups
    is_pointwise = all(w.is_pointwise for w in conv.windows)
    # A pointwise gradient is the same with x and dy exchanged, so the smaller is the one to pack.
    if is_pointwise and 2 * lanes_for(node.dtype) <= inputs < outputs // groups:
        swapped = reshape(lower(apply(conv, x, dy), conv), (groups, inputs, outputs // groups))
        return reshape(transpose(swapped, (0, 2, 1)), node.shape)
    if not is_pointwise and inputs >= 4 and x.strides[-1] != 1:
        x = in_order(x)  # A tile's rows are then the taps of one or two planes, which stay in cache.
    x, windows = padded_windows(x, conv.windows)
    # The tile decides the splits, and so the bits: a symbol must not get another than a plain int.
    tile = choose_tile(int(outputs // groups), lanes_for(x.dtype))
    shape: Shape = groups, inputs * math.prod(window), outputs // groups
    is_packed = not _is_read_in_place(dy, *shape[1:])
    dy = reshape(dy, (dy.shape[0], groups, outputs // groups, *dy.shape[2:]))
    if is_packed:
        packed = pack(transpose(dy, (1, 2, 0, *range(3, dy.ndim))), 1, tile)
    else:
        packed = reshape(
            transpose(dy, (1, 0, *range(3, dy.ndim), 2)), (groups, 1, dy.size // outputs, shape[2])
        )
    pixel_bytes = (tile.columns if is_packed else outputs) * x.dtype.itemsize
    most_splits = max(1, _MOST_PARTIAL_BYTES // node.nbytes)

    def summed(first: int, count: int) -> Node:
        fewest = ceil_div(count * pixel_bytes, L2_BYTES)
        even = select(less(2, fewest), round_up(fewest, 4), fewest)  # So that a few threads get equal shares.
        wanted = minimum(even, most_splits)
        depth = round_up(ceil_div(count, wanted), _UNIT)
        if depth * pixel_bytes > _MOST_PANEL_BYTES:
            return elementwise(
                "add", summed(first, count // 2), summed(first + count // 2, count - count // 2)
            )
        splits, work = ceil_div(count, depth), conv.flops(node) // packed.shape[2] * count
        result = partial_sums(splits, shape, x.dtype)
        algorithm = WeightGradientGemm(
            conv.label(), work, result, windows, tile, conv.dot, first, depth, is_packed
        )
        return sum_splits(apply(algorithm, x, cut(packed, {2: Range(first, first + count)})), splits)

    return reshape(transpose(summed(0, packed.shape[2]), (0, 2, 1)), node.shape)
