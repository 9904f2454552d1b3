"""Which traced arrays NumPy would keep in the same memory, as it does `x` and `x[0]`.

Nodes never change. So `x[0] += 1` gives the memory a new node, and each array that shows it takes its view of
that node anew.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from ..ir.dtypes import BOOL
from ..ir.layout import dense_strides, reshape_strides, same_addresses
from ..ir.node import Array, Node, Spec, apply, scalar
from ..primitives import views
from ..primitives.assemble import are_apart, part_of, updated
from ..primitives.elementwise import cast, elementwise
from ..primitives.gather import Gather, Scatter
from ..primitives.views import Broadcast, Reshape, Slice, Transpose, View


class Pick(NamedTuple):
    """A step to one place along an axis, by a traced integer. NumPy's result is a view, and ours a lookup."""

    lookup: Gather
    indices: Node  # Each of their axes has length 1.

    def infer(self, x: Node) -> Spec:
        shape = tuple(1 if axis == self.lookup.axis else n for axis, n in enumerate(x.shape))
        return Spec(shape, x.dtype, x.strides)

    def updated(self, x: Node, value: Node) -> Node:
        one = views.broadcast(scalar(1, self.indices.dtype), self.indices.shape)
        hits = apply(Scatter(self.lookup.axis, self.lookup.length, self.lookup.what), one, self.indices)
        return elementwise("where", cast(hits, BOOL), value, x)


Step = View | Pick


class _Memory:
    def __init__(self, owner: Array) -> None:
        self.node: Node = owner.node
        self.arrays = [weakref.ref(owner)]


class Alias(NamedTuple):
    """An array's place in its memory."""

    memory: _Memory
    path: tuple[Step, ...]  # From the whole memory to the array.
    layout: Any  # The shape and strides that NumPy would give it, which decide whether a reshape copies.

    @staticmethod
    def owning(x: Array, order: str) -> Alias:
        """The node of a copy, or of `zeros_like`, may be a view, where NumPy has made a dense array."""
        if order in ("C", "F") or isinstance(x.node.primitive, View):
            axes = tuple(reversed(range(x.ndim))) if order == "F" else None
            return Alias(_Memory(x), (), Spec.dense(x.node.shape, x.dtype, axes))
        return Alias(_Memory(x), (), x.node)

    @property
    def is_contiguous(self) -> bool:
        return same_addresses(self.layout.shape, self.layout.strides, dense_strides(self.layout.shape))

    def shared_with(self, view: Array, steps: Sequence[Step], source: Node) -> Alias | None:
        """That of a view which these steps make of this array's node, or None if NumPy would have to copy."""
        is_plain = self.layout is source and views.base_of(view.node) is views.base_of(source)
        layout = view.node if is_plain else self.layout  # Usually the nodes lie as NumPy's arrays do.
        for step in () if is_plain else steps:
            if (
                isinstance(step, Reshape)
                and reshape_strides(layout.shape, layout.strides, step.shape) is None
            ):
                return None
            layout = step.infer(layout)
        self.memory.arrays.append(weakref.ref(view))
        return Alias(self.memory, (*self.path, *steps), layout)

    def is_apart_from(self, other: Alias) -> bool:
        """Whether their paths part at slices that cannot overlap."""
        a, b = next((steps for steps in zip(self.path, other.path) if steps[0] != steps[1]), (None, None))
        return isinstance(a, Slice) and isinstance(b, Slice) and are_apart(a.ranges, b.ranges)

    def write(self, value: Node, stored: Container[Node]) -> Iterator[Array]:
        """Changes the memory, and gives the arrays that still show it."""
        if any(isinstance(step, Broadcast) for step in self.path):
            raise ValueError("a broadcast array is read-only: change a copy() of it")
        self.memory.node = _written(self.memory.node, self.path, value, stored)
        arrays = [x for reference in self.memory.arrays if (x := reference()) is not None]
        self.memory.arrays = list(map(weakref.ref, arrays))
        return iter(arrays)

    def read(self, stored: Container[Node]) -> Node:
        return followed(self.memory.node, self.path, stored)


def followed(x: Node, steps: Sequence[Step], stored: Container[Node]) -> Node:
    for step in steps:
        match step:
            case Slice():
                x = part_of(x, step.ranges, stored)
            case Transpose():
                x = views.transpose(x, step.axes)
            case Reshape():
                x = views.reshape(x, step.shape)
            case Broadcast():
                x = views.broadcast(x, step.shape)
            case Pick():
                x = apply(step.lookup, x, step.indices)
    return x


def _written(x: Node, path: Sequence[Step], value: Node, stored: Container[Node]) -> Node:
    """`x`, once the view that `path` leads to holds that value."""
    sources = [x]
    for step in path[:-1]:
        sources.append(followed(sources[-1], [step], stored))
    for step, source in zip(reversed(path), reversed(sources)):
        match step:
            case Slice():
                value = updated(source, step.ranges, value)
            case Transpose():
                value = views.transpose(value, [step.axes.index(axis) for axis in range(value.ndim)])
            case Reshape():
                value = views.reshape(value, source.shape)
            case Pick():
                value = step.updated(source, value)
    return value
