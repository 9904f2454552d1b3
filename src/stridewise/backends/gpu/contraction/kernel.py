"""y = sum of a * b over a loop nest: GEMM, convolution (as implicit GEMM) and its weight gradient.

a varies along the *rows*, b along the *columns*, and both along the *batch* and the *depth* (GEMM's K).
A sliding window ties an axis of outputs to one of taps: together they index a, and may land in its padding.
Every array has one stride for each axis of the nest. Those of a follow one more, the padding's offset.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....ir.dots import Dot
from ....lang.builder import Builder, Int, Value, select
from ....lang.groups import barrier, shared_array
from ....lang.memory import compute_element
from ....lang.narrow import multiply_add
from ....lang.program import Type
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor, is_fixed
from ...shared.summation import BlockedSums
from ..index_space import IndexSpace, Item, replaced


class SlidingWindow(NamedTuple):
    output: int  # Axes of the nest, compiled in.
    tap: int
    stride: Int
    dilation: Int
    before: Int
    length: Int

    def element(self, index: Sequence[Int]) -> Int:
        return index[self.output] * self.stride - self.before + index[self.tap] * self.dilation


def _inside(k: Builder, windows: Sequence[SlidingWindow], index: Sequence[Int], *also: Value) -> Value | bool:
    tests = [*also, *(k.convert(window.element(index)).within(window.length) for window in windows)]
    return functools.reduce(operator.and_, tests) if tests else True


class DirectSchedule(NamedTuple):
    """Each work-item keeps a register tile of `rows` by `vectors` accumulators."""

    element: str
    threads: tuple[int, ...]  # The axes mapped to work-items, slowest first. One of depth counts its splits.
    depth: tuple[int, ...]  # The loops, outermost first.
    row_axis: int
    rows: int
    vector_axis: int
    vectors: int
    lanes: int
    taps: int  # If not 0, this many taps along `row_axis` are unrolled, and share their loads of a.
    is_long: bool = False  # Whether the sums are blocked, to bound their rounding error.
    dot: Dot | None = None  # If a and b hold words.


class DirectArguments(NamedTuple):
    a: Fused
    b: Tensor
    y: Fused
    space: IndexSpace
    extents: tuple[Int, ...]
    splits: tuple[Int, ...]  # Split-K: with n splits of an axis, a work-item takes every nth step.
    windows: tuple[SlidingWindow, ...]


def direct(k: Builder, item: Item, s: DirectSchedule, a: DirectArguments) -> None:
    """Uses no shared memory: for depthwise and narrow groups, and for devices whose caches do that job."""
    own = next((window for window in a.windows if s.row_axis in (window.output, window.tap)), None)
    others = [window for window in a.windows if window is not own]
    with a.space.place_of(item) as place:
        spans = {s.row_axis: s.rows, s.vector_axis: s.vectors * s.lanes}
        starts = {axis: i * spans.get(axis, 1) for axis, i in zip(s.threads, place)}
        corner, type = replaced([0] * len(a.extents), starts), Type(s.element, s.lanes)
        totals = [[k.variable(0.0, type) for _ in range(s.vectors)] for _ in range(s.rows)]
        sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)

        def columns(index: Sequence[Int]) -> Iterator[list[Int]]:
            for j in range(s.vectors):
                yield replaced(index, {s.vector_axis: index[s.vector_axis] + j * s.lanes})

        # For each element of a that the tile reads, the (row, tap) pairs that use it.
        elements: dict[object, list[tuple[int, int]]] = defaultdict(list)
        for row, tap in itertools.product(range(s.rows), range(s.taps or 1)):
            elements[row * own.stride + tap * own.dilation if own and s.taps else row].append((row, tap))

        with _depth(k, s.depth, a, corner, others) as index:

            def shifted(row: int, tap: int) -> list[Int]:
                position = index[s.row_axis] + row
                # Rows past the end repeat the last. Along a window they are guarded as padding is.
                if row and not own:
                    position = at_most(position, a.extents[s.row_axis] - 1)
                return replaced(index, {s.row_axis: position} | ({own.tap: tap} if own and s.taps else {}))

            weights = [
                [a.b.moved(*at).load(s.lanes) for at in columns(shifted(0, tap))]
                for tap in range(s.taps or 1)
            ]
            for uses in elements.values():
                at = shifted(*uses[0])
                with k.when(_inside(k, [own] if own else [], at)):
                    value = a.a.at(1).moved(*at).load(k, s.lanes)
                    for row, tap in uses:
                        for total, weight in zip(totals[row], weights[tap]):
                            multiply_add(total, value, weight, s.dot)
            sums.count(s.taps or 1)
        sums.finish()

        for row, line in enumerate(totals):
            position = corner[s.row_axis] + row
            with k.when(position < a.extents[s.row_axis] if row else True):
                for at, total in zip(columns(replaced(corner, {s.row_axis: position})), line):
                    a.y.moved(*at).store(k, s.lanes, main=total.value)


@contextmanager
def _depth(
    k: Builder, axes: Sequence[int], a: DirectArguments, index: list[Int], windows: Sequence[SlidingWindow]
) -> Iterator[list[Int]]:
    """Loops over those axes. Each window skips its padding as soon as both its positions are known."""
    known = [window for window in windows if window.output not in axes and window.tap not in axes]
    with k.when(_inside(k, known, index)):
        if not axes:
            yield index
            return
        axis, waiting = axes[0], [window for window in windows if all(window is not other for other in known)]
        with (
            k.loop(index[axis], a.extents[axis], a.splits[axis]) as position,
            _depth(k, axes[1:], a, replaced(index, {axis: position}), waiting) as inner,
        ):
            yield inner


DEPTH_STEP = 16  # The depth of a shared-memory tile: 64 bytes of float32 from each row.
_OUTPUTS_IN_FLIGHT = 8  # An epilogue loads for so many before it stores any, so that the latencies overlap.


class TileDimension(NamedTuple):
    """The rows or the columns of a work-group's tile."""

    axes: tuple[int, ...]
    items: int
    per_item: int  # Rows or columns that a work-item keeps in registers. They lie `items` apart.
    along_depth: bool  # Whether its array is contiguous along the depth, so that loads coalesce that way.

    @property
    def length(self) -> int:
        return self.items * self.per_item


