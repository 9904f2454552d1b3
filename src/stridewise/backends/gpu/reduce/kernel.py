"""Reductions over whole axes. A *team* of neighbouring work-items reduces one split of one result's terms."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.groups import barrier, shared_array
from ....lang.vectors import at_most
from ...shared.access import Fused
from ...shared.reducer import Reducer
from ..index_space import IndexSpace, Item


class ReduceSchedule(NamedTuple):
    reducers: tuple[Reducer, ...]
    team: int  # A power of two.
    is_inner: bool  # Whether vectors run along a reduced axis.


class ReduceArguments(NamedTuple):
    x: Fused  # Axes (*kept, *reduced, lane). It may store results. Its other values are one for each reducer.
    ys: tuple[Fused, ...]  # (*kept, lane)
    kept: IndexSpace  # The first axis counts the splits.
    reduced: IndexSpace
    split_terms: Int  # Terms in each split.


def reduce(k: Builder, item: Item, s: ReduceSchedule, a: ReduceArguments) -> None:
    lanes = s.reducers[0].lanes
    member = item.local & (s.team - 1)
    team = item.number >> (s.team.bit_length() - 1)
    is_needed, kept = team < a.kept.size, a.kept.coordinates(team)
    kept[-1] *= 1 if s.is_inner else lanes
    totals = [reducer.start(k, lanes) for reducer in s.reducers]
    with k.when(is_needed):
        x, first = a.x.at(*kept), kept[0] * a.split_terms
        with k.loop(first + member, at_most(first + a.split_terms, a.reduced.size), s.team) as term:
            index = a.reduced.coordinates(term)
            index[-1] *= lanes if s.is_inner else 1
            for reducer, total, value in zip(s.reducers, totals, x.moved(*index).store(k, lanes)):
                total.value = reducer.combine(total.value, value)
    values = [r.halve(total.value, 1) if s.is_inner else total.value for r, total in zip(s.reducers, totals)]
    if s.team > 1:
        values = _tree_reduce(k, item, s, values)
    with k.when(is_needed & (member == 0)):
        for y, value in zip(a.ys, values):
            y.moved(*kept).store(k, value.type.lanes, main=value)


def _tree_reduce(k: Builder, item: Item, s: ReduceSchedule, values: list[Value]) -> list[Value]:
    """A tree reduction in shared memory, in a fixed order. A team's first member gets the totals."""
    places = [shared_array(k, reducer.element, item.group_size) + item.local for reducer in s.reducers]
    for place, value in zip(places, values):
        place.store(value)
    for level in reversed(range(s.team.bit_length() - 1)):
        barrier(k)
        with k.when(item.local & (s.team - 1) < 1 << level):
            for reducer, place in zip(s.reducers, places):
                place.store(reducer.combine(place.load(), (place + (1 << level)).load()))
    return [place.load() for place in places]
