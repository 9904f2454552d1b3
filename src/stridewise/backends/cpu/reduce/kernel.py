"""Reductions over whole axes.

The reduced elements, taken in row-major order, are cut into `splits`: ranges that each give one result.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most, first_lanes
from ...shared.access import Fused
from ...shared.reducer import Reducer
from ..launch import Tasks
from ..loops import INTERLEAVED, Partition, runs, vector_loop

# For `reduce_outer`: the columns whose totals are in scratch at once, and the rows added before each store.
COLUMNS, _BAND = 1024, 8
TOTALS_BYTES = 8 * COLUMNS


class ReduceSchedule(NamedTuple):
    reducers: tuple[Reducer, ...]
    unrolls: bool


class ReduceArguments(NamedTuple):
    x: Fused  # It may store results of its own. Its other values are one for each reducer.
    ys: tuple[Fused, ...]
    kept: tuple[Int, ...]  # The first counts the splits.
    reduced: tuple[Int, ...]
    splits: Partition
    results: Int
    task_size: Int  # In results.


def reduce_inner(k: Builder, tasks: Tasks, s: ReduceSchedule, a: ReduceArguments) -> None:
    """Vectors run along a reduced axis. x has axes (*kept, *reduced), and each y (*kept)."""
    x, ys, lanes = a.x.with_scalars_loaded(), [y.with_scalars_loaded() for y in a.ys], s.reducers[0].lanes
    widths = (INTERLEAVED * lanes, lanes) if s.unrolls else (lanes,)
    with runs(k, *tasks.span(a.task_size, a.results), a.kept) as (outer, *span), k.loop(*span) as last:
        kept = [*outer, last]
        totals = [{width: reducer.start(k, width) for width in widths} for reducer in s.reducers]
        with runs(k, *a.splits.span(kept[0]), a.reduced) as (index, low, high):
            line = x.at(*kept, *index)

            def accumulate(at: Value, width: int, count: Value | None) -> None:
                for reducer, own, value in zip(s.reducers, totals, line.moved(at).store(k, width, count)):
                    total = own[width].value
                    combined = reducer.combine(total, value)
                    if count is not None:
                        combined = select(first_lanes(count, width), combined, total)
                    own[width].value = combined

            vector_loop(k, low, high, lanes, accumulate, s.unrolls)
        for reducer, own, y in zip(s.reducers, totals, ys):
            vectors = (reducer.halve(variable.value, lanes) for variable in own.values())
            y.moved(*kept).store(k, 1, main=reducer.halve(functools.reduce(reducer.combine, vectors), 1))


def reduce_outer(k: Builder, tasks: Tasks, s: ReduceSchedule, a: ReduceArguments) -> None:
    """Vectors run along the last kept axis.

    x has axes (*other kept, *reduced, last kept), and each y (*kept).
    Each band of rows is summed and then added to totals in scratch, so memory is read nearly front to back.
    """
    x, ys, lanes = a.x.with_scalars_loaded(), [y.with_scalars_loaded() for y in a.ys], s.reducers[0].lanes
    results = tasks.span(a.task_size, a.results)
    with runs(k, *results, a.kept) as (kept, first, end), k.loop(first, end, COLUMNS) as left:
        right = at_most(left + COLUMNS, end)
        partials = [
            (tasks.scratch + i * TOTALS_BYTES).viewed_as(reducer.element) + -left
            for i, reducer in enumerate(s.reducers)
        ]
        with k.loop(left, right, lanes) as at:
            for reducer, place in zip(s.reducers, partials):
                (place + at).store(reducer.start(k, lanes).value)
        with (
            runs(k, *a.splits.span(kept[0]), a.reduced) as (index, low, high),
            k.loop(low, high, _BAND) as top,
        ):

            def columns(at: Value, width: int, count: Value | None) -> None:
                totals = [reducer.start(k, width) for reducer in s.reducers]
                plane = x.at(*kept, *index).moved(0, at)
                with k.loop(top, at_most(top + _BAND, high)) as row:
                    if not s.unrolls:  # A long formula keeps the core's own loads from running ahead.
                        for tensor in plane.along_rows:
                            tensor.moved(row + 2 * _BAND).data.prefetch()
                    values = plane.at(row).store(k, width, count)
                    for reducer, total, value in zip(s.reducers, totals, values):
                        total.value = reducer.combine(total.value, value)
                for reducer, place, total in zip(s.reducers, partials, totals):
                    (place + at).store(reducer.combine((place + at).load(width), total.value))

            vector_loop(k, left, right, lanes, columns, s.unrolls)

        def finish(at: Value, width: int, count: Value | None) -> None:
            for y, place in zip(ys, partials):
                y.at(*kept).moved(at).store(k, width, count, (place + at).load(width))

        vector_loop(k, left, right, lanes, finish, unrolls=False)
