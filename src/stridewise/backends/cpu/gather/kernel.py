"""Reading and adding at indices along one axis.

Arrays have axes (*outer, the indexed axis, inner). A task is one outer position and a range of the inner
axis, so no two tasks add to the same element. An index that is out of range is reported and skipped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ...shared.access import Tensor, is_fixed
from ...shared.reducer import Reducer
from ...shared.summation import compensated_add
from ..launch import Tasks
from ..loops import Grid, Partition, Span, vector_loop


class IndexSchedule(NamedTuple):
    reducer: Reducer
    wraps: bool
    has_inner_axis: bool
    compensates: bool


class IndexArguments(NamedTuple):
    x: Tensor
    indices: Tensor
    y: Tensor
    fault: Any  # Two words: a flag, and the index that was out of range.
    grid: Grid  # (*outer, range of the indices, range of the inner axis)
    index_ranges: Partition
    inner_ranges: Partition
    length: Int
    remainder_pitch: Int  # Of a compensated sum's scratch, from one index to the next.


# Takes the position along the inner axis, the index, and the lanes and count of a vector.
_Body = Callable[[Int, Value, int, Value | None], None]


class _Task(NamedTuple):
    x: Tensor  # Axes (the indexed one, inner)
    indices: Tensor
    y: Tensor
    positions: Span
    inner: Span


@contextmanager
def _each_task(k: Builder, tasks: Tasks, a: IndexArguments) -> Iterator[_Task]:
    with k.loop(tasks.first, tasks.end) as task:
        *outer, index_range, inner_range = a.grid.coordinates(task)
        x, indices, y = (tensor.at(*outer) for tensor in (a.x, a.indices, a.y))
        yield _Task(x, indices, y, a.index_ranges.span(index_range), a.inner_ranges.span(inner_range))


def gather(k: Builder, tasks: Tasks, s: IndexSchedule, a: IndexArguments) -> None:
    with _each_task(k, tasks, a) as task, k.loop(*task.positions) as position:

        def move(at: Int, index: Value, lanes: int, count: Value | None) -> None:
            task.y.moved(position, at).store(task.x.moved(index, at).load(lanes, count).splat(lanes), count)

        _along_inner(k, s, a, task, position, move)


def scatter(k: Builder, tasks: Tasks, s: IndexSchedule, a: IndexArguments) -> None:
    """A compensated sum keeps its remainders in scratch, of which it touches only what the indices name."""
    with _each_task(k, tasks, a) as task:
        _clear(k, s, task.y, a.length, task.inner)
        remainders = Tensor(tasks.scratch.viewed_as(s.reducer.element), (a.remainder_pitch, 1))
        remainders = remainders.moved(0, -task.inner[0])

        def clear(at: Int, index: Value, lanes: int, count: Value | None) -> None:
            remainders.moved(index, at).store(s.reducer.start(k, lanes).value, count)

        def combine(at: Int, index: Value, lanes: int, count: Value | None) -> None:
            y, term = task.y.moved(index, at), task.x.moved(position, at).load(lanes, count)
            if not s.compensates:
                y.store(s.reducer.combine(y.load(lanes, count), term), count)
                return
            place = remainders.moved(index, at)
            total, remainder = compensated_add(y.load(lanes, count), place.load(lanes, count), term)
            y.store(total, count)
            place.store(remainder, count)

        for body in (clear, combine) if s.compensates else (combine,):
            with k.loop(*task.positions) as position:
                _along_inner(k, s, a, task, position, body)


def _along_inner(
    k: Builder, s: IndexSchedule, a: IndexArguments, task: _Task, position: Value, body: _Body
) -> None:
    """Covers the task's range of the inner axis, at one position among the indices."""

    def visit(at: Int, use: Callable[[Value], None]) -> None:
        given = task.indices.moved(position, at).load().cast("int64")
        index = select(given < 0, given + a.length, given) if s.wraps else given
        with k.when(index.within(a.length)):
            use(index)
        with k.otherwise():
            a.fault.store(k.convert(1))
            (a.fault + 1).store(given)

    def in_vectors(index: Value) -> None:
        vector_loop(k, *task.inner, s.reducer.lanes, lambda at, lanes, count: body(at, index, lanes, count))

    if not s.has_inner_axis:
        visit(0, lambda index: body(0, index, 1, None))
    elif is_fixed(task.indices.strides[-1], 0):
        visit(0, in_vectors)
    else:
        with k.loop(*task.inner) as at:
            visit(at, lambda index: body(at, index, 1, None))


def _clear(k: Builder, s: IndexSchedule, y: Tensor, length: Int, inner: tuple[Value, Value]) -> None:
    def zeros(line: Tensor, start: Value, end: Value) -> None:
        def store(at: Value, lanes: int, count: Value | None) -> None:
            line.moved(at).store(s.reducer.start(k, lanes).value, count)

        vector_loop(k, start, end, s.reducer.lanes, store)

    if s.has_inner_axis:
        with k.when((inner[1] - inner[0] == y.strides[0]) & is_fixed(y.strides[1], 1)):  # No gaps.
            zeros(y.at(0), inner[0], inner[0] + length * y.strides[0])
        with k.otherwise(), k.loop(length) as position:
            zeros(y.at(position), *inner)
    else:
        zeros(Tensor(y.data, y.strides[:1]), k.convert(0), k.convert(length))
