"""One array made of several: concatenation, assignment, and the phases of a transposed convolution."""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence

import numpy as np

from ..ir.dtypes import BOOL
from ..ir.layout import Order, Range, Shape
from ..ir.node import Array, Host, Node, Primitive, Spec, apply, scalar
from .elementwise import Copy, elementwise
from .sizes import FromSizes
from .views import Slice, broadcast, cut, reshape

Region = tuple[Range, ...]  # The indices along each axis.


class Assemble(Primitive):
    """Each input fills its own region of the result, and together they cover it."""

    shape: Shape
    parts: tuple[Region, ...]
    order: Order

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(self.shape, inputs[0].dtype, self.order)

    def reference(self, *arrays: Host) -> Host:
        y = np.empty(self.shape, arrays[0].dtype)
        for region, part in zip(self.parts, arrays):
            Slice(region).reference(y)[...] = part
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.apply(Slice(self.parts[position]))


class Update(Primitive):
    """The first input with the second in a region, which has no gaps. Planning makes it an `Assemble`."""

    region: Region

    def infer(self, *inputs: Node) -> Spec:
        x, _ = inputs
        return Spec.dense(x.shape, x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        y = np.array(arrays[0])
        Slice(self.region).reference(y)[...] = arrays[1]
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        if position:
            return dy.with_node(part_of(dy.node, self.region))
        return dy.with_node(apply(self, dy.node, broadcast(scalar(0, dy.dtype), inputs[1].shape)))


def _hull(region: Region) -> Region:
    """The smallest region without gaps that holds it."""
    return tuple(Range(r.start, r.last + 1) if r.step > 0 else Range(r.last, r.start + 1) for r in region)


def are_apart(a: Region, b: Region) -> bool:
    """Whether one ends before the other starts, along some axis."""
    return any(_ends_before(r, s) or _ends_before(s, r) for r, s in zip(a, b))


def _ends_before(a: Range, b: Range) -> bool:
    return (a.last if a.step > 0 else a.start) < (b.start if b.step > 0 else b.last)


_chains = weakref.WeakKeyDictionary[Node, tuple[Node, Region]]()


def _chain(update: Node) -> tuple[Node, Region]:
    """The array before a chain of updates that ends in this one, and the hull of all that they write."""
    unseen, node = list[tuple[Node, Region]](), update
    while isinstance(node.primitive, Update) and node not in _chains:
        unseen.append((node, node.primitive.region))
        node = node.inputs[0]
    first, hull = _chains.get(node) or (node, unseen[-1][1])
    for node, region in reversed(unseen):
        hull = tuple(Range(min(h.start, r.start), max(h.stop, r.stop)) for h, r in zip(hull, region))
        _chains[node] = first, hull
    return first, hull


def inside(x: Node, place: Region, wanted: Region) -> Node:
    """The `wanted` region of a larger array, in which `x` lies at `place`."""
    shifted = (Range(r.start - p.start, r.stop - p.start, r.step) for r, p in zip(wanted, place))
    return cut(x, dict(enumerate(shifted)))


def part_of(x: Node, region: Region, stored: Container[Node] = ()) -> Node:
    """A slice. It is taken from what was last written there, if it can be, so `x` need not be put together.

    It does not look behind the nodes that are `stored`.
    """
    source = x
    hull = _hull(region) if isinstance(x.primitive, Update) and all(r.length for r in region) else ()
    while hull and isinstance(source.primitive, Update) and source not in stored:
        written = source.primitive.region
        if are_apart(hull, written):  # A loop that fills rows would pass all earlier ones on each turn.
            first, all_written = _chain(source)
            source = first if not stored and are_apart(hull, all_written) else source.inputs[0]
        elif all(w.start <= h.start and h.stop <= w.stop for h, w in zip(hull, written)):
            return inside(source.inputs[1], written, region)
        else:
            source = x
            break
    return cut(source, dict(enumerate(region)))


def updated(x: Node, region: Region, value: Node) -> Node:
    """`x` after `x[region] = value`. A region with gaps is written whole, with the old values in those."""
    if not value.size:
        return x
    value = cut(value, {axis: Range(r.length).reversed() for axis, r in enumerate(region) if r.step < 0})
    hull, is_written = _hull(region), None
    for axis, r in enumerate(region):
        if (step := abs(r.step)) > 1:
            before, after, length = value.shape[:axis], value.shape[axis + 1 :], hull[axis].length
            copies = broadcast(
                reshape(value, (*before, r.length, 1, *after)), (*before, r.length, step, *after)
            )
            value = cut(reshape(copies, (*before, r.length * step, *after)), {axis: Range(length)})
            mask = apply(FromSizes(_multiples, (length, step), (length, *(1,) * len(after)), BOOL))
            is_written = elementwise("bitwise_and", is_written, mask) if is_written else mask
    if is_written:
        value = elementwise("where", is_written, value, part_of(x, hull))
    return value if value.shape == x.shape else apply(Update(hull), x, value)


def _multiples(length: int, step: int) -> Host:
    mask = np.zeros(length, bool)
    mask[::step] = True
    return mask


class Place(Copy):
    """A copy straight into its region of an `Assemble`, which then needs no step of its own."""

    offset: int
    assembly: Node  # Keeps apart the equal parts of different assemblies.
    foldable = False


def is_assembly(node: Node) -> bool:
    return isinstance(node.primitive, Assemble) and not node.is_constant


def assemble_in_place(
    shape: Shape, regions: Sequence[Region], parts: Sequence[Node], order: Order | None = None
) -> Node:
    """An assembly as a plan runs it, by default in the order of its largest part."""
    order = order or max(parts, key=lambda part: (part.size, part.depth)).order
    assembly = Assemble(shape, tuple(regions), order)
    whole, places = apply(assembly, *parts), []
    for region, part in zip(regions, parts):
        view = Slice(region)
        places.append(apply(Place(view.infer(whole).strides, view.offset(whole), whole), part))
    return apply(assembly, *places)
