"""What a GEMM's tiles prefetch: the next panel of weights, and the next block of each large array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir.layout import Strides, ceil_div
from ....ir.memory import CACHE_LINE
from ....ir.plan import MemRef
from ....ir.symbolic import less, minimum, select
from ...shared.access import Tensor
from ..loops import Prefetcher
from .kernel import GemmArguments, GemmSchedule
from .tiling import L2_BYTES, PREFETCHED_BYTES, Blocks


class Rows(NamedTuple):
    """An array that the tiles walk row by row."""

    array: MemRef
    strides: Strides  # (*outer, row)
    width: int  # The elements of a row that they touch. It is 0 for windows, whose rows are not contiguous.


def prefetch_rate(schedule: GemmSchedule, itemsize: int, tiles: int) -> int:
    """So that a block of that many tiles prefetches the next panel once."""
    return minimum(CACHE_LINE, ceil_div(min(schedule.unroll, 2) * schedule.tile.columns * itemsize, tiles))


class Prefetching(NamedTuple):
    schedule: GemmSchedule
    blocks: Blocks
    rows: int
    depth: int
    panels: int
    by_panel: int  # Whether neighbouring tasks share a panel, and so the job of fetching the next.
    is_scattered: int  # Whether a task takes only a part of each row of the result.

    def added_to(self, a: GemmArguments, x: Rows, ys: Sequence[Rows], result_bytes: int) -> GemmArguments:
        (tile, tiles, tile_blocks, _), w = self.blocks, a.w.data
        fetching_tiles = select(self.by_panel, tiles, tiles // tile_blocks)
        rate = prefetch_rate(self.schedule, w.dtype.itemsize, fetching_tiles)
        # Where x is the larger stream, a tile that asked for all its lines at once would wait for them.
        x_bytes = self._bytes_each(x)
        streams_x = less(0, x_bytes) * less(w.nbytes, L2_BYTES + 1) * (tile.rows > 1)
        x_rate = minimum(CACHE_LINE, ceil_div(min(self.schedule.unroll, 2) * x_bytes, self.depth))
        shares = [(x, x_bytes * (1 - streams_x)), *((y, self._bytes_each(y)) for y in ys)]
        block = ceil_div(self.rows, tile_blocks)
        # On matrix registers a tile is so brief that even a small result's cache misses show.
        is_waited_for = 1 if tile.is_matrix else 1 - less(result_bytes, PREFETCHED_BYTES)
        return a._replace(
            prefetch_bytes=select(streams_x, x_rate, rate),
            streams_x=streams_x,
            prefetch_lead=w.strides[-3] // tiles * self.by_panel,
            prefetchers=tuple(
                (Tensor(array, strides), Prefetcher(strides[-1] * block, each))
                for (array, strides, _), each in shares
            ),
            fetched_rows=tile.rows * self.is_scattered * is_waited_for,
        )

    def _bytes_each(self, rows: Rows) -> int:
        """Of the next block, for each tile of this one."""
        array, (*_, pitch), width = rows
        is_contiguous = 0 < pitch <= width
        is_fetched = is_contiguous * (1 - less(array.nbytes, PREFETCHED_BYTES)) * (1 - self.is_scattered)
        tile_bytes = pitch * array.dtype.itemsize * ceil_div(self.rows, self.blocks.tiles)
        return ceil_div(tile_bytes, self.panels) * is_fetched
