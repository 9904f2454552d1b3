"""New traced arrays: `zeros_like` and its kin, and NumPy's other makers when they are given `like=x`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir.node import Array
from .table import filled, implements, is_traced

_CONVERTERS = np.asarray, np.asanyarray, np.ascontiguousarray
_TABLES = np.arange, np.eye, np.identity, np.tri


@implements(np.full_like)
def full_like(
    a: Array, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Array:
    """Plans choose their own layouts."""
    dtype = np.dtype(a.dtype if dtype is None else dtype)
    fill = a.with_node(a.trace.node(fill_value, dtype)).astype(dtype)
    return fill.broadcast(a.shape if shape is None else shape).copy().as_array()


def _like(number: int, *functions: Any) -> None:
    @implements(*functions)
    def like(a: Array, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None) -> Array:
        x = a if dtype is None else a.astype(dtype)
        return filled(x, number, a.shape if shape is None else shape).as_array()


_like(0, np.zeros_like, np.empty_like)
_like(1, np.ones_like)


def _uniform(function: Any, model: Any) -> None:
    @implements(function, arrays=0)
    def make(_like: Array, shape: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Array:
        return model(_like, np.dtype(dtype), shape=shape)


_uniform(np.zeros, np.zeros_like)
_uniform(np.empty, np.zeros_like)
_uniform(np.ones, np.ones_like)


@implements(np.full, arrays=0)
def full(
    _like: Array, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None
) -> Array:
    return full_like(_like.trace.array(fill_value), fill_value, dtype, shape=shape)


@implements(np.array, arrays=0)
def array(_like: Array, object: Any, dtype: Any = None) -> Array:
    """Nested lists may hold traced arrays."""
    if isinstance(object, (list, tuple)) and holds_traced(object):
        x: Array = np.stack([array(_like, item) for item in object])
    else:
        x = _like.trace.array(object)
    return x.astype(x.dtype if dtype is None else dtype).as_array()


def holds_traced(value: Any) -> bool:
    return any(map(holds_traced, value)) if isinstance(value, (list, tuple)) else is_traced(value)


@implements(*_CONVERTERS, arrays=0)
def asarray(_like: Array, a: Any, dtype: Any = None) -> Array:
    return a if is_traced(a) and (dtype is None or a.dtype == dtype) else array(_like, a, dtype)


def _by_numpy(function: Any) -> None:
    implements(function, arrays=0)(lambda _like, *args, **options: array(_like, function(*args, **options)))


for _function in _TABLES:
    _by_numpy(_function)

# NumPy keeps `like` out of their arguments, so their rules get it first.
MAKERS: set[Any] = {np.zeros, np.empty, np.ones, np.full, np.array, *_CONVERTERS, *_TABLES}
