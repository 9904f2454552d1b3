"""A depthwise convolution with its fused GEMM: how their work is cut into bands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

from ....ir.layout import Shape, ceil_div
from ....ir.plan import MemRef, Step
from ....ir.symbolic import less, maximum, minimum, select
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ..algorithm import MANY_TASKS
from ..depthwise.cuts import Cut, DepthwiseAxis
from ..gemm.kernel import RegisterTile
from ..gemm.prefetching import prefetch_rate
from ..gemm.schedule import ConvGemm
from ..gemm.tiling import L2_BYTES, LEAST_WORK
from ..launch import Launch
from ..loops import Grid, Partition
from .kernel import Bands, OutputPrefetch, band_depthwise, band_gemm

# Where a thread starts, it computes some rows again. An input this many times as tall can spare them.
_TALL = 24


def launch(step: Step, after: Launch, axes: Sequence[DepthwiseAxis]) -> Launch:
    """`after` is the depthwise kernel's launch without fusion, and `axes` are its own."""
    (producer,), (down, across) = step.producers, axes
    assert producer.main
    assert producer.prologue
    assert isinstance(producer.main.primitive, ConvGemm)
    before = producer.main.primitive.launch(producer, producer.prologue)
    assert before.schedule.addressing != "packed"
    gemm, tile = before.arguments, before.schedule.tile
    (w,), images = producer.weights, step.shape[0]
    bands = cut_bands(axes, after.arguments.blocks.strips, tile, w, images, step.flops)

    def pixels(neighbours: int) -> Any:
        """The most that so many bands read."""
        return down.most_inputs(bands.strips.longest(bands.bands.longest(neighbours))) * across.length

    y = (*step.epilogue.results, *step.epilogue.sums)[0]
    each = tile.rows // (down.stride * across.stride) if step.epilogue.results and y.strides[1] == 1 else 0
    outputs = OutputPrefetch(Tensor(y, (y.strides[0], y.strides[-1], Fixed(1))), across.outputs, each)
    rate = prefetch_rate(before.schedule, w.dtype.itemsize, ceil_div(pixels(1), tile.rows))
    in_scratch = gemm.y._replace(results=())
    gemm = gemm._replace(y=in_scratch, prefetch_bytes=rate, prefetch_lead=0, streams_x=0, prefetchers=())
    second = bands, after.arguments._replace(x=None, prefetchers=())
    tasks = math.prod(cast(Shape, bands.grid.extents))
    first = Launch(band_gemm, before.schedule, (bands, gemm, outputs), tasks)
    work = tasks, (pixels(bands.period) + 2 * bands.overhang) * bands.pitch * w.dtype.itemsize
    return Launch(band_depthwise, after.schedule, second, *work, flushes_denormals=True, producers=(first,))


def cut_bands(
    axes: Sequence[DepthwiseAxis], strips: Cut, tile: RegisterTile, w: MemRef, images: int, flops: int
) -> Bands:
    """A tall input is cut into bands of many channels, as the steps around it are, and others into panels.

    A period of bands fills about twice what a task may keep in L2.
    """
    (down, across), (*_, panels, depth, _) = axes, w.shape
    halo, pixel_bytes = max(1, down.halo), tile.columns * w.dtype.itemsize
    pixels, halo_pixels = down.length * across.length, halo * across.length
    together = maximum(1, L2_BYTES // (pixel_bytes * maximum(depth, halo_pixels)))
    panel_blocks = select(less(images * down.length, _TALL * halo), panels, ceil_div(panels, together))
    fitting = maximum(1, L2_BYTES // (ceil_div(panels, panel_blocks) * pixel_bytes))
    wanted = minimum(MANY_TASKS, flops // (2 * tile.lanes * LEAST_WORK))
    count = maximum(ceil_div(wanted, images * panel_blocks), pixels // fitting)
    count = maximum(1, minimum(count, strips.parts, down.length // halo))
    return Bands(
        Grid.of((images, panel_blocks, count)),
        Partition.of(panels, panel_blocks),
        panel_vectors=tile.vectors,
        bands=Cut(strips.parts, count),
        strips=strips,
        down=down.as_argument(),
        width=across.length,
        period=maximum(1, count * (2 * fitting - halo_pixels) // maximum(1, pixels - halo_pixels)),
        overhang=tile.rows - 1,
        pitch=ceil_div(panels, panel_blocks) * tile.columns,
    )
