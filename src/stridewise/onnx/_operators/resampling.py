"""Resizing, and sampling at the points of a grid."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

import stridewise as sw
from stridewise.errors import ShapeError
from stridewise.ir.dtypes import FLOAT64, compute_dtype, is_float
from stridewise.ir.node import Array, Host
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Flag, Ints, Known, operator
from stridewise.onnx._values import along, constant
from stridewise.primitives.resample import Resample
from stridewise.primitives.taps import table_taps
from stridewise.trace.indexing import axes_of

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_TIE = 1e-6  # A position this near the middle of two cells is there, but for rounding.


@dataclass(frozen=True)
class _Axis:
    """An axis that is resized. Only "tf_crop_and_resize" heeds its region, which is in shares of it."""

    length: int
    outputs: int
    scale: float
    region: tuple[float, float] = (0, 1)

    def positions(self, coordinates: Coordinates, dtype: Any) -> Any:
        """Where each output lies, in cells of the input."""
        elements, last = np.arange(self.outputs, dtype=dtype), self.length - 1
        centres = (elements + 0.5) / self.scale
        match coordinates:
            case "asymmetric":
                return elements / self.scale
            case "tf_half_pixel_for_nn":
                return centres
            case "align_corners":
                return elements * last / max(self.outputs - 1, 1)
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.length - self.outputs / self.scale) / 2
            case "pytorch_half_pixel" if self.outputs == 1:
                return elements
            case "tf_crop_and_resize":
                start, end = self.region
                if self.outputs == 1:
                    return elements + (start + end) / 2 * last
                return start * last + elements * (end - start) * last / (self.outputs - 1)
        return centres - 0.5


@dataclass(frozen=True)
class _Filter:
    mode: Mode
    coordinates: Coordinates
    rounding: Rounding | None  # None is the rule of opset 10: down when growing, and up when shrinking.
    antialias: bool = False
    cubic_a: float = -0.75
    excludes_outside: bool = False

    def _positions(self, axis: _Axis) -> Any:
        # Which cell is nearest at a tie depends on rounding, and other runtimes work in float32.
        return axis.positions(self.coordinates, np.float32 if self.mode == "nearest" else np.float64)

    def table(self, axis: _Axis) -> tuple[Host, Host]:
        """For each output, the cells that it reads and their weights."""
        positions = self._positions(axis)[:, None].clip(-axis.length, 2 * axis.length)
        if self.mode == "nearest":
            elements, weights = self._nearest(positions, axis.scale), np.ones(positions.shape)
        else:
            stretch = min(axis.scale, 1) if self.antialias else 1
            radius = math.ceil((1 if self.mode == "linear" else 2) / stretch)
            check_size([axis.outputs, 2 * radius], FLOAT64, "its filter")
            elements = np.floor(positions) + np.arange(1 - radius, 1 + radius)
            weights = self._weights(abs(elements - positions) * stretch)
            if self.excludes_outside:
                weights = weights * ((elements >= 0) & (elements < axis.length))
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
        return elements.clip(0, axis.length - 1).astype(np.int64), weights

    def _nearest(self, positions: Host, scale: float) -> Any:
        match self.rounding or ("ceil" if scale < 1 else "floor"):
            case "round_prefer_floor":
                return np.ceil(positions - np.float64(0.5 + _TIE))
            case "round_prefer_ceil":
                return np.floor(positions + np.float64(0.5 + _TIE))
            case "floor":
                return np.floor(positions)
        return np.ceil(positions)

    def _weights(self, distance: Host) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a = self.cubic_a  # Keys' cubic convolution.
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * (distance - 2) ** 2
        return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _resized(x: Array, axes: dict[int, _Axis], how: _Filter) -> Array:
    shape = tuple(axes[a].outputs if a in axes else length for a, length in enumerate(x.shape))
    check_size(shape, x.dtype, "its result")
    if 0 in shape:
        return np.broadcast_to(constant(0, x.dtype), shape)
    if not x.size:
        raise ShapeError(f"it cannot fill shape {shape} from no cells")
    tables = {a: how.table(axis) for a, axis in axes.items() if axis != _Axis(axis.length, axis.length, 1)}
    if how.mode == "nearest" and not is_float(x.dtype):
        for a, (elements, _) in tables.items():
            x = sw.take(x, elements.ravel(), a)
    if not tables or (how.mode == "nearest" and not is_float(x.dtype)):
        return x
    taps = tuple(table_taps(length, *tables[a]) if a in tables else None for a, length in enumerate(x.shape))
    if is_float(x.dtype):
        return x.astype(compute_dtype(x.dtype)).apply(Resample("sum", taps)).astype(x.dtype)
    y, limits = x.astype(FLOAT64).apply(Resample("sum", taps)), np.iinfo(x.dtype)
    return np.rint(y).clip(float(limits.min), float(limits.max)).astype(x.dtype)


def _scaled_axes(lengths: list[int], scales: Any) -> list[tuple[int, float]]:
    """The new length and the scale of each axis. The product is rounded to float32, as the scale was."""
    factors = np.asarray(scales, np.float32).ravel()
    if len(factors) != len(lengths) or not (np.isfinite(factors) & (factors > 0)).all():
        raise ShapeError(
            f"its scales {factors.tolist()} must be positive, one for each of {len(lengths)} axes"
        )
    return [(n if factor == 1 else int(factor * n), float(factor)) for n, factor in zip(lengths, factors)]


def _sized_axes(lengths: list[int], sizes: Ints, policy: str) -> list[tuple[int, float]]:
    if len(sizes) != len(lengths) or min(sizes) < 0:
        raise ShapeError(f"its sizes {sizes} must be a length for each of {len(lengths)} axes")
    scales = [size / length if length else 1 for size, length in zip(sizes, lengths)]
    if policy == "stretch":
        return list(zip(sizes, scales))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(math.floor(length * scale + 0.5), scale) for length in lengths]


@operator("Upsample")
def upsample(x: Array, scales: Known, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    targets = _scaled_axes(list(x.shape), scales)
    axes = {a: _Axis(length, *target) for a, (length, target) in enumerate(zip(x.shape, targets))}
    return _resized(x, axes, _Filter(mode, "asymmetric", None))


@operator("Resize")
def resize(
    x: Array,
    roi: Known | None = None,
    scales: Known | None = None,
    sizes: Ints | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    node: Node,
) -> Array:
    if node.version < 11:  # It was Upsample under a new name, with the scales second.
        return upsample(x, roi, mode=mode)  # type: ignore[arg-type]
    chosen = axes_of(axes or None, x.ndim)
    lengths = [x.shape[a] for a in chosen]
    if (scales is not None and scales.size > 0) == bool(sizes):
        raise ValueError("it needs either scales or sizes, and not both")
    targets = (
        _sized_axes(lengths, sizes, keep_aspect_ratio_policy) if sizes else _scaled_axes(lengths, scales)
    )
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = _regions(roi, len(chosen)) if crops else [(0.0, 1.0)] * len(chosen)
    resized = {
        a: _Axis(n, *target, region) for a, n, target, region in zip(chosen, lengths, targets, regions)
    }
    how = _Filter(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        bool(antialias),
        cubic_coeff_a,
        bool(exclude_outside),
    )
    y = _resized(x, resized, how)
    for a, axis in resized.items() if crops and y.size else ():
        positions = axis.positions("tf_crop_and_resize", np.float32)
        if (outside := (positions < 0) | (positions > axis.length - 1)).any():
            y = np.where(
                along(constant(outside), a, y.ndim), constant(extrapolation_value).astype(y.dtype), y
            )
    return y


def _regions(roi: Host | None, count: int) -> list[tuple[float, float]]:
    if roi is None or roi.shape != (2 * count,) or not np.isfinite(roi).all():
        raise ShapeError(f"its roi must be a start and an end for each of {count} axes")
    return list(zip(roi[:count].tolist(), roi[count:].tolist()))


@operator("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)

    def sampled(elements: Array) -> Array:
        real = elements if is_float(elements.dtype) else elements.astype(FLOAT64)
        y = sw.grid_sample(
            real, grid, mode=name, padding_mode=padding_mode, align_corners=bool(align_corners)
        )
        return y.astype(x.dtype)

    if mode == "nearest" and x.dtype.kind in "iu" and x.dtype.itemsize == 8:  # Too long for a float64.
        return sampled(x >> 32) << 32 | sampled(x & 0xFFFFFFFF)
    return sampled(x)


@operator("AffineGrid", widens=True)
def affine_grid(theta: Array, size: Ints, *, align_corners: Flag = 0) -> Array:
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(f"its matrices do not fit the size {size}")
    check_size([size[0], *size[2:], rank + 1], theta.dtype, "its grid")
    ticks = [
        np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / max(n, 1) - 1 for n in size[2:]
    ]
    coordinates = np.meshgrid(*ticks, indexing="ij")[::-1]  # The last axis comes first in a point.
    points = np.stack([*coordinates, np.ones(size[2:])], -1).reshape(-1, rank + 1)
    return (constant(points, theta.dtype) @ theta.mT).reshape(size[0], *size[2:], rank)
