"""The gradient of an array that is read in many parts, as by a loop over `x[i]` or `table[tokens[t]]`.

Each part's own gradient is a whole array, mostly zeros. Here those of slices that do not overlap are put side
by side, and those of lookups are scattered together, so the time follows the parts and not their number.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..ir.dtypes import compute_dtype
from ..ir.layout import Range, Shape
from ..ir.node import Array, Node
from ..primitives.assemble import Region
from ..primitives.gather import Gather
from ..primitives.views import Slice

Part = tuple[Node, Array]  # A slice or a lookup, and its gradient.


def is_part(node: Node) -> bool:
    """Whether it is a slice, or a lookup by one vector of indices."""
    if isinstance(node.primitive, Gather):
        return all(n == 1 for axis, n in enumerate(node.inputs[1].shape) if axis != node.primitive.axis)
    return isinstance(node.primitive, Slice) and node.size > 0


def gradients_of_whole(whole: Node, parts: Sequence[Part]) -> Iterator[Array]:
    """A few arrays whose sum is the gradient."""
    slices: list[tuple[Region, Array]] = []
    lookups: dict[Gather, list[Part]] = {}
    for node, dy in parts:
        if isinstance(node.primitive, Slice):  # They may be added here, which 16 bits would round each time.
            slices.append((node.primitive.ranges, dy.astype(compute_dtype(dy.dtype)) if parts[1:] else dy))
        elif isinstance(node.primitive, Gather):
            lookups.setdefault(node.primitive, []).append((node, dy))
    yield from _side_by_side(whole.shape, slices, 0)
    for lookup, group in lookups.items():
        indices = np.concatenate([dy.with_node(node.inputs[1]) for node, dy in group], lookup.axis)
        joined: Array = np.concatenate([dy for _, dy in group], lookup.axis)
        yield lookup.gradient(0, joined, None, joined.with_node(whole), indices)


def _side_by_side(shape: Shape, slices: Sequence[tuple[Region, Array]], axis: int) -> list[Array]:
    """Cuts this axis into bands, sums each band's slices along the later axes, and joins disjoint bands."""
    if len(slices) < 2 or axis == len(shape):
        return [Slice(region).among_zeros(dy, shape) for region, dy in slices]

    def span(part: tuple[Region, Array]) -> tuple[int, int]:
        kept = part[0][axis]
        return (kept.start, kept.stop) if kept.step == 1 else (0, shape[axis])

    def shifted(region: Region, by: int) -> Region:
        return tuple(
            Range(r.start - by, r.stop - by, r.step) if a == axis else r for a, r in enumerate(region)
        )

    rows: list[list[tuple[Range, Array]]] = []  # Each holds bands that do not overlap, in order.
    for (start, stop), group in itertools.groupby(sorted(slices, key=span), span):
        inner = [(shifted(region, start), dy) for region, dy in group]
        band = functools.reduce(np.add, _side_by_side(_resized(shape, axis, stop - start), inner, axis + 1))
        if (row := next((row for row in rows if row[-1][0].stop <= start), None)) is None:
            rows.append(row := [])
        row.append((Range(start, stop), band))
    return [_joined(shape, row, axis) for row in rows]


def _joined(shape: Shape, bands: Sequence[tuple[Range, Array]], axis: int) -> Array:
    """With zeros in the gaps."""
    place, first = bands[0]
    if len(bands) == 1:
        return Slice(tuple(place if a == axis else Range(n) for a, n in enumerate(shape))).among_zeros(
            first, shape
        )
    zero, pieces, end = first.constant(first.dtype.type(0)), list[Array](), 0
    for place, band in bands:
        pieces += np.broadcast_to(zero, _resized(shape, axis, place.start - end)), band
        end = place.stop
    return np.concatenate([*pieces, np.broadcast_to(zero, _resized(shape, axis, shape[axis] - end))], axis)


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]
