"""Borders around an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..ir.dtypes import compute_dtype
from ..ir.layout import Shape
from ..ir.node import Array, Host, Node, Primitive, Spec, apply, scalar
from .resample import AxisTaps, Resample
from .taps import border_taps

Mode = Literal["constant", "edge", "wrap", "reflect", "symmetric"]


class Pad(Primitive):
    """`numpy.pad`. The second input is the scalar that the constant mode fills with."""

    widths: tuple[tuple[int, int], ...]
    mode: Mode

    def infer(self, *inputs: Node) -> Spec:
        x, _ = inputs
        return Spec.dense(tuple(n + sum(width) for n, width in zip(x.shape, self.widths)), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        x, fill = arrays
        if self.mode != "constant":
            return np.pad(x, self.widths, self.mode)
        y = np.full([n + sum(width) for n, width in zip(x.shape, self.widths)], fill)
        y[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, self.widths))] = x
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        x, _ = inputs
        if position:
            border = np.pad(np.zeros(x.shape, bool), self.widths, constant_values=True)
            return np.where(dy.constant(border), dy, 0) if self.mode == "constant" else None
        if self.mode == "constant":
            return dy[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, self.widths))]
        adjoint = tuple(taps and taps.transposed for taps in self.taps(x.shape))
        wide = dy.astype(compute_dtype(dy.dtype))
        return wide.apply(Resample("sum", adjoint, "pad gradient")).astype(dy.dtype)

    def taps(self, shape: Shape) -> AxisTaps:
        return tuple(border_taps(n, w, self.mode) if any(w) else None for n, w in zip(shape, self.widths))


def pad(x: Node, widths: Sequence[tuple[int, int]], mode: Mode = "constant") -> Node:
    return apply(Pad(tuple(widths), mode), x, scalar(0, x.dtype)) if any(map(any, widths)) else x
