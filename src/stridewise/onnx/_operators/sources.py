"""Operators that make a tensor from attributes and shapes, or hand one on."""

import math
from collections.abc import Sequence

import numpy as np

from stridewise.frontend import Array, constant, from_sizes, is_float, sizes_in
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Ints, Known, Sizes, operator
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


@operator("MelWeightMatrix")
def mel_weights(
    bands: Known,
    dft_length: Known,
    sample_rate: Known,
    lowest: Known,
    highest: Known,
    *,
    output_datatype: np.dtype | None = None,
) -> Array:
    """A column for each band: a triangle whose corners are whole bins, evenly spaced on the mel scale."""
    count, length, rate, *edges = (x.item() for x in (bands, dft_length, sample_rate, lowest, highest))
    rows = length // 2 + 1
    if min(count, length) < 0 or rate < 1 or not all(0 <= (length + 1) * hz / rate < rows for hz in edges):
        raise ValueError(f"its edges {edges} must lie in the spectrum of {length} samples at {rate} Hz")
    check_size([rows, count + 2], np.dtype(np.float64), "its result")
    low, high = np.log10(1 + np.array(edges) / 700)
    hertz = 700 * (10 ** (low + np.arange(count + 2) * ((high - low) / (count + 2))) - 1)
    corners, bins = np.floor((length + 1) * hertz / rate), np.arange(rows)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return constant(np.where(bins == peak, 1, slopes.clip(0)), output_datatype or np.float32)


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return from_sizes(lengths := x.shape[start:end], (len(lengths),), np.int64)


@operator("Size")
def size_of(x: Array) -> Array:
    return from_sizes([x.size], (), np.int64)


@operator("Identity", gives_tensors=False)
def identity(x: Array) -> Array:
    return [x]
