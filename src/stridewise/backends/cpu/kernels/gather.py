"""Reading and adding at indices along one axis.

Arrays have axes (*outer, the indexed axis, inner). A task is one outer position and a range of the inner
axis, so no two tasks add to the same cell. An index that is out of range is reported and skipped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang.builder import Builder
from ....lang.values import Int, Value, select
from ...shared.access import Tensor, is_fixed
from ...shared.reducer import Reducer
from ..launch import Tasks
from .loops import Cut, Grid, sweep


class IndexSchedule(NamedTuple):
    reducer: Reducer
    wraps: bool
    has_inner_axis: bool


class IndexArguments(NamedTuple):
    x: Tensor
    indices: Tensor
    y: Tensor
    fault: Any  # Two words: a flag, and the index that was out of range.
    grid: Grid  # (*outer, range of the indices, range of the inner axis)
    index_ranges: Cut
    inner_ranges: Cut
    length: Int


_Move = Callable[[Tensor, Tensor, Value, Value, int, Value | None], None]


def gather(k: Builder, tasks: Tasks, s: IndexSchedule, a: IndexArguments) -> None:
    def move(x: Tensor, y: Tensor, position: Value, index: Value, lanes: int, count: Value | None) -> None:
        y.moved(position).store(x.moved(index).load(lanes, count).spread(lanes), count)

    _each_index(k, tasks, s, a, move, clears=False)


def scatter(k: Builder, tasks: Tasks, s: IndexSchedule, a: IndexArguments) -> None:
    def move(x: Tensor, y: Tensor, position: Value, index: Value, lanes: int, count: Value | None) -> None:
        both = y.moved(index).load(lanes, count), x.moved(position).load(lanes, count)
        y.moved(index).store(s.reducer.combine(*both), count)

    _each_index(k, tasks, s, a, move, clears=True)


def _each_index(
    k: Builder, tasks: Tasks, s: IndexSchedule, a: IndexArguments, move: _Move, clears: bool
) -> None:
    with k.loop(tasks.first, tasks.end) as task:
        *outer, index_range, inner_range = a.grid.coordinates(task)
        x, indices, y = (tensor.at(*outer) for tensor in (a.x, a.indices, a.y))
        inner = a.inner_ranges.span(inner_range)
        if clears:
            _clear(k, s, y, a.length, inner)

        def visit(position: Value, at: Int, body: Callable[[Value], None]) -> None:
            given = indices.moved(position, at).load().cast("int64")
            index = select(given < 0, given + a.length, given) if s.wraps else given
            with k.when(index.within(a.length)):
                body(index)
            with k.otherwise():
                a.fault.store(k.convert(1))
                (a.fault + 1).store(given)

        with k.loop(*a.index_ranges.span(index_range)) as position:

            def one(at: Int, index: Value, lanes: int = 1, count: Value | None = None) -> None:
                move(x.moved(0, at), y.moved(0, at), position, index, lanes, count)

            if not s.has_inner_axis:
                visit(position, 0, lambda index: one(0, index))
            elif is_fixed(indices.strides[-1], 0):
                visit(
                    position,
                    0,
                    lambda index: sweep(k, *inner, s.reducer.lanes, lambda at, *size: one(at, index, *size)),
                )
            else:
                with k.loop(*inner) as at:
                    visit(position, at, lambda index: one(at, index))


def _clear(k: Builder, s: IndexSchedule, y: Tensor, length: Int, inner: tuple[Value, Value]) -> None:
    def zeros(line: Tensor, start: Value, end: Value) -> None:
        def store(at: Value, lanes: int, count: Value | None) -> None:
            line.moved(at).store(s.reducer.start(k, lanes).value, count)

        sweep(k, start, end, s.reducer.lanes, store)

    if s.has_inner_axis:
        with k.when((inner[1] - inner[0] == y.strides[0]) & is_fixed(y.strides[1], 1)):  # No gaps.
            zeros(y.at(0), inner[0], inner[0] + length * y.strides[0])
        with k.otherwise(), k.loop(length) as position:
            zeros(y.at(position), *inner)
    else:
        zeros(Tensor(y.data, y.strides[:1]), k.convert(0), k.convert(length))
