"""Reading and adding at indices along one axis.

The indices are integers with as many axes as the array, and broadcast along the others. One that is out
of range raises IndexError, at the latest when the call ends.
"""

from __future__ import annotations

import numpy as np

from ..ir.node import Array, Host, Node, Primitive, Spec


class Indexed(Primitive):
    axis: int
    length: int  # Of the axis that is indexed.
    what: str  # The indices' name, for the error.
    wraps: bool = True  # Whether negative indices count from the end.

    def error(self, index: int) -> IndexError:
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


class Scatter(Indexed):
    """Its adjoint: adds each value into zeros, at its index, in order."""

    def infer(self, *inputs: Node) -> Spec:
        values, _ = inputs
        return Spec.dense(self._resized(values.shape, self.length), values.dtype, values.order)

    def reference(self, *arrays: Host) -> Host:
        values, indices = arrays
        y = np.zeros(self._resized(values.shape, self.length), values.dtype)
        np.add.at(y, self._places(indices, y.shape), values)
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return dy.apply(Gather(self.axis, self.length, self.what, self.wraps), inputs[1])

    def flops(self, node: Node) -> int:
        return node.inputs[0].size
