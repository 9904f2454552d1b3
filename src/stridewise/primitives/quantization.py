"""Quantised arrays, in which the integer q stands for the real number (q - zero point) * scale."""

from __future__ import annotations

from dataclasses import field

import numpy as np

from ..errors import ShapeError
from ..ir.dtypes import INT32, DType
from ..ir.layout import broadcast_shapes
from ..ir.node import Host, Node, Primitive, Spec
from .contraction import Conv, Matmul
from .elementwise import Elementwise

LARGEST_FACTOR = 255  # The largest difference of an 8-bit integer and its zero point.


class Quantize(Elementwise):
    """The integer that is nearest to so many steps from the zero point, saturated. NaN gives the lowest.

    Both inputs are float32, and the result has 8 or 16 bits.
    """

    operation: str = field(default="quantize", init=False)
    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        return super().infer(*inputs)._replace(dtype=self.dtype)

    def reference(self, *arrays: Host) -> Host:
        (steps, zero), limits = arrays, np.iinfo(self.dtype)
        return np.asarray(np.minimum(np.fmax(np.rint(steps) + zero, limits.min), limits.max), self.dtype)


class Dequantize(Elementwise):
    """The steps from the zero point to an integer of 8 or 16 bits. The zero point is a float32."""

    operation: str = field(default="dequantize", init=False)

    def reference(self, *arrays: Host) -> Host:
        q, zero = arrays
        return np.asarray(q.astype(zero.dtype) - zero)


class IntegerProduct(Primitive):
    """`product(x - x_zero, w - w_zero) + bias`, from those five in the order x, w, x_zero, w_zero, bias.

    x and w have 8 bits, and the others are int32, as is the result, whose sums are exact or wrap. A zero
    point is the same for all the terms of a sum, and a convolution's x has only one.
    """

    product: Conv | Matmul

    def infer(self, *inputs: Node) -> Spec:
        sums, bias = self.product.infer(*inputs[:2]), inputs[4]
        if broadcast_shapes(sums.shape, bias.shape) != sums.shape:
            raise ShapeError(f"a bias of shape {bias.shape} does not fit sums of shape {sums.shape}")
        return sums._replace(dtype=INT32)

    def reference(self, *arrays: Host) -> Host:
        x, w, x_zero, w_zero, bias = arrays
        sums = self.product.reference(x.astype(np.float64) - x_zero, w.astype(np.float64) - w_zero)
        return np.asarray(sums.astype(np.int64) + bias).astype(INT32)

    def label(self) -> str:
        return f"int8 {self.product.label()}"
