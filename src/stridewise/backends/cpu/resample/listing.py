"""The taps of a piece of a line, which a task writes into scratch and then applies to each of its rows.

The nth taps of a *group* of outputs, which is a few vectors, make one *term*.
"""

from __future__ import annotations

from contextlib import nullcontext

from ....lang.builder import Builder, Value, select
from ....lang.memory import Pointer, compute_element
from ....lang.program import Type
from ....lang.vectors import all_lanes, at_least, at_most, join, lane_numbers, permute, split
from ...shared.access import Fused, Tensor, is_fixed
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ...shared.taps import Tap, any_lane, in_type
from .kernel import Line, Visit
from .pixels import Direct, also, each_entry, visit_tap

# Vectors in a group. A tap is a chain of more cycles than a core looks ahead, so two start together.
GROUP = 2
BLOCK = 4  # Groups that are checked together for having the same taps.


def listing_bytes(terms: int, lanes: int) -> int:
    return 8 * terms * (GROUP * (2 * lanes + 1) + 2)


class Listing:
    """Of the elements from `first` to `end`."""

    def __init__(
        self, k: Builder, reducer: Reducer, d: Direct, scratch: Pointer, first: Value, end: Value
    ) -> None:
        self.k, self.d, self.first, self.end = k, d, first, end
        self.taps, self.lanes, self.width = (
            in_type(d.taps, d.index_type),
            reducer.lanes,
            GROUP * reducer.lanes,
        )
        words, count = scratch.viewed_as("int64"), k.convert(d.most_listed)
        # For each term. A lane that takes nothing has a weight of 0, and an offset that is safe to read.
        self.offsets = words.viewed_as(d.index_type)
        self.weights = (words + count * self.width).viewed_as(reducer.element)
        self.bases = words + count * (2 * self.width)  # For each vector: where x holds its taps, or -1.
        self.spans = self.bases + count * GROUP  # For each group: its first term, and their end.

    def _span(self, at: Value) -> Pointer:
        return self.spans + ((at - self.first) >> self.width.bit_length() - 1) * 2

    def _elements(self, at: Value, lanes: int, step: int = 1) -> Value:
        elements = lane_numbers(self.k, lanes).cast(self.d.index_type) * step + at.cast(self.d.index_type)
        return at_most(elements, (self.end - 1).cast(self.d.index_type))

    def _pixels(self, elements: Value) -> Value:
        return elements if self.d.inner == 1 else elements // self.d.inner

    def write(self) -> None:
        k, d, width = self.k, self.d, self.width
        first, end = k.variable(0), k.variable(0)  # Of the last group's terms.
        count = BLOCK if d.repeats else 1
        with k.loop(self.first, self.end, count * width) as block:
            is_even = self._is_even(block) if count > 1 else None
            with k.loop(block, at_most(block + count * width, self.end), width) as at:
                with nullcontext() if is_even is None else k.when(~is_even | (at == block)):
                    first.value = end.value
                    end.value = self._write_terms(self._elements(at, width), end.value)
                self._span(at).store(first.value)
                (self._span(at) + 1).store(end.value)

    def _is_even(self, block: Value) -> Value:
        """Whether its groups are all alike. Entries never fall as the output rises, so the ends tell."""
        ends = self._pixels(self._elements(block, 2, BLOCK * self.width - 1))
        (low, last_low), (high, last_high) = (split(bound, 2) for bound in self.taps.entries(ends))
        return (low == last_low) & (high == last_high)

    def _write_terms(self, elements: Value, first: Value) -> Value:
        """Those of a group, from that one on. Returns their end."""
        k, outputs = self.k, self._pixels(elements)
        low, high = self.taps.entries(outputs)

        def write(term: Value, entries: Value) -> None:
            tap, element = self.taps.tap(outputs, entries), self.weights.storage
            if tap.weight is None:
                weight = select(also(tap, entries < high), k.convert(1.0, Type(element)), 0.0)
            else:
                weight = select(entries < high, tap.weight.cast(element), 0.0)
            self._write_term(term, tap.source * self.d.inner, elements - outputs * self.d.inner, weight)

        if isinstance(self.taps.most, Fixed):
            for number in range(self.taps.most):
                write(first + number, low + number)
            return first + self.taps.most
        term, entry = k.variable(first), k.variable(low)
        with k.repeat():
            k.leave_if(~any_lane(entry.value < high))
            write(term.value, entry.value)
            term.value, entry.value = term.value + 1, entry.value + 1
        return term.value

    def _write_term(self, term: Value, starts: Value, within: Value, weights: Value) -> None:
        """From where each tap's pixel starts, and its element within that."""
        d, reach = self.d, self.d.reach * self.lanes
        room = self.k.convert(d.length) * d.inner - reach
        offsets = starts if d.inner == 1 else starts + within
        (self.weights + term * self.width).store(weights)
        for number, (start, offset, weight) in enumerate(
            zip(*(split(x, GROUP) for x in (starts, offsets, weights)))
        ):
            vector = term * GROUP + number
            base = at_most(at_least(start.shuffle([0]).cast("int64"), 0), room) if reach else None
            safe = 0 if base is None else at_least(base, 0).cast(d.index_type)
            offset = select(weight != 0, offset, safe)
            (self.offsets + vector * self.lanes).store(offset)
            if base is not None:
                (self.bases + vector).store(select(all_lanes((offset - safe).within(reach)), base, -1))

    def apply(self, line: Line) -> None:
        k, width = self.k, self.width

        def one_term(visit: Visit, term: Value) -> None:
            def read(x: Fused) -> Value:
                vectors = (self._read(x.operands[0], term * GROUP + number) for number in range(GROUP))
                return x.evaluate(k, [join(list(vectors))])[0]

            offsets, weight = ((column + term * width).load(width) for column in (self.offsets, self.weights))
            visit_tap(line, self.d, visit, Tap(self._pixels(offsets), weight, weight != 0), read)

        with k.loop(self.first, self.end, width) as at:
            span = self._span(at).load(), (self._span(at) + 1).load()

            def each_term(visit: Visit) -> None:
                each_entry(k, self.taps.most, *span, lambda term: one_term(visit, term))

            line.store_vector(at, self.end, *line.combined(each_term, width))

    def _read(self, x: Tensor, vector: Value) -> Value:
        k, d, lanes, offsets = self.k, self.d, self.lanes, self.offsets + vector * self.lanes

        def gathered() -> Value:
            return join([x.moved((offsets + lane).load().cast("int64")).load() for lane in range(lanes)])

        if not d.reach or not is_fixed(x.strides[-1], 1):
            return gathered()
        base, value = (
            (self.bases + vector).load(),
            k.variable(0.0, Type(compute_element(x.data.storage), lanes)),
        )
        with k.when(base >= 0):
            chosen = offsets.load(lanes) - base.cast(d.index_type)
            for start in range(0, d.reach * lanes, lanes):
                taken = permute(x.moved(base + start).load(lanes), chosen.cast("int32") & lanes - 1)
                value.value = select(chosen < start, value.value, taken) if start else taken
        with k.otherwise():
            value.value = gathered()
        return value.value