class TileSchedule(NamedTuple):
    element: str
    batch: tuple[int, ...]
    rows: TileDimension
    columns: TileDimension
    depth: tuple[int, ...]
    stores_along_rows: bool
    is_long: bool = False
    dot: Dot | None = None


class TileArguments(NamedTuple):
    a: Fused
    b: Tensor
    y: Fused  # Its first axis counts the splits of the depth (split-K).
    groups: IndexSpace  # (split, *batch, tile of rows, tile of columns)
    rows: IndexSpace
    columns: IndexSpace
    depth: IndexSpace
    split_depth: Int  # Steps of depth in each split.
    windows: tuple[SlidingWindow, ...]


def tiled(k: Builder, item: Item, s: TileSchedule, a: TileArguments) -> None:
    """A work-group stages tiles of a and b, `DEPTH_STEP` deep, in shared memory, and multiplies those."""
    split, *batch, down, across = a.groups.coordinates(item.group)
    origin = replaced([0] * (len(a.b.strides) - 1), dict(zip(s.batch, batch)))
    first, end = split * a.split_depth, at_most((split + 1) * a.split_depth, a.depth.size)
    rows = _SharedTile(k, item, s, s.rows, a.rows, down, origin, a.a.at(1), a.windows)
    columns = _SharedTile(k, item, s, s.columns, a.columns, across, origin, Fused.reading(a.b), ())
    fast, slow = (rows, columns) if s.stores_along_rows else (columns, rows)
    slow.own_start, fast.own_start = _divmod(item.local, fast.dim.items)
    height, width = s.rows.per_item, s.columns.per_item
    totals = [[k.variable(0.0, Type(s.element)) for _ in range(width)] for _ in range(height)]
    sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)
    with k.loop(first, end, DEPTH_STEP) as start:
        for tile in (rows, columns):
            tile.fill(a.depth, start, end)
        barrier(k)
        with k.loop(DEPTH_STEP) as step:
            weights = columns.read(step)
            for line, value in zip(totals, rows.read(step)):
                for total, weight in zip(line, weights):
                    multiply_add(total, value, weight, s.dot)
        barrier(k)
        sums.count(DEPTH_STEP)
    sums.finish()
    places = list(columns.places())
    outputs = [
        (a.y.at(split).moved(*replaced(origin, row | column)), has_row & has_column, total.value)
        for line, (has_row, row) in zip(totals, rows.places())
        for total, (has_column, column) in zip(line, places)
    ]
    for done in range(0, len(outputs), _OUTPUTS_IN_FLIGHT):
        some = outputs[done : done + _OUTPUTS_IN_FLIGHT]
        results = [y.evaluate(k, [operand.load() for operand in y.operands], total) for y, _, total in some]
        for (y, exists, _), values in zip(some, results):
            with k.when(exists):
                for result, value in zip(y.results, values):
                    result.store(value)


