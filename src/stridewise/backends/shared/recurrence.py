"""The arrays of a recurrence, as its kernels see them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...ir.layout import Range, Strides
from ...ir.node import Node
from ...ir.plan import Expression, MemRef, Step
from ...lang.builder import Int, Value, select
from ...lang.vectors import at_least, at_most
from ...primitives.recurrence import Recurrence
from ...primitives.views import cut
from .access import Tensor


def by_stage(recurrence: Recurrence, r: Node) -> list[Node]:
    """The recurrent weights of each stage's gates. They take r's place among an algorithm's inputs."""
    hidden = r.shape[2]
    return [cut(r, {1: Range(gates.start * hidden, gates.stop * hidden)}) for gates in recurrence.cell.stages]


class Sequences(NamedTuple):
    """All but the recurrent weights, which each back end packs in its own way. See `Recurrence` for axes."""

    x: Tensor
    y: Tensor
    lengths: Tensor
    state: tuple[Tensor, ...]
    vectors: tuple[Tensor, ...]
    steps: Int
    forwards: Int

    @staticmethod
    def of(
        recurrence: Recurrence, step: Step, prologue: Expression, tensor: Callable[[MemRef, Strides], Tensor]
    ) -> Sequences:
        (projected,), (result,), cell = prologue.operands, step.epilogue.results, recurrence.cell
        arrays = projected, result, *step.weights[len(cell.stages) :]
        x, y, lengths, *others = (tensor(array, array.strides) for array in arrays)
        state, vectors = tuple(others[: cell.states]), tuple(others[cell.states :])
        return Sequences(x, y, lengths, state, vectors, projected.shape[0], recurrence.forwards)

    def length(self, row: Value, direction: Value) -> Value:
        """From 0 to the number of steps."""
        length = self.lengths.moved(row, direction).load().cast("int64")
        return at_most(at_least(length, 0), row.k.convert(self.steps).cast("int64")).cast(row.type.element)

    def time(self, direction: Value, done: Value, length: Value) -> Value:
        """The step that comes when so many of `length` are done."""
        return select(direction < self.forwards, done, length - 1 - done)
