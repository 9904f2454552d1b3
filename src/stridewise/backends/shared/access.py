"""Arrays and fused expressions, as kernels read and write them.

A kernel sees an array through axes of its own choosing. The last is the one that vectors run along, and
in a kernel with tiles the one before it runs over the tile's rows.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...ir.layout import ceil_div
from ...ir.plan import Formula, Term
from ...lang.builder import Builder, Int, Value, select
from ...lang.memory import local_array
from ...lang.vectors import at_most, join
from .formulas import evaluate

_MOST_CHAINS = 8  # More only spill.


def is_fixed(number: Int, value: int) -> bool:
    return isinstance(number, int) and number == value


class Tensor(NamedTuple):
    data: Any  # A location on the host, a pointer in a kernel, and a value once a scalar has been loaded.
    strides: tuple[Int, ...]

    def moved(self, *index: Int) -> Tensor:
        """The same axes, starting at that index of the first few."""
        steps = [i * s for i, s in zip(index, self.strides) if not (is_fixed(i, 0) or is_fixed(s, 0))]
        return Tensor(functools.reduce(operator.add, steps, self.data), self.strides)

    def at(self, *index: Int) -> Tensor:
        """The axes that are left when the first few are indexed."""
        return Tensor(self.moved(*index).data, self.strides[len(index) :])

    def every(self, step: Int) -> Tensor:
        """Each `step`th element of the first axis."""
        first, *others = self.strides
        return self if is_fixed(first, 0) else Tensor(self.data, (first * step, *others))

    def load(self, lanes: int = 1, count: Int | None = None) -> Value:
        """Along the last axis. The result is a scalar if that axis is broadcast."""
        if isinstance(self.data, Value):
            return self.data
        stride = self.strides[-1]
        if lanes == 1 or is_fixed(stride, 0):
            scalar: Value = self.data.load()
            return scalar
        if is_fixed(stride, 1):
            vector: Value = self.data.load(lanes, count)
            return vector
        if isinstance(stride, int) and (count is None or is_fixed(count, lanes)):
            # Whole vectors, of which the last overlaps the one before.
            last = (lanes - 1) * stride + 1 - lanes
            starts = [*range(0, last, lanes), last]
            offsets = [start + lane for start in starts for lane in range(lanes)]
            whole = join([(self.data + start).load(lanes) for start in starts])
            return whole.shuffle([offsets.index(lane * stride) for lane in range(lanes)])
        return join([(self.data + _clamp(lane, count) * stride).load() for lane in range(lanes)])

    def store(self, value: Value, count: Int | None = None) -> None:
        stride = self.strides[-1]
        if value.type.lanes == 1 or is_fixed(stride, 1):
            self.data.store(value, count)
            return
        # Backwards, so that lanes past the count are overwritten by the last one that counts.
        for lane in reversed(range(value.type.lanes)):
            (self.data + _clamp(lane, count) * stride).store(value.shuffle([lane]))

    def store_tile(self, tile: Sequence[Sequence[Value]]) -> None:
        for number, vectors in enumerate(tile):
            for column, vector in enumerate(vectors):
                self.moved(number, column * vector.type.lanes).store(vector)


def local_rows(k: Builder, element: str, rows: int, columns: int) -> Tensor:
    return Tensor(local_array(k, element, rows * columns), (columns, 1))


def _clamp(index: int, count: Int | None) -> Int:
    return index if count is None or index == 0 else at_most(count - 1, index)


def _rows_together(formula: Formula, rows: int, vectors: int) -> int:
    """A long formula is a chain of more cycles than a core looks ahead, so several must start together."""
    chains = min(sum(bool(term.arguments) for term in formula.terms) // 2, _MOST_CHAINS)
    return ceil_div(rows, ceil_div(rows, max(1, chains // vectors)))


class Fused(NamedTuple):
    """A step's prologue or epilogue. Each fused reduction in `sums` has an extra first axis, of splits."""

    formula: Formula
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    sums: tuple[Tensor, ...]

    @staticmethod
    def reading(tensor: Tensor) -> Fused:
        return Fused(Formula((Term("operand", tensor.data.storage),), (0,)), (tensor,), (), ())

    @staticmethod
    def writing(tensor: Tensor) -> Fused:
        return Fused(Formula((Term("main", tensor.data.storage),), (0,)), (), (tensor,), ())

    def _each(self, change: Callable[[Tensor], Tensor]) -> Fused:
        groups = self.operands, self.results, self.sums
        return Fused(self.formula, *(tuple(map(change, group)) for group in groups))

    def moved(self, *index: Int) -> Fused:
        return self._each(lambda tensor: tensor.moved(*index))

    def at(self, *index: Int) -> Fused:
        return self._each(lambda tensor: tensor.at(*index))

    def every(self, step: Int) -> Fused:
        return self._each(lambda tensor: tensor.every(step))

    def transposed(self) -> Fused:
        return self._each(lambda tensor: Tensor(tensor.data, tensor.strides[::-1]))

    def without_axis(self, axis: int) -> Fused:
        return self._each(lambda t: Tensor(t.data, t.strides[:axis] + t.strides[axis + 1 :]))

    @property
    def along_rows(self) -> list[Tensor]:
        """The operands that change from one row of a tile to the next."""
        return [tensor for tensor in self.operands if not is_fixed(tensor.strides[-2], 0)]

    def for_split(self, split: Int) -> Fused:
        return self._replace(sums=tuple(tensor.at(split) for tensor in self.sums))

    def with_scalars_loaded(self) -> Fused:
        """Call it outside the loops: the compiler cannot know that stores leave a scalar alone."""
        operands = (
            Tensor(tensor.load(), tensor.strides) if all(is_fixed(s, 0) for s in tensor.strides) else tensor
            for tensor in self.operands
        )
        return self._replace(operands=tuple(operands))

    def evaluate(self, k: Builder, operands: Sequence[Value], main: Value | None = None) -> list[Value]:
        return evaluate(k, self.formula, [(operands, main)])[0]

    def load(self, k: Builder, lanes: int = 1, count: Int | None = None) -> Value:
        """The value of a prologue."""
        (value,) = self.evaluate(k, [tensor.load(lanes, count) for tensor in self.operands])
        return value.splat(lanes)

    def store(
        self, k: Builder, lanes: int, count: Int | None = None, main: Value | None = None
    ) -> list[Value]:
        """Runs an epilogue on one vector. Returns the values that are left for fused reductions."""
        return self._store_together(k, lanes, [(self, count, main)])[0]

    def _store_together(
        self, k: Builder, lanes: int, places: Sequence[tuple[Fused, Int | None, Value | None]]
    ) -> list[list[Value]]:
        """`store` at each place, with its count and its main value."""
        inputs = [([tensor.load(lanes, count) for tensor in y.operands], main) for y, count, main in places]
        outcomes = evaluate(k, self.formula, inputs)
        for (y, count, _), values in zip(places, outcomes):
            for tensor, value in zip(y.results, values):
                tensor.store(value.splat(lanes), count)
        return [[value.splat(lanes) for value in values[len(self.results) :]] for values in outcomes]

    def store_tile(
        self,
        k: Builder,
        tile: Sequence[Sequence[Value]],
        rows: Value,
        columns: int,
        is_first: Value,
        last: Int | None = None,
    ) -> None:
        """Runs an epilogue on the first `rows` rows and `columns` lanes of a tile of accumulated vectors.

        `is_first` says that the sums start afresh. `last` is the last vector's lanes, if it is known only
        at run time.
        """
        element, lanes = tile[0][0].type
        if len(tile) > 1 and not self.formula.is_light:
            copy = local_rows(k, element, len(tile), len(tile[0]) * lanes)
            copy.store_tile(tile)
            self.store_rows(k, copy, rows, len(tile), (columns, lanes, last), is_first)
            return
        with self._finishing(k, (columns, lanes, last), is_first) as finish:
            row = self
            for number, vectors in enumerate(tile):
                with k.when(number < rows if number else True):
                    finish([(row, vectors, None)])
                row = row.moved(1)

    def store_rows(
        self, k: Builder, copy: Tensor, rows: Value, usual: int, width: Width, is_first: Value
    ) -> None:
        """`store_tile`, from a copy in memory. The rows are often a multiple of `usual`.

        A loop over a copy has registers left for its constants and sums, and compiles far sooner.
        """
        columns, lanes, _ = width
        starts = range(0, columns, lanes)

        def line(first: Value, number: int) -> _Line:
            index = at_most(first + number, rows - 1) if number else first
            vectors = [copy.moved(index, start).load(lanes) for start in starts]
            return self.moved(index), vectors, first + number < rows if number else None

        together = _rows_together(self.formula, usual, len(starts))
        with self._finishing(k, width, is_first) as finish, k.loop(0, rows, together) as first:
            finish([line(first, number) for number in range(together)])

    @contextmanager
    def _finishing(
        self, k: Builder, width: Width, is_first: Value
    ) -> Iterator[Callable[[list[_Line]], None]]:
        """Yields a function that runs the epilogue on some rows at once. The sums are stored at the end."""
        columns, lanes, last = width
        counts: dict[int, Int] = {start: min(lanes, columns - start) for start in range(0, columns, lanes)}
        if last is not None:
            counts[max(counts)] = last
        totals = {
            at: [k.variable(select(is_first, 0.0, t.moved(0, at).load(lanes, count))) for t in self.sums]
            for at, count in counts.items()
        }

        def finish(lines: list[_Line]) -> None:
            places = [(row.moved(0, at), counts[at], x) for row, xs, _ in lines for at, x in zip(counts, xs)]
            terms = iter(self._store_together(k, lanes, places))
            for (*_, is_new), start in itertools.product(lines, counts):
                for total, value in zip(totals[start], next(terms)):
                    total.value += value if is_new is None else select(is_new, value, 0.0)

        yield finish
        for start, count in counts.items():
            for tensor, total in zip(self.sums, totals[start]):
                tensor.moved(0, start).store(total.value, count)


# A row's columns, the lanes of its vectors, and those of its last vector if they are known only at run time.
Width = tuple[int, int, "Int | None"]
# A row, its accumulated vectors, and whether it counts, if it may be one that is repeated.
_Line = tuple[Fused, Sequence[Value], Value | None]
