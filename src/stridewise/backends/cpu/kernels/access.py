"""Arrays and fused expressions, as kernels read and write them.

A kernel sees an array through axes of its own choosing. The last is the one that vectors run along, and
in a kernel with tiles the one before it runs over the tile's rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....ir.plan import Formula
from ....lang.builder import Builder
from ....lang.memory import compute_element
from ....lang.program import Type
from ....lang.scalars import BODIES, cast
from ....lang.values import Int, Value, at_most, join, select, split

# An activation is a long chain of dependent instructions. Four vectors side by side keep the core's
# pipes full, and their temporaries still fit in 16 registers.
INTERLEAVED = 4


def is_fixed(number: Int, value: int) -> bool:
    return isinstance(number, int) and number == value


class Tensor(NamedTuple):
    data: Any  # A location on the host, a pointer in a kernel, and a value once a scalar has been loaded.
    strides: tuple[Int, ...]

    def moved(self, *index: Int) -> Tensor:
        """The same axes, starting at that index of the first few."""
        steps = [
            i * stride
            for i, stride in zip(index, self.strides)
            if not (is_fixed(i, 0) or is_fixed(stride, 0))
        ]
        return Tensor(functools.reduce(operator.add, steps, self.data), self.strides)

    def at(self, *index: Int) -> Tensor:
        """The axes that are left when the first few are indexed."""
        return Tensor(self.moved(*index).data, self.strides[len(index) :])

    def every(self, step: Int) -> Tensor:
        """Each `step`th cell of the first axis."""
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
        return join([(self.data + _clamp(lane, count) * stride).load() for lane in range(lanes)])

    def store(self, value: Value, count: Int | None = None) -> None:
        stride = self.strides[-1]
        if value.type.lanes == 1 or is_fixed(stride, 1):
            self.data.store(value, count)
            return
        # Backwards, so that lanes past the count are overwritten by the last one that counts.
        for lane in reversed(range(value.type.lanes)):
            (self.data + _clamp(lane, count) * stride).store(value.shuffle([lane]))

    def load_rows(self, rows: Sequence[Int], lanes: int, count: int) -> Value:
        """Those rows, joined into one vector."""
        if isinstance(self.data, Value):
            return self.data
        if is_fixed(self.strides[0], 0):
            return join([self.load(lanes, count).spread(lanes)] * len(rows))
        return join([self.at(row).load(lanes, count).spread(lanes) for row in rows])


def _clamp(index: int, count: Int | None) -> Int:
    return index if count is None or index == 0 else at_most(count - 1, index)


class Fused(NamedTuple):
    """An expression of a step. Each of its sums has a first axis more, over partial sums."""

    formula: Formula
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    sums: tuple[Tensor, ...]

    def _each(self, change: Callable[[Tensor], Tensor]) -> Fused:
        return Fused(
            self.formula, *(tuple(map(change, part)) for part in (self.operands, self.results, self.sums))
        )

    def moved(self, *index: Int) -> Fused:
        return self._each(lambda tensor: tensor.moved(*index))

    def at(self, *index: Int) -> Fused:
        return self._each(lambda tensor: tensor.at(*index))

    def every(self, step: Int) -> Fused:
        return self._each(lambda tensor: tensor.every(step))

    def for_part(self, part: Int) -> Fused:
        return self._replace(sums=tuple(tensor.at(part) for tensor in self.sums))

    def with_scalars_loaded(self) -> Fused:
        """Call it outside the loops: the compiler cannot know that stores leave a scalar alone."""
        operands = (
            Tensor(tensor.load(), tensor.strides) if all(is_fixed(s, 0) for s in tensor.strides) else tensor
            for tensor in self.operands
        )
        return self._replace(operands=tuple(operands))

    def evaluate(self, k: Builder, operands: Sequence[Value], anchor: Value | None = None) -> list[Value]:
        values: list[Value] = []
        for operation, dtype, arguments, number in self.formula.terms:
            if operation == "anchor" and anchor is not None:
                values.append(anchor)
            elif operation == "operand":
                values.append(operands[int(number)])
            elif operation == "literal":
                values.append(k.convert(number, Type(compute_element(dtype))))
            elif operation == "cast":
                values.append(cast(values[arguments[0]], dtype))
            else:
                values.append(BODIES[operation](*(values[position] for position in arguments)))
        return [values[position] for position in self.formula.results]

    def load(self, k: Builder, lanes: int = 1, count: Int | None = None) -> Value:
        """The value of a load expression."""
        (value,) = self.evaluate(k, [tensor.load(lanes, count) for tensor in self.operands])
        return value.spread(lanes)

    def store(self, k: Builder, lanes: int, count: Int | None = None, anchor: Value | None = None) -> None:
        """Runs an epilogue that has no sums on one vector."""
        values = self.evaluate(k, [tensor.load(lanes, count) for tensor in self.operands], anchor)
        for tensor, value in zip(self.results, values):
            tensor.store(value.spread(lanes), count)

    def store_tile(
        self, k: Builder, tile: Sequence[Sequence[Value]], rows: Value, columns: int, is_first: Value
    ) -> None:
        """Runs an epilogue on the first `rows` rows and `columns` lanes of a tile of accumulated vectors.

        Tiles are cut so that all but their last row are nearly always there. So only the last is behind a
        branch, and any other that is missing lands on the last real row before that one overwrites it.
        `is_first` says that the sums start afresh.
        """
        height, lanes = len(tile), sum(vector.type.lanes for vector in tile[0])
        totals = []
        for tensor in self.sums:
            totals.append(k.variable(select(is_first, 0.0, tensor.load(lanes, columns))))

        def finish(batch: Sequence[int], index: Sequence[Int], may_be_missing: bool) -> None:
            operands = [tensor.load_rows(index, lanes, columns) for tensor in self.operands]
            values = self.evaluate(k, operands, join([vector for row in batch for vector in tile[row]]))
            by_row = [split(value.spread(lanes * len(batch)), len(batch)) for value in values]
            for tensor, parts in zip(self.results, by_row):
                for row, part in zip(index, parts):
                    tensor.at(row).store(part, columns)
            for total, parts in zip(totals, by_row[len(self.results) :]):
                if may_be_missing:
                    parts = [
                        select(row < rows, part, 0.0) if row else part for row, part in zip(batch, parts)
                    ]
                total.value += functools.reduce(operator.add, parts)

        with k.when(rows == height):
            finish([height - 1], [height - 1], may_be_missing=False)
        size = max(1, INTERLEAVED // len(tile[0]))
        for end in range(height - 1, 0, -size):
            batch = range(end - 1, max(end - size, 0) - 1, -1)
            finish(batch, [_clamp(row, rows) for row in batch], may_be_missing=True)
        for tensor, total in zip(self.sums, totals):
            tensor.store(total.value, columns)
