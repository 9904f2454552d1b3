"""Operators that write updates into a copy of an array, at indices."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

from stridewise import ShapeError, frontend
from stridewise.frontend import (
    Array,
    arange,
    checked_indices,
    compute_dtype,
    constant,
    flat_indices,
    is_float,
    scatter_along_axis,
)
from stridewise.onnx._operators.table import operator, single_axis
from stridewise.onnx._values import along

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_KINDS: dict[str, Any] = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def scattered(x: Array, indices: Array, updates: Array, axis: int, reduction: Reduction, what: str) -> Array:
    """`numpy.put_along_axis`, with indices that broadcast along the other axes."""
    if reduction == "mean" and updates.size:
        return _mean(x, indices, updates, axis, what)
    return frontend.scattered(x, indices, updates, axis, _KINDS.get(reduction), what)


def _mean(x: Array, indices: Array, updates: Array, axis: int, what: str) -> Array:
    """Of each element and its updates. That of integers is rounded down."""
    wide = (
        compute_dtype(x.dtype)
        if is_float(x.dtype)
        else np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
    )
    total = scattered(x.astype(wide), indices, updates.astype(wide), axis, "add", what)
    ones: Array = np.broadcast_to(constant(1, wide), indices.shape)
    count = 1 + scatter_along_axis(ones, indices, axis, x.shape[axis], "sum", what)
    return (total / count if is_float(wide) else total // count).astype(x.dtype)


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    depth, what = int(indices.shape[-1]) if indices.ndim else 0, "ScatterND's `indices`"
    if not 0 < depth <= x.ndim or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise ShapeError("its indices and updates do not fit its data")
    if not updates.size:
        return x
    if not x.size:
        raise IndexError("it has indices into empty data")
    places = flat_indices(list(np.moveaxis(indices, -1, 0)), x.shape[:depth], what).reshape(-1, 1)
    row = math.prod(x.shape[depth:])
    return scattered(x.reshape(-1, row), places, updates.reshape(-1, row), 0, reduction, what).reshape(
        x.shape
    )


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    axis = single_axis(axis, x.ndim)
    shorter = [
        a for a, (have, wanted) in enumerate(zip(x.shape, indices.shape)) if a != axis and have != wanted
    ]
    if indices.shape != updates.shape or indices.ndim != x.ndim:
        raise ShapeError("its indices and updates must have one shape, with as many axes as its data")
    if any(indices.shape[a] > x.shape[a] for a in shorter):
        raise ShapeError(f"its indices must not be longer than its data, but for axis {axis}")
    if not shorter:
        return scattered(x, indices, updates, axis, reduction, "ScatterElements' `indices`")
    reached, rest = np.split(x, [indices.shape[shorter[0]]], shorter[0])
    y = scatter_elements(reached, indices, updates, axis=axis, reduction=reduction)
    return np.concatenate([y, rest], shorter[0])


@operator("TensorScatter")
def scatter_into_cache(
    cache: Array,
    update: Array,
    starts: Array = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    """Each member of the batch writes its update along the axis, from its own start."""
    axis, what = single_axis(axis, cache.ndim), "TensorScatter's `write_indices`"
    if not axis or update.ndim != cache.ndim or (starts is not None and starts.shape != cache.shape[:1]):
        raise ShapeError("it takes a start for each member of the batch, and an axis other than the batch's")
    count, length = update.shape[axis], cache.shape[axis]
    if count > length or update.shape != (*cache.shape[:axis], count, *cache.shape[axis + 1 :]):
        raise ShapeError(f"its update must have the cache's shape, but may be shorter along axis {axis}")
    if not update.size:
        return cache
    places = along(arange(count), axis, cache.ndim)
    if starts is not None:
        starts = (
            starts if mode == "circular" else checked_indices(starts, length - count + 1, what, wraps=False)
        )
        places = (along(starts, 0, cache.ndim) + places) % length
    return scattered(cache, places, update, axis, "none", what)
