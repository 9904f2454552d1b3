"""Elementwise work on broadcast operands, with or without a transpose."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int
from ....lang.groups import barrier, shared_array
from ....lang.memory import compute_element
from ...shared.access import Fused, Tensor, is_fixed
from ..index_space import IndexSpace, Item

SIDE = 32  # Of a tile that is transposed: one coalesced access for each row and each column.
MOST_TILES = 3  # So many of float64 fit in the 32 KB of shared memory that every device has.


class ElementwiseArguments(NamedTuple):
    y: Fused
    space: IndexSpace


def elementwise(k: Builder, item: Item, lanes: int, a: ElementwiseArguments) -> None:
    with a.space.place_of(item, lanes) as index:
        a.y.moved(*index).store(k, lanes)


class TransposeArguments(NamedTuple):
    y: Fused
    space: IndexSpace  # Of the work-groups: the outer axes, and tiles along the rows and the columns.
    rows: Int
    columns: Int


def transposing(k: Builder, item: Item, _: None, a: TransposeArguments) -> None:
    """Operands that are contiguous along the rows are staged in shared memory, so all accesses coalesce."""
    *outer, down, across = a.space.coordinates(item.group)
    y = a.y.at(*outer).moved(down * SIDE, across * SIDE)
    rows, columns = a.rows - down * SIDE, a.columns - across * SIDE
    lane = item.local & (SIDE - 1)
    lines = item.local >> SIDE.bit_length() - 1, SIDE, item.group_size // SIDE  # As a range's arguments.
    operands = list(y.operands)
    staged = [i for i, (_, (row, col)) in enumerate(operands) if is_fixed(row, 1) and not is_fixed(col, 0)]
    for i in staged[:MOST_TILES]:
        element, pitch = compute_element(operands[i].data.storage), SIDE + 1  # Odd, against bank conflicts.
        tile = Tensor(shared_array(k, element, SIDE * pitch), (pitch, 1))
        with k.loop(*lines) as column, k.when((lane < rows) & (column < columns)):
            tile.moved(lane, column).store(operands[i].moved(lane, column).load())
        operands[i] = tile
    barrier(k)
    with k.loop(*lines) as row, k.when((row < rows) & (lane < columns)):
        y._replace(operands=tuple(operands)).moved(row, lane).store(k, 1)
