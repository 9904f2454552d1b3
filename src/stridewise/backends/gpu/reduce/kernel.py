"""Reductions over whole axes. A *team* of neighbouring work-items reduces one split of one result's terms."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.groups import barrier, shared_array
from ....lang.vectors import at_most
from ...shared.access import Fused
from ...shared.reducer import Reducer
from ..index_space import Divisor, IndexSpace, Item


class ReduceSchedule(NamedTuple):
    reducers: tuple[Reducer, ...]
    is_inner: bool  # Whether vectors run along a reduced axis.


class ReduceArguments(NamedTuple):
    x: Fused  # Axes (*kept, *reduced, lane). It may store results. Its other values are one for each reducer.
    ys: tuple[Fused, ...]  # (*kept, lane)
    kept: IndexSpace  # The first axis counts the splits.
    reduced: IndexSpace
    split_terms: Int  # Terms in each split.
    team: Divisor | None  # Its size is a power of two. With None, each work-item is on its own.


def reduce(k: Builder, item: Item, s: ReduceSchedule, a: ReduceArguments) -> None:
    lanes = s.reducers[0].lanes
    size, shift = (a.team.value, a.team.shift) if a.team else (1, 0)
    team, member = item.number >> shift, item.local & (size - 1)
    is_needed, kept = team < a.kept.size, a.kept.coordinates(team)
    kept[-1] *= 1 if s.is_inner else lanes
    totals = [reducer.start(k, lanes) for reducer in s.reducers]
    with k.when(is_needed):
        x, first = a.x.at(*kept), kept[0] * a.split_terms
        with k.loop(first + member, at_most(first + a.split_terms, a.reduced.size), size) as term:
            index = a.reduced.coordinates(term)
            index[-1] *= lanes if s.is_inner else 1
            for reducer, total, value in zip(s.reducers, totals, x.moved(*index).store(k, lanes)):
                total.value = reducer.combine(total.value, value)
    values = [r.halve(total.value, 1) if s.is_inner else total.value for r, total in zip(s.reducers, totals)]
    if a.team:
        values = _tree_reduce(k, item, s, a.team, values)
    with k.when(is_needed & (member == 0)):
        for y, value in zip(a.ys, values):
            y.moved(*kept).store(k, value.type.lanes, main=value)


def _tree_reduce(
    k: Builder, item: Item, s: ReduceSchedule, team: Divisor, values: list[Value]
) -> list[Value]:
    """A tree reduction in shared memory, in a fixed order. A team's first member gets the totals."""
    places = [shared_array(k, reducer.element, item.group_size) + item.local for reducer in s.reducers]
    for place, value in zip(places, values):
        place.store(value)
    with k.loop(team.shift) as level:
        barrier(k)
        distance = k.convert(team.value) >> (level + 1)
        with k.when(item.local & (team.value - 1) < distance):
            for reducer, place in zip(s.reducers, places):
                place.store(reducer.combine(place.load(), (place + distance).load()))
    return [place.load() for place in places]
