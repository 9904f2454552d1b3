"""Pooling."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from ..errors import ShapeError
from ..graph.eager import Array, operation
from ..ir.layout import ceil_div
from ..ir.node import apply
from ..primitives.geometry import Window, Windows
from ..primitives.reduction import Kind, Pool
from .windows import Padding, Sizes, make_windows, sizes, spatial_shape


@operation("x")
def max_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    out: Array | None = None,
) -> Array:
    """The largest value in each window, or NaN if it holds one. `stride` defaults to `kernel_size`."""
    windows = _windows(x, "max_pool", kernel_size, stride, padding, dilation)
    return _pool("max", x, tuple(map(_with_overhang, windows)) if ceil_mode else windows)


@operation("x")
def avg_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Array | None = None,
) -> Array:
    """The mean of each window. Padding counts as zeros, unless it is "same" or `count_include_pad` is off."""
    padded = _windows(x, "avg_pool", kernel_size, stride, padding, dilation)
    windows = tuple(map(_with_overhang, padded)) if ceil_mode else padded
    counts_padding = count_include_pad and padding != "same"
    counts = []
    for given, window in zip(padded, windows):
        cells = (-given.before, given.length + given.after) if counts_padding else (0, given.length)
        first, end = window.taps_between(*cells)
        counts.append(end - first)
    table = functools.reduce(np.multiply.outer, counts).astype(x.dtype)
    return _pool("sum", x, windows) / (table.flat[0] if table.min() == table.max() else table)


def _pool(kind: Kind, x: Array, windows: Windows) -> Array:
    return x.with_node(apply(Pool(kind, windows), x.node))


def _windows(
    x: Array, name: str, size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes
) -> Windows:
    lengths = spatial_shape(x.shape, name)
    cells = sizes(size, "kernel_size", len(lengths))
    windows = make_windows(lengths, cells, cells if stride is None else stride, padding, dilation)
    for window in windows:
        if max(window.before, window.after) >= window.reach:
            raise ShapeError(
                f"{name}'s padding {window.before, window.after} leaves a window of {window.reach} cells "
                f"with nothing but padding: use at most {window.reach - 1}"
            )
    return windows


def _with_overhang(window: Window) -> Window:
    """Pads further, for a last window that runs over the end but starts inside the input."""
    last = ceil_div(window.padded - window.reach, window.stride) * window.stride
    if last >= window.before + window.length:
        return window
    return replace(window, after=window.after + last + window.reach - window.padded)
