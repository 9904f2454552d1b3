"""One array made of several: concatenation, and the interleaved phases of a transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.layout import Order, Range, Shape
from ..ir.node import Array, Host, Node, Primitive, Spec, apply
from .elementwise import Copy
from .views import Slice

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
