"""Producer fusion: a GEMM writes its result into scratch, just before a depthwise convolution reads it.

Each of the two kernels is called for one task at a time. A task is a *band* of depthwise strips, for a block
of the GEMM's panels. Neighbouring bands share a halo of pixels. A thread that goes on from one band to the
next keeps the halo, and any other computes it again, with the same result.

Bands follow one another through the scratch. After each *period* of them, the halo moves back to its start.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_least, at_most
from ...shared.access import Fused, Tensor
from ..depthwise.cuts import Cut, DepthwiseAxis
from ..depthwise.kernel import DepthwiseArguments, DepthwiseSchedule, convolve_strips
from ..gemm.kernel import GemmArguments, GemmSchedule, multiply_block, prefetch_rows
from ..launch import Tasks
from ..loops import Grid, Partition, Span


class Bands(NamedTuple):
    grid: Grid  # (image, block of panels, band)
    panel_blocks: Partition
    panel_vectors: Int
    bands: Cut  # Of the strips.
    strips: Cut  # Of the output rows.
    down: DepthwiseAxis
    width: Int  # Of the input.
    period: Any
    overhang: Int  # The pixels by which a GEMM tile can stick out of a band.
    pitch: Any  # Of the scratch.

    def find(self, task: Value) -> tuple[Value, Span, Value]:
        """The image, the panels and the band."""
        image, panel_block, band = self.grid.coordinates(task)
        return image, self.panel_blocks.span(panel_block), band

    def top(self, band: Value) -> Value:
        """Its first output row."""
        return self.strips.start(self.bands.start(band))

    def edges(self, row: Value) -> Span:
        """The first pixel that this output row reads, and the end of those that the row before reads."""
        first, end = self.down.inputs_under(row, row)
        return first * self.width, end * self.width

    def origin(self, band: Value) -> Value:
        """The pixel at the start of the scratch."""
        first, _ = self.edges(self.top(band - band % self.period))
        return first - self.overhang


class OutputPrefetch(NamedTuple):
    """The depthwise result, which the GEMM prefetches as it computes, so that the stores do not stall."""

    y: Tensor  # (image, pixel, channel)
    width: Int
    each: Int  # Pixels for each GEMM tile to prefetch.


def band_gemm(
    k: Builder, tasks: Tasks, s: GemmSchedule, arguments: tuple[Bands, GemmArguments, OutputPrefetch]
) -> None:
    """The producer. Its `y` has no results: they go to scratch."""
    (bands, a, outputs), lanes = arguments, s.tile.lanes
    image, panels, band = bands.find(tasks.first)
    (terms, (outcome,)) = a.y.formula.terms, a.y.formula.results
    scratch = Tensor(tasks.scratch.viewed_as(terms[outcome].dtype), (bands.pitch, 1))
    top, bottom, origin = bands.top(band), bands.top(band + 1), bands.origin(band)
    (first_pixel, kept), (_, end_pixel) = bands.edges(top), bands.edges(bottom)
    made = select(tasks.resumes & (band > 0), _tiles_before(a.tiles, kept), 0)
    with k.when((made > 0) & (band % bands.period == 0)):
        old = scratch.moved(origin - bands.origin(band - 1))
        with k.loop(0, (a.tiles.start(made) - origin) * bands.pitch, lanes) as at:
            scratch.moved(0, at).store(old.moved(0, at).load(lanes))
    first_tile = at_least(_tiles_before(a.tiles, first_pixel + 1) - 1, made)

    def prefetch(tile: Value, column: Value, columns: int) -> None:
        first = top * outputs.width + (tile - first_tile) * outputs.each
        y = Fused.writing(outputs.y.at(image).moved(first, column))
        prefetch_rows(k, y, at_most(bottom * outputs.width - first, outputs.each), columns)

    result = scratch.moved(-origin, -panels[0] * s.tile.columns)
    y = a.y.with_scalars_loaded().at(image, 0)._replace(results=(result,))
    arrays = a.x.operands[0].at(image, 0), a.w.at(image, 0), y
    multiply_block(k, s, a, arrays, (first_tile, _tiles_before(a.tiles, end_pixel)), panels, prefetch)


def _tiles_before(tiles: Partition, pixel: Value) -> Value:
    """How many of them start before that pixel."""
    each, longer = tiles
    return at_least((pixel + each) // (each + 1), at_least(pixel - longer + each - 1, 0) // each)


def band_depthwise(
    k: Builder, tasks: Tasks, s: DepthwiseSchedule, arguments: tuple[Bands, DepthwiseArguments]
) -> None:
    """The consumer. Its `x` is None: it reads the scratch."""
    bands, a = arguments
    image, panels, band = bands.find(tasks.first)
    first, end = (panel * bands.panel_vectors for panel in panels)
    scratch = Tensor(tasks.scratch.viewed_as(s.reducer.element), (bands.width * bands.pitch, bands.pitch, 1))
    x = Fused.reading(scratch.moved(0, -bands.origin(band), -first * s.channels))
    convolve_strips(k, s, a._replace(x=x), image, bands.bands.span(band), (first, at_most(end, a.vectors)))
