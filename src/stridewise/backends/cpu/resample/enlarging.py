"""Where the axis outside the line grows, each line of x is resampled once, and kept in a ring in scratch.

An output is then a plain sum of kept lines. Doubling both axes thus takes half the permutations.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.program import INDEX
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.taps import Tap
from ..launch import Tasks
from ..loops import runs, table_row
from .kernel import Line, ResampleArguments

RING = 4  # Lines, which is enough for a cubic filter. Line n of x has place n % RING.


class Ring(NamedTuple):
    at: Int  # In scratch, in bytes. The lines are followed by the address in x of each of their pieces.
    pitch: Int  # In elements.


class _InRing(NamedTuple):
    axis: Any

    @property
    def most(self) -> Int:
        most: Int = self.axis.most
        return most

    def entries(self, output: Value) -> Any:
        return self.axis.entries(output)

    def tap(self, output: Value, entry: Value) -> Tap:
        tap: Tap = self.axis.tap(output, entry)
        return tap._replace(source=tap.source & RING - 1)


def enlarge(k: Builder, tasks: Tasks, reducer: Reducer, arguments: tuple[ResampleArguments, Ring]) -> None:
    a, ring = arguments
    *untapped, axis = a.axes
    assert a.terms
    assert axis
    lines = (tasks.scratch + ring.at).viewed_as(reducer.element)
    held = (lines + ring.pitch * RING).viewed_as("int64")
    with k.loop(a.terms.piece_count * RING) as place:
        (held + place).store(k.convert(0))
    zeros, y = [0] * len(untapped), a.y.with_scalars_loaded()
    kept = Fused.reading(Tensor(lines, (*zeros, ring.pitch, 1)))
    across = a._replace(x=kept, axes=(*untapped, _InRing(axis)))  # type: ignore[arg-type]
    with (
        runs(k, *tasks.span(a.task_size, a.size), a.extents) as (index, first, end),
        k.loop(first, end) as piece,
    ):
        with k.loop(*axis.entries(index[-1])) as entry:
            source = axis.tap(index[-1], entry).source
            place, line = source & RING - 1, [*index[:-1], source]
            address = k.compute(INDEX, "address", a.x.operands[0].moved(*line).data.address)
            with k.when((held + piece * RING + place).load() != address):
                (held + piece * RING + place).store(address)
                target = Fused.writing(Tensor(lines + place * ring.pitch, (*zeros, 0, 1)))
                along = a._replace(
                    y=target, axes=(*untapped, None), terms=a.terms._replace(outputs=ring.pitch)
                )
                Line(k, reducer, along, target, line).run(piece, tasks.scratch)
        low, high = (
            vector * reducer.lanes for vector in table_row(a.terms.pieces + piece * 4, k.convert(0), 2)
        )
        Line(k, reducer, across, y, index).run_across(low, at_most(high, a.terms.outputs))
