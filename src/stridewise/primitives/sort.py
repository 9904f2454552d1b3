"""Sorting along one axis. Values rise, with NaN last, and equal ones keep their order."""

from __future__ import annotations

import numpy as np

from ..ir.node import Array, Host, Node, Primitive, Spec
from .gather import Scatter


class Argsort(Primitive):
    axis: int

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(x.shape, np.dtype(np.int64), x.order)

    def reference(self, *arrays: Host) -> Host:
        return arrays[0].argsort(self.axis, kind="stable").astype(np.int64, copy=False)


class Sort(Primitive):
    """The values alone, which a CPU finds sooner than their places."""

    axis: int

    def infer(self, *inputs: Node) -> Spec:
        (x,) = inputs
        return Spec.dense(x.shape, x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        return np.sort(arrays[0], self.axis, kind="stable")

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        (x,) = inputs
        return dy.apply(Scatter(self.axis, x.shape[self.axis], "a sorted order"), x.apply(Argsort(self.axis)))
