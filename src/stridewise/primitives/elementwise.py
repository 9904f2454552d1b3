"""Work on each element by itself, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.dtypes import BOOL, DType, is_float
from ..ir.layout import (
    Order,
    Strides,
    broadcast_shapes,
    broadcast_strides,
    dense_strides,
    order_of,
    same_addresses,
)
from ..ir.node import Array, Host, Node, Primitive, Spec, apply
from ..ir.random import threefry

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")

# Each of these takes dozens of instructions.
COSTLY = (
    *("exp2", "log2", "log10", "cbrt", "logaddexp", "arcsin", "arccos", "arctan", "arctan2", "hypot"),
    *("sinh", "cosh", "arcsinh", "arccosh", "arctanh"),
)
# Those that are NumPy ufuncs go by NumPy's names.
UFUNCS = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "negative", "absolute", "sign"),
    *("sqrt", "exp", "expm1", "log", "log1p", "tanh", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
    *("floor", "rint", "floor_divide", "remainder", "left_shift", "right_shift", "sin", "cos"),
    *("copysign", *COSTLY),
    *COMPARISONS,
)
REFERENCES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in UFUNCS},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "normal_cdf": lambda x: (1 + REFERENCES["erf"](x * np.float64(math.sqrt(0.5)))) / 2,
    "fmod": np.fmod,  # For floats only.
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "where": np.where,
    "uniform": lambda *words: (
        (threefry(*np.broadcast_arrays(*words[:4])) >> 8) * 2.0**-24 + np.zeros(words[4].shape)
    ),
}


def _power_gradients(position: int, dy: Array, y: Array, a: Array, b: Array) -> Array:
    if position:
        return dy * np.where(a == 0, 0, y * np.log(np.where(a == 0, 1, a)))
    # The slope of a ** 0 is 0 even where a ** -1 is not finite.
    return dy * b * np.where((b == 0) & ~np.isfinite(1 / a), 1, a) ** (b - 1)


def _extreme_gradients(position: int, dy: Array, y: Array, a: Array, b: Array) -> Array:
    """A tie is shared, and a NaN passes the gradient to both."""
    return np.where(a == b, dy * 0.5, np.where(y == (a, b)[1 - position], 0, dy))


def _silu_gradient(_: int, dy: Array, y: Array, x: Array) -> Array:
    s = x.apply(Elementwise("sigmoid"))
    return dy * s * (1 + x * (1 - s))


def _logaddexp_gradients(position: int, dy: Array, y: Array, a: Array, b: Array) -> Array:
    """Equal infinities share it, as other equal values do."""
    lead: Array = np.where(np.isinf(a) & (a == b), 0, b - a if position else a - b)
    return dy * lead.apply(Elementwise("sigmoid"))


def _over_length(x: Array, length: Array) -> Array:
    """It is 0 at the origin."""
    return x / np.where(length == 0, 1, length)


def _arctan2_gradients(position: int, dy: Array, y: Array, a: Array, b: Array) -> Array:
    length = np.hypot(a, b)
    return dy * _over_length(_over_length(-a if position else b, length), length)


# Each takes (the input's position, dy, y, *inputs).
GRADIENTS: dict[str, Callable[..., Array]] = {
    "copy": lambda i, dy, y, x: dy,
    "cast": lambda i, dy, y, x: dy.astype(x.dtype),
    "add": lambda i, dy, y, a, b: dy,
    "subtract": lambda i, dy, y, a, b: -dy if i else dy,
    "multiply": lambda i, dy, y, a, b: dy * (a if i else b),
    "divide": lambda i, dy, y, a, b: -(dy / b) * y if i else dy / b,
    "power": _power_gradients,
    "maximum": _extreme_gradients,
    "minimum": _extreme_gradients,
    "negative": lambda i, dy, y, x: -dy,
    "absolute": lambda i, dy, y, x: dy * np.sign(x),
    **dict.fromkeys(("sign", "floor", "rint", "uniform"), lambda *_: None),
    "sqrt": lambda i, dy, y, x: dy / (y + y),
    "exp": lambda i, dy, y, x: dy * y,
    "expm1": lambda i, dy, y, x: dy * np.exp(x),  # y + 1 would lose the tail.
    "log": lambda i, dy, y, x: dy / x,
    "log1p": lambda i, dy, y, x: dy / (x + 1),
    "tanh": lambda i, dy, y, x: dy * (1 - y * y),
    "erf": lambda i, dy, y, x: dy * np.exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    "normal_cdf": lambda i, dy, y, x: dy * np.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)),
    "fmod": lambda i, dy, y, a, b: -dy * np.rint((a - y) / b) if i else dy,
    "sin": lambda i, dy, y, x: dy * x.apply(Elementwise("cos")),
    "cos": lambda i, dy, y, x: -dy * x.apply(Elementwise("sin")),
    "remainder": lambda i, dy, y, a, b: -dy * (a // b) if i else dy,
    "floor_divide": lambda *_: None,
    "copysign": lambda i, dy, y, a, b: None if i else dy * np.sign(a) * np.sign(y),
    "exp2": lambda i, dy, y, x: dy * y * math.log(2),
    "log2": lambda i, dy, y, x: dy / (x * math.log(2)),
    "log10": lambda i, dy, y, x: dy / (x * math.log(10)),
    "cbrt": lambda i, dy, y, x: dy / (3 * y * y),
    "logaddexp": _logaddexp_gradients,
    "arcsin": lambda i, dy, y, x: dy / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda i, dy, y, x: -dy / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda i, dy, y, x: dy / (1 + x * x),
    "arctan2": _arctan2_gradients,
    "hypot": lambda i, dy, y, a, b: dy * _over_length(b if i else a, y),
    "sinh": lambda i, dy, y, x: dy * np.cosh(x),
    "cosh": lambda i, dy, y, x: dy * np.sinh(x),
    "arcsinh": lambda i, dy, y, x: dy / np.hypot(x, 1),
    "arccosh": lambda i, dy, y, x: dy / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda i, dy, y, x: dy / ((1 - x) * (1 + x)),
    "sigmoid": lambda i, dy, y, x: dy * y * (1 - y),
    "silu": _silu_gradient,
    "where": lambda i, dy, y, condition, a, b: np.where(condition, *((dy, 0) if i == 1 else (0, dy))),
}


class Elementwise(Primitive):
    """Its inputs have one type, but for the condition of "where" and the four words of "uniform".

    "uniform" turns a counter and a key into a number in [0, 1), with its last input's type and order.
    """

    operation: str

    def infer(self, *inputs: Node) -> Spec:
        # The order follows the largest input, and of several the latest, whose step this can fuse into.
        # One that is only large through broadcasting has no order to give.
        leader = max(inputs, key=lambda node: (node.size, node.ndim, _axes_in_memory(node), node.depth))
        try:
            shape = broadcast_shapes(*[node.shape for node in inputs])
        except ValueError:
            raise ShapeError(
                f"{self.operation} cannot broadcast shapes {' and '.join(str(n.shape) for n in inputs)}: "
                "counted from the last axis, lengths must be equal or 1"
            ) from None
        order = order_of(shape, broadcast_strides(leader.shape, leader.strides, shape))
        return Spec.dense(shape, BOOL if self.operation in COMPARISONS else inputs[-1].dtype, order)

    def reference(self, *arrays: Host) -> Host:
        dtype = BOOL if self.operation in COMPARISONS else arrays[-1].dtype
        return np.asarray(REFERENCES[self.operation](*arrays), dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        return GRADIENTS[self.operation](position, dy, y, *inputs)

    def label(self) -> str:
        return self.operation


def _axes_in_memory(x: Node) -> int:
    return sum(bool(stride or length == 1) for length, stride in zip(x.shape, x.strides))


class Bound(Elementwise):
    """A "maximum" or "minimum" as in ReLU: a tie goes to the bound, so the gradient needs only the result."""

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return np.where(y == inputs[1], *((dy, 0) if position else (0, dy)))


class Clip(Elementwise):
    """A "maximum" or "minimum" as in `clip`: a tie goes to the array."""

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return np.where(y == inputs[0], *((0, dy) if position else (dy, 0)))


class Cast(Elementwise):
    operation: str = field(default="cast", init=False)
    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(inputs[0].shape, self.dtype, inputs[0].order)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        if not (is_float(x.dtype) and self.dtype.kind in "iu"):
            return x.astype(self.dtype)
        # As in kernels, a float saturates and NaN is 0. NumPy leaves both to the hardware.
        limits, wide = np.iinfo(self.dtype), x.astype(np.float64)
        is_above = wide >= float(limits.max)
        inside = np.where(is_above | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(self.dtype)
        return np.where(is_above, self.dtype.type(limits.max), inside)


class Bfloat16Bits(Elementwise):
    """A float32 as a factor of a bfloat16 dot product, in a uint16. A denormal may become zero."""

    operation: str = field(default="bfloat16_bits", init=False)

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(inputs[0].shape, np.dtype(np.uint16), inputs[0].order)

    def reference(self, *arrays: Host) -> Host:
        bits = arrays[0].view(np.uint32)
        return np.where(np.isnan(arrays[0]), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(
            np.uint16
        )


class Copy(Elementwise):
    """The same values at other strides."""

    operation: str = field(default="copy", init=False)
    strides: Strides

    def infer(self, *inputs: Node) -> Spec:
        return Spec(inputs[0].shape, inputs[0].dtype, self.strides)

    def reference(self, *arrays: Host) -> Host:
        return arrays[0]


def elementwise(operation: str, *inputs: Node) -> Node:
    return apply(Elementwise(operation), *inputs)


def operation_of(node: Node) -> str:
    """Such as "add", or "" for a node that is not elementwise."""
    return node.primitive.operation if isinstance(node.primitive, Elementwise) else ""


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else apply(Cast(dtype), x)


def in_order(x: Node, order: Order | None = None) -> Node:
    """`x` with no gaps and its axes in that order, row-major by default. It is copied only if need be."""
    strides = dense_strides(x.shape, order)
    return x if same_addresses(x.shape, x.strides, strides) else apply(Copy(strides), x)
