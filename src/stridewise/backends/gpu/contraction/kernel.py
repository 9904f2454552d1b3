"""y = sum of a * b over a nest of axes: matrix products, convolutions and their weight gradients.

a moves along the *rows*, b along the *columns*, and both along the *batch* and the *depth*, which is summed.
A *slide* ties an axis of outputs to one of taps: together they name a cell of a, which may be padding.
Every array has one stride for each axis of the nest. Those of a come after one that undoes the padding.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, Variable
from ....lang.groups import barrier, shared_array
from ....lang.program import Type
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.summation import BlockedSums
from ..index_space import IndexSpace, Item


class SlidingWindow(NamedTuple):
    output: int  # Axes of the nest, compiled in.
    tap: int
    stride: Int
    dilation: Int
    before: Int
    length: Int

    def element(self, index: Sequence[Int]) -> Int:
        return index[self.output] * self.stride - self.before + index[self.tap] * self.dilation


def _inside(
    k: Builder, slides: Sequence[SlidingWindow], index: Sequence[Int], *others: Value
) -> Value | bool:
    tests = [*others, *(k.convert(slide.element(index)).within(slide.length) for slide in slides)]
    return functools.reduce(operator.and_, tests) if tests else True


def _with(index: Sequence[Int], changes: Mapping[int, Int]) -> list[Int]:
    return [changes.get(axis, position) for axis, position in enumerate(index)]


class DirectSchedule(NamedTuple):
    """An item keeps a *strip* of outputs along one axis by a few vectors along another in registers."""

    element: str
    # The axes that items are spread over, slowest first. Along the depth, its parts.
    threads: tuple[int, ...]
    depth: tuple[int, ...]  # The loops, outermost first.
    strip: int
    rows: int
    across: int
    vectors: int
    lanes: int
    taps: int  # If not 0, those that slide along the strip are unrolled, and share their cells.
    is_long: bool = False  # Whether the sums need blocks.


class DirectArguments(NamedTuple):
    a: Fused
    b: Tensor
    y: Fused
    space: IndexSpace
    extents: tuple[Int, ...]
    parts: tuple[Int, ...]  # An item takes every so many steps of each axis of depth.
    slides: tuple[SlidingWindow, ...]


def direct(k: Builder, item: Item, s: DirectSchedule, a: DirectArguments) -> None:
    """With no shared memory: for depthwise and narrow groups, and for devices whose caches do that job."""
    own = next((slide for slide in a.slides if s.strip in (slide.output, slide.tap)), None)
    others = [slide for slide in a.slides if slide is not own]
    with a.space.place_of(item) as place:
        spans = {s.strip: s.rows, s.across: s.vectors * s.lanes}
        corner = _with(
            [0] * len(a.extents), {axis: i * spans.get(axis, 1) for axis, i in zip(s.threads, place)}
        )
        totals = [
            [k.variable(0.0, Type(s.element, s.lanes)) for _ in range(s.vectors)] for _ in range(s.rows)
        ]
        sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)

        def columns(index: Sequence[Int]) -> Iterator[list[Int]]:
            return (_with(index, {s.across: index[s.across] + j * s.lanes}) for j in range(s.vectors))

        # Each cell of a that the strip needs, and the (row, tap) pairs that meet it.
        elements: dict[object, list[tuple[int, int]]] = defaultdict(list)
        for row, tap in itertools.product(range(s.rows), range(s.taps or 1)):
            elements[row * own.stride + tap * own.dilation if own and s.taps else row].append((row, tap))

        with _depth(k, s.depth, a, corner, others) as index:

            def shifted(row: int, tap: int) -> list[Int]:
                position = index[s.strip] + row
                # Rows past the end repeat the last. Along a slide they are guarded as padding is.
                if row and not own:
                    position = at_most(position, a.extents[s.strip] - 1)
                return _with(index, {s.strip: position} | ({own.tap: tap} if own and s.taps else {}))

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
                            total.add_product(value, weight)
            sums.count(s.taps or 1)
        sums.finish()

        for row, line in enumerate(totals):
            position = corner[s.strip] + row
            with k.when(position < a.extents[s.strip] if row else True):
                for at, total in zip(columns(_with(corner, {s.strip: position})), line):
                    a.y.moved(*at).store(k, s.lanes, main=total.value)


@contextmanager
def _depth(
    k: Builder, axes: Sequence[int], a: DirectArguments, index: list[Int], slides: Sequence[SlidingWindow]
) -> Iterator[list[Int]]:
    """Loops over those axes. Each slide skips its padding as soon as both its positions are known."""
    known = [slide for slide in slides if slide.output not in axes and slide.tap not in axes]
    with k.when(_inside(k, known, index)):
        if not axes:
            yield index
            return
        axis, waiting = axes[0], [slide for slide in slides if all(slide is not other for other in known)]
        with (
            k.loop(index[axis], a.extents[axis], a.parts[axis]) as position,
            _depth(k, axes[1:], a, _with(index, {axis: position}), waiting) as inner,
        ):
            yield inner


DEPTH_STEP = 16  # Of a tile: 64 bytes of float32 from each row.


class TileDimension(NamedTuple):
    """The rows or the columns of a group's tile."""

    axes: tuple[int, ...]
    items: int
    each: int  # Cells that an item keeps in registers. They lie `items` apart.
    along_depth: (
        bool  # Whether its array is contiguous along the depth, which items then follow as they load.
    )

    @property
    def length(self) -> int:
        return self.items * self.each


