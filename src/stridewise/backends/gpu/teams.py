"""A *team* is the work-items of one work-group that share a sum, each with some of its terms.

Its members are neighbours if the terms lie side by side in memory. If the results do, the members lie some
items apart, and those between them take the neighbouring results. So either way a warp's accesses coalesce.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...lang.builder import Builder, Int, Value
from ...lang.groups import barrier, item_by_warps, shared_array, shuffle_xor, warp_size
from ...lang.program import BITS
from ..shared.reducer import Reducer
from .index_space import Divisor, Item

# At least so many items take neighbouring results: a sector of floats, or a cache line of vectors.
NEIGHBOURS = 8
# For the totals of one type. Four types fit the 32 KB that every device has.
_SHARED_BYTES = 8 << 10


class Team(NamedTuple):
    """The bits of a work-item's number that say which member it is. The others say which team."""

    low_bit: Int
    bits: Int

    @staticmethod
    def of(size: int, group_size: int, are_neighbours: bool) -> Team:
        """Both sizes are powers of two."""
        return Team(Divisor.of(1 if are_neighbours else group_size // size).shift, Divisor.of(size).shift)

    def numbers(self, k: Builder, item: Item) -> tuple[Value, Value, Value]:
        """Those of the item's team and of its place there, and the team's size."""
        item, one = item._replace(local=item_by_warps(k)), k.convert(1)
        below, size = item.local & (one << self.low_bit) - 1, one << self.bits
        team = item.number >> self.low_bit + self.bits << self.low_bit | below
        return team, item.local >> self.low_bit & size - 1, size

    def combine(self, k: Builder, item: Item, parts: Sequence[tuple[Reducer, Value]]) -> list[Value]:
        """Each scalar's total over the team. The whole work-group must reach it.

        Members combine theirs with ever more distant ones: by shuffles within a warp, and then through shared
        memory. The order is the same for any size of warp.
        """
        local, totals = item_by_warps(k), [(reducer, k.variable(value)) for reducer, value in parts]
        with k.loop(self.low_bit, self.low_bit + self.bits) as bit:
            distance = k.convert(1) << bit
            with k.when(distance < warp_size(k)):
                for reducer, total in totals:
                    total.value = reducer.combine(total.value, shuffle_xor(total.value, distance))
            with k.otherwise():
                for element in dict.fromkeys(reducer.element for reducer, _ in totals):
                    alike = [pair for pair in totals if pair[0].element == element]
                    count = min(len(alike), 8 * _SHARED_BYTES // (item.group_size * max(BITS[element], 8)))
                    shared = shared_array(k, element, count * item.group_size)
                    rows = [shared + row * item.group_size for row in range(count)]
                    for first in range(0, len(alike), count):
                        for row, (_, total) in zip(rows, alike[first:]):
                            (row + local).store(total.value)
                        barrier(k)
                        for row, (reducer, total) in zip(rows, alike[first:]):
                            total.value = reducer.combine(total.value, (row + (local ^ distance)).load())
                        barrier(k)
        return [total.value for _, total in totals]
