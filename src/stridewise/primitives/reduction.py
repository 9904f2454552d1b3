"""Reductions over whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..ir.node import Array, Host, Node, Primitive, Scalar, Spec

Kind = Literal["sum", "max", "min", "prod"]

COMBINERS: dict[Kind, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def identity(kind: Kind, dtype: str) -> float:
    """The value that leaves such a reduction unchanged."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if "float" in dtype:
        return -np.inf if kind == "max" else np.inf
    lowest, highest = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if kind == "max" else highest


def share_of(kind: Kind, dy: Array, y: Array, x: Array, reduced: Callable[[Kind, Array], Array]) -> Array:
    """Each term's gradient in a prod, max or min. `reduced` reduces, and gives each term its result."""
    if kind == "prod":
        # The product of the others. Zeros, infinities and NaN cannot be divided out, so they are counted.
        plain = np.where(np.isfinite(x) & (x != 0), x, np.where(x < 0, -1, 1).astype(x.dtype))
        others = reduced("prod", plain) / plain
        for factor, holds in ((0.0, x == 0), (np.inf, np.isinf(x)), (np.nan, np.isnan(x))):
            others = others * np.where(reduced("sum", holds.astype(x.dtype)) > holds, factor, x.dtype.type(1))
        return dy * others
    chosen = (x == y) | np.isnan(x)  # Ties share.
    return np.where(chosen, dy / reduced("sum", chosen.astype(x.dtype)), 0)


def _innermost(x: Host, axes: tuple[int, ...]) -> Host:
    """A copy with those axes innermost, where NumPy sums pairwise. Elsewhere it adds one term at a time."""
    last = range(-len(axes), 0)
    return np.moveaxis(np.moveaxis(x, axes, last).copy(), last, axes)


class Reduce(Primitive):
    """The reduced axes stay, with length 1."""

    kind: Kind
    axes: tuple[int, ...]

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        wide = np.float64 if x.dtype == np.float32 else x.dtype
        terms = _innermost(x, self.axes) if x.dtype == np.float64 else x
        empty: dict[str, Any] = {} if x.size else {"initial": identity(self.kind, x.dtype.name)}
        return np.asarray(
            COMBINERS[self.kind].reduce(terms, self.axes, wide, keepdims=True, **empty), x.dtype
        )

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        (x,) = inputs
        if self.kind == "sum":
            return np.broadcast_to(dy, x.shape)
        return share_of(self.kind, dy, y, x, lambda kind, terms: terms.apply(Reduce(kind, self.axes)))

    def flops(self, node: Node) -> int:
        return node.inputs[0].size

    def label(self) -> str:
        return self.kind


def is_zero(node: Node) -> bool:
    return isinstance(node.primitive, Scalar) and not node.primitive.reference()


def centred(x: Array, centre: Array) -> Array:
    return x if is_zero(centre.node) else x - centre


class Moment(Primitive):
    """From (x, origin, centre): the mean of x - centre, or with `is_variance` x's variance.

    The origin is 0, or one of the values that are reduced. Measured from it in a wider type, values far from
    zero lose nothing to cancellation, and both moments can come from one pass. The centre is the origin, or
    else the rounded mean. Neither has a gradient.
    """

    axes: tuple[int, ...]
    is_variance: bool

    def infer(self, *inputs: Node) -> Spec:
        return Reduce("sum", self.axes).infer(inputs[0])

    def count(self, x: Array) -> int:
        return math.prod(x.shape[axis] for axis in self.axes)

    def reference(self, *arrays: Host) -> Host:
        x, _, centre = arrays
        moment = np.var if self.is_variance else np.mean
        terms = _innermost(x.astype(np.float64) - centre, self.axes)
        return np.asarray(moment(terms, self.axes, keepdims=True), x.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        x, origin, centre = inputs
        if position:
            return None
        if not self.is_variance:
            return np.broadcast_to(dy / dy.count(self.count(x)), x.shape)
        deviations = centred(x, centre) - x.apply(Moment(self.axes, is_variance=False), origin, centre)
        return deviations * (dy * 2 / dy.count(self.count(x)))

    def label(self) -> str:
        return "variance" if self.is_variance else "mean"
