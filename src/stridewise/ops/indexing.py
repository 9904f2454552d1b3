"""Operations on indices."""

from __future__ import annotations

import numpy as np

from ..errors import DTypeError
from ..graph.eager import operation
from ..graph.indexing import axes_of
from ..ir.node import Array
from ..primitives.gather import Gather


def as_indices(indices: Array, what: str) -> Array:
    if indices.dtype.kind not in "iu" and indices.size:
        raise DTypeError(f"{what} must hold integers, not {indices.dtype}")
    if indices.dtype == np.uint64:  # Too large an index must not wrap round to a valid one.
        indices = np.minimum(indices, np.iinfo(np.int64).max)
    return indices.astype(np.int64)


@operation(as_given=("x", "indices"))
def take(x: Array, indices: Array, axis: int | None = None, *, out: Array | None = None) -> Array:
    """`numpy.take`: the cells at `indices` along an axis, or of the flattened array."""
    x = x.ravel() if axis is None else x
    (axis,), what = axes_of(axis, x.ndim), "take's `indices`"
    if indices.size and not x.shape[axis]:
        raise IndexError(f"take cannot index axis {axis} of {x.shape}, which is empty")
    along = as_indices(indices, what).reshape([indices.size if a == axis else 1 for a in range(x.ndim)])
    y = x.apply(Gather(axis, x.shape[axis], what), along)
    return y.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
