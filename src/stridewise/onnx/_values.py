"""Helpers for the values that flow through a graph, which are all traced arrays.

One that depends on no input's values is *known*: NumPy computes it, so shape arithmetic leaves no step.
"""

from stridewise import ShapeError
from stridewise.frontend import Array, constant


def as_scalar(x: Array) -> Array:
    """An array of one element, without its axes."""
    return constant(x.reshape(()))


def along(values: Array, axis: int, ndim: int) -> Array:
    """A vector, shaped to broadcast along one of `ndim` axes."""
    return values.reshape([-1 if a == axis else 1 for a in range(ndim)])


def cut(x: Array, axis: int, index: slice | int) -> Array:
    return x[(slice(None),) * axis + (index,)]


def biased(x: Array, bias: Array | None) -> Array:
    """`x` plus a vector along its last axis, if there is one."""
    if bias is not None and bias.shape != x.shape[-1:]:
        raise ShapeError(f"its bias must have shape {x.shape[-1:]}, not {bias.shape}")
    return x if bias is None else x + bias
