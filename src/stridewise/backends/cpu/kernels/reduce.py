"""Reductions over whole axes.

The reduced elements, taken in row-major order, are cut into `parts` ranges that each give one result.
"""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Variable
from ....lang.program import Type
from ....lang.scalars import BODIES
from ....lang.values import Int, Value, at_most, first_lanes, select, split
from ....primitives.reduction import COMBINERS, Kind, identity
from ..launch import Tasks
from .access import Fused
from .loops import INTERLEAVED, Cut, runs, sweep, unravel


class Reducer(NamedTuple):
    kind: Kind
    element: str
    lanes: int

    def start(self, k: Builder, lanes: int) -> Variable:
        return k.variable(identity(self.kind, self.element), Type(self.element, lanes))

    def combine(self, total: Value, value: Value) -> Value:
        return BODIES[COMBINERS[self.kind].__name__](total, value)

    def halve(self, vector: Value, lanes: int) -> Value:
        while vector.type.lanes > lanes:
            vector = self.combine(*split(vector, 2))
        return vector


class ReduceArguments(NamedTuple):
    x: Fused
    y: Fused
    kept: tuple[Int, ...]  # The first counts the parts.
    reduced: tuple[Int, ...]
    parts: Cut
    results: Int
    task_size: Int  # In results.


def reduce_inner(k: Builder, tasks: Tasks, reducer: Reducer, a: ReduceArguments) -> None:
    """Vectors run along a reduced axis. x has axes (*kept, *reduced), and y (*kept)."""
    x, y, lanes = a.x.with_scalars_loaded(), a.y.with_scalars_loaded(), reducer.lanes
    with k.loop(tasks.first * a.task_size, at_most(tasks.end * a.task_size, a.results)) as result:
        kept = unravel(result, a.kept)
        totals = {width: reducer.start(k, width) for width in (INTERLEAVED * lanes, lanes)}
        with runs(k, *a.parts.span(kept[0]), a.reduced) as (index, low, high):
            line = x.at(*kept, *index)

            def gather(at: Value, width: int, count: Value | None) -> None:
                total = totals[width].value
                combined = reducer.combine(total, line.moved(at).load(k, width, count))
                totals[width].value = (
                    combined if count is None else select(first_lanes(count, width), combined, total)
                )

            sweep(k, low, high, lanes, gather)
        total = reducer.combine(*(reducer.halve(variable.value, lanes) for variable in totals.values()))
        y.moved(*kept).store(k, 1, anchor=reducer.halve(total, 1))


def reduce_outer(k: Builder, tasks: Tasks, reducer: Reducer, a: ReduceArguments) -> None:
    """Vectors run along the last kept axis. x has axes (*other kept, *reduced, last kept), and y (*kept)."""
    x, y = a.x.with_scalars_loaded(), a.y.with_scalars_loaded()
    with runs(k, tasks.first * a.task_size, at_most(tasks.end * a.task_size, a.results), a.kept) as (
        kept,
        left,
        right,
    ):
        start, end = a.parts.span(kept[0])

        def columns(at: Value, width: int, count: Value | None) -> None:
            total = reducer.start(k, width)
            with runs(k, start, end, a.reduced) as (index, low, high):
                plane = x.at(*kept, *index).moved(0, at)
                with k.loop(low, high) as row:
                    total.value = reducer.combine(total.value, plane.at(row).load(k, width, count))
            y.at(*kept).moved(at).store(k, width, count, total.value)

        sweep(k, left, right, reducer.lanes, columns)
