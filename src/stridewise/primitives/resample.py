"""Resampling: each axis has a table of taps, and an output is made of all their combinations.

Resizing, pooling and folding are then one primitive, and a sum's gradient is that primitive on the
transposed tables.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from ..ir.layout import Shape
from ..ir.node import Array, Host, Node, Primitive, Spec
from ..ir.symbolic import maximum
from .gather import Scatter
from .taps import Table, Taps, unweighted

AxisTaps = tuple[Taps | None, ...]  # None leaves an axis as it is.


def _resized(shape: Shape, taps: AxisTaps) -> Shape:
    return tuple(along.outputs if along else length for along, length in zip(taps, shape))


def _segment_reduce(combine: np.ufunc, terms: Host, table: Table, empty: float) -> Host:
    """From one value for each tap, along the last axis, to one for each output."""
    has_taps = table.counts > 0
    y = np.full((*terms.shape[:-1], len(has_taps)), empty, terms.dtype)
    if has_taps.any():
        y[..., has_taps] = combine.reduceat(terms, table.starts[:-1][has_taps], axis=-1)
    return y


def _operations(node: Node, taps: AxisTaps) -> int:
    return math.prod(along.total if along else length for along, length in zip(taps, node.shape))


class Resample(Primitive):
    """The weighted sum of each output's taps, or their maximum."""

    kind: Literal["sum", "max"]
    taps: AxisTaps
    title: str = "resample"

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(_resized(x.shape, self.taps), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        (y,) = arrays
        for axis, taps in enumerate(self.taps):
            if taps:
                table = taps.table
                seen = y.swapaxes(axis, -1)[..., table.sources]
                if self.kind == "sum":
                    y = _segment_reduce(np.add, seen * table.weights, table, 0).swapaxes(axis, -1)
                else:
                    y = _segment_reduce(np.maximum, seen, table, -np.inf).swapaxes(axis, -1)
        return y.astype(arrays[0].dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        (x,) = inputs
        if self.kind == "sum":
            transposed = tuple(taps and taps.transposed for taps in self.taps)
            return dy.apply(Resample("sum", transposed, f"{self.title} gradient"))
        # One spare element takes the gradient of any window that holds nothing but padding.
        plane_size, flat = math.prod(x.shape[2:]), (*y.shape[:2], math.prod(y.shape[2:]))
        spare = any(taps and not taps.fewest for taps in self.taps)
        length = plane_size + spare
        unpool = Unpool(2, length, "a maximum's index", wraps=False, taps=self.taps, shape=x.shape)
        dx = dy.reshape(flat).apply(unpool, y.apply(Argmax(self.taps), x).reshape(flat))
        return dx[:, :, :plane_size].reshape(x.shape)

    def flops(self, node: Node) -> int:
        return (2 if self.kind == "sum" else 1) * _operations(node, self.taps)

    def label(self) -> str:
        return self.title


class Argmax(Primitive):
    """From (y, x): the first position of each maximum y in its plane of x, counted row-major.

    A window with no taps gives the number of elements in a plane.
    """

    taps: AxisTaps
    is_residual = True

    def infer(self, *inputs: Node) -> Spec:
        y, x = inputs
        index = np.int32 if math.prod(x.shape[2:]) < 2**31 else np.int64
        return Spec.dense(y.shape, np.dtype(index), y.order)

    def reference(self, *arrays: Host) -> Host:
        _, best = arrays
        plane_size = math.prod(best.shape[2:])
        places = np.broadcast_to(np.arange(plane_size).reshape(best.shape[2:]), best.shape)
        for axis, taps in enumerate(self.taps):
            if taps:
                table = taps.table
                seen, places = (array.swapaxes(axis, -1)[..., table.sources] for array in (best, places))
                best = _segment_reduce(np.maximum, seen, table, -np.inf)
                found = (seen == best[..., table.targets]) | np.isnan(seen)
                places = _segment_reduce(np.minimum, np.where(found, places, plane_size), table, plane_size)
                best, places = best.swapaxes(axis, -1), places.swapaxes(axis, -1)
        return places.astype(np.int32 if plane_size < 2**31 else np.int64)

    def flops(self, node: Node) -> int:
        return 2 * _operations(node, self.taps)

    def label(self) -> str:
        return "argmax"


class Unpool(Scatter):
    """A scatter of dy to the argmax. A back end may instead gather from the windows over each element."""

    taps: AxisTaps = ()
    shape: Shape = ()  # Of the array that was pooled.

    def most_terms(self, values: Node) -> int:
        return math.prod(maximum(taps.transposed.most, 1) for taps in self.taps if taps)

    def as_gather(self) -> tuple[Resample, Shape] | None:
        """The sum over each element's windows, and dy's shape for it. None if there is a spare element."""
        if self.length != math.prod(self.shape[2:]):
            return None
        windows = tuple(taps and unweighted(taps.transposed) for taps in self.taps)
        return Resample("sum", windows), _resized(self.shape, self.taps)

    def label(self) -> str:
        return "max pool gradient"
