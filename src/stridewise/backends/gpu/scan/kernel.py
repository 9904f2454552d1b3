"""Running totals. A work-item takes one *block*: a few neighbours along the scanned axis."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.scanner import Scanner
from ..index_space import IndexSpace, Item, replaced

# Each stage shortens the axis so many times, and a work-item reads two whole lines of cache.
BLOCK = 64


class ScanSchedule(NamedTuple):
    scanner: Scanner
    axis: int
    only_totals: bool  # Whether it stores one result for each block.


class ScanArguments(NamedTuple):
    x: Tensor
    carries: Tensor | None  # The running total at the end of each block.
    y: Fused
    space: IndexSpace
    length: Int


def scan(k: Builder, item: Item, s: ScanSchedule, a: ScanArguments) -> None:
    with a.space.place_of(item) as index:
        block, state = index[s.axis], [k.variable(value) for value in s.scanner.start(k, 1)]

        def add(array: Tensor, position: Value) -> None:
            term = array.moved(*replaced(index, {s.axis: position})).load()
            for part, value in zip(state, s.scanner.added([part.value for part in state], term)):
                part.value = value

        def store(position: Value) -> None:
            total = s.scanner.result([part.value for part in state])
            a.y.moved(*replaced(index, {s.axis: position})).store(k, 1, main=total)

        if a.carries is not None:
            with k.when(block > 0):
                add(a.carries, block - 1)
        with k.loop(block * BLOCK, at_most(block * BLOCK + BLOCK, a.length)) as position:
            add(a.x, position)
            if not s.only_totals:
                store(position)
        if s.only_totals:
            store(block)
