"""The Fourier transforms of frames, as products with the DFT's matrix.

A long transform takes one step of Cooley and Tukey's, with `points = height * width`. The samples are a
matrix of that shape, whose columns are transformed first. Then row r of the result gives the bins r,
r + height, r + 2 height and so on, by a matrix of its own, which holds its twiddle factors too. The inverse
is the adjoint: the same products transposed, in the other order.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...ir.dtypes import DType
from ...ir.layout import Range, ceil_div
from ...ir.node import Host, Node, Primitive, Spec, apply, scalar
from ...primitives.contraction import Matmul
from ...primitives.elementwise import in_order
from ...primitives.fourier import Fourier, Irfft, multiplicities
from ...primitives.pad import Pad
from ...primitives.views import cut, reshape, transpose

Lower = Callable[[Node], Node]

# Up to here the whole matrix is at most a megabyte, and one product does without the two transposing copies.
_MOST_UNFACTORED = 512


def _height(points: int) -> int:
    """The divisor that is nearest the root, from below. It is 1 for a prime."""
    most = math.isqrt(points) if points > _MOST_UNFACTORED else 1
    return next(height for height in range(most, 0, -1) if points % height == 0)


def _roots(powers: Host, points: int) -> Host:
    """Of exp(-2 pi i / points). At a quarter turn the parts are exact, so a bin that is real stays so."""
    turns = np.arange(points)
    roots = np.exp(-2j * np.pi * turns / points)
    chosen: Host = np.where(4 * turns % points, roots, roots.round())[powers % points]
    return chosen


class _ColumnMatrix(Primitive):
    """A constant with the axes (sample of a column, row and part)."""

    height: int
    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense((self.height, 2 * self.height), self.dtype)

    def reference(self, *arrays: Host) -> Host:
        numbers = np.arange(self.height)
        return _roots(np.outer(numbers, numbers), self.height).view(np.float64).astype(self.dtype)


class _RowMatrices(Primitive):
    """A constant with the axes (row, part and column, the row's bin and part). A lone row has one part."""

    transform: Fourier
    height: int
    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        points, height = self.transform.points, self.height
        shape = height, min(height, 2) * points // height, 2 * ceil_div(points // 2 + 1, height)
        return Spec.dense(shape, self.dtype)

    def reference(self, *arrays: Host) -> Host:
        points, height = self.transform.points, self.height
        bins = np.arange(height)[:, None, None] + np.arange(self.infer().shape[2] // 2) * height
        roots = _roots(np.arange(points // height)[:, None] * bins, points) / points
        if isinstance(self.transform, Irfft):
            roots *= multiplicities(points)[:, 0].take(bins, mode="clip")
        by_part = np.concatenate([roots, roots * 1j], 1) if height > 1 else roots
        return by_part.view(np.float64).astype(self.dtype)


def lower(node: Node, transform: Fourier, lower_one: Lower) -> Node:
    (x,), height = node.inputs, _height(transform.points)
    columns, rows = apply(_ColumnMatrix(height, x.dtype)), apply(_RowMatrices(transform, height, x.dtype))
    steps = _inverse if isinstance(transform, Irfft) else _forward
    return in_order(reshape(steps(x, transform.points, columns, rows, lower_one), node.shape))


def _forward(x: Node, points: int, columns: Node, rows: Node, lower_one: Lower) -> Node:
    height, frames = rows.shape[0], x.size // points
    if height == 1:
        return lower_one(apply(Matmul(), reshape(x, (frames, points)), reshape(rows, rows.shape[1:])))
    x = lower_one(apply(Matmul(), transpose(columns, (1, 0)), reshape(x, (frames, height, points // height))))
    y = lower_one(apply(Matmul(), transpose(reshape(x, (frames, *rows.shape[:2])), (1, 0, 2)), rows))
    y = transpose(reshape(y, (height, frames, rows.shape[2] // 2, 2)), (1, 2, 0, 3))
    return cut(reshape(y, (frames, height * rows.shape[2])), {1: Range(2 * (points // 2 + 1))})


def _inverse(y: Node, points: int, columns: Node, rows: Node, lower_one: Lower) -> Node:
    height, parts, rows = rows.shape[0], 2 * (points // 2 + 1), transpose(rows, (0, 2, 1))
    y = reshape(y, (frames := y.size // parts, parts))
    if height == 1:
        return lower_one(apply(Matmul(), y, reshape(rows, rows.shape[1:])))
    if missing := height * rows.shape[1] - parts:
        y = lower_one(apply(Pad(((0, 0), (0, missing)), "constant"), y, scalar(0, y.dtype)))
    y = transpose(reshape(y, (frames, rows.shape[1] // 2, height, 2)), (2, 0, 1, 3))
    x = lower_one(apply(Matmul(), reshape(y, (height, frames, rows.shape[1])), rows))
    x = reshape(transpose(x, (1, 0, 2)), (frames, 2 * height, points // height))
    return lower_one(apply(Matmul(), columns, x))
