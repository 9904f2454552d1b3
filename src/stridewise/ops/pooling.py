"""Pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.layout import ceil_div
from ..ir.node import Array, Host
from ..ir.symbolic import is_number, maximum, minimum, specialised
from ..primitives.contraction import Conv
from ..primitives.geometry import Window, Windows, describe
from ..primitives.pad import Pad, pads
from ..primitives.resample import Argmax, Resample
from ..primitives.taps import Taps, adaptive_taps, window_taps
from .borders import resampled
from .checks import check_fits_memory
from .windows import Padding, Sizes, by_axis, padding_pair, per_axis, sizes, spatial_shape, whole_number

OutputSize: TypeAlias = int | Sequence[int | None]

# Sums with more taps than this on one axis, which read each element so often, are a convolution with ones.
# That may use the FFT, and has no partial sums that outgrow the input.
_MOST_TAPS, _MOST_READS = 1 << 19, 256
# A plan keeps a table of its means' divisors for each size. Longer ones are counted on every call.
_MOST_COUNTS = 1 << 15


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
    return _maxima(x, tuple(map(window_taps, windows)), f"max pool {describe(windows)}", return_indices)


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
    counts: list[Array] = []
    for window, (before, after), wanted in zip(windows, widths, per_axis(padding, "padding", len(windows))):
        counts_padding = count_include_pad and wanted != "same"
        span = (-before, window.length + after) if counts_padding else (0, window.length)
        counts.append(_taps_within(x, 2 + len(counts), window, *span))
    return _divided(_window_sums(x, windows), counts)


@operation("x")
def lp_pool(
    x: Array,
    norm_type: float,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    out: Array | None = None,
) -> Array:
    """`sum(x ** p) ** (1 / p)` over each window, for p = `norm_type`.

    As in PyTorch, a window that `ceil_mode` lets overhang is scaled up to a whole one.
    """
    if not is_number(norm_type) or isinstance(norm_type, bool):
        raise TypeError(f"lp_pool's norm_type must be a fixed number, not {norm_type!r}")
    if norm_type == 0 or math.isnan(norm_type):
        raise ValueError(f"lp_pool takes the root of order norm_type, so it must not be {norm_type}")
    windows, widths = _windows(x, "lp_pool", kernel_size, stride, padding, dilation, ceil_mode)
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        pool = functools.partial(max_pool, stride=stride, padding=padding, dilation=dilation)
        return pool(abs(x) * sign, kernel_size, ceil_mode=ceil_mode) * sign
    spans = ((w, -before, w.length + after) for w, (before, after) in zip(windows, widths))
    shares = [_taps_within(x, axis, *span) / span[0].size for axis, span in enumerate(spans, 2)]
    total = _divided(_window_sums(x ** float(norm_type), windows), shares)
    # The root's slope at 0 is infinite: this way a window of zeros gets a gradient of 0 rather than NaN.
    return np.where(total == 0, 0, total) ** (1 / float(norm_type))


@operation("x", sizes=("output_size",))
def adaptive_avg_pool(x: Array, output_size: OutputSize, *, out: Array | None = None) -> Array:
    """The means of windows that cover each axis evenly. None in `output_size` keeps an axis."""
    taps = _adaptive(x, "adaptive_avg_pool", output_size)
    if all(along.outputs in (1, along.length) for along in taps):
        return x.mean(tuple(axis for axis, along in enumerate(taps, 2) if along.outputs == 1), keepdims=True)
    sums = resampled(x, "sum", taps, "adaptive pool")
    return _divided(sums, [_tap_counts(x, *along) for along in enumerate(taps, 2)]) if sums.size else sums


@operation("x", sizes=("output_size",))
def adaptive_max_pool(
    x: Array, output_size: OutputSize, *, return_indices: bool = False, out: Array | None = None
) -> Array:
    """The maxima of windows that cover each axis evenly. None in `output_size` keeps an axis."""
    return _maxima(x, _adaptive(x, "adaptive_max_pool", output_size), "adaptive max pool", return_indices)


def _adaptive(x: Array, name: str, size: OutputSize) -> tuple[Taps, ...]:
    lengths = spatial_shape(x.shape, name)
    wanted = zip(lengths, per_axis(size, "output_size", len(lengths)))
    taps = tuple(adaptive_taps(n, n if m is None else whole_number(m, "output_size", 1)) for n, m in wanted)
    check_fits_memory(x, [along.outputs for along in taps], name)
    return taps


def _maxima(x: Array, taps: Sequence[Taps], title: str, return_indices: bool) -> Array:
    if not return_indices:
        return resampled(x, "max", taps, title)
    y = x.apply(Resample("max", (None, None, *taps), title))
    return y, y.apply(Argmax((None, None, *taps)), x).astype(np.int64)


def _window_sums(x: Array, windows: Windows) -> Array:
    if all(w.size == w.length == w.padded for w in windows):
        return x.sum(tuple(range(2, x.ndim)), keepdims=True)
    if not any(map(_is_convolution, windows)):
        return resampled(x, "sum", tuple(map(window_taps, windows)), f"sum pool {describe(windows)}")
    channels = x.shape[1]
    ones = x.constant(np.ones(specialised((channels, 1, *(w.size for w in windows))), x.dtype))
    return x.apply(Conv(windows, max(channels, 1)), ones)


def _taps_within(x: Array, axis: int, w: Window, low: int, high: int) -> Array:
    """For each output, how many taps land on indices `low` to `high - 1`. If all do, it needs no table."""
    if low <= -w.before and (w.outputs - 1) * w.stride - w.before + w.reach <= high:
        return w.size
    if w.outputs <= _MOST_COUNTS or _is_convolution(w):
        return x.table(_count_between, (w, low, high), (w.outputs,), x.dtype)
    counted = Window(high - low, w.size, w.stride, w.dilation, w.before + low, w.length + w.after - high)
    return _counted_in_kernel(x, axis, window_taps(counted), (-low, high - w.length))


def _count_between(window: Window, low: int, high: int) -> Host:
    first, end = window.taps_between(low, high)
    counts: Host = end - first
    return counts


def _tap_counts(x: Array, axis: int, taps: Taps) -> Array:
    if taps.outputs > _MOST_COUNTS:
        return _counted_in_kernel(x, axis, taps)
    return x.table(_adaptive_counts, (taps.length, taps.outputs), (taps.outputs,), x.dtype)


def _adaptive_counts(length: int, outputs: int) -> Host:
    edges = np.arange(outputs + 1) * length
    return -(-edges[1:] // outputs) - edges[:-1] // outputs


def _counted_in_kernel(x: Array, axis: int, taps: Taps, width: tuple[int, int] = (0, 0)) -> Array:
    """By pooling ones. They are made from a line of x, since constants would be folded into a table."""
    if not x.size:
        return 1
    line = x[*(slice(None) if a == axis else 0 for a in range(x.ndim))]
    ones = ((line == line) | np.isnan(line)).astype(x.dtype)
    ones = ones.apply(Pad((width,), "constant"), x.dtype.type(1)) if pads([width]) else ones
    return ones[None, None].apply(Resample("sum", (None, None, taps), "count taps"))[0, 0]


def _divided(sums: Array, counts: Sequence[Array]) -> Array:
    """By the product of one count for each axis: a number, or one for each output."""
    ends = range(len(counts) - 1, -1, -1)
    return sums / math.prod(n if is_number(n) else n[:, *[None] * end] for n, end in zip(counts, ends))


def _is_convolution(w: Window) -> bool:
    return w.outputs * minimum(w.size, w.length) > maximum(_MOST_TAPS, _MOST_READS * w.length)


def _windows(
    x: Array, name: str, size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil_mode: bool
) -> tuple[Windows, list[tuple[int, int]]]:
    """The windows, and the padding that was asked for. `ceil_mode` may add to that."""
    lengths = spatial_shape(x.shape, name)
    size = sizes(size, "kernel_size", len(lengths))
    windows, widths = [], []
    stride = size if stride is None else stride
    for length, taps, step, wanted, gap in by_axis(lengths, size, stride, padding, dilation):
        extent = (taps - 1) * gap + 1
        before, after = padding_pair(wanted, length, extent - 1, step)
        if max(before, after) >= extent:
            raise ShapeError(
                f"{name}'s padding {before, after} leaves a window of {extent} elements "
                f"with nothing but padding: use at most {extent - 1}"
            )
        widths.append((before, after))
        # A last window may run over the end, if it starts inside the input.
        last = ceil_div(before + length + after - extent, step) * step
        if ceil_mode and 0 <= last < before + length:
            after = last + extent - before - length
        windows.append(Window(length, taps, step, gap, before, after))
    check_fits_memory(x, [window.outputs for window in windows], name)
    return tuple(windows), widths
