"""Parameters that hold one value for each channel."""

from __future__ import annotations

from ..errors import ShapeError
from ..ir.node import Array


def per_channel(values: Array, x: Array, what: str) -> Array:
    """`values`, shaped to broadcast along axis 1 of `x`."""
    if x.ndim < 2:
        raise ShapeError(f"{what} is for an array of shape (batch, channels, ...), not {x.shape}")
    if values.shape != x.shape[1:2]:
        raise ShapeError(
            f"{what} has shape {values.shape}: it needs one value for each of {x.shape[1]} channels"
        )
    return values.reshape(values.shape + (1,) * (x.ndim - 2))
