"""How kernels keep a long sum accurate.

Added one after another in float32, a million 0.1s come out 1% too large, and ones stop at 2^24. So no
accumulator takes more than `MOST_TERMS` terms in a row. Equal terms are the worst case, and that many of them
err by 1e-5 of their sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...ir.dtypes import is_float
from ...ir.layout import ceil_div
from ...ir.node import Node
from ...ir.symbolic import minimum
from ...lang.builder import Builder, Int, Value, Variable, select
from ...lang.vectors import at_most
from ...primitives.gather import Scatter

MOST_TERMS = 1024
# Every unrolling divides it. A block ends at the first chance after so many terms: under twice that.
_BLOCK = 384


class BlockedSums:
    """Blocked summation: after each block of terms, the accumulators are emptied into totals of their own.

    Unless the sum `is_long`, and of floats, this adds nothing to the kernel.
    """

    def __init__(self, k: Builder, accumulators: Sequence[Variable], is_long: bool) -> None:
        is_long = is_long and accumulators[0].value.type.is_float
        self._k, self._is_long = k, is_long
        self._pairs = [(x, k.variable(0.0, x.value.type)) for x in accumulators] if is_long else []
        self._terms = k.variable(0) if is_long else None

    @contextmanager
    def loop(self, terms: Int, step: int = 1) -> Iterator[Value]:
        """`k.loop`, for a body that adds `step` terms to each accumulator."""
        k = self._k
        if not self._is_long:
            with k.loop(0, terms, step) as term:
                yield term
            return
        with k.loop(0, terms, _BLOCK) as first:
            end = at_most(first + _BLOCK, terms)
            with k.loop(first, end, step) as term:
                yield term
            self.count(end - first)

    def count(self, terms: Int) -> None:
        """Says that so many terms were added outside `loop`."""
        if self._terms is None:
            return
        self._terms.value += terms
        with self._k.when(self._terms.value >= _BLOCK):
            self._terms.value = 0
            for accumulator, total in self._pairs:
                total.value += accumulator.value
                accumulator.value = 0.0

    def finish(self) -> None:
        """Leaves the whole sums in the accumulators."""
        for accumulator, total in self._pairs:
            accumulator.value += total.value


def needs_compensation(scatter: Scatter, values: Node, splits: int = 1) -> bool:
    """A scatter's terms come in any order, so it has no blocks. A sum of a few hundred needs none."""
    terms = minimum(scatter.most_terms(values), ceil_div(values.shape[scatter.axis], splits))
    return scatter.kind == "sum" and is_float(values.dtype) and terms > _BLOCK


def compensated_add(total: Value, remainder: Value, term: Value) -> tuple[Value, Value]:
    """Kahan's step, for a sum in memory: the new total, and the remainder that its rounding has left out."""
    term += remainder
    new_total = total + term
    remainder = term - (new_total - total)
    return new_total, select(remainder - remainder == 0, remainder, 0.0)  # An infinite total leaves NaN.
