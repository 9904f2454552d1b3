"""Reductions over whole axes."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ..ir.node import Array, Host, Node, Primitive, Spec

Kind = Literal["sum", "max", "min"]

COMBINERS: dict[Kind, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def identity(kind: Kind, dtype: str) -> float:
    """The value that leaves such a reduction unchanged."""
    if kind == "sum":
        return 0
    if "float" in dtype:
        return -np.inf if kind == "max" else np.inf
    lowest, highest = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if kind == "max" else highest


class Reduce(Primitive):
    """The reduced axes stay, with length 1."""

    kind: Kind
    axes: tuple[int, ...]

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        wide = np.float64 if x.dtype == np.float32 else x.dtype  # NumPy sums outer axes one term at a time.
        return np.asarray(COMBINERS[self.kind].reduce(x, self.axes, wide, keepdims=True), x.dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        (x,) = inputs
        if self.kind == "sum":
            return np.broadcast_to(dy, x.shape)
        chosen = (x == y) | np.isnan(x)  # Ties share.
        return np.where(chosen, dy / chosen.astype(x.dtype).sum(self.axes, keepdims=True), 0)

    def flops(self, node: Node) -> int:
        return node.inputs[0].size

    def label(self) -> str:
        return self.kind
