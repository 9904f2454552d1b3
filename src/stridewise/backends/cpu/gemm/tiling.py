"""GEMM blocking: the microkernel's tile follows the registers, and a task's block follows the caches."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....ir.dots import BFLOAT16, INT16, Dot
from ....ir.layout import ceil_div, round_up
from ....ir.memory import CACHE_LINE
from ....ir.symbolic import deferred, is_static, less, maximum, minimum, select, specialised
from ....lang.matrices import SIDE
from ....primitives.geometry import Windows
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
# So many rows hide the time in which large weights arrive from memory, even if they outgrow L2 themselves.
_SHARING_ROWS, _MOST_BLOCK_BYTES = 128, 2 << 20
# Vector multiply-adds in the smallest task, about 2 µs.
LEAST_WORK = 12_000
MATRIX_TILE = RegisterTile(2 * SIDE, 2, SIDE)
# With all that surrounds them, matrix registers multiply words about so many times as fast as vectors.
MATRIX_GAIN = 3
# They add 16 words at a time to one total. Up to this depth, a sum of equal terms errs by under 1e-5.
_DEEPEST_IN_MATRICES = SIDE * MOST_TERMS // 2


def needs_matrices(dot: Dot) -> bool:
    """On a core that has matrix registers, vectors multiply bfloat16 at half the speed of float32."""
    return dot == BFLOAT16 and dot in isa.current().matrix_dots


def suits_matrices(dot: Dot | None, run: int, depth: int) -> bool:
    """For sums of `depth` words, of which each `run` lies together. It changes the bits, so it is guarded."""
    return dot in isa.current().matrix_dots and run >= SIDE and depth <= _DEEPEST_IN_MATRICES


def windows_suit_matrices(dot: Dot | None, channels: int, windows: Windows) -> bool:
    """Vectors skip the taps that meet padding, so they keep a window that is far larger than its input."""
    taps = math.prod(window.size for window in windows)
    if not suits_matrices(dot, channels, channels * taps):
        return False
    inside = math.prod(minimum(a.size, ceil_div(a.length, a.dilation)) for a in windows)
    return taps <= MATRIX_GAIN * inside


def tiles_for(columns: int, lanes: int, dot: Dot | None = None) -> list[RegisterTile]:
    """The tallest tile of each width.

    Beside the sums, registers hold one step's weights and one broadcast value: on AVX2 that makes 6 rows of
    2 vectors or 4 of 3, on AVX-512 and NEON 8 rows of 3 or 6 of 4. Pairs of int16 take one more, for their
    product.
    """
    widths = range(1, min(ceil_div(columns, lanes), 3 if isa.current().registers < 32 else 4) + 1)
    registers = isa.current().registers - (dot == INT16)
    return [RegisterTile(min(_MOST_ROWS, (registers - n - 1) // n), n, lanes) for n in widths]


def step_cost(rows: int, vectors: int) -> float:
    """Of one step of depth, in multiply-adds."""
    loads = 0.1 * rows + 0.3 * vectors  # They are cheap, but weights come from further away.
    return max(rows * vectors, rows + vectors, SUMS_IN_FLIGHT) + loads


def choose_tile(columns: int, lanes: int, dot: Dot | None = None) -> RegisterTile:
    """The tile that spends the fewest cycles on a row of that many columns.

    A symbol gets the same, under a guard: a convolution's tile decides where its partial sums are cut.
    """
    return specialised(_cheapest_tile(columns, lanes, dot))


def matmul_tile(columns: int, lanes: int, dot: Dot | None) -> RegisterTile:
    """Any tile gives the same bits. A symbol takes a narrow one: each width of its last panel is compiled."""
    if is_static(columns):
        return choose_tile(columns, lanes, dot)
    return tiles_for((2 if dot == INT16 or columns <= 32 * lanes else 3) * lanes, lanes, dot)[-1]


@deferred
def _cheapest_tile(columns: int, lanes: int, dot: Dot | None) -> RegisterTile:
    def cost(tile: RegisterTile) -> float:
        full, tail = divmod(ceil_div(columns, lanes), tile.vectors)
        tail_cost = step_cost(tile.rows, tail) + 2 if tail else 0  # A tail also doubles the code.
        return (full * step_cost(tile.rows, tile.vectors) + tail_cost) / tile.rows

    return min(tiles_for(columns, lanes, dot), key=cost)


def unroll_for(tile: RegisterTile, depth: int) -> int:
    """Unrolling by four makes the loop's own instructions a twentieth of the rest.

    A tile of 32 registers hides them anyway, and LLVM would spill its sums to hasten the next loads.
    """
    if tile.rows * tile.vectors > 12 or tile.rows == 1 or not is_static(depth):
        return 1
    return next(steps for steps in (4, 3, 2, 1) if depth % steps == 0)


def odd_lines(elements: int, itemsize: int) -> int:
    """A pitch for rows of that many elements, which spreads them evenly over the cache's sets."""
    return (ceil_div(elements * itemsize, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE // itemsize


class Blocks(NamedTuple):
    tile: RegisterTile
    tiles: int
    tile_blocks: int
    panel_blocks: int


def cut_blocks(
    tile: RegisterTile,
    batch: int,
    rows: int,
    row_bytes: int,
    depth: int,
    panels: int,
    itemsize: int,
    least: int = 1,
    tasks: int = MANY_TASKS,
) -> Blocks:
    """Cuts a batch of GEMMs into about so many `tasks`. A row adds `row_bytes` to what a block reads.

    There are at least `least` blocks of rows, if there are that many tiles.
    """
    tile = tile._replace(rows=1) if rows == 1 and not tile.is_matrix else tile
    tiles, weight_bytes = ceil_div(rows, tile.rows), panels * depth * tile.columns * itemsize
    # Small weights stay in L2, and a few rows in L1 are multiplied by them all. Large ones come from memory,
    # so as many rows as L2 holds share the cost of fetching each panel.
    deep_bytes = minimum(_SHARING_ROWS * row_bytes, _MOST_BLOCK_BYTES)
    budget = select(less(L2_BYTES, weight_bytes), maximum(L2_BYTES, deep_bytes), L1_BYTES)
    block_rows = minimum(budget // row_bytes, MOST_TERMS)  # A fused reduction adds up a block's rows.
    fewest = maximum(least, ceil_div(tiles, maximum(1, block_rows // tile.rows)))
    work = tiles * panels * depth * max(tile.rows * tile.vectors, SUMS_IN_FLIGHT)
    work //= MATRIX_GAIN if tile.is_matrix else 1
    wanted = maximum(1, minimum(ceil_div(tasks, batch), work // LEAST_WORK))

    # More tasks come from the larger of the two first: the weights, or the rows.
    weights_first = less(minimum(rows * row_bytes, L2_BYTES), weight_bytes)
    panel_blocks = select(weights_first, minimum(panels, ceil_div(wanted, fewest)), 1)
    tile_blocks = minimum(tiles, maximum(fewest, wanted // panel_blocks))
    panel_blocks = select(weights_first, panel_blocks, minimum(panels, maximum(1, wanted // tile_blocks)))
    return Blocks(tile, tiles, tile_blocks, panel_blocks)


def panel_widths(tile: RegisterTile, columns: int) -> tuple[bool, tuple[int, ...], int | None]:
    """Whether there are full panels, the widths that a narrower last one may have, and its columns.

    Networks have multiples of 4, which are compiled in, and then the last is None. All other counts share a
    few masked kernels, whose widths are whole vectors.
    """
    if not is_static(columns):
        return True, tuple(range(tile.lanes, tile.columns + 1, tile.lanes)), (columns - 1) % tile.columns + 1
    tail, has_full = columns % tile.columns, columns >= tile.columns
    if tail % min(4, tile.lanes):
        return has_full, (round_up(tail, tile.lanes),), tail
    return has_full, (tail,) if tail else (), None
