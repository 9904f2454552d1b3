"""Reductions over sliding windows."""

from __future__ import annotations

import functools
import math

import numpy as np

from ..ir.layout import Shape
from ..ir.node import Array, Host, Node, Primitive, Spec
from .contraction import ConvGradInput
from .gather import Scatter
from .geometry import Windows, describe, padded, taps
from .pad import Pad
from .reduction import COMBINERS, Kind, identity
from .views import View


class Pool(Primitive):
    """A sum or maximum over each window of each channel. Padding takes no part."""

    kind: Kind
    windows: Windows

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense((*x.shape[:2], *(window.outputs for window in self.windows)), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        x = padded(x, self.windows, identity(self.kind, x.dtype.name))
        return functools.reduce(COMBINERS[self.kind], (seen for _, seen in taps(x, self.windows)))

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        (x,) = inputs
        batch, channels, *spatial = x.shape
        if self.kind == "sum":
            ones = np.ones((channels, 1, *(window.size for window in self.windows)), x.dtype)
            return dy.apply(ConvGradInput(self.windows, max(channels, 1)), ones)
        # One cell more takes the gradient of any window that holds nothing but padding.
        cells, flat = math.prod(spatial), (batch, channels, math.prod(y.shape[2:]))
        spare = any(
            (first == end).any() for first, end in (w.taps_between(0, w.length) for w in self.windows)
        )
        scatter = Scatter(2, cells + spare, "a maximum's index")
        dx = dy.reshape(flat).apply(scatter, self.indices(x, y).reshape(flat))
        return dx[:, :, :cells].reshape(x.shape)

    def indices(self, x: Array, y: Array) -> Array:
        """Where in its plane, counted row-major, each maximum `y` first stands."""
        spatial, rank = x.shape[2:], len(self.windows)
        cells = math.prod(spatial)
        numbers = np.arange(cells, dtype=np.int32 if cells < 2**31 else np.int64).reshape(1, 1, *spatial)
        places = x.constant(padded(numbers, self.windows, cells))
        widths = ((0, 0), (0, 0), *((window.before, window.after) for window in self.windows))
        if any(map(any, widths)):
            x = x.apply(Pad(widths, "constant"), x.dtype.type(-np.inf))
        seen, places = (array.apply(Unfold(self.windows)) for array in (x, places))
        found = (seen == y.reshape(y.shape + (1,) * rank)) | np.isnan(seen)
        return np.where(found, places, cells).min(tuple(range(-rank, 0)))

    def flops(self, node: Node) -> int:
        return node.size * math.prod(window.size for window in self.windows)

    def label(self) -> str:
        return f"{self.kind} pool {describe(self.windows)}"


class Unfold(View):
    """Shows a padded array as (batch, channels, *outputs, *window). Only compared, it needs no gradient."""

    windows: Windows

    def _view(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        axes = list(zip(self.windows, strides[2:]))
        return (
            (*shape[:2], *(w.outputs for w, _ in axes), *(w.size for w, _ in axes)),
            (*strides[:2], *(w.stride * step for w, step in axes), *(w.dilation * step for w, step in axes)),
        )

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        shape, strides = self._view(x.shape, x.strides)
        return Spec(shape, x.dtype, strides)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        return np.lib.stride_tricks.as_strided(x, *self._view(x.shape, x.strides), writeable=False)
