"""A convolution's loop nest, unrolled into a tile that a work-item keeps in registers.

A *point* is a position in the tile, with one offset for each axis of the nest, and it stands for one product.
Points that need the same element of an array share its load, and neighbouring elements share a vector. No
load waits for a branch, so all are in flight together: one that would fall outside reads element 0 instead.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ....ir.dots import Dot
from ....lang.alignment import add_aligned_path
from ....lang.builder import Builder, Int, Value, Variable, select
from ....lang.narrow import multiply_add
from ....lang.program import Type
from ....lang.vectors import join
from ...shared.access import Fused, Tensor, is_fixed
from ...shared.reducer import Reducer
from ...shared.summation import BlockedSums
from ..contraction.kernel import SlidingWindow
from ..index_space import IndexSpace, Item, replaced
from ..teams import Team

Point = tuple[int, ...]


class Vector(NamedTuple):
    """How an array is moved. The lanes divide that axis's length, and the tile's."""

    axis: int
    lanes: int


class RegisterTileSchedule(NamedTuple):
    element: str
    tile: tuple[int, ...]  # Its length along each axis.
    threads: tuple[int, ...]  # The axes mapped to work-items, slowest first.
    depth: tuple[int, ...]  # In the order of the sum.
    loops: tuple[int, ...]  # Those of the depth that the tile does not cover.
    ragged: tuple[int, ...]  # The axes along which the last tile may pass the end.
    vectors: tuple[Vector, Vector, Vector]  # For a, b and y.
    is_transposed: bool  # If so, the tile covers all the taps, and whole strides of the outputs.
    is_long: bool = False
    dot: Dot | None = None  # If a and b hold words.


class RegisterTileArguments(NamedTuple):
    a: Fused  # Along a window, the output's axis steps by one element of a, and the tap's is not used.
    b: Tensor
    y: Fused  # Its first axis counts the partial results of split-K.
    space: IndexSpace  # That count if there are `cuts`, and the tiles along the `threads`.
    extents: tuple[Int, ...]
    splits: tuple[Int, ...]  # Split-K: with n splits of an axis, a work-item takes every nth tile.
    windows: tuple[SlidingWindow, ...]  # Their strides and dilations are compiled in.
    cuts: IndexSpace | None  # The splits of the `loops`,
    team: Team | None  # and the work-items whose splits make one partial result.


def reach(output: int, tap: int, stride: int, dilation: int, before: int, is_transposed: bool) -> int | None:
    """The element of a that an output's tap reads. In a transposed window most taps fall between two."""
    if not is_transposed:
        return output * stride + tap * dilation - before
    element, rest = divmod(output + before - tap * dilation, stride)
    return None if rest else element


def register_tile(k: Builder, item: Item, s: RegisterTileSchedule, a: RegisterTileArguments) -> None:
    kept = [axis for axis in range(len(s.tile)) if axis not in s.depth]
    number, member, size = a.team.numbers(k, item) if a.team else (item.number, k.convert(0), k.convert(1))
    place, is_needed = a.space.coordinates(number), number < a.space.size
    numbers, has_terms = replaced([0] * len(s.tile), dict(zip(s.threads[::-1], place[::-1]))), is_needed
    if a.cuts:
        split = place[0] * size + member
        numbers = replaced(numbers, dict(zip(s.loops, a.cuts.coordinates(split))))
        has_terms &= split < a.cuts.size
    corner = [n * length for n, length in zip(numbers, s.tile)]
    totals = {output: k.variable(0.0, Type(s.element)) for output in _points(s, kept)}
    with k.when(has_terms):
        _accumulate(k, s, a, corner, totals)
        if a.team:  # Each side of the team's barriers has its own aligned path, so they are compiled once.
            add_aligned_path(k)
    values = [total.value for total in totals.values()]
    if a.team:
        values = a.team.combine(k, item, [(Reducer("sum", s.element, 1), value) for value in values])
    with k.when(is_needed & (member == 0) if a.team else is_needed):
        y, corner = a.y.at(place[0] if a.cuts else 0), replaced(corner, dict.fromkeys(s.depth, 0))
        _Part(k, s, a, y, s.vectors[2], corner).store(dict(zip(totals, values)))
        if a.team:
            add_aligned_path(k)


def _accumulate(
    k: Builder,
    s: RegisterTileSchedule,
    a: RegisterTileArguments,
    corner: Sequence[Int],
    totals: dict[Point, Variable],
) -> None:
    sums, terms, index = BlockedSums(k, list(totals.values()), s.is_long), _points(s, s.depth), list(corner)
    points = {
        tuple(map(operator.add, term, y)): (term, total) for term in terms for y, total in totals.items()
    }
    with contextlib.ExitStack() as loops:
        for axis in s.loops:
            index[axis] = loops.enter_context(
                k.loop(corner[axis], a.extents[axis], a.splits[axis] * s.tile[axis])
            )
        left = _Part(k, s, a, a.a, s.vectors[0], index, a.windows).values(points)
        right = _Part(k, s, a, Fused.reading(a.b), s.vectors[1], index).values(left)
        for point, value in left.items():
            term, total = points[point]
            before = total.value
            multiply_add(total, value, right[point], s.dot)
            if (exists := _exists(k, s, a, index, term)) is not None:
                total.value = select(exists, total.value, before)
        sums.count(len(terms))
    sums.finish()


