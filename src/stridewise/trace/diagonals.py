"""NumPy's functions of a matrix's diagonals and triangles."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.node import Array
from ..ir.symbolic import maximum, minimum
from .indexing import axes_of
from .table import implements, positions


def _triangle(m: Array, k: Any, keeps: np.ufunc) -> Array:
    """As in NumPy, a vector stands for each row of a square. `k` may be traced."""
    if not m.ndim:
        raise ShapeError("a triangle is taken of an array with at least one axis")
    rows, columns = (m.shape * 2)[-2:]
    # Differences of 32 bits keep a float32's vectors at full width.
    dtype = np.int32 if rows + columns < 2**31 else np.int64
    is_kept = keeps(positions(m, columns, 0, dtype) - positions(m, rows, 1, dtype), k)
    return np.where(is_kept, m, m.dtype.type(0))


implements(np.tril)(lambda m, k=0: _triangle(m, k, np.less_equal))
implements(np.triu)(lambda m, k=0: _triangle(m, k, np.greater_equal))


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A copy."""
    x: Array = np.moveaxis(a, axes_of((axis1, axis2), a.ndim), (-2, -1))
    (rows, columns), top, left = x.shape[-2:], max(-offset, 0), max(offset, 0)
    places = positions(a, maximum(minimum(rows - top, columns - left), 0))
    return x.reshape(*x.shape[:-2], rows * columns)[..., places * (columns + 1) + (top * columns + left)]


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"diag takes a vector or a matrix, not shape {v.shape}")
    side = v.shape[0] + abs(k)
    by_column = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(positions(v, side) - positions(v, side, 1) == k, by_column, v.dtype.type(0))


implements(np.diagflat)(lambda v, k=0: diag(v.ravel(), k))


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and any(n != a.shape[0] for n in a.shape)):
        raise ShapeError(f"fill_diagonal takes a matrix, or more axes of equal lengths, not shape {a.shape}")
    values, places = a.trace.array(val).ravel(), positions(a, minimum(*a.shape))
    if values.size:
        a[(places,) * a.ndim] = values if values.size == 1 else values[places % values.size]
