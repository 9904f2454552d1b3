"""Running totals, in one pass. A *line* is the elements along the scanned axis, and belongs to one task."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.vectors import at_most
from ...shared.access import Fused
from ...shared.scanner import Scanner
from ..launch import Tasks
from ..loops import runs, vector_loop

# For `scan_outer`: the lines whose states are in scratch at once. Two float64s each leave half of L1 free.
COLUMNS = 1024
STATE_BYTES = 8 * COLUMNS


class ScanSchedule(NamedTuple):
    scanner: Scanner
    lanes: int


class ScanArguments(NamedTuple):
    x: Fused
    y: Fused
    others: tuple[Int, ...]  # The lengths of the axes that are not scanned.
    length: Int
    lines: Int
    task_size: Int  # In lines.


def scan_inner(k: Builder, tasks: Tasks, s: ScanSchedule, a: ScanArguments) -> None:
    """One line at a time. The arrays have axes (*others, scanned)."""
    x = a.x.with_scalars_loaded()
    with runs(k, *tasks.span(a.task_size, a.lines), a.others) as (outer, *span), k.loop(*span) as last:
        state = [k.variable(value) for value in s.scanner.start(k, 1)]
        with k.loop(a.length) as at:
            values = s.scanner.added([part.value for part in state], x.moved(*outer, last, at).load(k))
            for part, value in zip(state, values):
                part.value = value
            a.y.moved(*outer, last, at).store(k, 1, main=s.scanner.result(values))


def scan_outer(k: Builder, tasks: Tasks, s: ScanSchedule, a: ScanArguments) -> None:
    """A lane for each line. The arrays have axes (*others but the last, scanned, last)."""
    x, start = a.x.with_scalars_loaded(), s.scanner.start(k, s.lanes)
    lines = tasks.span(a.task_size, a.lines)
    with runs(k, *lines, a.others) as (outer, first, end), k.loop(first, end, COLUMNS) as left:
        right = at_most(left + COLUMNS, end)
        state = [
            (tasks.scratch + i * STATE_BYTES).viewed_as(s.scanner.total_element) + -left
            for i in range(len(start))
        ]
        with k.loop(left, right, s.lanes) as at:
            for part, value in zip(state, start):
                (part + at).store(value)
        with k.loop(a.length) as row:

            def columns(at: Value, lanes: int, count: Value | None) -> None:
                term = x.moved(*outer, row, at).load(k, lanes, count)
                values = s.scanner.added([(part + at).load(lanes) for part in state], term)
                for part, value in zip(state, values):
                    (part + at).store(value)
                a.y.moved(*outer, row, at).store(k, lanes, count, s.scanner.result(values))

            vector_loop(k, left, right, s.lanes, columns, unrolls=False)