def _points(s: RegisterTileSchedule, axes: Sequence[int]) -> list[Point]:
    offsets = itertools.product(*(range(s.tile[axis]) for axis in axes))
    return [tuple(dict(zip(axes, each)).get(axis, 0) for axis in range(len(s.tile))) for each in offsets]


def _exists(
    k: Builder, s: RegisterTileSchedule, a: RegisterTileArguments, corner: Sequence[Int], point: Point
) -> Value | None:
    """None if it always does."""
    return _all(k.convert(corner[n] + point[n]) < a.extents[n] for n in s.ragged if point[n])


def _all(tests: Iterable[Value]) -> Value | None:
    tests = list(tests)
    return functools.reduce(operator.and_, tests) if tests else None


class _Part:
    """The elements of a, b or y that a tile touches. An *element* is its offsets from the tile's corner."""

    def __init__(
        self,
        k: Builder,
        s: RegisterTileSchedule,
        a: RegisterTileArguments,
        source: Fused,
        vector: Vector,
        corner: Sequence[Int],
        windows: Sequence[SlidingWindow] = (),
    ) -> None:
        self.k, self.s, self.a, self.source, self.vector, self.corner = k, s, a, source, vector, corner
        self.windows = {window.output: window for window in windows}
        tensors = *source.operands, *source.results
        self.moves = [any(not is_fixed(x.strides[n], 0) for x in tensors) for n in range(len(corner))]
        self.loaded: dict[object, Value] = {}

    def _element(self, point: Point) -> Point | None:
        """Padding that is compiled in is taken off here, and any other in `_index`."""
        element: list[Any] = [offset * moves for offset, moves in zip(point, self.moves)]
        for axis, w in self.windows.items():
            stride, dilation, before = (
                n if isinstance(n, int) else 0 for n in (w.stride, w.dilation, w.before)
            )
            element[axis] = reach(point[axis], point[w.tap], stride, dilation, before, self.s.is_transposed)
        return None if None in element else tuple(element)

    def _vectors(self, elements: Iterable[Point]) -> dict[Point, list[Point]]:
        """For each aligned vector's first element, those that it holds. A lone one is a scalar."""
        (axis, lanes), vectors = self.vector, defaultdict(list)
        for element in dict.fromkeys(elements):
            first = element[axis] - element[axis] % lanes
            vectors[(*element[:axis], first, *element[axis + 1 :])].append(element)
        return {first if len(held) > 1 else held[0]: held for first, held in vectors.items()}

    def _index(self, element: Point) -> tuple[list[Int], Value | None]:
        """An index that is safe to read, and whether it is clear of the padding."""
        index, tests = list[Int](), []
        for axis, (start, offset) in enumerate(zip(self.corner, element)):
            if window := self.windows.get(axis):
                origin = start * window.stride + self.corner[window.tap] * window.dilation
                origin = start // window.stride if self.s.is_transposed else origin
                position = (
                    self.k.convert(origin)
                    - (window.before if isinstance(window.before, Value) else 0)
                    + offset
                )
                tests.append(position.within(window.length))
                index.append(select(tests[-1], position, 0))
            elif offset and axis in self.s.ragged:
                position = self.k.convert(start + offset)
                index.append(select(position < self.a.extents[axis], position, 0))
            else:
                index.append(start + offset)
        return index, _all(tests)

    def _operands(self, index: Sequence[Int], lanes: int) -> list[Value]:
        values = []
        for tensor in self.source.moved(*index).operands:
            if (key := (tensor.data.address.key, lanes)) not in self.loaded:
                self.loaded[key] = tensor.load(lanes)
            values.append(self.loaded[key])
        return values

    def values(self, points: Iterable[Point]) -> dict[Point, Value]:
        """What the prologue gives at each point, or 0 in the padding."""
        elements = {point: element for point in points if (element := self._element(point)) is not None}
        values, axis = dict[Point, Value](), self.vector.axis
        for first, held in self._vectors(elements.values()).items():
            (index, is_inside), lanes = self._index(first), self.vector.lanes if len(held) > 1 else 1
            (value,) = self.source.evaluate(self.k, self._operands(index, lanes))
            value = value if is_inside is None else select(is_inside, value, 0.0)
            values |= {element: value.shuffle([element[axis] - first[axis]]) for element in held}
        return {point: values[element] for point, element in elements.items()}

    def store(self, totals: dict[Point, Value]) -> None:
        """All the epilogue's operands are loaded before the first result is stored."""
        k, stores = self.k, []
        for first, held in self._vectors(totals).items():
            index, main = self._index(first)[0], join([totals[point] for point in held])
            stores.append((first, len(held), self.source.evaluate(k, self._operands(index, len(held)), main)))
        for first, lanes, values in stores:
            exists = _exists(k, self.s, self.a, self.corner, first)
            with k.when(True if exists is None else exists):
                results = self.source.moved(*map(operator.add, self.corner, first)).results
                for tensor, value in zip(results, values):
                    tensor.store(value.splat(lanes))
