"""Operators that make a tensor from attributes and shapes, or hand one on."""

import math
from collections.abc import Sequence

import numpy as np

from stridewise.frontend import Array, constant, from_sizes, is_float, sizes_in
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Ints, Sizes, operator
from stridewise.onnx._values import as_scalar


@operator("Constant")
def from_attribute(
    *,
    value: Array = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Array:
    given = [] if value is None else [value]
    given += [constant(v, np.float32) for v in (value_float, value_floats) if v is not None]
    given += [constant(v, np.int64) for v in (value_int, value_ints) if v is not None]
    if len(given) != 1:
        raise ValueError(f"it must have one value, and has {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Array = None) -> Array:
    fill = constant(0, np.float32) if value is None else as_scalar(value)
    check_size(shape, fill.dtype, "its result")
    return np.broadcast_to(fill, tuple(shape))


@operator("Range", ignores=["stash_type"])
def arithmetic_range(start: Sizes, limit: Sizes, delta: Sizes) -> Array:
    (first,), (end,), (step,) = map(sizes_in, (start, limit, delta))
    if not step:
        raise ValueError("its step is 0")
    count = max(0, math.ceil((end - first) / step) if is_float(start.dtype) else -((first - end) // step))
    check_size([count], start.dtype, "its result")
    return start.table(_progression, (first, count, step), (count,), start.dtype)


def _progression(first: float, count: int, step: float) -> np.ndarray:
    return first + np.arange(count) * step


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return from_sizes(lengths := x.shape[start:end], (len(lengths),), np.int64)


@operator("Size")
def size_of(x: Array) -> Array:
    return from_sizes([x.size], (), np.int64)


@operator("Identity", gives_tensors=False)
def identity(x: Array) -> Array:
    return [x]
