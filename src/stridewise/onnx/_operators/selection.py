"""Operators that choose elements by their values, on the host."""

import math

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array, compute_dtype
from stridewise.onnx._limits import reserve
from stridewise.onnx._operators.table import Flag, operator, single_axis


@operator("NonZero", on_host=True)
def nonzero(x: Array) -> Array:
    """As in ONNX Runtime, a scalar counts as a vector."""
    is_set = np.atleast_1d(x.astype(bool, copy=False))
    reserve((is_set.ndim, int(np.count_nonzero(is_set))), np.int64)
    return np.array(np.unravel_index(np.flatnonzero(is_set), is_set.shape), np.int64)


@operator("Compress", on_host=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """As in ONNX Runtime, conditions past the end of the axis are ignored."""
    x, axis = (x.ravel(), 0) if axis is None else (x, single_axis(axis, x.ndim))
    return x.compress(condition.ravel()[: x.shape[axis]], axis)


@operator("TopK", on_host=True, ignores=["sorted"])
def top_k(x: Array, k: Array, *, axis: int = -1, largest: Flag = 1) -> Array:
    """Always sorted. Of equal values the first comes first, and NaN counts as larger than any number."""
    axis, count = single_axis(axis, x.ndim), np.asarray(k).item()
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"it cannot take {count} elements from an axis of length {x.shape[axis]}")
    reserve(x.shape, np.int64, "its sort keys")
    keys = _sort_keys(x).swapaxes(axis, -1)
    rows = keys.reshape(math.prod(keys.shape[:-1]), keys.shape[-1])
    if largest:
        rows = -rows if rows.dtype.kind == "f" else ~rows
    places = _smallest(rows, count).reshape(*keys.shape[:-1], count)
    indices = places.swapaxes(axis, -1).astype(np.int64, order="C")
    return np.take_along_axis(x, indices, axis), indices


def _sort_keys(x: Array) -> Array:
    """Numbers in the order of `x`. If it has NaNs they are integers, so that those are equal, and last."""
    wide = x.astype(compute_dtype(x.dtype), copy=False)
    if not np.isnan(wide.max(initial=0)):
        return wide
    sizes = np.where(wide != wide, np.nan, abs(wide)).view(f"i{wide.itemsize}")
    return sizes * (1 - 2 * (wide < 0).view(np.int8))


def _smallest(rows: Array, count: int) -> Array:
    """The places of so many keys in each row, in rising order. Only those are sorted."""
    if not (count and rows.size):
        return np.empty((len(rows), count), np.int64)
    if count == 1:
        return rows.argmin(1)
    last = np.partition(rows, count - 1)[:, count - 1, None]
    is_chosen = rows <= last
    if np.count_nonzero(is_chosen) > len(rows) * count:
        is_tied = rows == last
        spare = count - (is_chosen ^ is_tied).sum(1, keepdims=True)
        is_chosen ^= is_tied & (is_tied.cumsum(1) > spare)
    places = np.flatnonzero(is_chosen).reshape(len(rows), count) % rows.shape[1]
    return np.take_along_axis(places, np.take_along_axis(rows, places, 1).argsort(1, kind="stable"), 1)


@operator("Unique", on_host=True)
def unique(x: Array, *, axis: int | None = None, sorted: Flag = 1) -> Array:
    """The distinct slices, where each first occurs, which of them each slice is, and their counts."""
    x, axis = (x.ravel(), 0) if axis is None else (x, single_axis(axis, x.ndim))
    reserve((4, x.size), np.int64, "its indices")
    _, firsts, inverse, counts = np.unique(_sort_keys(x), True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), *(y.ravel().astype(np.int64) for y in (firsts, inverse, counts))
