"""Recurrent layers. A task runs a few rows of the batch through all their steps, in one direction.

Their state stays in scratch. Each stage of a step multiplies it by the packed weights into scratch too, and
then applies the cell's formula, which so has all the registers and is compiled only once for any tile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.program import Type
from ....lang.scalars import BODIES
from ....lang.vectors import at_least, at_most
from ....primitives.cells import Cell, Terms
from ...shared.access import Tensor
from ...shared.recurrence import Sequences
from ...shared.summation import BlockedSums
from ..launch import Tasks
from ..loops import vector_loop


class Tile(NamedTuple):
    rows: int
    panels: int


class RecurrenceSchedule(NamedTuple):
    cell: Cell
    lanes: int
    panel_vectors: int
    tiles: tuple[Tile, ...]  # By rising rows. A task takes the first that holds its own.
    is_long: bool


class RecurrenceArguments(NamedTuple):
    sequences: Sequences
    r: tuple[Tensor, ...]  # For each stage, with axes (direction, panel, depth, column).
    panels: tuple[Int, ...]
    batch: Int
    blocks: Int  # Of rows, for each direction.
    hidden: Int
    pitch: Int  # Of a row in scratch: the state, the carried values and the products, in that order.
    value_pitch: Int  # From one of those to the next.


def recurrence(k: Builder, tasks: Tasks, s: RecurrenceSchedule, a: RecurrenceArguments) -> None:
    with k.loop(tasks.first, tasks.end) as task:
        _Task(k, s, a, Tensor(tasks.scratch.viewed_as(a.r[0].data.storage), (a.pitch, 1)), task).run()


class _Task:
    def __init__(
        self, k: Builder, s: RecurrenceSchedule, a: RecurrenceArguments, scratch: Tensor, task: Value
    ) -> None:
        self.k, self.s, self.a, states = k, s, a, s.cell.states
        self.direction, self.first = task // a.blocks, task % a.blocks * s.tiles[-1].rows
        self.rows = at_most(a.batch - self.first, s.tiles[-1].rows)
        *values, self.products = (
            scratch.moved(0, number * a.value_pitch) for number in range(states + s.cell.carried + 1)
        )
        self.state, self.carried = values[:states], values[states:]
        self.y = a.sequences.y.moved(0, self.first, self.direction)
        self.type = Type(scratch.data.storage, s.lanes)

    def run(self) -> None:
        k, sequences, longest = self.k, self.a.sequences, self.k.variable(0)
        with k.loop(self.rows) as row:
            longest.value = at_least(longest.value, self._length(row))
            for given, own in zip(sequences.state, self.state):
                self._copy(given.at(self.first + row, self.direction), own.at(row))
        steps = longest.value
        with k.loop(steps) as done:
            for stage in range(len(self.s.cell.stages)):
                self._multiply(stage, is_backward=done & 1 != 0)
                self._apply_formula(stage, done, steps)
        with k.loop(self.rows) as row:
            for number, own in enumerate(self.state):
                self._copy(own.at(row), self.y.at(sequences.steps + number, row, 0))
            with k.loop(self._length(row), sequences.steps) as t:
                self._clear(self.y.at(t, row, 0))

    def _length(self, row: Value) -> Value:
        return self.a.sequences.length(self.first + row, self.direction)

    def _over_units(self, body: Callable[[Value, int, Value | None], object]) -> None:
        k = self.k
        vector_loop(k, k.convert(0), k.convert(self.a.hidden), self.s.lanes, body, unrolls=False)

    def _copy(self, source: Tensor, target: Tensor) -> None:
        def vector(at: Value, lanes: int, count: Value | None) -> None:
            target.moved(at).store(source.moved(at).load(lanes, count).splat(lanes), count)

        self._over_units(vector)

    def _clear(self, target: Tensor) -> None:
        self._over_units(lambda at, _, count: target.moved(at).store(self.k.convert(0.0, self.type), count))

    def _multiply(self, stage: int, is_backward: Value) -> None:
        """Every other step walks the panels backward, and so starts with those that the cache still has."""
        k, fewer, panels = self.k, 0, self.a.panels[stage]
        source, r = (self.carried if stage else self.state)[0], self.a.r[stage].at(self.direction)
        for tile in self.s.tiles:
            is_chosen = (self.rows > fewer) & (self.rows <= tile.rows)
            with k.when(is_chosen), k.loop(0, panels, tile.panels) as done:
                self._tile(tile, source, r, select(is_backward, panels - tile.panels - done, done))
            fewer = tile.rows

    def _tile(self, tile: Tile, source: Tensor, r: Tensor, panel: Value) -> None:
        k, lanes, width = self.k, self.s.lanes, self.s.panel_vectors * self.s.lanes
        columns = [(p, at) for p in range(tile.panels) for at in range(0, width, lanes)]
        totals = [[k.variable(0.0, self.type) for _ in columns] for _ in range(tile.rows)]
        sums = BlockedSums(k, [total for row in totals for total in row], self.s.is_long)
        with sums.loop(self.a.hidden) as depth:
            weights = [r.moved(panel + p, depth, at).load(lanes) for p, at in columns]
            for row, row_totals in enumerate(totals):
                value = source.moved(row, depth).load()
                for total, weight in zip(row_totals, weights):
                    total.add_product(value, weight)
        sums.finish()
        for row, row_totals in enumerate(totals):
            for number, total in enumerate(row_totals):
                self.products.moved(row, panel * width + number * lanes).store(total.value)

    def _apply_formula(self, stage: int, done: Value, steps: Value) -> None:
        k, cell, sequences, hidden = self.k, self.s.cell, self.a.sequences, self.a.hidden
        gates, is_last = cell.stages[stage], stage + 1 == len(cell.stages)
        t, following = (sequences.time(self.direction, number, steps) for number in (done, done + 1))
        with k.loop(self.rows) as row, k.when(t < self._length(row)):
            x, next_x = (sequences.x.at(time, self.first + row, self.direction) for time in (t, following))

            def vector(at: Value, lanes: int, count: Value | None) -> None:
                for gate in gates:
                    next_x.moved(gate * hidden + at).data.prefetch()
                terms = Terms(  # Scratch has room for whole vectors.
                    [x.moved(gate * hidden + at).load(lanes, count) for gate in gates],
                    [self.products.moved(row, n * hidden + at).load(lanes) for n in range(len(gates))],
                    [own.moved(row, at).load(lanes) for own in self.state],
                    [own.moved(row, at).load(lanes) for own in self.carried if stage],
                    [given.moved(self.direction, at).load(lanes, count) for given in sequences.vectors],
                )
                values = cell.formula(stage, BODIES, terms)
                for own, value in zip(self.state if is_last else self.carried, values):
                    own.moved(row, at).store(value)
                if is_last:
                    self.y.moved(t, row, 0, at).store(values[0], count)

            self._over_units(vector)
