"""Copies an array into a larger one, and fills the border."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.vectors import at_least, at_most
from ....primitives.pad import Mode
from ...shared.access import Tensor
from ...shared.borders import source_element
from ..launch import Tasks
from ..loops import runs, vector_loop


class PadSchedule(NamedTuple):
    mode: Mode
    lanes: int


class PadArguments(NamedTuple):
    x: Tensor
    fill: Tensor
    y: Tensor
    lengths: tuple[Int, ...]
    before: tuple[Int, ...]
    extents: tuple[Int, ...]
    size: Int
    task_size: Int


def pad(k: Builder, tasks: Tasks, schedule: PadSchedule, a: PadArguments) -> None:
    (mode, lanes), fill, before, length = schedule, a.fill.load(), a.before[-1], a.lengths[-1]
    with runs(k, *tasks.span(a.task_size, a.size), a.extents) as (index, low, high):
        x_index = [i - offset for i, offset in zip(index, a.before)]
        x = a.x.at(*map(functools.partial(source_element, mode), x_index, a.lengths))
        y = a.y.at(*index)
        fills = mode == "constant"
        inside = functools.reduce(operator.and_, map(Value.within, x_index, a.lengths)) if fills else True
        with k.when(inside):
            start, end = (at_most(at_least(low, edge), high) for edge in (before, before + length))
            for border in ((low, start), (end, high)):
                with k.loop(*border) as at:
                    target = y.moved(at)
                    target.store(fill if fills else x.moved(source_element(mode, at - before, length)).load())

            def copy(at: Value, width: int, count: Value | None) -> None:
                y.moved(at).store(x.moved(at - before).load(width, count).splat(width), count)

            with k.when(end - start >= lanes), k.loop(start, end, lanes) as at:
                copy(at_most(at, end - lanes), lanes, None)  # The last vector overlaps the one before.
            with k.otherwise(), k.when(start < end):
                copy(start, lanes, end - start)
        with k.otherwise():

            def fill_vector(at: Value, width: int, count: Value | None) -> None:
                y.moved(at).store(fill.splat(width), count)

            vector_loop(k, low, high, lanes, fill_vector, unrolls=False)
