"""Borders around an array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..ir.node import Host, Node, Primitive, Spec, apply, scalar

Mode = Literal["constant", "edge", "wrap", "reflect", "symmetric"]


@dataclass(frozen=True)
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


def pad(x: Node, widths: Sequence[tuple[int, int]], mode: Mode = "constant") -> Node:
    return apply(Pad(tuple(widths), mode), x, scalar(0, x.dtype)) if any(map(any, widths)) else x
