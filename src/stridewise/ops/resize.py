"""Resizing, and sampling at a grid."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.layout import Shape
from ..ir.node import Array
from ..ir.symbolic import is_number
from ..primitives import interpolation
from ..primitives.gather import Sample
from ..primitives.resample import Resample
from ..primitives.taps import Taps, repeating_taps
from .checks import check_fits_memory
from .pooling import adaptive_avg_pool
from .windows import Sizes, per_axis, sizes, spatial_shape, whole_number

_SMOOTH = {
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


def _mode(mode: str, name: str, *others: str) -> str:
    if not isinstance(mode, str) or mode not in (*others, *_SMOOTH):
        raise ValueError(f"{name}'s mode={mode!r} is unknown: use one of {', '.join([*others, *_SMOOTH])}")
    return _SMOOTH.get(mode, mode)


@operation("x", sizes=("size",))
def upsample(
    x: Array,
    size: Sizes | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    out: Array | None = None,
) -> Array:
    """Enlarges or shrinks the spatial axes, to `size` or by `scale_factor`, as PyTorch's `interpolate` does.

    `mode` is "nearest", "nearest-exact", "linear", "cubic" or "area".
    """
    lengths = spatial_shape(x.shape, "upsample")
    mode = _mode(mode, "upsample", "nearest", "nearest-exact", "area")
    for name, is_set in (("align_corners", align_corners), ("antialias", antialias)):
        if is_set and mode not in ("linear", "cubic"):
            raise ValueError(f"{name} is for the linear and cubic modes, and has no meaning with {mode!r}")
    outputs, steps = _sizes_and_steps(lengths, size, scale_factor)
    check_fits_memory(x, outputs, "upsample")
    if mode == "area":
        return adaptive_avg_pool(x, outputs)
    taps = [_taps(mode, *axis, bool(align_corners), bool(antialias)) for axis in zip(lengths, outputs, steps)]
    return x.apply(Resample("sum", (None, None, *taps), f"upsample {mode}")) if any(taps) else x


def _sizes_and_steps(lengths: Shape, size: Sizes | None, factor: Any) -> tuple[list[int], list[float]]:
    if (size is None) == (factor is None):
        raise ValueError("upsample takes either size or scale_factor: pass one of them")
    if size is not None:
        outputs = sizes(size, "size", len(lengths))
        return outputs, [length / count for length, count in zip(lengths, outputs)]
    factors = per_axis(factor, "scale_factor", len(lengths))
    if not all(is_number(f) and not isinstance(f, bool) for f in factors):
        raise TypeError(
            f"scale_factor must be fixed numbers, not {factor!r}: it decides a shape, so in a compiled "
            "function close over it, or pass size"
        )
    if not all(1 <= length * f < math.inf for length, f in zip(lengths, factors)):
        raise ShapeError(
            f"scale_factor={factor} must be finite, and leave at least one pixel of each of {lengths}"
        )
    outputs = [whole_number(_scaled(n, float(f)), "a scaled length", 1) for n, f in zip(lengths, factors)]
    return outputs, [1 / float(f) for f in factors]


def _scaled(length: int, factor: float) -> int:
    """A whole factor keeps a symbol's formula simple."""
    return length * int(factor) if factor.is_integer() else math.floor(length * factor)


def _taps(mode: str, length: int, outputs: int, step: float, aligns: bool, antialias: bool) -> Taps | None:
    if aligns:
        step = (length - 1) / (outputs - 1) if outputs > 1 else 0
    if length == outputs and (step == 1 or antialias or mode in ("nearest", "linear")):
        return None
    if mode.startswith("nearest") and step in (1 / 2, 1 / 4, 1 / 8) and outputs * step == length:
        return repeating_taps(length, int(1 / step))
    rule = getattr(interpolation, "antialiased" if antialias else mode.removesuffix("-exact"))
    detail = mode == "cubic" if antialias else {"nearest": 0.0, "nearest-exact": 0.5}.get(mode, aligns)
    return Taps(length, outputs, rule, (length, outputs, step, detail))


