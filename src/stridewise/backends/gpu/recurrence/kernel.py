"""Recurrent layers. A work-group runs one sequence in one direction, since only its items can synchronise.

Each work-item keeps the state of its own units in registers: one vector in each *block* of units, which is as
wide as the group. For a product, the items pass their values to each other through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value
from ....lang.groups import barrier, shared_array
from ....lang.memory import Pointer
from ....lang.program import Type
from ....lang.scalars import BODIES
from ....lang.vectors import at_most
from ....primitives.cells import Cell, Terms
from ...shared.access import Tensor
from ...shared.recurrence import Sequences
from ...shared.summation import BlockedSums
from ..index_space import IndexSpace, Item


class RecurrenceSchedule(NamedTuple):
    cell: Cell
    lanes: int  # It divides the number of units.
    blocks: int
    shared_blocks: int  # How many of them shared memory holds at once.
    is_long: bool


class RecurrenceArguments(NamedTuple):
    sequences: Sequences
    r: tuple[Tensor, ...]  # For each stage, with axes (direction, depth, column).
    groups: IndexSpace  # (row, direction)
    hidden: Int


def recurrence(k: Builder, item: Item, s: RecurrenceSchedule, a: RecurrenceArguments) -> None:
    (row, direction), sequences, element = a.groups.coordinates(item.group), a.sequences, a.r[0].data.storage
    shared = shared_array(k, element, s.shared_blocks * item.group_size * s.lanes)
    # Items past the last unit repeat its work, and store nothing.
    places = [(item.local + block * item.group_size) * s.lanes for block in range(s.blocks)]
    units = [at_most(place, a.hidden - s.lanes) for place in places]

    def load(tensor: Tensor, *index: Int) -> Value:
        return tensor.moved(*index).load(s.lanes).splat(s.lanes)

    def store(t: Int, values: Sequence[Value]) -> None:
        for place, value in zip(places, values):
            with k.when(place < a.hidden):
                sequences.y.moved(t, row, direction, place).store(value)

    state = [[k.variable(load(given, row, direction, unit)) for given in sequences.state] for unit in units]
    length = sequences.length(row, direction)
    with k.loop(length) as done:
        t = sequences.time(direction, done, length)
        before = [[part.value for part in own] for own in state]
        values: list[list[Value]] = [[] for _ in units]
        for stage, (gates, r) in enumerate(zip(s.cell.stages, a.r)):
            columns = [[unit + n * a.hidden for n in range(len(gates))] for unit in units]
            factors = [own[0] for own in (values if stage else before)]
            products = _multiply(k, item, s, a.hidden, shared, factors, r.at(direction), columns)
            for block, unit in enumerate(units):
                x = [load(sequences.x, t, row, direction, unit + gate * a.hidden) for gate in gates]
                vectors = [load(vector, direction, unit) for vector in sequences.vectors]
                terms = Terms(x, products[block], before[block], values[block], vectors)
                values[block] = s.cell.formula(stage, BODIES, terms)
        for own, new in zip(state, values):
            for part, value in zip(own, new):
                part.value = value
        store(t, [new[0] for new in values])
    with k.loop(length, sequences.steps) as t:
        store(t, [k.convert(0.0, Type(element, s.lanes))] * s.blocks)
    for number in range(s.cell.states):
        store(sequences.steps + number, [own[number].value for own in state])


def _multiply(
    k: Builder,
    item: Item,
    s: RecurrenceSchedule,
    hidden: Int,
    shared: Pointer,
    factors: Sequence[Value],
    r: Tensor,
    columns: Sequence[Sequence[Value]],
) -> list[list[Value]]:
    """The product of all the items' `factors` with `r`, at this item's columns. Both go by block."""
    width = item.group_size * s.lanes
    totals = [[k.variable(0.0, factors[0].type) for _ in own] for own in columns]
    sums = BlockedSums(k, [total for own in totals for total in own], s.is_long)
    for first in range(0, s.blocks, s.shared_blocks):
        barrier(k)
        for block, factor in enumerate(factors[first : first + s.shared_blocks]):
            (shared + (item.local * s.lanes + block * width)).store(factor)
        barrier(k)
        with sums.loop(at_most(hidden - first * width, s.shared_blocks * width)) as depth:
            value, weights = (shared + depth).load(), r.at(depth + first * width)
            for own_totals, own_columns in zip(totals, columns):
                for total, column in zip(own_totals, own_columns):
                    total.add_product(weights.moved(column).load(s.lanes), value)
    sums.finish()
    return [[total.value for total in own] for own in totals]