class TileSchedule(NamedTuple):
    element: str
    batch: tuple[int, ...]
    rows: TileDimension
    columns: TileDimension
    depth: tuple[int, ...]
    stores_along_rows: bool
    is_long: bool = False


class TileArguments(NamedTuple):
    a: Fused
    b: Tensor
    y: Fused  # After an axis over the parts of the depth.
    groups: IndexSpace  # (part, *batch, tile of rows, tile of columns)
    rows: IndexSpace
    columns: IndexSpace
    depth: IndexSpace
    part: Int  # Steps of depth in each.
    slides: tuple[SlidingWindow, ...]


def tiled(k: Builder, item: Item, s: TileSchedule, a: TileArguments) -> None:
    """A group stages a few steps of depth of its rows and columns in shared memory, and multiplies those."""
    part, *batch, down, across = a.groups.coordinates(item.group)
    origin = _with([0] * (len(a.b.strides) - 1), dict(zip(s.batch, batch)))
    first, end = part * a.part, at_most((part + 1) * a.part, a.depth.size)
    rows = _Stage(k, item, s, s.rows, a.rows, down, origin, a.a.at(1), a.slides)
    columns = _Stage(k, item, s, s.columns, a.columns, across, origin, Fused.reading(a.b), ())
    fast, slow = (rows, columns) if s.stores_along_rows else (columns, rows)
    slow.mine, fast.mine = _divided(item.local, fast.side.items)
    totals = [[k.variable(0.0, Type(s.element)) for _ in range(s.columns.each)] for _ in range(s.rows.each)]
    sums = BlockedSums(k, [total for line in totals for total in line], s.is_long)
    with k.loop(first, end, DEPTH_STEP) as start:
        for stage in (rows, columns):
            stage.fill(a.depth, start, end)
        barrier(k)
        with k.loop(DEPTH_STEP) as step:
            weights = columns.read(step)
            for line, value in zip(totals, rows.read(step)):
                for total, weight in zip(line, weights):
                    total.add_product(value, weight)
        barrier(k)
        sums.count(DEPTH_STEP)
    sums.finish()
    places = list(columns.places())
    for line, (has_row, row) in zip(totals, rows.places()):
        for total, (has_column, column) in zip(line, places):
            with k.when(has_row & has_column):
                a.y.at(part).moved(*_with(origin, row | column)).store(k, 1, main=total.value)


def _divided(number: Value, power_of_two: int) -> tuple[Value, Value]:
    return number >> power_of_two.bit_length() - 1, number & (power_of_two - 1)


class _Stage:
    """One side's share of shared memory, as (step of depth, cell). An odd pitch spreads it over the banks."""

    mine: Value  # The first cell that this item computes with.

    def __init__(
        self,
        k: Builder,
        item: Item,
        s: TileSchedule,
        side: TileDimension,
        space: IndexSpace,
        tile: Value,
        origin: Sequence[Int],
        source: Fused,
        slides: Sequence[SlidingWindow],
    ) -> None:
        self.k, self.s, self.side, self.space, self.slides = k, s, side, space, slides
        self.first = tile * side.length
        self.copy = Tensor(shared_array(k, s.element, DEPTH_STEP * (side.length + 1)), (side.length + 1, 1))
        self.loads: list[tuple[Value, Value, Value, list[Int], Fused]] = []
        width = DEPTH_STEP if side.along_depth else side.length
        far, near = _divided(item.local, width)
        for done in range(0, DEPTH_STEP * side.length, item.group_size):
            more_far, more_near = divmod(done, width)
            step, element = (near + more_near, far + more_far)[:: 1 if side.along_depth else -1]
            exists, changes = self._place(element)
            index = _with(origin, changes)
            self.loads.append((step, element, exists, index, source.moved(*index)))

    def _place(self, element: Value) -> tuple[Value, dict[int, Int]]:
        number = self.first + element
        return number < self.space.size, dict(zip(self.side.axes, self.space.coordinates(number)))

    def fill(self, depth: IndexSpace, start: Value, end: Value) -> None:
        k, values = self.k, list[Variable]()
        # All loads are under way before the first is needed.
        for step, _, exists, index, source in self.loads:
            changes: dict[int, Int] = dict(zip(self.s.depth, depth.coordinates(start + step)))
            values.append(k.variable(0.0, Type(self.s.element)))
            with k.when(_inside(k, self.slides, _with(index, changes), exists, start + step < end)):
                values[-1].value = source.moved(*_with([0] * len(index), changes)).load(k)
        for (step, element, *_), value in zip(self.loads, values):
            self.copy.moved(step, element).store(value.value)

    def read(self, step: Value) -> list[Value]:
        line = self.copy.moved(step, self.mine)
        return [line.moved(0, i * self.side.items).load() for i in range(self.side.each)]

    def places(self) -> Iterator[tuple[Value, dict[int, Int]]]:
        return (self._place(self.mine + i * self.side.items) for i in range(self.side.each))
