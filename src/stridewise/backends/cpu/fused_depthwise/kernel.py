"""A product whose result only strips read. It is made in scratch, just before they need it.

Each of the two kernels is called for one task at a time. A task is a *band* of the strips' blocks, for a
block of the product's panels. Neighbouring bands need some of the same pixels. A thread that goes on from
one band to the next keeps those, and any other computes them again, with the same result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ..depthwise.kernel import DepthwiseArguments, DepthwiseSchedule, convolve_block
from ..gemm.kernel import GemmArguments, GemmSchedule, fetch_rows, multiply_block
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
        return (
            image,
            self.panel_blocks.span(panel_block),
            Band(*table_row(self.table, number, len(Band._fields))),
        )


class Outputs(NamedTuple):
    """Where the strips will write.

    They would wait for those lines, and the product has time to fetch them.
    """

    y: Tensor  # (image, pixel, channel)
    each: Int  # Pixels for each tile to fetch.


def band_gemm(
    k: Builder, tasks: Tasks, s: GemmSchedule, arguments: tuple[Bands, GemmArguments, Outputs]
) -> None:
    """Its y has no results."""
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
        fetch_rows(k, y, at_most(band.end_output - first, outputs.each), columns)

    result = scratch.moved(-band.origin, -panels[0] * s.tile.columns)
    y = a.y.with_scalars_loaded().at(image, 0)._replace(results=(result,))
    arrays = a.x.operands[0].at(image, 0), a.w.at(image, 0), y
    multiply_block(k, s, a, arrays, (first_tile, band.end_tile), panels, prefetch)


def band_depthwise(
    k: Builder, tasks: Tasks, s: DepthwiseSchedule, arguments: tuple[Bands, DepthwiseArguments]
) -> None:
    """Its x is None."""
    bands, a = arguments
    image, panels, band = bands.find(tasks.first)
    first, end = (panel * bands.panel_vectors for panel in panels)
    scratch = Tensor(tasks.scratch.viewed_as(s.reducer.element), (bands.row_pitch, bands.pitch, 1))
    x, y = Fused.reading(scratch.moved(0, -band.origin, -first * s.channels)), a.y.with_scalars_loaded()
    with k.loop(band.first_block, band.end_block) as block:
        convolve_block(k, s, a, x, y, image, block, (first, at_most(end, a.vectors)))
