"""One array made of several: concatenation, and the interleaved phases of a transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.layout import Order, Shape
from ..ir.node import Array, Host, Node, Primitive, Spec, apply
from .elementwise import Copy
from .views import Slice

Elements = tuple[range, ...]


class Assemble(Primitive):
    """Each input fills its own cells of the result, and together they fill them all."""

    shape: Shape
    parts: tuple[Elements, ...]
    order: Order

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(self.shape, inputs[0].dtype, self.order)

    def reference(self, *arrays: Host) -> Host:
        y = np.empty(self.shape, arrays[0].dtype)
        for elements, part in zip(self.parts, arrays):
            Slice(elements).reference(y)[...] = part
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.apply(Slice(self.parts[position]))


class Place(Copy):
    """A copy whose memory is a part of an assembly's, which therefore needs no step of its own."""

    offset: int
    assembly: Node  # Keeps apart the equal parts of different assemblies.
    foldable = False


def is_assembly(node: Node) -> bool:
    return isinstance(node.primitive, Assemble) and not node.is_constant


def assemble_in_place(
    shape: Shape, elements: Sequence[Elements], parts: Sequence[Node], order: Order | None = None
) -> Node:
    """An assembly as a plan runs it, by default in the order of its largest part."""
    assembly = Assemble(
        shape, tuple(elements), order or max(parts, key=lambda part: (part.size, part.depth)).order
    )
    whole, places = apply(assembly, *parts), []
    for region, part in zip(elements, parts):
        view = Slice(region)
        places.append(apply(Place(view.infer(whole).strides, view.offset(whole), whole), part))
    return apply(assembly, *places)
