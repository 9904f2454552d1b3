"""How a kernel keeps the running total of a scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...lang.builder import Builder, Value, select
from ...lang.periodic import two_sum
from ...lang.program import Type
from ...primitives.reduction import Kind, identity
from .reducer import Reducer


class Scanner(NamedTuple):
    """Its *state* is the total, and for a sum of floats that is no wider than its terms, what rounding lost.

    Unlike Kahan's, that remainder is not fed back, so each term waits for just one addition.
    """

    kind: Kind
    element: str  # Of the terms and the results.
    total_element: str

    def start(self, k: Builder, lanes: int) -> list[Value]:
        type = Type(self.total_element, lanes)
        if self.kind == "sum" and type.is_float:  # Only -0.0 leaves every term as it is.
            return [k.convert(-0.0, type)] * (1 + (self.total_element == self.element))
        return [k.convert(identity(self.kind, self.total_element), type)]

    def added(self, state: Sequence[Value], term: Value) -> list[Value]:
        total, *remainder = state
        if not remainder:
            return [Reducer(self.kind, *total.type).combine(total, term.cast(self.total_element))]
        total, lost = two_sum(total, term)
        return [total, remainder[0] + lost]

    def result(self, state: Sequence[Value]) -> Value:
        total, *remainder = state
        if remainder:  # It is NaN once the total is infinite.
            return select(abs(remainder[0]) > 0, total + remainder[0], total)
        return total.cast(self.element)
