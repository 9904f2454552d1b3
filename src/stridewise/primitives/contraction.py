"""Sums of products: convolution and the matrix product. Both inputs are float32, or both float64."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..ir.node import Host, Node, Primitive, Spec
from .geometry import Windows, describe, taps


@dataclass(frozen=True)
class Conv(Primitive):
    """y[n, o, p] = sum over c, t of x[n, group(o) + c, p * stride + t * dilation - before] * w[o, c, t]."""

    windows: Windows
    groups: int

    def infer(self, *inputs: Node) -> Spec:
        x, w = inputs
        return Spec.dense((x.shape[0], w.shape[0], *(w.outputs for w in self.windows)), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        x, w = arrays
        batch, spatial = len(x), [window.outputs for window in self.windows]
        w = w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])
        y = np.zeros((batch, *w.shape[:2], math.prod(spatial)), x.dtype)
        for tap, seen in taps(x, self.windows):
            y += np.moveaxis(w, (0, 1, 2), (-3, -2, -1))[tap] @ seen.reshape(
                batch, self.groups, w.shape[2], y.shape[-1]
            )
        return y.reshape(batch, self.groups * w.shape[1], *spatial)

    def flops(self, node: Node) -> int:
        return 2 * node.size * math.prod(node.inputs[1].shape[1:])

    def label(self) -> str:
        return f"conv {describe(self.windows)}" + (f" groups {self.groups}" if self.groups > 1 else "")


@dataclass(frozen=True)
class Matmul(Primitive):
    """The product of two stacks of matrices, whose leading axes broadcast."""

    def infer(self, *inputs: Node) -> Spec:
        a, b = inputs
        return Spec.dense(
            (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype
        )

    def reference(self, *arrays: Host) -> Host:
        a, b = arrays
        product: Host = a @ b
        return product

    def flops(self, node: Node) -> int:
        return 2 * node.size * node.inputs[0].shape[-1]
