"""How a kernel starts and combines the totals of a reduction."""

from __future__ import annotations

from typing import NamedTuple

from ...lang.builder import Builder, Value, Variable
from ...lang.program import Type
from ...lang.scalars import BODIES
from ...lang.vectors import split
from ...primitives.reduction import COMBINERS, Kind, identity


class Reducer(NamedTuple):
    kind: Kind
    element: str
    lanes: int

    def identity(self, k: Builder, lanes: int) -> Value:
        return k.convert(identity(self.kind, self.element), Type(self.element, lanes))

    def start(self, k: Builder, lanes: int) -> Variable:
        return k.variable(self.identity(k, lanes))

    def combine(self, total: Value, value: Value) -> Value:
        return BODIES[COMBINERS[self.kind].__name__](total, value)

    def halve(self, vector: Value, lanes: int) -> Value:
        while vector.type.lanes > lanes:
            vector = self.combine(*split(vector, 2))
        return vector
