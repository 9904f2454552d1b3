"""Resizing, and sampling at the points of a grid."""

import math
from typing import Any, Literal

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import (
    Array,
    axes_of,
    compute_dtype,
    constant,
    is_float,
    resample,
    specialised,
)
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Flag, Ints, Known, operator
from stridewise.onnx._resize import Axis, Coordinates, Filter, Mode, Rounding, scaled_length
from stridewise.onnx._values import along


def _resized(x: Array, axes: dict[int, Axis], how: Filter) -> Array:
    shape = tuple(axes[a].outputs if a in axes else length for a, length in enumerate(x.shape))
    check_size(shape, x.dtype, "its result")
    if 0 in shape:
        return np.broadcast_to(constant(0, x.dtype), shape)
    if not x.size:
        raise ShapeError(f"it cannot fill shape {shape} from an empty input")
    axes = {a: axis for a, axis in axes.items() if axis != Axis(axis.length, axis.length, 1)}
    if not axes or (how.mode == "nearest" and not is_float(x.dtype)):
        for a, axis in axes.items():
            x = sw.take(x, x.table(how.sources, (axis,), (axis.outputs,), np.int64), a)
        return x
    for axis in axes.values() if how.mode != "nearest" else ():
        check_size([axis.outputs, 2 * how.radius(axis)], np.dtype(np.float64), "its filter")
    rules = {a: (axis.outputs, *how.rule(axis)) for a, axis in axes.items()}
    if is_float(x.dtype):
        return resample(x.astype(compute_dtype(x.dtype)), rules).astype(x.dtype)
    y, limits = resample(x.astype(np.float64), rules), np.iinfo(x.dtype)
    return np.rint(y).clip(float(limits.min), float(limits.max)).astype(x.dtype)


def _scaled_axes(lengths: list[int], scales: Any) -> list[tuple[int, float]]:
    """The new length and the scale of each axis."""
    factors = np.asarray(scales, np.float32).ravel()
    if len(factors) != len(lengths) or not (np.isfinite(factors) & (factors > 0)).all():
        raise ShapeError(f"its scales {factors.tolist()} must be {len(lengths)} positive numbers")
    return [(_scaled(n, factor), factor) for n, factor in zip(lengths, factors.tolist())]


def _scaled(length: int, factor: float) -> int:
    is_exact = factor == 1 or (factor.is_integer() and length * int(factor) <= 2**24)
    return length * int(factor) if is_exact else scaled_length(length, factor)


def _sized_axes(lengths: list[int], sizes: Ints, policy: str) -> list[tuple[int, float]]:
    if len(sizes) != len(lengths) or any(n < 0 for n in sizes):
        raise ShapeError(f"its sizes {sizes} must be a length for each of {len(lengths)} axes")
    scales = [size / length if length else 1 for size, length in zip(sizes, lengths)]
    if policy == "stretch":
        return list(zip(sizes, scales))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(math.floor(length * scale + 0.5), scale) for length in lengths]


@operator("Upsample")
def upsample(x: Array, scales: Known, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    targets = _scaled_axes(list(x.shape), scales)
    axes = {a: Axis(length, *target) for a, (length, target) in enumerate(zip(x.shape, targets))}
    return _resized(x, axes, Filter(mode, "asymmetric", None))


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
    policy, coordinates = keep_aspect_ratio_policy, coordinate_transformation_mode
    targets = _sized_axes(lengths, sizes, policy) if sizes else _scaled_axes(lengths, scales)
    crops = coordinates == "tf_crop_and_resize"
    regions = _regions(roi, len(chosen)) if crops else [(0.0, 1.0)] * len(chosen)
    resized = {a: Axis(x.shape[a], *target, region) for a, target, region in zip(chosen, targets, regions)}
    how = Filter(mode, coordinates, nearest_mode, bool(antialias), cubic_coeff_a, bool(exclude_outside))
    y = _resized(x, resized, how)
    for a, axis in resized.items() if crops and y.size else ():
        positions = specialised(axis).positions("tf_crop_and_resize", np.float32)
        if (outside := (positions < 0) | (positions > axis.length - 1)).any():
            fill = constant(extrapolation_value).astype(y.dtype)
            y = np.where(along(constant(outside), a, y.ndim), fill, y)
    return y


def _regions(roi: np.ndarray | None, count: int) -> list[tuple[float, float]]:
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
    aligns = bool(align_corners)

    def sampled(values: Array) -> Array:
        real = values if is_float(values.dtype) else values.astype(np.float64)
        y = sw.grid_sample(real, grid, mode=mode, padding_mode=padding_mode, align_corners=aligns)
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
    # With aligned corners, ONNX puts a lone element at -1 and PyTorch at 0. It is the first of two.
    lengths = [2 if align_corners and n == 1 else n for n in size[2:]]
    grid = sw.affine_grid(theta, [*size[:2], *lengths], align_corners=bool(align_corners))
    return grid[:, *map(slice, size[2:])]
