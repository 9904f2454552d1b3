"""Attention and its gradients. Each work-item computes again the scores that it needs, and stores none.

`softmax_statistics` finds each query's *peak*, its largest score, and its *factor*, which makes the
exp(score - peak) add up to 1. With those, the result and each gradient are a `weighted_sum` of rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ....lang.builder import Builder, Int, Value, Variable, fma, select
from ....lang.functions import exp_of_nonpositive
from ....lang.program import Type
from ....lang.vectors import at_least, at_most
from ....primitives.attention import Operands, Weighting
from ...shared.access import Fused, Tensor
from ...shared.attention import gain, is_kept, lowest, masked, of_head, reciprocal
from ...shared.summation import MOST_TERMS, BlockedSums
from ..index_space import IndexSpace, Item

Role = Literal["statistics", "y", "dq", "dk", "dv"]

# A work-item holds its own token's channels in registers, up to this size. It reads wider ones again.
_HELD_BYTES = 256


class AttentionSchedule(NamedTuple):
    weighting: Weighting
    role: Role
    element: str
    channels: int
    value_channels: int
    width: int  # The channels of the result that one work-item sums.

    @property
    def walks_queries(self) -> bool:
        """Whether a work-item has one key, and not one query."""
        return self.role in ("dk", "dv")


class AttentionArguments(NamedTuple):
    operands: Operands
    statistics: Any  # (..., query, peak or factor), unless they are the result.
    y: Fused
    space: IndexSpace  # The leading axes, the parts of a token's channels, and the tokens.
    leading: tuple[Int, ...]
    queries: Int
    keys: Int
    channels: tuple[Int, Int]  # The schedule's two. A compiler that knew them would hold a wide token too.


def softmax_statistics(k: Builder, item: Item, s: AttentionSchedule, a: AttentionArguments) -> None:
    """A running softmax, in two levels so that no sum is long."""

    def start() -> list[Variable]:
        return [k.variable(value, Type(s.element)) for value in (lowest(s.element), 0.0)]

    def merge(state: list[Variable], peak: Value, total: Value | float) -> None:
        before, both = state[0].value, at_least(state[0].value, peak)
        added = exp_of_nonpositive(peak - both) * total
        state[0].value, state[1].value = both, fma(state[1].value, exp_of_nonpositive(before - both), added)

    with a.space.place_of(item) as (*head, _, query):
        token, whole = _Token(k, s, a, head, query), start()
        with k.loop(0, token.end, MOST_TERMS // 4) as first:
            block = start()
            with k.loop(first, at_most(first + MOST_TERMS // 4, token.end)) as key:
                merge(block, token.score(key), 1.0)
            merge(whole, block[0].value, block[1].value)
        for column, value in enumerate((whole[0].value, reciprocal(whole[1].value, s.weighting))):
            a.y.moved(*head, query, column).store(k, 1, main=value)


def weighted_sum(k: Builder, item: Item, s: AttentionSchedule, a: AttentionArguments) -> None:
    with a.space.place_of(item) as (*head, part, own):
        token, first = _Token(k, s, a, head, own), part * s.width
        x = token.operands
        rows = {"y": x.v, "dq": x.k, "dk": x.q, "dv": x.dy}[s.role]
        channels = s.channels if s.role in ("dq", "dk") else s.value_channels
        # The last part may reach past the end. It then sums the last channel again, and stores it again.
        columns = [
            first + i if channels % s.width == 0 else at_most(first + i, channels - 1) for i in range(s.width)
        ]
        totals = [k.variable(0.0, Type(s.element)) for _ in columns]
        sums = BlockedSums(k, totals, is_long=True)
        with sums.loop(token.end - token.start) as done:
            weight = token.weight(token.start + done)
            for total, column in zip(totals, columns):
                total.add_product(weight, rows.moved(token.start + done, column).load())
        sums.finish()
        for total, column in zip(totals, columns):
            a.y.moved(*head, own, column).store(k, 1, main=total.value)


class _Token:
    """A work-item's own query or key. It meets the *other* kind's, from `start` to `end`."""

    def __init__(
        self, k: Builder, s: AttentionSchedule, a: AttentionArguments, head: list[Value], own: Value
    ) -> None:
        self.k, self.s, self.own = k, s, own
        self.operands = x = of_head(a.operands, head)
        self.statistics = a.statistics and a.statistics.at(*head)
        self.first_row = k.convert(0).cast("uint32")
        for position, length in zip(head, (*a.leading[1:], a.queries)):
            self.first_row = (self.first_row + position.cast("uint32")) * k.convert(length).cast("uint32")
        self.start, self.end = k.convert(0), k.convert(a.queries if s.walks_queries else a.keys)
        if s.weighting.is_causal:
            self.start, self.end = (
                (own, self.end) if s.walks_queries else (self.start, at_most(own + 1, self.end))
            )
        self._product = self._dot(x.q, x.k, s.channels, a.channels[0])
        if s.role in ("dq", "dk"):
            self._slope = self._dot(x.dy, x.v, s.value_channels, a.channels[1])

    def _dot(self, by_query: Tensor, by_key: Tensor, channels: int, end: Int) -> Callable[[Value], Value]:
        k, (mine, theirs) = self.k, (by_key, by_query) if self.s.walks_queries else (by_query, by_key)
        fits = channels * Type(self.s.element).bits <= 8 * _HELD_BYTES
        held = [mine.moved(self.own, c).load() for c in range(channels if fits else 0)]

        def dot(other: Value) -> Value:
            total = k.variable(0.0, Type(self.s.element))
            for channel, value in enumerate(held):
                total.add_product(value, theirs.moved(other, channel).load())
            if not held:
                with k.loop(end) as at:
                    total.add_product(mine.moved(self.own, at).load(), theirs.moved(other, at).load())
            return total.value

        return dot

    def _place(self, other: Value) -> tuple[Value, Value]:
        return (other, self.own) if self.s.walks_queries else (self.own, other)

    def score(self, other: Value) -> Value:
        score: Value = self.s.weighting.scaled(self._product(other), self.operands.scales)
        for mask, fill in zip(self.operands.masks, self.s.weighting.fills):
            score = masked(score, mask.moved(*self._place(other)).load(), fill)
        return score

    def weight(self, other: Value) -> Value:
        """The softmax's weight, or for the gradients of q and k the score's gradient times the gain."""
        (query, key), x = self._place(other), self.operands
        peak, factor = (self.statistics.moved(query, column).load() for column in range(2))
        weight: Value = exp_of_nonpositive(self.score(other) - peak) * factor
        if self.s.weighting.zeroes == "all":
            weight = select(factor > 0, weight, 0.0)
        row = self.first_row + query.cast("uint32")
        kept = is_kept(x.dropout, row, key).cast(self.s.element) if x.dropout else 1.0
        if self.s.role in ("dq", "dk"):
            delta: Value = x.delta.moved(query).load()
            return weight * (self._slope(other) * kept - delta) * gain(x.scales)
        return weight * kept
