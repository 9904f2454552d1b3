"""Matrix products."""

from __future__ import annotations

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array


@operation("a", "b")
def matmul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`numpy.matmul`: the last two axes are matrices, and the others broadcast."""
    return a @ b


@operation("x", "weight", "bias")
def linear(x: Array, weight: Array, bias: Array | None = None, *, out: Array | None = None) -> Array:
    """`x @ weight.T + bias`, for `weight` of shape (outputs, features)."""
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        transposed = weight.ndim == 2 and x.shape[-1:] == weight.shape[:1]
        raise ShapeError(
            f"linear's weight has shape {weight.shape}, and x of shape {x.shape} needs (outputs, features) "
            f"with the features of its last axis{': pass weight.T' if transposed else ''}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(
            f"linear's bias has shape {bias.shape}: it needs one value for each of {len(weight)} outputs"
        )
    y = x @ weight.T
    return y if bias is None else y + bias
