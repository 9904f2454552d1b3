"""Running totals along one axis: `cumsum` and its kin."""

from __future__ import annotations

import numpy as np

from ..ir.node import Array, Host, Node, Primitive, Spec
from .gather import Scatter
from .reduction import COMBINERS, Kind
from .sizes import counting


class Scan(Primitive):
    """Each element is the reduction of those up to it. Floats are float32 or float64."""

    kind: Kind
    axis: int

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(x.shape, x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        is_rounded = self.kind == "sum" and x.dtype.kind == "f"
        wide = (np.float64 if x.dtype == np.float32 else np.longdouble) if is_rounded else x.dtype
        return np.asarray(COMBINERS[self.kind].accumulate(x, self.axis, wide), x.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        (x,), axis = inputs, self.axis

        def sums_to_the_end(terms: Array) -> Array:
            return np.flip(np.flip(terms, axis).apply(Scan("sum", axis)), axis)

        if self.kind == "sum":
            return sums_to_the_end(dy)
        if self.kind == "prod":
            # A zero cannot be divided out. The first is left out of the products, and hides the others.
            is_zero = x == 0
            is_first = is_zero & (is_zero.astype(np.int64).apply(Scan("sum", axis)) == 1)
            without: Array = np.where(is_first, 1, x)
            at_zero = np.where(is_first, sums_to_the_end(dy * without.apply(self)), 0)
            return np.where(is_zero, at_zero, sums_to_the_end(dy * y) / np.where(is_zero, 1, x))
        length = x.shape[axis]
        places = x.table(counting, (length,), (length, *(1,) * (x.ndim - 1 - axis)), np.int64)
        leaders: Array = np.where((x == y) | np.isnan(x), places, 0)  # Of equal values the latest leads.
        return dy.apply(Scatter(axis, length, "a running extreme"), leaders.apply(Scan("max", axis)))

    def flops(self, node: Node) -> int:
        return node.size

    def label(self) -> str:
        return f"cum{self.kind}"
