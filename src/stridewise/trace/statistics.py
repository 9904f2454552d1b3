"""NumPy's norms, statistics and differences, which are composed from its reductions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ShapeError, TracingError
from ..ir.dtypes import BOOL, FLOAT64, compute_dtype, is_float
from ..ir.node import Array
from .indexing import along, axes_of, one_axis
from .reductions import finished, float_dtype, root
from .table import implements

# Norms


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is no norm of vectors: use a number")
    wide = x.astype(compute_dtype(float_dtype(x)))
    if ord == np.inf:
        y = abs(wide).max(axis, keepdims=True, initial=None if x.size else 0)
    elif ord == -np.inf:
        y = abs(wide).min(axis, keepdims=True)
    elif ord in (0, 1):
        y = (abs(wide) if ord else wide != 0).sum(axis, keepdims=True)
    else:
        y = root((wide * wide if ord == 2 else abs(wide) ** float(ord)).sum(axis, keepdims=True), float(ord))
    return finished(y, float_dtype(x), axis, keepdims)


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    axes = axes_of(axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ShapeError(f"norm takes one axis or two, not {len(axes)}: use np.linalg.vector_norm")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")) or len(axes) == 1:
        return vector_norm(
            x, axis=axes, keepdims=keepdims, ord=ord if len(axes) == 1 and ord is not None else 2
        )
    if ord not in (1, -1, np.inf, -np.inf):
        raise TracingError(
            f"a matrix's norm of order {ord!r} is not available on traced arrays: use 'fro', 1 or np.inf, "
            "or pass one axis for the norms of vectors"
        )
    summed, other = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    return finished(
        vector_norm(sums, axis=other, keepdims=True, ord=ord * np.inf), sums.dtype, axes, keepdims
    )


implements(np.linalg.matrix_norm)(lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))

# Statistics


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return a.astype(BOOL).sum(axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.average)
def average(
    a: Array, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """Weights that sum to 0 give NaN or infinity."""
    if weights is None:
        y = a.mean(axis, keepdims=keepdims)
        total = np.ones_like(a, y.dtype).sum(axis, keepdims=keepdims)
    else:
        w, axes = a.trace.array(weights, "average's `weights`"), axes_of(axis, a.ndim)
        if w.shape != a.shape:
            if axis is None or w.shape != tuple(a.shape[i] for i in axes):
                raise ShapeError(f"weights of shape {w.shape} do not fit {a.shape} along axis={axis}")
            w = np.expand_dims(w.transpose(np.argsort(axes)), [i for i in range(a.ndim) if i not in axes])
        w = w.astype(np.result_type(float_dtype(a), w.dtype))
        total = w.sum(axis, keepdims=keepdims)
        y = (a * w).sum(axis, keepdims=keepdims) / total
    return (y, total.broadcast(y.shape).copy()) if returned else y


def _covariance(m: Array, y: Array, rowvar: bool, ddof: int) -> Array:
    parts = [x for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ShapeError(f"observations lie in a vector or a matrix, not in shape {m.shape}")
    rows = [x.T if x.ndim == 2 and not rowvar else x.reshape(1, -1) if x.ndim < 2 else x for x in parts]
    x: Array = np.concatenate(rows, dtype=FLOAT64)
    x = x - x.mean(1, keepdims=True)
    return x @ x.T / x.count(max(x.shape[1] - ddof, 0))


@implements(np.cov, arrays=2)
def cov(m: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Array:
    return _covariance(m, y, rowvar, int(not bias) if ddof is None else ddof).squeeze()


@implements(np.corrcoef, arrays=2)
def corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Array:
    products = _covariance(x, y, rowvar, 1)
    deviations = np.sqrt(products.diagonal())
    return (products / deviations[:, None] / deviations).clip(-1, 1).squeeze()


# Those that pass over NaN


def _replacing_nan(function: Any, plain: Any, neutral: float) -> None:
    @implements(function)
    def rule(a: Array, *args: Any, **options: Any) -> Array:
        return plain(np.where(a != a, neutral, a) if is_float(a.dtype) else a, *args, **options)


def _masking_nan(function: Any, plain: Any) -> None:
    @implements(function)
    def rule(a: Array, *args: Any, where: Any = True, **options: Any) -> Array:
        return plain(a, *args, where=(a == a) & where, **options)


def _extreme_without_nan(function: Any, plain: Any, neutral: float) -> None:
    @implements(function)
    def rule(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        if not is_float(a.dtype):
            return plain(a, axis, keepdims=keepdims)
        extreme = plain(np.where(a != a, neutral, a), axis, keepdims=keepdims)
        return np.where((a == a).any(axis, keepdims=keepdims), extreme, np.nan)


_replacing_nan(np.nansum, np.sum, 0)
_replacing_nan(np.nanprod, np.prod, 1)
_replacing_nan(np.nancumsum, np.cumsum, 0)
_replacing_nan(np.nancumprod, np.cumprod, 1)
_masking_nan(np.nanmean, np.mean)
_masking_nan(np.nanvar, np.var)
_masking_nan(np.nanstd, np.std)
_extreme_without_nan(np.nanmax, np.max, -np.inf)
_extreme_without_nan(np.nanmin, np.min, np.inf)

# Differences and integrals


@implements(np.diff)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if n < 0:
        raise ValueError(f"diff's order must be at least 0, not {n}")
    axis = one_axis(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        parts = [a.trace.array(x) for x in (prepend, a, append) if x is not None]
        edge = *a.shape[:axis], 1, *a.shape[axis + 1 :]
        a = np.concatenate([x if x.ndim else x.broadcast(edge) for x in parts], axis)
    difference = np.not_equal if a.dtype == BOOL else np.subtract
    for _ in range(n):
        a = difference(along(a, axis, slice(1, None)), along(a, axis, slice(-1)))
    return a


@implements(np.gradient)
def gradient(f: Array, *varargs: Any, axis: Any = None) -> Any:
    """For even spacings, with differences of the first order at the edges."""
    x, axes = f.astype(float_dtype(f)), axes_of(axis, f.ndim)
    spacings = varargs * len(axes) if len(varargs) == 1 else varargs or (1.0,) * len(axes)
    if len(spacings) != len(axes) or any(map(np.ndim, spacings)):
        raise TracingError("numpy.gradient takes one number for each axis on traced arrays: use np.diff")

    def slopes(axis: int, spacing: Any) -> Array:
        if x.shape[axis] < 2:
            raise ShapeError(f"numpy.gradient needs two values along axis {axis} of {x.shape}")
        first, last = (diff(along(x, axis, end), 1, axis) / spacing for end in (slice(2), slice(-2, None)))
        inner = (along(x, axis, slice(2, None)) - along(x, axis, slice(-2))) / (2.0 * spacing)
        return np.concatenate([first, inner, last], axis, dtype=x.dtype)

    results = tuple(map(slopes, axes, spacings))
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid, arrays=2)
def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: int = -1) -> Array:
    axis = one_axis(axis, y.ndim)
    if x is not None:
        dx = diff(x.reshape(-1, *(1,) * (y.ndim - 1 - axis)) if x.ndim == 1 else x, 1, axis - y.ndim)
    return (dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2.0).sum(axis)
