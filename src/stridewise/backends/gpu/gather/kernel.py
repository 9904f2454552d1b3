"""Reading and combining at indices along one axis. An index that is out of range is reported and skipped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.summation import compensated_add
from ..index_space import Fault, IndexSpace, Item, replaced


class IndexSchedule(NamedTuple):
    reducer: Reducer
    axis: int
    wraps: bool


class IndexArguments(NamedTuple):
    x: Tensor
    indices: Tensor
    y: Fused
    space: IndexSpace
    length: Int
    fault: Fault | None
    terms: Int = 0  # For a scatter: the indices,
    split_terms: Int = 0  # those in each split,
    owners: Int = 0  # and the work-items, a power of two, that own the axis's elements round-robin.
    remainders: Int | None = None  # For a compensated sum: the elements from a total to its remainder.


def gather(k: Builder, item: Item, s: IndexSchedule, a: IndexArguments) -> None:
    lanes = s.reducer.lanes
    with a.space.place_of(item, lanes) as index:
        value = s.reducer.start(k, lanes)
        with _checked(k, s, a, index) as element:
            value.value = a.x.moved(*replaced(index, {s.axis: element})).load(lanes)
        a.y.moved(*index).store(k, lanes, main=value.value)


def scatter(k: Builder, item: Item, s: IndexSchedule, a: IndexArguments) -> None:
    """Each work-item reads one split of the indices (the first axis) in order, for the elements it owns."""
    lanes, (y,) = s.reducer.lanes, a.y.results
    with a.space.place_of(item, lanes) as index:

        def places(element: Value) -> list[Tensor]:
            """Of a total, and of its remainder if it has one."""
            total = y.moved(*replaced(index, {s.axis: element}))
            if a.remainders is None:
                return [total]
            return [total, total._replace(data=total.data + a.remainders)]

        owner, first = index[s.axis], index[0] * a.split_terms
        with k.loop(owner, a.length, a.owners) as element:
            for target in places(element):
                target.store(s.reducer.start(k, lanes).value)
        with k.loop(first, at_most(first + a.split_terms, a.terms)) as position:
            source = replaced(index, {s.axis: position})
            with _checked(k, s, a, source) as element, k.when(element & (a.owners - 1) == owner):
                targets, term = places(element), a.x.moved(*source).load(lanes)
                total, *remainder = (target.load(lanes) for target in targets)
                if remainder:
                    values = list(compensated_add(total, remainder[0], term))
                else:
                    values = [s.reducer.combine(total, term)]
                for target, value in zip(targets, values):
                    target.store(value)


@contextmanager
def _checked(k: Builder, s: IndexSchedule, a: IndexArguments, index: Sequence[Int]) -> Iterator[Value]:
    given, length = a.indices.moved(*index).load().cast("int64"), k.convert(a.length).cast("int64")
    element = select(given < 0, given + length, given) if s.wraps else given
    with k.when(element.within(length)):
        yield element.cast(k.index.element)
    if a.fault:
        with k.otherwise():
            a.fault.report(given)
