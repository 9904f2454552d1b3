"""Work on each element by itself, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.dtypes import BOOL, DType
from ..ir.layout import (
    Order,
    Strides,
    broadcast_shapes,
    broadcast_strides,
    dense_strides,
    order_of,
    same_addresses,
)
from ..ir.node import Host, Node, Primitive, Spec, apply

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")

# Those that are NumPy ufuncs go by NumPy's names.
UFUNCS = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "negative", "absolute", "sign"),
    *("sqrt", "exp", "expm1", "log", "log1p", "tanh", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
    *COMPARISONS,
)
REFERENCES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in UFUNCS},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "where": np.where,
}


@dataclass(frozen=True)
class Elementwise(Primitive):
    """Its inputs have one type, but for the condition of "where"."""

    operation: str

    def infer(self, *inputs: Node) -> Spec:
        # Of the largest inputs the latest decides the order, since this work can join the step that makes it.
        leader = max(inputs, key=lambda node: (node.size, node.ndim, node.depth))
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

    def label(self) -> str:
        return self.operation


@dataclass(frozen=True)
class Cast(Elementwise):
    operation: str = field(default="cast", init=False)
    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(inputs[0].shape, self.dtype, inputs[0].order)

    def reference(self, *arrays: Host) -> Host:
        return arrays[0].astype(self.dtype)


@dataclass(frozen=True)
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


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else apply(Cast(dtype), x)


def in_order(x: Node, order: Order | None = None) -> Node:
    """`x` with no gaps and its axes in that order, row-major by default. It is copied only if need be."""
    strides = dense_strides(x.shape, order)
    return x if same_addresses(x.shape, x.strides, strides) else apply(Copy(strides), x)
