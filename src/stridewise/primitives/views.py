"""Other ways to look at the same memory. They cost nothing at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..ir.dtypes import DType, name_of
from ..ir.layout import Order, Range, Shape, Strides, broadcast_strides, reshape_strides, same_addresses
from ..ir.node import Array, Host, Node, Primitive, Spec, apply
from ..ir.symbolic import is_static
from .elementwise import Bfloat16Bits, Cast, Copy, in_order
from .pad import pad


class View(Primitive):
    def offset(self, x: Node) -> int:
        """From the input's first element to the view's, in elements."""
        return 0


class Reshape(View):
    shape: Shape

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        strides = reshape_strides(x.shape, x.strides, self.shape)
        assert strides is not None, "reshape() copies where strides cannot express it"
        return Spec(self.shape, x.dtype, strides)

    def reference(self, *arrays: Host) -> Host:
        return arrays[0].reshape(self.shape)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.reshape(inputs[0].shape)


class Transpose(View):
    axes: tuple[int, ...]

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec(tuple(x.shape[a] for a in self.axes), x.dtype, tuple(x.strides[a] for a in self.axes))

    def reference(self, *arrays: Host) -> Host:
        return arrays[0].transpose(self.axes)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.transpose(np.argsort(self.axes).tolist())


class Slice(View):
    """The indices that are kept of each axis."""

    ranges: tuple[Range, ...]

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        strides = tuple(s * r.step for s, r in zip(x.strides, self.ranges))
        return Spec(tuple(r.length for r in self.ranges), x.dtype, strides)

    def offset(self, x: Node) -> int:
        return sum(stride * r.start for stride, r in zip(x.strides, self.ranges) if r.length)

    def reference(self, *arrays: Host) -> Host:
        slices = (
            slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r.length else slice(0)
            for r in self.ranges
        )
        return arrays[0][(*slices, ...)]

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        return self.among_zeros(dy, inputs[0].shape) if dy.size else None

    def among_zeros(self, dy: Array, shape: Shape) -> Array:
        """An array of that shape, of which `dy` is this slice."""
        dx = np.flip(dy, tuple(axis for axis, r in enumerate(self.ranges) if r.step < 0))
        rising = [r if r.step > 0 else r.reversed() for r in self.ranges]
        for axis, r in enumerate(rising):
            if r.step > 1:  # Dilates dy: the zeros are padding on an axis of their own.
                gaps = [(0, r.step - 1 if a == axis + 1 else 0) for a in range(dx.ndim + 1)]
                dilated = _with_zeros(np.expand_dims(dx, axis + 1), gaps)
                dilated = dilated.reshape(*dx.shape[:axis], -1, *dx.shape[axis + 1 :])
                dx = dilated[(slice(None),) * axis + (slice(r.last - r.start + 1),)]
        return _with_zeros(dx, [(r.start, n - 1 - r.last) for r, n in zip(rising, shape)])


def _with_zeros(x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    return x.with_node(pad(x.node, widths))


class Broadcast(View):
    shape: Shape

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec(self.shape, x.dtype, broadcast_strides(x.shape, x.strides, self.shape))

    def reference(self, *arrays: Host) -> Host:
        return np.broadcast_to(arrays[0], self.shape)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy


class Overlapping(View):
    """One that may show an element several times, as windows do."""

    def layout(self, shape: Shape, strides: Strides) -> tuple[Shape, Strides]:
        """From the input's to its own. The strides may count elements or bytes."""
        raise NotImplementedError

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        shape, strides = self.layout(x.shape, x.strides)
        return Spec(shape, x.dtype, strides)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        return np.lib.stride_tricks.as_strided(x, *self.layout(x.shape, x.strides), writeable=False)


class Words(View):
    """The last axis as one word (`ir/dots.py`). `reapply` sees to it that the array has no gaps."""

    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(x.shape[:-1], self.dtype, _outer_order(x))

    def reference(self, *arrays: Host) -> Host:
        return np.ascontiguousarray(arrays[0]).view(self.dtype)[..., 0]


def _outer_order(x: Node) -> Order:
    return tuple(axis for axis in x.order if axis != x.ndim - 1)


class Marker(View):
    """The same array, as far as values go. Planning drops it."""

    def infer(self, *inputs: Node) -> Spec:
        return inputs[0].spec

    def reference(self, *arrays: Host) -> Host:
        return arrays[0]


class Detach(Marker):
    """For a value that the result does not depend on, such as the shift that keeps softmax in range."""

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> None:
        return None


class GradientSource(Marker):
    """What a gradient is taken with respect to. Its number keeps it apart from other uses of the array."""

    number: int
    foldable = False

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """A view if the strides allow it, and a view of a row-major copy otherwise."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if isinstance(x.primitive, Reshape):
        return reshape(x.inputs[0], shape)
    return apply(Reshape(shape), in_order(x) if reshape_strides(x.shape, x.strides, shape) is None else x)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return x if tuple(axes) == tuple(range(x.ndim)) else apply(Transpose(tuple(axes)), x)


def cut(x: Node, ranges: Mapping[int, Range]) -> Node:
    """Keeps those indices of some axes."""
    whole = tuple(map(Range, x.shape))
    kept = tuple(ranges.get(axis, ranges.get(axis - x.ndim, whole[axis])) for axis in range(x.ndim))
    # A table of positions is cut to a call's length. Asking whether that is all of it would cost a plan.
    is_whole = (is_static(kept) or not x.is_constant) and kept == whole
    return x if is_whole else apply(Slice(kept), x)


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else apply(Broadcast(shape), x)


def base_of(node: Node) -> Node:
    """The node whose memory this one looks at."""
    while isinstance(node.primitive, View):
        (node,) = node.inputs
    return node


def before_widening(x: Node, dtype: str) -> Node | None:
    """The array of that 16-bit type, if there is one, that x is a float32 copy of."""
    if isinstance(x.primitive, View):
        return (narrow := before_widening(x.inputs[0], dtype)) and reapply(x.primitive, [narrow])
    return x.inputs[0] if isinstance(x.primitive, Cast) and name_of(x.inputs[0].dtype) == dtype else None


def as_bfloat16(x: Node) -> Node:
    """A float32 factor of a product, rounded. The result's type may be uint16."""
    return before_widening(x, "bfloat16") or apply(Bfloat16Bits(), x)


def base_and_offset(node: Node) -> tuple[Node, int]:
    """`base_of`, and the elements from its first to this node's first."""
    offset = 0
    while isinstance(node.primitive, View):
        (x,) = node.inputs
        offset, node = offset * (node.dtype.itemsize // x.dtype.itemsize) + node.primitive.offset(x), x
    return node, offset


def reapply(primitive: Primitive, inputs: Sequence[Node]) -> Node:
    """`apply`, for inputs whose strides a pass may have changed, which can call for a copy or spare one."""
    if isinstance(primitive, Marker):
        return inputs[0]
    if isinstance(primitive, Reshape):
        return reshape(inputs[0], primitive.shape)
    if isinstance(primitive, Words):
        (x,) = inputs
        return apply(primitive, in_order(x, (*_outer_order(x), x.ndim - 1)))
    if isinstance(primitive, Copy) and same_addresses(inputs[0].shape, inputs[0].strides, primitive.strides):
        return inputs[0]
    return apply(primitive, *inputs)
