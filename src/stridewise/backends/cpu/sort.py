"""Sorting, through NumPy, whose quicksort is vectorised."""

from __future__ import annotations

import numpy as np

from ...ir.node import Host, Node, apply
from ...primitives.sort import Argsort, Sort
from ..shared.steps import standing_for
from .library import LibraryAlgorithm


class Sorting(LibraryAlgorithm):
    sort: Sort | Argsort

    @property
    def name(self) -> str:
        return "numpy.sort"

    def compute(self, y: Host, *inputs: Host) -> None:
        (x,), axis = inputs, self.sort.axis
        if isinstance(self.sort, Sort):
            y[...] = x
            y.sort(axis)
        elif x.itemsize == 4 and x.shape[axis] < 2**32:
            # NumPy's stable sort of such values is several times slower than its quicksort of (value, place).
            np.left_shift(_ranks(x), 32, out=y, dtype=np.int64)
            y |= np.arange(x.shape[axis]).reshape(-1, *(1,) * (x.ndim - 1 - axis))
            y.sort(axis)
            y &= 2**32 - 1
        else:
            y[...] = x.argsort(axis, kind="stable")


def _ranks(x: Host) -> Host:
    """Int32s in the order of these 32-bit values. Both zeros have one, and all NaNs the highest."""
    bits = x.view(np.int32)
    if x.dtype.kind != "f":
        return bits if x.dtype.kind == "i" else bits ^ np.int32(-(2**31))
    signs = bits >> 31
    ranks: Host = ((bits & (2**31 - 1)) ^ signs) - signs
    ranks[x != x] = 2**31 - 1
    return ranks


def lower(node: Node, sort: Sort | Argsort) -> Node:
    return apply(Sorting(*standing_for(node), sort), *node.inputs)
