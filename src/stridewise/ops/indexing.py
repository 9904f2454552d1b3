"""Operations on indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array
from ..primitives.gather import Scatter
from ..trace.gathering import as_indices
from ..trace.indexing import axes_of
from .windows import whole_number


@operation(as_given=("x", "indices"))
def take(x: Array, indices: Array, axis: int | None = None, *, out: Array | None = None) -> Array:
    """`numpy.take`: the elements at `indices` along an axis, or of the flattened array."""
    return np.take(x, indices, axis)


@operation("values", as_given=("indices",), sizes=("size",))
def scatter(
    values: Array, indices: Array, size: int, *, axis: int = 0, reduce: str = "sum", out: Array | None = None
) -> Array:
    """The adjoint of `take`: combines `values` into `size` elements along an axis, in the order of `indices`.

    The axes of `values` from `axis` on start with those of `indices`. `reduce` is "sum", "mean", "max",
    "min" or "prod". An element that no index names is 0, or 1 for a product.
    """
    if reduce not in ("sum", "mean", "max", "min", "prod"):
        raise ValueError(f"reduce={reduce!r} is unknown: use sum, mean, max, min or prod")
    size, what = whole_number(size, "size", 0), "scatter's `indices`"
    (axis,) = axes_of(whole_number(axis, "axis", -values.ndim - 1), max(values.ndim - indices.ndim, 0) + 1)
    before, after = values.shape[:axis], values.shape[axis + indices.ndim :]
    if values.shape != before + indices.shape + after:
        raise ShapeError(
            f"scatter's values have shape {values.shape}, which from axis {axis} on must start with "
            f"{indices.shape}, the shape of the indices"
        )
    if indices.size and not size:
        raise IndexError("scatter has indices, and size=0 leaves no element for them")
    along = as_indices(indices, what).reshape(*(1,) * len(before), indices.size, *(1,) * len(after))
    kind: Any = "sum" if reduce == "mean" else reduce
    y = values.reshape(*before, indices.size, *after).apply(Scatter(axis, size, what, kind=kind), along)
    if reduce in ("sum", "prod"):
        return y
    ones: Array = np.broadcast_to(values.constant(along.dtype.type(1)), along.shape)
    counts = ones.apply(Scatter(axis, size, what), along)
    return y / np.maximum(counts, 1).astype(y.dtype) if reduce == "mean" else np.where(counts > 0, y, 0)
