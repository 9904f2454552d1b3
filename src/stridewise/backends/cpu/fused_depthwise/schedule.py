"""A depthwise convolution with its fused GEMM: how their work is cut into bands."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.layout import ceil_div
from ....ir.plan import Step
from ....ir.symbolic import less, maximum, minimum, select
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ..algorithm import MANY_TASKS
from ..depthwise.cuts import Cut, DepthwiseAxis
from ..gemm.kernel import RegisterTile
from ..gemm.schedule import ConvGemm, prefetch_rate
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
    gemm, tile = before.arguments, before.schedule.tile
    itemsize = producer.weights[0].dtype.itemsize
    strips, width = after.arguments.blocks.strips, across.length
    panel_blocks, count, period = _cuts(step, axes, strips.parts, tile)
    bands, pitch = Cut(strips.parts, count), ceil_div(gemm.panels, panel_blocks) * tile.columns

    def pixels(neighbours: int) -> int:
        """The most that so many bands read."""
        return down.most_inputs(strips.longest(bands.longest(neighbours))) * width

    grid, overhang = (step.shape[0], panel_blocks, count), tile.rows - 1
    panels = Partition.of(gemm.panels, panel_blocks), tile.vectors
    where = Bands(
        Grid.of(grid), *panels, bands, strips, after.arguments.axes[0], width, period, overhang, pitch
    )
    y = (*step.epilogue.results, *step.epilogue.sums)[0]
    each = tile.rows // (down.stride * across.stride) if step.epilogue.results and y.strides[1] == 1 else 0
    outputs = OutputPrefetch(Tensor(y, (y.strides[0], y.strides[-1], Fixed(1))), across.outputs, each)
    rate = prefetch_rate(before.schedule, itemsize, ceil_div(pixels(1), tile.rows))
    in_scratch = gemm.y._replace(results=())
    gemm = gemm._replace(y=in_scratch, prefetch_bytes=rate, prefetch_lead=0, prefetchers=())
    second = where, after.arguments._replace(x=None, prefetchers=())
    first = Launch(band_gemm, before.schedule, (where, gemm, outputs), math.prod(grid))
    work = math.prod(grid), (pixels(period) + 2 * overhang) * pitch * itemsize
    return Launch(band_depthwise, after.schedule, second, *work, flushes_denormals=True, producers=(first,))


def _cuts(step: Step, axes: Sequence[DepthwiseAxis], strips: int, tile: RegisterTile) -> tuple[int, int, int]:
    """The blocks of panels, the bands, and their period, which fills about twice what a task may keep in L2.

    A tall input is cut into bands of many channels, as the steps around it are. Any other is cut into panels.
    """
    (w,), (down, across), images = step.producers[0].weights, axes, step.shape[0]
    *_, panels, depth, _ = w.shape
    halo, pixel_bytes = max(1, down.halo), tile.columns * w.dtype.itemsize
    pixels, halo_pixels = down.length * across.length, halo * across.length
    together = maximum(1, L2_BYTES // (pixel_bytes * maximum(depth, halo_pixels)))
    panel_blocks = select(less(images * down.length, _TALL * halo), panels, ceil_div(panels, together))
    fitting = maximum(1, L2_BYTES // (ceil_div(panels, panel_blocks) * pixel_bytes))
    wanted = minimum(MANY_TASKS, step.flops // (2 * tile.lanes * LEAST_WORK))
    count = maximum(ceil_div(wanted, images * panel_blocks), pixels // fitting)
    count = maximum(1, minimum(count, strips, down.length // (2 * halo)))
    period = count * (2 * fitting - halo_pixels) // maximum(1, pixels - halo_pixels)
    return panel_blocks, count, maximum(1, period)
