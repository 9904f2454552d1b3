"""Reading and combining at indices along one axis.

The indices are integers with as many axes as the array, and broadcast along the others. One that is out
of range raises IndexError, at the latest when the call ends.
"""

from __future__ import annotations

import math

import numpy as np

from ..ir.dtypes import compute_dtype
from ..ir.node import Array, Host, Node, Primitive, Spec
from .reduction import COMBINERS, Kind, identity, share_of


class Indexed(Primitive):
    axis: int
    length: int  # Of the axis that is indexed.
    what: str  # The indices' name, for the error.
    wraps: bool = True  # Whether negative indices count from the end.

    def error(self, index: int) -> Exception:
        allowed = f"{-self.length if self.wraps else 0} to {self.length - 1}"
        return IndexError(f"{self.what} holds {index}, which is out of range: use {allowed}")

    def _places(self, indices: Host, shape: tuple[int, ...]) -> tuple[Host, ...]:
        wrong = indices[(indices >= self.length) | (indices < (-self.length if self.wraps else 0))]
        if wrong.size:
            raise self.error(int(wrong[0]))
        places = list(np.indices(shape, sparse=True))
        places[self.axis] = indices
        return tuple(places)

    def _resized(self, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        return *shape[: self.axis], length, *shape[self.axis + 1 :]


class Gather(Indexed):
    """`numpy.take_along_axis`."""

    def infer(self, *inputs: Node) -> Spec:
        x, indices = inputs
        return Spec.dense(self._resized(x.shape, indices.shape[self.axis]), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        x, indices = arrays
        taken: Host = x[self._places(indices, x.shape)]
        return taken

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.apply(Scatter(self.axis, self.length, self.what, self.wraps), inputs[1])


class Refusal(Gather):
    """A gather whose index is out of range just where an operation's input is wrong. `what` says how."""

    def error(self, index: int) -> Exception:
        return ValueError(self.what)


class Scatter(Indexed):
    """Gather's adjoint: adds each value into zeros at its index, in order. `kind` may be max, min or prod."""

    kind: Kind = "sum"

    def infer(self, *inputs: Node) -> Spec:
        values, _ = inputs
        return Spec.dense(self._resized(values.shape, self.length), values.dtype, values.order)

    def most_terms(self, values: Node) -> int:
        """The most values that can land on one element of the result."""
        return values.shape[self.axis]

    def reference(self, *arrays: Host) -> Host:
        values, indices = arrays
        dtype = compute_dtype(values.dtype)
        dtype = np.dtype(np.float64) if dtype == np.float32 else dtype
        y = np.full(self._resized(values.shape, self.length), identity(self.kind, dtype.name), dtype)
        COMBINERS[self.kind].at(y, self._places(indices, y.shape), values.astype(dtype))
        return y.astype(values.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        values, indices = inputs
        place = self.axis, self.length, self.what, self.wraps

        def taken(array: Array) -> Array:
            return array.apply(Gather(*place), indices)

        def reduced(kind: Kind, terms: Array) -> Array:
            return taken(terms.apply(Scatter(*place, kind), indices))

        return taken(dy) if self.kind == "sum" else share_of(self.kind, taken(dy), taken(y), values, reduced)

    def flops(self, node: Node) -> int:
        return node.inputs[0].size


class Sample(Primitive):
    """y[n, c, p] = sum over t of weights[n, 0, t, p] * x[n, c, pixels[n, 0, t, p]].

    The inputs are (x, pixels, weights). A pixel outside x adds nothing.
    """

    def infer(self, *inputs: Node) -> Spec:
        x, pixels, _ = inputs
        return Spec.dense((*x.shape[:2], pixels.shape[-1]), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        x, pixels, weights = arrays
        inside = (pixels >= 0) & (pixels < x.shape[-1])
        seen = np.take_along_axis(x[:, :, None], np.where(inside, pixels, 0), -1)
        y: Host = np.where(inside, seen * weights, 0).sum(2)
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        x, pixels, weights = inputs
        (batch, channels, length), terms = x.shape, math.prod(pixels.shape[2:])
        inside = (pixels >= 0) & (pixels < length)
        indices, place = np.where(inside, pixels, 0).reshape(batch, 1, terms), (2, length, "a sampled pixel")
        if position == 0:
            shares: Array = np.where(inside, dy[:, :, None] * weights, 0)
            return shares.reshape(batch, channels, terms).apply(Scatter(*place), indices)
        seen = x.apply(Gather(*place), indices).reshape(batch, channels, *pixels.shape[2:])
        return np.where(inside, (seen * dy[:, :, None]).sum(1, keepdims=True), 0)

    def flops(self, node: Node) -> int:
        return 2 * node.size * node.inputs[1].shape[2]

    def label(self) -> str:
        return "sample"
