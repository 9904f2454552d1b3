"""Borders around an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..ir.dtypes import compute_dtype
from ..ir.layout import Shape
from ..ir.node import Array, Host, Node, Primitive, Spec, apply, scalar
from ..ir.symbolic import may_be_nonzero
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
            inside: Array = np.broadcast_to(dy.constant(False), x.shape)
            border = inside.apply(Pad(self.widths, "constant"), np.True_)
            return np.where(border, dy, 0) if self.mode == "constant" else None
        if self.mode == "constant":
            return dy[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, self.widths))]
        adjoint = tuple(taps and taps.transposed for taps in self.taps(x.shape))
        wide = dy.astype(compute_dtype(dy.dtype))
        return wide.apply(Resample("sum", adjoint, "pad gradient")).astype(dy.dtype)

    def taps(self, shape: Shape) -> AxisTaps:
        return tuple(border_taps(n, w, self.mode) if pads([w]) else None for n, w in zip(shape, self.widths))


def pads(widths: Sequence[tuple[int, int]]) -> bool:
    """Whether they add anything, at some size."""
    return any(may_be_nonzero(side) for width in widths for side in width)


def pad(x: Node, widths: Sequence[tuple[int, int]], mode: Mode = "constant") -> Node:
    return apply(Pad(tuple(widths), mode), x, scalar(0, x.dtype)) if pads(widths) else x
