"""The weight gradient of wide groups, as a GEMM.

dw[c, t, o] = sum over pixels p of x[c, p + t] * dy[p, o]: each (channel, tap) is a row, the pixels are the
depth, and dy is packed as the weights would be. It is split-K: the pixels are cut into equal *splits* that
fit the cache, each a GEMM of its own, and a later step adds those up.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ....ir.layout import Range, Shape, Strides, ceil_div, dense_strides
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import deferred, less
from ....primitives.contraction import ConvGradWeight
from ....primitives.elementwise import elementwise, in_order
from ....primitives.geometry import Windows
from ....primitives.views import cut, reshape, transpose
from ...shared.access import Tensor
from ...shared.arguments import Fixed, offsets
from ...shared.summation import MOST_TERMS
from ..algorithm import CpuAlgorithm, bind, lanes_for
from ..launch import Launch
from ..loops import Grid, Partition, Prefetcher
from ..pad.schedule import padded_windows
from ..reduce.schedule import sum_splits
from .kernel import GemmArguments, GemmSchedule, RegisterTile, WindowAxis, gemm
from .schedule import pack, prefetch_rate
from .tiling import L2_BYTES, PREFETCHED_BYTES, choose_tile, cut_blocks, panel_widths, unroll_for

# Each split has a whole set of weights. Together they may take this much memory.
_MOST_PARTIAL_BYTES = 64 << 20


class WeightGradientGemm(CpuAlgorithm):
    """Inputs: x with its padding, and dy as (*split, group, panel, pixel, column).

    The result is (split, group, row, output).
    """

    windows: Windows
    tile: RegisterTile
    split: Shape  # Images, and outputs along each spatial axis.

    @property
    def name(self) -> str:
        return "direct"

    def launch(self, step: Step, prologue: Expression) -> Launch:
        (x,), (dy,), (_, groups, rows, outputs) = prologue.operands, step.weights, step.shape
        (*counts, _, panels, depth, _), itemsize = dy.shape, x.dtype.itemsize
        channels, (image, channel, *spatial) = x.shape[1] // groups, x.strides
        steps = [image, *(stride * window.stride for stride, window in zip(spatial, self.windows))]

        def x_strides(_: MemRef) -> Strides:
            taps = (stride * window.dilation for stride, window in zip(spatial, self.windows))
            return *(n * s for n, s in zip(self.split, steps)), channels * channel, channel, *taps, 1

        def y_strides(array: MemRef) -> Strides:
            return *(step * array.strides[0] for step in dense_strides(tuple(counts))), *array.strides[1:]

        row_bytes = ceil_div(depth * itemsize * channels, rows)
        tile, tiles, tile_blocks, panel_blocks = cut_blocks(
            self.tile, step.shape[0] * groups, rows, row_bytes, depth, panels, itemsize
        )
        grid, unroll = (*counts, groups, tile_blocks, panel_blocks), unroll_for(tile, depth)
        sizes = (channels, *(window.size for window in self.windows))
        # Where a split of x is contiguous, each block of rows fetches its share of the next.
        elements = depth * channels
        is_contiguous = channel == 1 and all(w.is_pointwise for w in self.windows)
        is_fetched = is_contiguous * less(groups * panel_blocks, 2) * (1 - less(x.nbytes, PREFETCHED_BYTES))
        share = elements // rows * is_fetched
        prefetcher = Prefetcher(elements, ceil_div(share * itemsize * ceil_div(rows, tiles), panels))
        has_full_panels, tails, tail = panel_widths(tile, outputs)
        schedule = GemmSchedule(tile, "offsets", has_full_panels, tails, unroll, depth > MOST_TERMS)
        arguments = GemmArguments(
            bind(prologue, x_strides),
            Tensor(dy, (*dy.strides[:-2], Fixed(1))),
            bind(step.epilogue, y_strides, tiled=True),
            Grid.of(grid, (*range(len(grid) - 2), len(grid) - 1, len(grid) - 2)),
            tiles=Partition.of(rows, tiles),
            tile_blocks=Partition.of(tiles, tile_blocks),
            panel_blocks=Partition.of(panels, panel_blocks),
            depth=depth,
            panels=panels,
            prefetch_bytes=prefetch_rate(schedule, itemsize, tiles // tile_blocks),
            windows=tuple(WindowAxis(size, size, Fixed(1), Fixed(1), Fixed(1), Fixed(0)) for size in sizes),
            table=offsets(self.split, tuple(steps)),
            prefetchers=((Tensor(x, (*x_strides(x)[: len(counts) + 1], share)), prefetcher),),
            tail=tail,
        )
        return Launch(gemm, schedule, arguments, math.prod(grid), flushes_denormals=True)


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
    dw = _summed(x, dy, windows, groups, conv.label())
    return reshape(transpose(dw, (0, 2, 1)), (outputs, inputs, *window))


def _summed(x: Node, dy: Node, windows: Windows, groups: int, title: str) -> Node:
    """As (group, row, output)."""
    images, channels, *spatial = dy.shape
    # The tile decides the splits, and so the bits: a symbol must not get another than a plain int.
    tile, lengths = choose_tile(int(channels // groups), lanes_for(x.dtype)), (images, *spatial)
    most = L2_BYTES // (tile.columns * x.dtype.itemsize)  # Pixels in a panel that L2 holds.
    split = tuple(_split_size(n, most // math.prod(lengths[i + 1 :])) for i, n in enumerate(lengths))
    counts = tuple(length // size for length, size in zip(lengths, split))
    rows = x.shape[1] // groups * math.prod(window.size for window in windows)
    is_large = math.prod(counts) * rows * channels * x.dtype.itemsize > _MOST_PARTIAL_BYTES

    # What is left over from equal splits is a sum of its own. So is each half of too many splits.
    for axis, length, size, count in zip((0, *range(2, dy.ndim)), lengths, split, counts):
        if length % size or (is_large and count > 1):
            edge = (count if length % size else count // 2) * size
            halves = (_slices(x, dy, windows, axis, span) for span in (Range(edge), Range(edge, length)))
            return elementwise("add", *(_summed(*half, groups, title) for half in halves))

    # dy's axes become (count, size) pairs, with the channels' (group, output) second.
    pairs = [(counts[0], split[0]), (groups, channels // groups), *zip(counts[1:], split[1:])]
    packed, pixels = reshape(dy, [n for pair in pairs for n in pair]), (0, *range(4, 2 * dy.ndim, 2))
    packed = pack(transpose(packed, (*pixels, 2, 3, *(axis + 1 for axis in pixels))), len(pixels) + 1, tile)
    result = Spec.dense((math.prod(counts), groups, rows, channels // groups), x.dtype)
    algorithm = WeightGradientGemm(title, 2 * dy.size * rows, result, windows, tile, split)
    return sum_splits(apply(algorithm, x, packed))


@deferred
def _split_size(count: int, most: int) -> int:
    """A divisor of `count` that is near `most` if there is one, and otherwise `most`."""
    most = max(1, min(most, count))
    return next((size for size in range(most, most // 2, -1) if count % size == 0), most)


def _slices(x: Node, dy: Node, windows: Windows, axis: int, outputs: Range) -> tuple[Node, Node, Windows]:
    if axis == 0:
        return cut(x, {0: outputs}), cut(dy, {0: outputs}), windows
    window = windows[axis - 2]
    under = Range(outputs.start * window.stride, outputs.last * window.stride + window.reach)
    windows = (*windows[: axis - 2], replace(window, length=under.length), *windows[axis - 1 :])
    return cut(x, {axis: under}), cut(dy, {axis: outputs}), windows
