"""Reading and writing at traced indices along one axis, for NumPy's indexing and for the front ends.

Indices have as many axes as the array, and broadcast along the others. `what` names them in the IndexError
that a call raises for one that is out of range.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import DTypeError
from ..ir.dtypes import BOOL, compute_dtype
from ..ir.node import Array
from ..primitives.gather import Gather, Scatter
from ..primitives.reduction import COMBINERS, Kind
from .table import positions


def as_indices(indices: Array, what: str) -> Array:
    if indices.dtype.kind not in "iu" and indices.node.size:
        raise DTypeError(f"{what} must hold integers, not {indices.dtype}")
    if indices.dtype == np.uint64:  # Too large an index must not wrap round to a valid one.
        indices = np.minimum(indices, np.iinfo(np.int64).max)
    return indices.astype(np.int64)


def _length(x: Array, indices: Array, axis: int, what: str) -> int:
    if indices.size and not x.shape[axis]:
        raise IndexError(f"{what} cannot index axis {axis} of {x.shape}, which is empty")
    length: int = x.shape[axis]
    return length


def gathered(x: Array, indices: Array, axis: int, what: str, wraps: bool = True) -> Array:
    """`numpy.take_along_axis`. Unless it `wraps`, a negative index is out of range."""
    return x.apply(Gather(axis, _length(x, indices, axis, what), what, wraps), as_indices(indices, what))


def taken(x: Array, indices: Array, axis: int, what: str) -> Array:
    """`numpy.take`, for indices of any shape."""
    vector = indices.reshape([indices.size if a == axis else 1 for a in range(x.ndim)])
    return gathered(x, vector, axis, what).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def checked_indices(indices: Array, length: int, what: str, wraps: bool = True) -> Array:
    """They count from the front. Looking them up makes the call raise IndexError if one is out of range."""
    found = gathered(positions(indices, length), indices.reshape(indices.size), 0, what, wraps)
    # A wrong index finds an arbitrary number, which must not cause a second error in place of the first.
    return np.maximum(np.minimum(found, length - 1), 0).reshape(indices.shape)


def flat_indices(coordinates: Sequence[Array], lengths: Sequence[int], what: str) -> Array:
    """The row-major positions of some points. A lone coordinate is left to be checked where it is used."""
    if len(lengths) == 1:
        return coordinates[0]
    flat: Array = 0
    for coordinate, length in zip(coordinates, lengths):
        flat = flat * length + checked_indices(coordinate, length, what)
    return flat


def scattered(x: Array, indices: Array, updates: Array, axis: int, kind: Kind | None, what: str) -> Array:
    """`x` after `numpy.put_along_axis`, or with a `kind`, combined with all the updates of each element."""
    place, indices = (axis, _length(x, indices, axis, what), what), as_indices(indices, what)
    if not updates.size:
        return x
    if kind is None:  # Each element looks up the last update that names it, so no two writes race.
        numbers = positions(x, indices.shape[axis], x.ndim - 1 - axis).broadcast(indices.shape)
        last = numbers.apply(Scatter(*place, kind="max"), indices)
        if updates.shape[axis] != 1:
            updates = gathered(updates, np.maximum(last, 0), axis, what)
        return np.where(last < 0, x, updates)
    wide = np.int64 if x.dtype == BOOL else compute_dtype(x.dtype)
    reduced = updates.astype(wide).apply(Scatter(*place, kind=kind), indices)
    return COMBINERS[kind](x.astype(wide), reduced).astype(x.dtype)
