"""Pooling over regions of interest. A region's size decides how many pixels it reads, so it runs on the host.

A region is (left, top, right, bottom), and is cut into a grid of *bins*, one for each output pixel.
"""

import math
from typing import Literal

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import compute_dtype
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import reserve
from stridewise.onnx._operators.table import Ints, operator


def _prepared(x: np.ndarray, regions: np.ndarray, images: np.ndarray, bins: Ints) -> tuple[np.ndarray, ...]:
    """Checks them, and gives the images and zeros for the result, both with their channels last."""
    if x.ndim != 4 or 0 in x.shape[2:] or images.ndim != 1 or regions.shape != (len(images), 4):
        raise ShapeError(
            "it takes images of four axes, and for each region an image's number and two corners"
        )
    if len(bins) != 2 or min(bins) < 1:
        raise ShapeError(f"its output's height and width must be two positive numbers, not {list(bins)}")
    if not np.isfinite(regions).all():
        raise ValueError("a corner of a region is not finite")
    if (wrong := images[~((images >= 0) & (images < len(x)))]).size:
        raise IndexError(f"a region lies in image {wrong[0]}, and there are {len(x)}")
    reserve(shape := (len(regions), *bins, x.shape[1]), dtype := compute_dtype(x.dtype))
    reserve(x.shape, dtype, "its transposed input")
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1), dtype), np.zeros(shape, dtype)


def _taps(start: float, size: float, bins: int, samples: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, the pixels beside each bin's samples, and their weights: (bins, 2 * samples)."""
    step, real = size / bins, np.result_type(start)
    points = start + np.arange(bins, dtype=real)[:, None] * step
    points = points + (np.arange(samples, dtype=real) + 0.5) * step / samples
    is_inside, points = (points >= -1) & (points <= length), points.clip(0, length - 1)
    low = np.floor(points)
    pixels = np.hstack([low, low + 1]).astype(np.int64).clip(0, length - 1)
    return pixels, np.hstack([(1 - (points - low)) * is_inside, (points - low) * is_inside])


@operator("RoiAlign", on_host=True)
def roi_align(
    x: np.ndarray,
    regions: np.ndarray,
    images: np.ndarray,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> np.ndarray:
    """As in ONNX Runtime, "max" takes the largest of the weighted pixels, and not of the samples."""
    bins, is_centred = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    is_centred &= node.version >= 16
    corners = regions.astype(compute_dtype(x.dtype)) * spatial_scale - 0.5 * is_centred
    pixels, y = _prepared(x, corners, images, bins)
    for image, (left, top, right, bottom), pooled in zip(images, corners, y):
        sizes = np.maximum([bottom - top, right - left], -np.inf if is_centred else 1)
        samples = [sampling_ratio if sampling_ratio > 0 else math.ceil(s / n) for s, n in zip(sizes, bins)]
        if min(samples) < 1:
            continue
        reserve([*bins, *samples, 4 * max(x.shape[1], 2)], y.dtype, "the samples of a region")
        (rows, down), (columns, across) = map(_taps, (top, left), sizes, bins, samples, x.shape[2:])
        seen = pixels[image, rows[:, None, :, None], columns[:, None]].reshape(*bins, -1, x.shape[1])
        weights = (down[:, None, :, None] * across[:, None]).reshape(*bins, 1, -1)
        if mode == "avg":
            pooled[...] = (weights @ seen)[:, :, 0] / math.prod(samples)
        else:
            pooled[...] = (weights.swapaxes(2, 3) * seen).max(2)
    return y.transpose(0, 3, 1, 2).astype(x.dtype, order="C")


def _spans(first: float, last: float, bins: int, length: int) -> list[slice]:
    """Along one axis, the pixels that each bin touches."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    starts, ends = (
        (first + e).clip(0, length).astype(int) for e in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    return list(map(slice, starts, ends))


@operator("MaxRoiPool", on_host=True)
def max_roi_pool(
    x: np.ndarray, regions: np.ndarray, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> np.ndarray:
    """Each region starts with its image's number. A bin outside the image is 0."""
    regions = regions.astype(compute_dtype(x.dtype))
    images, corners = regions[..., 0], (regions[..., 1:] * spatial_scale).astype(np.float64)
    pixels, y = _prepared(x, corners, images, pooled_shape)
    corners = np.trunc(corners + np.copysign(0.5, corners))
    for image, (left, top, right, bottom), pooled in zip(images.astype(int), corners, y):
        rows, columns = map(_spans, (top, left), (bottom, right), pooled_shape, x.shape[2:])
        for i, j in np.ndindex(*pooled_shape):
            if (seen := pixels[image, rows[i], columns[j]]).size:
                pooled[i, j] = seen.max((0, 1))
    return y.transpose(0, 3, 1, 2).astype(x.dtype, order="C")
