"""Reductions over whole axes, and over sliding windows."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..ir.node import Host, Node, Primitive, Spec
from .geometry import Windows, describe, taps

Kind = Literal["sum", "max", "min"]

UFUNCS: dict[Kind, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def identity(kind: Kind, dtype: str) -> float:
    """The value that leaves such a reduction unchanged."""
    if kind == "sum":
        return 0
    if "float" in dtype:
        return -np.inf if kind == "max" else np.inf
    lowest, highest = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if kind == "max" else highest


@dataclass(frozen=True)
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
        return np.asarray(UFUNCS[self.kind].reduce(x, self.axes, wide, keepdims=True), x.dtype)

    def flops(self, node: Node) -> int:
        return node.inputs[0].size

    def label(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Pool(Primitive):
    """A reduction over each window of each channel. Padding takes no part."""

    kind: Kind
    windows: Windows

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense((*x.shape[:2], *(window.outputs for window in self.windows)), x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        (x,) = arrays
        cells = (seen for _, seen in taps(x, self.windows, identity(self.kind, x.dtype.name)))
        return functools.reduce(UFUNCS[self.kind], cells)

    def flops(self, node: Node) -> int:
        return node.size * math.prod(window.size for window in self.windows)

    def label(self) -> str:
        return f"{self.kind} pool {describe(self.windows)}"
