"""Sums of products: convolution with its two gradients, and the matrix product.

Both inputs are float32, or both float64. The three convolutions are the three ways to leave one factor out of

    sum over n, o, c, p, t of
        dy[n, o, p] * w[o, c, t] * x[n, group(o) + c, p * stride + t * dilation - before]

so they share one geometry, and the gradients of each are the other two.
"""

from __future__ import annotations

import math
from dataclasses import field
from typing import TypeVar

import numpy as np

from ..ir.dots import BFLOAT16, Dot
from ..ir.layout import broadcast_shapes
from ..ir.node import Array, Host, Node, Primitive, Spec
from .geometry import Windows, describe, inside, padded, taps

C = TypeVar("C", bound="Convolution")


class Contraction(Primitive):
    """With a `precision` of "bfloat16", a device that gains by it may round float32 factors to that type.

    In a plan it may have a `dot`. Its inputs are then words (`ir/dots.py`), whose members are summed over.
    """

    precision: str = field(default="float32", kw_only=True)
    dot: Dot | None = field(default=None, kw_only=True)

    def _named(self, name: str) -> str:
        return f"{'bfloat16' if self.dot == BFLOAT16 else 'int8'} {name}" if self.dot else name

    @property
    def _operations(self) -> int:
        """For each pair of inputs that it multiplies."""
        return 2 * (self.dot.group if self.dot else 1)


def terms_of(node: Node) -> int:
    """In each sum of a forward convolution or a product."""
    x, w = node.inputs
    return x.shape[-1] if isinstance(node.primitive, Matmul) else math.prod(w.shape[1:])


class Convolution(Contraction):
    """`algorithm` is "auto", "fastest", or the name of one. Where that one cannot run, "auto" does."""

    windows: Windows
    groups: int
    algorithm: str = "auto"

    def sibling(self, kind: type[C]) -> C:
        return kind(self.windows, self.groups, self.algorithm, precision=self.precision, dot=self.dot)

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    def _label(self, name: str) -> str:
        groups = f" groups {self.groups}" if self.groups > 1 else ""
        return self._named(f"{name} {describe(self.windows)}{groups}")

    def _by_group(self, array: Host) -> Host:
        """From (batch, channels, *spatial) to (batch, group, channel, pixel)."""
        batch, channels, *spatial = array.shape
        return array.reshape(batch, self.groups, channels // self.groups, math.prod(spatial))

    def _by_tap(self, w: Host) -> Host:
        """From (outputs, channels, *window) to (*window, group, output, channel)."""
        grouped = w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])
        return np.moveaxis(grouped, (0, 1, 2), (-3, -2, -1))


