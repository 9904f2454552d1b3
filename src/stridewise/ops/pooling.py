"""Pooling."""

from __future__ import annotations

import functools

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.layout import ceil_div
from ..ir.node import Array
from ..primitives.geometry import Window, Windows
from ..primitives.pool import Pool
from .windows import Padding, Sizes, by_axis, padding_pair, per_axis, sizes, spatial_shape


@operation("x")
def max_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    out: Array | None = None,
) -> Array:
    """The largest value in each window, or NaN if it holds one. `stride` defaults to `kernel_size`.

    `return_indices` adds where each first stands, counted row-major over the spatial axes.
    """
    windows, _ = _windows(x, "max_pool", kernel_size, stride, padding, dilation, ceil_mode)
    pool = Pool("max", windows)
    y = x.apply(pool)
    return (y, pool.indices(x, y).astype(np.int64)) if return_indices else y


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
    windows, widths = _windows(x, "avg_pool", kernel_size, stride, padding, dilation, ceil_mode)
    counts = []
    for window, (before, after), wanted in zip(windows, widths, per_axis(padding, "padding", len(windows))):
        counts_padding = count_include_pad and wanted != "same"
        first, end = window.taps_between(
            *((-before, window.length + after) if counts_padding else (0, window.length))
        )
        counts.append(end - first)
    table = functools.reduce(np.multiply.outer, counts).astype(x.dtype)
    return x.apply(Pool("sum", windows)) / (table.flat[0] if table.min() == table.max() else table)


def _windows(
    x: Array, name: str, size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil_mode: bool
) -> tuple[Windows, list[tuple[int, int]]]:
    """The windows, and the padding that was asked for. `ceil_mode` may add to that."""
    lengths = spatial_shape(x.shape, name)
    cells = sizes(size, "kernel_size", len(lengths))
    windows, widths = [], []
    for length, taps, step, wanted, gap in by_axis(
        lengths, cells, cells if stride is None else stride, padding, dilation
    ):
        reach = (taps - 1) * gap + 1
        before, after = padding_pair(wanted, length, reach - 1, step)
        if max(before, after) >= reach:
            raise ShapeError(
                f"{name}'s padding {before, after} leaves a window of {reach} cells "
                f"with nothing but padding: use at most {reach - 1}"
            )
        widths.append((before, after))
        # A last window may run over the end, if it starts inside the input.
        last = ceil_div(before + length + after - reach, step) * step
        if ceil_mode and 0 <= last < before + length:
            after = last + reach - before - length
        windows.append(Window(length, taps, step, gap, before, after))
    return tuple(windows), widths