def _clamped(axes: Sequence[int], space: IndexSpace, number: Value, end: Int) -> tuple[Value, dict[int, Int]]:
    """Whether the number is before the end, and its coordinates. If not, those of 0, to be safe."""
    return number < end, dict(zip(axes, space.coordinates(select(number < end, number, 0))))


def _divmod(number: Value, power_of_two: int) -> tuple[Value, Value]:
    return number >> power_of_two.bit_length() - 1, number & (power_of_two - 1)


class _SharedTile:
    """A tile of a or b in shared memory, as (depth, row or column). An odd pitch avoids bank conflicts."""

    own_start: Value  # The first row or column that this work-item accumulates.

    def __init__(
        self,
        k: Builder,
        item: Item,
        s: TileSchedule,
        dim: TileDimension,
        space: IndexSpace,
        tile: Value,
        origin: Sequence[Int],
        source: Fused,
        windows: Sequence[SlidingWindow],
    ) -> None:
        self.k, self.s, self.dim, self.space, self.windows = k, s, dim, space, windows
        self.first = tile * dim.length
        pitch = dim.length + 1
        self.shared = Tensor(shared_array(k, s.element, DEPTH_STEP * pitch), (pitch, 1))
        self.loads: list[tuple[Value, Value, Value, list[Int], Fused]] = []
        width = DEPTH_STEP if dim.along_depth else dim.length
        outer, inner = _divmod(item.local, width)
        for done in range(0, DEPTH_STEP * dim.length, item.group_size):
            more_outer, more_inner = divmod(done, width)
            step, element = (inner + more_inner, outer + more_outer)[:: 1 if dim.along_depth else -1]
            exists, changes = self._place(element)
            index = replaced(origin, changes)
            self.loads.append((step, element, exists, index, source.moved(*index)))

    def _place(self, element: Value) -> tuple[Value, dict[int, Int]]:
        return _clamped(self.dim.axes, self.space, self.first + element, self.space.size)

    def fill(self, depth: IndexSpace, start: Value, end: Value) -> None:
        """All global loads are issued before the first is used, so their latencies overlap."""
        k, loaded = self.k, []
        for step, _, exists, index, source in self.loads:
            has_step, changes = _clamped(self.s.depth, depth, start + step, end)
            is_inside = k.convert(
                _inside(k, self.windows, replaced(index, changes), exists, has_step), Type("bool")
            )
            operands = source.moved(*replaced([0] * len(index), changes)).operands
            loaded.append((is_inside, [self._load(operand, is_inside) for operand in operands]))
        for (step, element, *_, source), (is_inside, values) in zip(self.loads, loaded):
            (value,) = source.evaluate(k, values)
            self.shared.moved(step, element).store(select(is_inside, value, 0.0))

    def _load(self, operand: Tensor, is_inside: Value) -> Value:
        """Only a window can reach outside its array."""
        if all(is_fixed(operand.strides[axis], 0) for w in self.windows for axis in (w.output, w.tap)):
            return operand.load()
        value = self.k.variable(0, Type(compute_element(operand.data.storage)))
        with self.k.when(is_inside):
            value.value = operand.load()
        return value.value

    def read(self, step: Value) -> list[Value]:
        line = self.shared.moved(step, self.own_start)
        return [line.moved(0, i * self.dim.items).load() for i in range(self.dim.per_item)]

    def places(self) -> Iterator[tuple[Value, dict[int, Int]]]:
        return (self._place(self.own_start + i * self.dim.items) for i in range(self.dim.per_item))