class Conv(Convolution):
    """y from (x, w)."""

    def infer(self, *inputs: Node) -> Spec:
        x, w = inputs
        shape = x.shape[0], w.shape[0], *(window.outputs for window in self.windows)
        return Spec.dense(shape, x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        x, w = arrays
        y = np.zeros((len(x), len(w), *(window.outputs for window in self.windows)))
        sums, weights = self._by_group(y), self._by_tap(w.astype(np.float64))
        for tap, seen in taps(padded(x, self.windows), self.windows):
            sums += weights[tap] @ self._by_group(seen)
        return y.astype(x.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        x, w = inputs
        kind, other = (ConvGradWeight, x) if position else (ConvGradInput, w)
        return dy.apply(self.sibling(kind), other)

    def flops(self, node: Node) -> int:
        return self._operations * node.size * node.inputs[1].shape[1] * self.taps

    def label(self) -> str:
        return self._label("conv")


class ConvGradInput(Convolution):
    """dx from (dy, w), which is also the transposed convolution."""

    def infer(self, *inputs: Node) -> Spec:
        dy, w = inputs
        shape = (dy.shape[0], w.shape[1] * self.groups, *(window.length for window in self.windows))
        return Spec.dense(shape, dy.dtype, dy.order)

    def reference(self, *arrays: Host) -> Host:
        dy, w = arrays
        dx = np.zeros((len(dy), w.shape[1] * self.groups, *(a.padded for a in self.windows)))
        weights = self._by_tap(w.astype(np.float64)).swapaxes(-1, -2)
        for tap, seen in taps(dx, self.windows):
            seen += (weights[tap] @ self._by_group(dy)).reshape(seen.shape)
        return inside(dx, self.windows).astype(dy.dtype)

    def gradient(self, position: int, ddx: Array, dx: Array, *inputs: Array) -> Array:
        dy, w = inputs
        return dy.apply(self.sibling(ConvGradWeight), ddx) if position else ddx.apply(self.sibling(Conv), w)

    def flops(self, node: Node) -> int:
        dy, w = node.inputs
        return self._operations * dy.size * w.shape[1] * self.taps

    def label(self) -> str:
        return self._label("conv transpose")


class ConvGradWeight(Convolution):
    """dw from (dy, x)."""

    def infer(self, *inputs: Node) -> Spec:
        dy, x = inputs
        return Spec.dense((dy.shape[1], x.shape[1] // self.groups, *(a.size for a in self.windows)), dy.dtype)

    def reference(self, *arrays: Host) -> Host:
        dy, x = arrays
        dw = np.zeros((dy.shape[1], x.shape[1] // self.groups, *(a.size for a in self.windows)), dy.dtype)
        sums, dy = self._by_tap(dw), dy.astype(np.float64)
        for tap, seen in taps(padded(x, self.windows), self.windows):
            sums[tap] = (self._by_group(dy) @ self._by_group(seen).swapaxes(-1, -2)).sum(0)
        return dw

    def gradient(self, position: int, ddw: Array, dw: Array, *inputs: Array) -> Array:
        dy, x = inputs
        return dy.apply(self.sibling(ConvGradInput), ddw) if position else x.apply(self.sibling(Conv), ddw)

    def flops(self, node: Node) -> int:
        return self._operations * node.inputs[0].size * node.shape[1] * self.taps

    def label(self) -> str:
        return self._label("conv weight gradient")


class Matmul(Contraction):
    """The product of two stacks of matrices, whose leading axes broadcast."""

    def infer(self, *inputs: Node) -> Spec:
        a, b = inputs
        stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return Spec.dense((*stack, a.shape[-2], b.shape[-1]), a.dtype)

    def reference(self, *arrays: Host) -> Host:
        a, b = arrays
        is_wide = a.shape[-1] > 256  # A BLAS may add the terms in one chain.
        return np.asarray(np.matmul(a, b, dtype=np.float64 if is_wide else a.dtype), a.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        a, b = inputs
        if position:
            return self._gradient_of_right(dy, a, b)
        # A deep GEMM would need dy and b transposed, which pays if they are smaller than a's matrix.
        rows, depth = a.shape[-2:]
        if _shared_axes(a, dy) and (rows + depth) * b.shape[-1] < rows * depth:
            return self._gradient_of_right(dy.mT, b.mT, a.mT).mT
        return dy.apply(self, b.mT)

    def _gradient_of_right(self, dy: Array, a: Array, b: Array) -> Array:
        # Neighbours in the stack that share b's matrix take one deep GEMM, not a batch of them and a sum.
        shared = _shared_axes(b, dy)
        a, dy = (
            x.reshape(*x.shape[: -2 - shared], math.prod(x.shape[-2 - shared : -1]), x.shape[-1])
            for x in (a, dy)
        )
        is_row_major = b.node.order[-1] == b.ndim - 1  # The gradient gets b's order, with no copy.
        db = a.mT.apply(self, dy) if is_row_major else dy.mT.apply(self, a).mT
        return db.reshape(db.shape[:-2] + b.shape[-2 - shared :])

    def flops(self, node: Node) -> int:
        return self._operations * node.size * node.inputs[0].shape[-1]

    def label(self) -> str:
        return self._named("matmul")


def _shared_axes(x: Array, product: Array) -> int:
    """How many of the last axes of the product's stack x lacks, or has a length of 1 in."""
    return next((axis for axis, n in enumerate(x.shape[-3::-1]) if n != 1), product.ndim - 2)
