"""Dropout, and the random numbers that it draws."""

from __future__ import annotations

import math

import numpy as np

from ..errors import DTypeError
from ..graph.eager import operation
from ..ir.dtypes import FLOAT32
from ..ir.layout import Shape
from ..ir.node import Array
from ..ir.symbolic import is_number
from ..primitives.elementwise import Elementwise
from ..primitives.sizes import counting


def dropout(x: Array, p: float = 0.5, *, seed: Array, out: Array | None = None) -> Array:
    """Zeroes each value with probability `p`, and scales the others by `1 / (1 - p)`.

    The choice depends on `seed`, the shape and a value's index alone. In a compiled function, pass the seed
    as an integer array with no axes.
    """
    if is_number(p) and not 0 <= p <= 1:
        raise ValueError(f"dropout's p must be from 0 to 1, not {p}")
    return _dropout(x, p, as_seed(seed), out=out)


def as_seed(seed: Array) -> Array:
    """A number becomes an array, so that each new one needs no plan."""
    is_integer = isinstance(seed, (int, np.integer)) and not isinstance(seed, bool)
    return np.array(int(seed) % 2**64, np.uint64) if is_integer else seed


def checked_seed(seed: Array, name: str) -> Array:
    if seed.dtype.kind not in "iu" or seed.shape:
        raise DTypeError(f"{name}'s `seed` must be one integer, not {seed.dtype} in shape {seed.shape}")
    return seed.astype(np.uint64)


@operation("x", as_given=("seed",), floats=("p",), name="dropout")
def _dropout(x: Array, p: float, seed: Array, *, out: Array | None = None) -> Array:
    seed = checked_seed(seed, "dropout")
    threshold = x.with_node(x.trace.node(p, FLOAT32))  # Rounded alike for every type, so the mask is too.
    scale = x.with_node(x.trace.node(1 / (1 - p + (p == 1)), x.dtype))
    if not is_number(p):
        scale = np.where((p >= 0) & (p <= 1), scale, np.nan)
    return x * ((uniform(x.shape, seed, x) >= threshold).astype(x.dtype) * scale)


def uniform(shape: Shape, seed: Array, like: Array) -> Array:
    """Multiples of 2**-24 in [0, 1), for a uint64 `seed`. They take the type and memory order of `like`."""
    key = (word.astype(np.uint32) for word in (seed, seed >> 32))
    rows, columns = (like.table(counting, (math.prod(half),), half, np.uint32) for half in _halves(shape))
    return rows.apply(Elementwise("uniform"), columns, *key, like)


def _halves(shape: Shape) -> tuple[Shape, Shape]:
    """An index as two numbers: on the first axes, and on the others. The split keeps both tables short."""
    split = min(range(len(shape) + 1), key=lambda axis: math.prod(shape[:axis]) + math.prod(shape[axis:]))
    return shape[:split] + (1,) * (len(shape) - split), shape[split:]
