"""Reductions over whole axes. A team of work-items reduces one split of one result's terms."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.alignment import add_aligned_path
from ....lang.builder import Builder, Int, Variable
from ....lang.vectors import at_most, join, split
from ...shared.access import Fused
from ...shared.reducer import Reducer
from ..index_space import IndexSpace, Item
from ..teams import Team


class ReduceSchedule(NamedTuple):
    reducers: tuple[Reducer, ...]
    is_inner: bool  # Whether vectors run along a reduced axis.


class ReduceArguments(NamedTuple):
    x: Fused  # Axes (*kept, *reduced, lane). It may store results. Its other values are one for each reducer.
    ys: tuple[Fused, ...]  # (*kept, lane)
    kept: IndexSpace  # The first axis counts the splits.
    reduced: IndexSpace
    split_terms: Int  # Terms in each split.
    team: Team | None  # With None, each work-item is on its own.
    ragged: Int | None  # The length of the last reduced axis, if its end may not fill a vector.


def reduce(k: Builder, item: Item, s: ReduceSchedule, a: ReduceArguments) -> None:
    lanes = s.reducers[0].lanes
    result, member, size = a.team.numbers(k, item) if a.team else (item.number, k.convert(0), k.convert(1))
    is_needed, kept = result < a.kept.size, a.kept.coordinates(result)
    kept[-1] *= 1 if s.is_inner else lanes
    totals = [reducer.start(k, lanes) for reducer in s.reducers]
    tails = [] if a.ragged is None else [reducer.start(k, 1) for reducer in s.reducers]

    def add(sums: list[Variable], terms: Fused, lanes: int) -> None:
        for reducer, total, value in zip(s.reducers, sums, terms.store(k, lanes)):
            total.value = reducer.combine(total.value, value)

    with k.when(is_needed):
        x, first = a.x.at(*kept), kept[0] * a.split_terms
        with k.loop(first + member, at_most(first + a.split_terms, a.reduced.size), size) as term:
            *outer, last = a.reduced.coordinates(term)
            last *= lanes if s.is_inner else 1
            if a.ragged is None:
                add(totals, x.moved(*outer, last), lanes)
            else:
                with k.when(last + lanes <= a.ragged):
                    add(totals, x.moved(*outer, last), lanes)
                with k.otherwise(), k.loop(last, a.ragged) as position:
                    add(tails, x.moved(*outer, position), 1)
        if a.team:  # Each side of the team's barriers has its own aligned path, so they are compiled once.
            add_aligned_path(k)
    values = [r.halve(total.value, 1) if s.is_inner else total.value for r, total in zip(s.reducers, totals)]
    if tails:
        values = [r.combine(value, tail.value) for r, value, tail in zip(s.reducers, values, tails)]
    if a.team:
        scalars = a.team.combine(
            k, item, [(r, x) for r, v in zip(s.reducers, values) for x in split(v, lanes)]
        )
        values = [join(scalars[first : first + lanes]) for first in range(0, len(scalars), lanes)]
    with k.when(is_needed & (member == 0)):
        for y, value in zip(a.ys, values):
            y.moved(*kept).store(k, value.type.lanes, main=value)
        if a.team:
            add_aligned_path(k)