@operation("x", "grid")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    out: Array | None = None,
) -> Array:
    """Samples `x` at the points of `grid`, of shape (batch, *points, spatial axes).

    A point lists its coordinates from the last axis to the first, each from -1 to 1. `mode` is "nearest",
    "linear" or "cubic", and `padding_mode` is "zeros", "border" or "reflection".
    """
    lengths, mode = spatial_shape(x.shape, "grid_sample"), _mode(mode, "grid_sample", "nearest")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"padding_mode={padding_mode!r} is unknown: use zeros, border or reflection")
    batch, rank, area = x.shape[0], len(lengths), math.prod(lengths)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (batch, rank):
        raise ShapeError(
            f"grid_sample's grid has shape {grid.shape}, and x of shape {x.shape} needs "
            f"({batch}, *points, {rank}) with {rank} axes of points"
        )
    count, index = math.prod(grid.shape[1:-1]), np.int32 if area < 2**31 else np.int64
    points, sampled = grid.reshape(batch, count, rank), []
    for axis, length in enumerate(lengths):  # Each axis's taps get an axis of their own.
        along = points[..., rank - 1 - axis].reshape(batch, *(1,) * rank, count)
        places, weights = _GridAxis(length, padding_mode, bool(align_corners)).taps(along, mode, rank - axis)
        inside = (places >= 0) & (places < length)
        sampled.append((inside, places.astype(index) * math.prod(lengths[axis + 1 :]), weights))
    combine = operator.and_, operator.add, operator.mul
    inside, places, weights = map(functools.reduce, combine, zip(*sampled))
    shape = (batch, 1, math.prod(places.shape[1:-1]), count)
    # A tap at -1 is skipped. One whose weight is NaN counts, or a diverged grid would pass as zeros.
    places = np.where(inside, places, np.isnan(weights).astype(index) - 1)
    y = x.reshape(*x.shape[:2], area).apply(Sample(), places.reshape(shape), weights.reshape(shape))
    return y.reshape(x.shape[:2] + grid.shape[1:-1])


class _GridAxis:
    """How a grid's coordinates along one axis become indices and weights."""

    def __init__(self, length: int, padding_mode: str, aligns_corners: bool) -> None:
        self.length, self.padding_mode, self.aligns_corners = length, padding_mode, aligns_corners

    def taps(self, coordinate: Array, mode: str, trailing: int) -> tuple[Array, Array]:
        """Their number goes on an axis with `trailing` more after it."""
        extent = self.length - self.aligns_corners
        shifted = coordinate + 1
        position = shifted * (extent / 2) if self.aligns_corners else (shifted * extent - 1) / 2
        position = position if mode == "cubic" else self._brought_inside(position)
        if mode == "nearest":
            one = position.constant(position.dtype.type(1))
            return np.rint(position), np.broadcast_to(one, position.shape)
        steps = np.array((-1, 0, 1, 2) if mode == "cubic" else (0, 1), position.dtype)
        steps = steps.reshape(-1, *(1,) * trailing)
        fraction, indices = position - np.floor(position), np.floor(position) + position.constant(steps)
        signs = np.where(steps > 0, -1, 1).astype(steps.dtype)
        distance = (fraction - position.constant(steps)) * position.constant(signs)
        if mode == "linear":
            return indices, 1 - distance
        return self._brought_inside(indices), interpolation.cubic_filter(distance)

    def _brought_inside(self, position: Array) -> Array:
        if self.padding_mode == "zeros":
            return position
        low, span = (0, self.length - 1) if self.aligns_corners else (-0.5, self.length)
        if self.padding_mode == "reflection" and span:
            beyond = abs(position - low)
            reflections = np.floor(beyond / span)
            rest = beyond - reflections * span
            position = np.where(np.floor(reflections / 2) * 2 == reflections, rest, span - rest) + low
        # A point on the border gets no gradient, and a NaN reads the first pixel.
        return np.where(position > 0, np.where(position < self.length - 1, position, self.length - 1), 0)
