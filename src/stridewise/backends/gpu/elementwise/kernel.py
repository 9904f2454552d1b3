"""Elementwise work on broadcast operands, and borders."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int
from ....lang.groups import barrier, shared_array
from ....lang.memory import compute_element
from ...shared.access import Fused, Tensor, is_fixed
from ..index_space import IndexSpace, Item

SIDE = 32  # Of a square that is transposed: a whole request to memory each way.
# Squares of float64 in the 32 KB of shared memory that every device has.
MOST_SQUARES = 3


class ElementwiseArguments(NamedTuple):
    y: Fused
    space: IndexSpace


def elementwise(k: Builder, item: Item, lanes: int, a: ElementwiseArguments) -> None:
    with a.space.place_of(item, lanes) as index:
        a.y.moved(*index).store(k, lanes)


class TransposeArguments(NamedTuple):
    y: Fused
    space: IndexSpace  # Of the groups: the outer axes, and squares along the rows and the columns.
    rows: Int
    columns: Int


def transposing(k: Builder, item: Item, _: None, a: TransposeArguments) -> None:
    """Operands that run along the rows cross over in shared memory, so that all accesses are contiguous."""
    *outer, down, across = a.space.coordinates(item.group)
    y = a.y.at(*outer).moved(down * SIDE, across * SIDE)
    rows, columns = a.rows - down * SIDE, a.columns - across * SIDE
    near, far = item.local & (SIDE - 1), (item.local >> SIDE.bit_length() - 1, SIDE, item.group_size // SIDE)
    operands = list(y.operands)
    crossing = [
        i for i, (_, (row, column)) in enumerate(operands) if is_fixed(row, 1) and not is_fixed(column, 0)
    ]
    for i in crossing[:MOST_SQUARES]:  # An odd pitch spreads a column over the banks.
        square = Tensor(
            shared_array(k, compute_element(operands[i].data.storage), SIDE * (SIDE + 1)), (SIDE + 1, 1)
        )
        with k.loop(*far) as column, k.when((near < rows) & (column < columns)):
            square.moved(near, column).store(operands[i].moved(near, column).load())
        operands[i] = square
    barrier(k)
    with k.loop(*far) as row, k.when((row < rows) & (near < columns)):
        y._replace(operands=tuple(operands)).moved(row, near).store(k, 1)
