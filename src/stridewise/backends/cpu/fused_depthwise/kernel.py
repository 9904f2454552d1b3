"""Producer fusion: a GEMM writes its result into scratch, just before a depthwise convolution reads it.

Each of the two kernels is called for one task at a time. A task is a *band* of depthwise blocks, for a block
of the GEMM's panels. Neighbouring bands share a halo of pixels. A thread that goes on from one band to the
next keeps the halo, and any other computes it again, with the same result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ..depthwise.kernel import DepthwiseArguments, DepthwiseSchedule, convolve_block
from ..gemm.kernel import GemmArguments, GemmSchedule, multiply_block, prefetch_rows
from ..launch import Tasks
from ..loops import Grid, Partition, Span, table_row


class Band(NamedTuple):
    first_block: Any
    end_block: Any
    first_tile: Any
    end_tile: Any
    fresh_tile: Any  # The first that the band before has not made.
    origin: Any  # The pixel at the start of the scratch.
    old_origin: Any
    first_output: Any
    end_output: Any


class Bands(NamedTuple):
    grid: Grid  # (image, block of panels, band)
    table: Any
    panel_blocks: Partition
    panel_vectors: Int
    row_pitch: Int  # Of the scratch.
    pitch: Int

    def find(self, task: Value) -> tuple[Value, Span, Band]:
        """The image, the panels and the band."""
        image, panel_block, number = self.grid.coordinates(task)
        panels = self.panel_blocks.span(panel_block)
        return image, panels, Band(*table_row(self.table, number, len(Band._fields)))


class OutputPrefetch(NamedTuple):
    """The depthwise result, which the GEMM prefetches as it computes, so that the stores do not stall."""

    y: Tensor  # (image, pixel, channel)
    each: Int  # Pixels for each GEMM tile to prefetch.


def band_gemm(
    k: Builder, tasks: Tasks, s: GemmSchedule, arguments: tuple[Bands, GemmArguments, OutputPrefetch]
) -> None:
    """The producer. Its `y` has no results: they go to scratch."""
    (bands, a, outputs), lanes = arguments, s.tile.lanes
    image, panels, band = bands.find(tasks.first)
    scratch = Tensor(tasks.scratch.viewed_as(a.w.data.storage), (bands.pitch, 1))
    with k.when(tasks.resumes & (band.origin != band.old_origin)):
        old = scratch.moved(band.origin - band.old_origin)
        with k.loop(0, (a.tiles.start(band.fresh_tile) - band.origin) * bands.pitch, lanes) as at:
            scratch.moved(0, at).store(old.moved(0, at).load(lanes))
    first_tile = select(tasks.resumes, band.fresh_tile, band.first_tile)

    def prefetch(tile: Value, column: Value, columns: int) -> None:
        first = band.first_output + (tile - first_tile) * outputs.each
        y = Fused.writing(outputs.y.at(image).moved(first, column))
        prefetch_rows(k, y, at_most(band.end_output - first, outputs.each), columns)

    result = scratch.moved(-band.origin, -panels[0] * s.tile.columns)
    y = a.y.with_scalars_loaded().at(image, 0)._replace(results=(result,))
    arrays = a.x.operands[0].at(image, 0), a.w.at(image, 0), y
    multiply_block(k, s, a, arrays, (first_tile, band.end_tile), panels, prefetch)


def band_depthwise(
    k: Builder, tasks: Tasks, s: DepthwiseSchedule, arguments: tuple[Bands, DepthwiseArguments]
) -> None:
    """The consumer. Its `x` is None: it reads the scratch."""
    bands, a = arguments
    image, panels, band = bands.find(tasks.first)
    first, end = (panel * bands.panel_vectors for panel in panels)
    scratch = Tensor(tasks.scratch.viewed_as(s.reducer.element), (bands.row_pitch, bands.pitch, 1))
    x, y = Fused.reading(scratch.moved(0, -band.origin, -first * s.channels)), a.y.with_scalars_loaded()
    with k.loop(band.first_block, band.end_block) as block:
        convolve_block(k, s, a, x, y, image, block, (first, at_most(end, a.vectors)))
