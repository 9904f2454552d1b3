"""The taps of each way to resize an axis, as PyTorch places them. `step` is input pixels for each output."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..ir.node import Array, Host
from ..ir.symbolic import deferred, maximum
from .taps import Entries, computable, rows

# The slope at 1 of the cubic filter: OpenCV's for interpolating, and Pillow's for antialiasing.
INTERPOLATING_SLOPE, _SMOOTHING_SLOPE = -0.75, -0.5


def linear_filter(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def cubic_filter(distance: Array, slope: float = INTERPOLATING_SLOPE) -> Array:
    """Keys's cubic convolution kernel, for distances from 0 to 2, where it is 0. `slope` is his `a`."""
    return np.where(distance <= 1, *cubic_pieces(distance, slope))


def cubic_pieces(distance: Any, slope: float = INTERPOLATING_SLOPE) -> tuple[Any, Any]:
    """Up to a distance of 1, and beyond. Kernels use it too."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * slope


def nearest_type(length: int, outputs: int) -> str:
    """PyTorch rounds the positions to float32, which decides those that fall on an edge."""
    return "float32" if maximum(length, outputs) < 2**22 else "float64"


def readers(mode: str, length: int, outputs: int, step: float, detail: Any) -> tuple[float, float, float]:
    """(inverse, low, high): output i can read element j only if `low < i - j * inverse <= high`."""
    inverse, real = 1 / step if step else outputs, "float64"
    if mode == "nearest":
        low, high, real = -detail, inverse - detail, nearest_type(length, outputs)
    else:
        middle, reach = 0 if detail else (inverse - 1) / 2, inverse * (2 if mode == "cubic" else 1)
        low, high = middle - reach, middle + reach
    doubt = 4 * float(np.finfo(real).eps) * (outputs + inverse)  # More than the few roundings can add up to.
    return inverse, low - doubt, high + doubt


@deferred
def _most_readers(mode: str, length: int, outputs: int, step: float, detail: Any) -> int:
    _, low, high = readers(mode, length, outputs, step, detail)
    return min(math.floor(high - low) + 2, outputs)


def _bounds(mode: str, taps: int, *arguments: Any) -> tuple[int, int]:
    return taps, _most_readers(mode, *arguments)


@computable(functools.partial(_bounds, "nearest", 1))
def nearest(length: int, outputs: int, step: float, offset: float) -> Entries:
    real = np.dtype(nearest_type(length, outputs)).type
    sources = (rows(outputs).astype(real) + real(offset)) * real(step)
    return rows(outputs), np.minimum(sources.astype(np.int64), length - 1), 1.0


def _positions(outputs: int, step: float, aligns_corners: bool) -> Host:
    return rows(outputs) * step if aligns_corners else (rows(outputs) + 0.5) * step - 0.5


@computable(functools.partial(_bounds, "linear", 2))
def linear(length: int, outputs: int, step: float, aligns_corners: bool) -> Entries:
    positions = np.clip(_positions(outputs, step, aligns_corners), 0, length - 1)
    sources = positions.astype(np.int64) + np.arange(2)
    return rows(outputs), sources, linear_filter(abs(sources - positions))


@computable(functools.partial(_bounds, "cubic", 4))
def cubic(length: int, outputs: int, step: float, aligns_corners: bool) -> Entries:
    positions = _positions(outputs, step, aligns_corners)
    sources = np.floor(positions).astype(np.int64) + np.arange(-1, 3)
    return rows(outputs), np.clip(sources, 0, length - 1), cubic_filter(abs(sources - positions))


def antialiased(length: int, outputs: int, step: float, is_cubic: bool) -> Entries:
    """The filter is stretched over the pixels that an output stands for, and cut off at the borders."""
    stretch, centres = max(step, 1), (rows(outputs) + 0.5) * step
    reach = stretch * (1 + is_cubic)
    first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    sources = first + np.arange(min(2 * math.ceil(reach) + 1, length))
    distances = np.minimum(abs(sources + 0.5 - centres) / stretch, 2)
    weights = cubic_filter(distances, _SMOOTHING_SLOPE) if is_cubic else linear_filter(distances)
    weights = weights * (sources < length)
    totals = weights.sum(1, keepdims=True)
    return rows(outputs), sources, weights / np.where(totals == 0, 1, totals)
