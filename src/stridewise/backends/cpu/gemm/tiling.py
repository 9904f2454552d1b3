"""GEMM blocking: the microkernel's tile follows the registers, and a task's block follows the caches."""

from __future__ import annotations

from typing import NamedTuple

from ....ir.layout import ceil_div, round_up
from ....ir.memory import CACHE_LINE
from ...shared.summation import MOST_TERMS
from .. import isa
from ..algorithm import MANY_TASKS
from .kernel import RegisterTile

# Each row of a tile keeps a pointer in a general register, and x86-64 has only 15 of them.
_MOST_ROWS = 8
# Two fused multiply-add pipes with a latency of four cycles need this many independent sums.
SUMS_IN_FLIGHT = 8
# What a task may keep in L1 and in L2: half of the smallest in current CPUs.
L1_BYTES, L2_BYTES = 16 << 10, 128 << 10
# An array this large comes from beyond L2.
PREFETCHED_BYTES = 1 << 20
# Vector multiply-adds in the smallest task, about 2 µs.
LEAST_WORK = 12_000


def tiles_for(columns: int, lanes: int) -> list[RegisterTile]:
    """The tallest tile of each width.

    Beside the sums, registers hold one step's weights and one broadcast value: on AVX2 that makes 6 rows of
    2 vectors or 4 of 3, on AVX-512 and NEON 8 rows of 3 or 6 of 4.
    """
    registers = isa.current().registers
    widths = range(1, min(ceil_div(columns, lanes), 3 if registers < 32 else 4) + 1)
    return [RegisterTile(min(_MOST_ROWS, (registers - n - 1) // n), n, lanes) for n in widths]


def step_cost(rows: int, vectors: int) -> float:
    """Of one step of depth, in multiply-adds."""
    loads = 0.1 * rows + 0.3 * vectors  # They are cheap, but weights come from further away.
    return max(rows * vectors, rows + vectors, SUMS_IN_FLIGHT) + loads


def choose_tile(columns: int, lanes: int) -> RegisterTile:
    """The tile that spends the fewest cycles on a row of that many columns."""

    def cost(tile: RegisterTile) -> float:
        full, tail = divmod(ceil_div(columns, lanes), tile.vectors)
        tail_cost = step_cost(tile.rows, tail) + 2 if tail else 0  # A tail also doubles the code.
        return (full * step_cost(tile.rows, tile.vectors) + tail_cost) / tile.rows

    return min(tiles_for(columns, lanes), key=cost)


def unroll_for(tile: RegisterTile, depth: int) -> int:
    """Unrolling by four makes the loop's own instructions a twentieth of the rest.

    A tile of 32 registers hides them anyway, and LLVM would spill its sums to hasten the next loads.
    """
    if tile.rows * tile.vectors > 12 or tile.rows == 1:
        return 1
    return next(steps for steps in (4, 3, 2, 1) if depth % steps == 0)


def odd_lines(elements: int, itemsize: int) -> int:
    """A pitch for rows of that many elements, which spreads them evenly over the cache's sets."""
    return (ceil_div(elements * itemsize, CACHE_LINE) | 1) * CACHE_LINE // itemsize


class Blocks(NamedTuple):
    tile: RegisterTile
    tiles: int
    tile_blocks: int
    panel_blocks: int


def cut_blocks(
    tile: RegisterTile, batch: int, rows: int, row_bytes: int, depth: int, panels: int, itemsize: int
) -> Blocks:
    """Cuts each GEMM of a batch into tasks. A row adds `row_bytes` to what a block of them reads."""
    tile = tile._replace(rows=1) if rows == 1 else tile
    tiles, weight_bytes = ceil_div(rows, tile.rows), panels * depth * tile.columns * itemsize
    # Small weights stay in L2, and a few rows in L1 are multiplied by them all. Large ones come from memory,
    # so as many rows as L2 holds share the cost of fetching each panel.
    budget = L1_BYTES if weight_bytes <= L2_BYTES else L2_BYTES
    block_rows = min(budget // row_bytes, MOST_TERMS)  # A fused reduction adds up a block's rows.
    tile_blocks = ceil_div(tiles, max(1, block_rows // tile.rows))
    work = tiles * panels * depth * max(tile.rows * tile.vectors, SUMS_IN_FLIGHT)
    wanted = max(1, min(ceil_div(MANY_TASKS, batch), work // LEAST_WORK))
    if weight_bytes > min(rows * row_bytes, L2_BYTES):
        panel_blocks = min(panels, ceil_div(wanted, tile_blocks))
        return Blocks(tile, tiles, min(tiles, max(tile_blocks, wanted // panel_blocks)), panel_blocks)
    tile_blocks = min(tiles, max(tile_blocks, wanted))
    return Blocks(tile, tiles, tile_blocks, min(panels, max(1, wanted // tile_blocks)))


def tail_of(tile: RegisterTile, columns: int) -> tuple[int, int | None]:
    """The columns of a last, narrower panel, and the lanes of its last vector if those are left to run time.

    Networks have multiples of 4, which are compiled in. All other counts share a few masked kernels.
    """
    tail = columns % tile.columns
    return (round_up(tail, tile.lanes), tail % tile.lanes) if tail % min(4, tile.lanes) else (tail, None)
