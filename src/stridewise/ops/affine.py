"""Affine maps of images: the grid of one, and rotation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array, Host
from ..ir.symbolic import is_number
from .resize import grid_sample
from .windows import spatial_shape, whole_number


@operation("theta", sizes=("size",))
def affine_grid(
    theta: Array, size: Sequence[int], *, align_corners: bool = False, out: Array | None = None
) -> Array:
    """The grid at which `grid_sample` gives a result of shape `size`, which is (batch, channels, *spatial).

    `theta` has shape (batch, rank, rank + 1). It maps each point of the result, with a 1 after it, to x.
    """
    if not isinstance(size, (tuple, list)) or not 3 <= len(size) <= 5:
        raise ShapeError(
            f"affine_grid's size={size} must be (batch, channels, *spatial), with 1 to 3 such axes"
        )
    batch, _, *lengths = (whole_number(length, "size", 0) for length in size)
    rank = len(lengths)
    if theta.shape != (batch, rank, rank + 1):
        raise ShapeError(
            f"affine_grid's theta has shape {theta.shape}, and {size} needs {batch, rank, rank + 1}"
        )
    columns = theta.reshape(batch, *(1,) * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, length in enumerate(lengths):  # A point names the last axis first.
        shape = (length, *(1,) * (rank - axis))
        ticks = theta.table(_ticks, (length, bool(align_corners)), shape, theta.dtype)
        grid = grid + columns[..., rank - 1 - axis] * ticks
    return grid.in_order()


def _ticks(length: int, aligns_corners: bool) -> Host:
    """The centres of the elements, from -1 to 1. A single one lies at 0."""
    return (2 * np.arange(length) + 1 - length) / max(length - aligns_corners, 1)


def rotate(
    x: Array,
    angle: Array,
    *,
    interpolation: str = "nearest",
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Turns images anticlockwise by `angle` degrees, as torchvision does. Each may have its own angle.

    `center` is (x, y) in pixels from the top left corner. `expand` makes the result hold the whole image.
    `fill`, for what lies outside it, is a number or has one for each channel.
    """
    if expand and center is not None:
        raise ValueError("expand=True turns an image about its middle, so it takes no center")
    if expand and not (is_number(angle) and math.isfinite(angle)):
        raise TypeError(
            f"with expand=True the angle decides a shape: it must be one fixed, finite number, not {angle!r}"
        )
    return _rotate(x, angle, interpolation, float(angle) if expand else None, center, fill, out=out)


@operation("x", as_given=("angle", "center", "fill"), name="rotate")
def _rotate(
    x: Array,
    angle: Array,
    interpolation: str,
    expands_for: float | None,
    center: Array | None = None,
    fill: Array | None = None,
    *,
    out: Array | None = None,
) -> Array:
    if x.ndim != 4:
        raise ShapeError(f"rotate takes x of shape (batch, channels, height, width), not {x.shape}")
    if interpolation not in ("nearest", "bilinear", "bicubic"):
        raise ValueError(f"interpolation={interpolation!r} is unknown: use nearest, bilinear or bicubic")
    (batch, channels), (height, width) = x.shape[:2], spatial_shape(x.shape, "rotate")
    for name, array, shapes in (
        ("angle", angle, [(), (batch,)]),
        ("center", center, [(2,)]),
        ("fill", fill, [(), (1,), (channels,)]),
    ):
        if array is not None and array.shape not in shapes:
            raise ShapeError(f"rotate's `{name}` has shape {array.shape}: it needs one of {shapes}")
    rows, columns = (height, width) if expands_for is None else _expanded(height, width, expands_for)
    # Positions are in pixels from the middle of the image.
    down, across = (x.table(_offsets, (n,), (n,), x.dtype) for n in (rows, columns))
    pivot = [0, 0]
    if center is not None:
        pivot = [center[0].astype(x.dtype) - width / 2, center[1].astype(x.dtype) - height / 2]
    across, down = across - pivot[0], down[:, None] - pivot[1]
    radians = np.broadcast_to(angle.astype(np.float64) * (math.pi / 180), (batch,))[:, None, None]
    cos, sin = np.cos(radians).astype(x.dtype), np.sin(radians).astype(x.dtype)
    sources = cos * across - sin * down + pivot[0], sin * across + cos * down + pivot[1]
    grid = np.stack([source / (length / 2) for source, length in zip(sources, (width, height))])
    grid = grid.transpose(1, 2, 3, 0)
    y = grid_sample(x, grid, mode=interpolation)
    if fill is None:
        return y
    ones = np.broadcast_to(x.constant(x.dtype.type(1)), (batch, 1, height, width))
    inside = grid_sample(ones, grid, mode=interpolation)
    return y * inside + fill.astype(x.dtype).reshape(fill.size, 1, 1) * (1 - inside)


def _offsets(length: int) -> Host:
    return np.arange(length) - (length - 1) / 2


def _expanded(height: int, width: int, angle: float) -> tuple[int, int]:
    """The whole pixels that the turned image touches, by more than a ten-thousandth, as in torchvision."""
    cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))

    def covering(length: int, other: int) -> int:
        reach = (length * cos + other * sin) / 2 - 1e-4
        return math.ceil(length / 2 + reach) - math.floor(length / 2 - reach)

    return covering(height, width), covering(width, height)
