"""A depthwise convolution with its fused GEMM: how their work is cut into bands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ....ir.layout import ceil_div
from ....ir.node import Host
from ....ir.plan import Step
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ..algorithm import MANY_TASKS
from ..depthwise.tables import DepthwiseAxis
from ..gemm.kernel import RegisterTile
from ..gemm.schedule import ConvGemm, prefetch_rate
from ..gemm.tiling import L2_BYTES, LEAST_WORK
from ..launch import Launch
from ..loops import Grid, Partition
from .kernel import Band, Bands, OutputPrefetch, band_depthwise, band_gemm

# Where a thread starts, it computes some rows again. An input this many times as tall can spare them.
_TALL = 24

_Tiles = tuple[int, int]  # A `Partition` of the pixels, on the host.


def launch(step: Step, after: Launch, axes: Sequence[DepthwiseAxis], blocks: Host) -> Launch:
    """`after` is the depthwise kernel's launch without fusion, with its `axes` and table of `blocks`."""
    (producer,), (down, across) = step.producers, axes
    assert producer.main
    assert producer.prologue
    assert isinstance(producer.main.primitive, ConvGemm)
    before = producer.main.primitive.launch(producer, producer.prologue)
    gemm, tile = before.arguments, before.schedule.tile
    itemsize = producer.weights[0].dtype.itemsize
    panel_blocks, count, fitting = _cuts(step, axes, len(blocks), tile)
    pitch = ceil_div(gemm.panels, panel_blocks) * tile.columns
    bands = list(_bands(axes, blocks.tolist(), gemm.tiles, count, 2 * fitting))

    grid, panels = (step.shape[0], panel_blocks, count), Partition.of(gemm.panels, panel_blocks)
    table = np.array(bands, np.int64)
    where = Bands(Grid.of(grid), table, panels, tile.vectors, across.length * pitch, pitch)
    y = (*step.epilogue.results, *step.epilogue.sums)[0]
    each = tile.rows // (down.stride * across.stride) if step.epilogue.results and y.strides[1] == 1 else 0
    outputs = OutputPrefetch(Tensor(y, (y.strides[0], y.strides[-1], Fixed(1))), each)
    rate = prefetch_rate(before.schedule, itemsize, max(1, bands[0].end_tile))
    in_scratch = gemm.y._replace(results=())
    gemm = gemm._replace(y=in_scratch, prefetch_bytes=rate, prefetch_lead=0, prefetchers=())
    second = where, after.arguments._replace(x=None, prefetchers=())
    pixels = max(_start(gemm.tiles, band.end_tile) - band.origin for band in bands)
    first = Launch(band_gemm, before.schedule, (where, gemm, outputs), math.prod(grid))
    work = math.prod(grid), pixels * pitch * itemsize
    return Launch(band_depthwise, after.schedule, second, *work, flushes_denormals=True, producers=(first,))


def _cuts(step: Step, axes: Sequence[DepthwiseAxis], blocks: int, tile: RegisterTile) -> tuple[int, int, int]:
    """The blocks of panels, the bands, and the pixels that L2 holds.

    A tall input is cut into bands of many channels, as the steps around it are. Any other is cut into panels.
    """
    (w,), (down, across), images = step.producers[0].weights, axes, step.shape[0]
    *_, panels, depth, _ = w.shape
    halo, pixel_bytes = max(1, (down.size - 1) * down.dilation), tile.columns * w.dtype.itemsize
    together = L2_BYTES // (pixel_bytes * max(depth, halo * across.length))
    panel_blocks = ceil_div(panels, max(1, together)) if images * down.length >= _TALL * halo else panels
    fitting = max(1, L2_BYTES // (ceil_div(panels, panel_blocks) * pixel_bytes))
    wanted = min(MANY_TASKS, step.flops // (2 * tile.lanes * LEAST_WORK))
    count = max(ceil_div(wanted, images * panel_blocks), down.length * across.length // fitting)
    return panel_blocks, max(1, min(count, blocks, down.length // (2 * halo))), fitting


def _start(tiles: _Tiles, tile: int) -> int:
    each, longer = tiles
    return tile * each + min(tile, longer)


def _tile_of(tiles: _Tiles, pixel: int) -> int:
    each, longer = tiles
    return max(pixel // (each + 1), (pixel - longer) // each)


def _bands(
    axes: Sequence[DepthwiseAxis], blocks: list[list[int]], tiles: _Tiles, count: int, capacity: int
) -> Iterator[Band]:
    """The origin moves on only when a band would take more than `capacity` pixels of scratch."""
    down, across = axes
    origin = made = 0
    for first, end in itertools.pairwise(len(blocks) * i // count for i in range(count + 1)):
        rows = blocks[first][0], blocks[end - 1][1]
        low, high = (row * across.length for row in down.inputs_under(*rows))
        first_tile = end_tile = 0  # For a band that reads no input, and so leaves nothing to the next.
        if low < high:
            first_tile, end_tile = _tile_of(tiles, low), _tile_of(tiles, high - 1) + 1
        old = origin
        if _start(tiles, end_tile) - origin > capacity:
            origin = _start(tiles, first_tile)
        outputs = (row * across.outputs for row in rows)
        fresh_tile = min(max(made, first_tile), end_tile)
        yield Band(first, end, first_tile, end_tile, fresh_tile, origin, old, *outputs)
        made = end_tile
