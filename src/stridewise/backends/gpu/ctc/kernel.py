"""CTC's forward and backward variables. A work-group fills one sequence's, and a work-item takes a pair."""

from __future__ import annotations

from ....lang.builder import Builder, Value, Variable, select
from ....lang.groups import barrier, shared_array
from ....lang.vectors import at_least
from ...shared.ctc import Team, TrellisArguments, fill_trellis
from ..index_space import Item


def trellis(k: Builder, item: Item, is_backward: bool, a: TrellisArguments) -> None:
    shared, last = shared_array(k, a.y.data.storage, item.group_size), item.group_size - 1
    place = last - item.local if is_backward else item.local

    def pass_on(value: Value, carried: Variable) -> Value:
        barrier(k)
        (shared + place).store(value)
        barrier(k)
        received = select(place == 0, carried.value, (shared + at_least(place - 1, 0)).load())
        carried.value = (shared + last).load()
        return received

    fill_trellis(k, Team(item.group_size, 1, item.local, pass_on), is_backward, a, item.group)
