"""NumPy's functions that sort, and those that search what is sorted."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..errors import ShapeError, TracingError
from ..ir.dtypes import FLOAT64, compute_dtype, is_float
from ..ir.node import Array
from ..primitives.sort import Argsort, Sort
from .indexing import axes_of, one_axis
from .reductions import float_dtype
from .table import filled, implements, is_traced


def _in_order(a: Array, axis: int | None, primitive: type[Sort | Argsort]) -> Array:
    x, axis = (a.ravel(), 0) if axis is None else (a, one_axis(axis, a.ndim))
    return x.astype(compute_dtype(x.dtype)).apply(primitive(axis))


@implements(np.sort)
def sort(a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return _in_order(a, axis, Sort).astype(a.dtype)


@implements(np.argsort)
def argsort(a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    """It is always stable."""
    return _in_order(a if a.ndim else a.ravel(), axis, Argsort)


def _enter_partition(function: Any, whole: Any) -> None:
    @implements(function)
    def partition(a: Array, kth: Any, axis: int | None = -1) -> Array:
        """A sorted axis is partitioned at every place."""
        length = a.size if axis is None else a.shape[one_axis(axis, a.ndim)]
        if a.size and not all(-length <= k < length for k in np.ravel(kth).tolist()):
            raise ValueError(f"kth={kth} is out of range for an axis of length {length}")
        return whole(a, axis)


_enter_partition(np.partition, sort)
_enter_partition(np.argpartition, argsort)

# Quantiles


def _sorted_lines(a: Array, axis: Any, keepdims: bool) -> Array:
    """Those axes as one first axis, in order, followed by the result's shape."""
    axes = axes_of(axis, a.ndim)
    kept = [1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes]
    x: Array = np.moveaxis(a.astype(float_dtype(a)), axes, range(-len(axes), 0))
    return np.moveaxis(sort(x.reshape(*kept, math.prod(a.shape[i] for i in axes))), -1, 0)


@implements(np.median)
def median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    x = _sorted_lines(a, axis, keepdims)
    if not (length := x.shape[0]):
        return filled(x, np.nan, x.shape[1:])
    middle = x[length // 2] if length % 2 else x[length // 2 - 1 : length // 2 + 1].mean(0)
    return np.where(np.isnan(x[-1]), np.nan, middle)


@implements(np.quantile)
def quantile(a: Array, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    """A traced `q` outside 0 to 1 gives NaN."""
    if method != "linear":
        raise TracingError(
            f"quantiles have only the linear method on traced arrays, not {method!r}: use np.sort"
        )
    if not is_traced(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError("quantiles lie from 0 to 1, and percentiles from 0 to 100")
    x, shares = _sorted_lines(a, axis, keepdims), a.trace.array(q)
    if not (length := x.shape[0]):
        raise ShapeError(f"an empty axis of {a.shape} has no quantiles")
    is_weak = type(q) in (int, float) or shares.weak or not is_float(shares.dtype)
    dtype = x.dtype if is_weak else np.result_type(x.dtype, shares.dtype)
    is_valid = (shares >= 0) & (shares <= 1)
    place = np.where(is_valid, shares, 0).astype(FLOAT64) * (length - 1)
    below = np.floor(place).astype(np.int64)
    low, high = x[below], x[np.minimum(below + 1, length - 1)]
    t = np.where(is_valid, place - below, np.nan).reshape(shares.shape + (1,) * (x.ndim - 1))
    # From the nearer end, so that the ends are exact.
    y = np.where(t < 0.5, low + (high - low) * t.astype(dtype), high - (high - low) * (1 - t).astype(dtype))
    return np.where(np.isnan(x[-1]), np.nan, y)


@implements(np.percentile)
@functools.wraps(quantile, ("__annotations__",))
def percentile(a: Array, q: Any, *args: Any, **options: Any) -> Array:
    is_kept = type(q) in (int, float) or is_traced(q)
    return quantile(a, (q if is_kept else np.asarray(q)) / 100, *args, **options)


# Searching


@implements(np.searchsorted, arrays=2)
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Any = None) -> Array:
    """A binary search, with a lookup for each halving."""
    if side not in ("left", "right"):
        raise ValueError(f"side={side!r} is unknown: use 'left' or 'right'")
    if a.ndim != 1:
        raise ShapeError(f"searchsorted searches a vector, not shape {a.shape}")
    a, length = a if sorter is None else a[sorter], a.shape[0]
    passed, stride = np.zeros_like(v, np.int64), 1
    while 2 * stride <= length:
        stride *= 2
    while stride and length:
        seen = a[np.minimum(passed + stride, length) - 1]
        is_before = _precedes(seen, v) if side == "left" else ~_precedes(v, seen)
        passed, stride = np.where(is_before, np.minimum(passed + stride, length), passed), stride // 2
    return passed


def _precedes(a: Array, b: Array) -> Array:
    return (a < b) | ((a == a) & (b != b))


@implements(np.digitize, arrays=2)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    """The bins must rise or fall, which is not checked."""
    is_falling = (bins[:1] > bins[-1:]).any()
    places = searchsorted(np.where(is_falling, bins[::-1], bins), x, "left" if right else "right")
    return np.where(is_falling, bins.size - places, places)


@implements(np.interp, arrays=3)
def interp(x: Array, xp: Array, fp: Array, left: Any = None, right: Any = None) -> Array:
    if xp.ndim != 1 or fp.shape != xp.shape or not xp.size:
        raise ShapeError(
            f"interp takes points and values in vectors of one length, not {xp.shape} and {fp.shape}"
        )
    x, xp, fp = (array.astype(FLOAT64) for array in (x, xp, fp))
    below = np.maximum(searchsorted(xp, x, "right") - 1, 0)
    above = np.minimum(below + 1, xp.size - 1)
    is_between = (xp[below] <= x) & (x < xp[above])
    slope = (fp[above] - fp[below]) / np.where(is_between, xp[above] - xp[below], 1)
    offset = np.where(is_between, x - xp[below], 0)
    y = np.where(is_between & (np.isfinite(slope) | (offset != 0)), slope * offset + fp[below], fp[below])
    y = y if left is None else np.where(x < xp[0], left, y)
    y = y if right is None else np.where(x > xp[-1], right, y)
    return np.where(x != x, x, y)


@implements(np.isin, arrays=2)
def isin(element: Array, test_elements: Array, assume_unique: bool = False, invert: bool = False) -> Array:
    members = sort(test_elements, None)
    is_found: Array = np.zeros_like(element, bool)
    if members.size:
        is_found = members[np.minimum(searchsorted(members, element), members.size - 1)] == element
    return ~is_found if invert else is_found
