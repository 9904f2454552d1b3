"""One round of a merge sort, which joins neighbouring sorted runs of an order in pairs.

A work-item finds its element's new place by a binary search in the other run.
"""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most
from ...shared.access import Tensor
from ..index_space import IndexSpace, Item, replaced


class MergeArguments(NamedTuple):
    x: Tensor
    order: Tensor | None  # The first round starts from the elements as they lie.
    y: Tensor
    space: IndexSpace
    length: Int
    doublings: Int  # Each run has 2 ** doublings elements, but for the last.


def _precedes(a: Value, b: Value) -> Value:
    return (a < b) | ((a == a) & (b != b)) if a.type.is_float else a < b


def merge(k: Builder, item: Item, axis: int, a: MergeArguments) -> None:
    with a.space.place_of(item) as index:

        def at(array: Tensor, position: Value) -> Tensor:
            return array.moved(*replaced(index, {axis: position}))

        def element(position: Value) -> Value:
            return position if a.order is None else at(a.order, position).load().cast(k.index.element)

        position, run = index[axis], k.convert(1) << a.doublings
        own, is_second = element(position), position & run != 0
        value, other = at(a.x, own).load(), (position & -run) ^ run
        end, passed = at_most(other + run, a.length), k.variable(0)
        with k.loop(a.doublings + 1) as halvings:
            count = passed.value + (run >> halvings)
            with k.when(other + count <= end):
                seen = at(a.x, element(other + count - 1)).load()
                goes_first = _precedes(seen, value) | (is_second & ~_precedes(value, seen))
                passed.value = select(goes_first, count, passed.value)
        at(a.y, (position & ~run) + passed.value).store(own.cast("int64"))
