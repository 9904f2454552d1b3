"""Convolution and pooling."""

import functools
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import (
    Array,
    arange,
    checked_window,
    constant,
    is_float,
    sample,
    specialised,
)
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.scattering import scattered
from stridewise.onnx._operators.table import Flag, Ints, operator
from stridewise.onnx._values import along

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Widths: TypeAlias = list[tuple[int, int]]


class _Window(NamedTuple):
    size: list[int]
    stride: list[int]
    dilation: list[int]
    padding: Widths

    @property
    def extent(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation)]

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}


def _window(x: Array, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad) -> _Window:
    rank = x.ndim - 2
    explicit = list(zip(pads, pads[rank:])) if pads and auto_pad == "NOTSET" else [0] * rank
    wanted = ["same"] * rank if auto_pad.startswith("SAME") else explicit
    named = {"kernel_shape": size, "strides": strides or 1, "dilations": dilations or 1}
    window = _Window(*checked_window(x.shape, wanted, auto_pad == "SAME_LOWER", **named))
    if len(pads) not in (0, 2 * rank):
        raise ShapeError(f"its pads {pads} must be two numbers for each of {rank} spatial axes")
    padded = [length + sum(width) for length, width in zip(x.shape[2:], window.padding)]
    check_size([*x.shape[:2], *padded], x.dtype, "its padded input")
    return window


def _kernel(w: Array, kernel_shape: Ints) -> Ints:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ShapeError(f"its kernel_shape {kernel_shape} is not that of its weight")
    return list(w.shape[2:])


def conv_options(
    x: Array,
    w: Array,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> dict[str, Any]:
    """The keywords of `sw.conv`."""
    return {
        "groups": group,
        **_window(x, _kernel(w, kernel_shape), strides, dilations, pads, auto_pad).options,
    }


@operator("Conv", passes_to=conv_options)
def conv(x: Array, w: Array, bias: Array = None, **attributes: Any) -> Array:
    return sw.conv(x, w, bias, **conv_options(x, w, **attributes))


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window = _window(x, _kernel(w, kernel_shape), strides, dilations, pads, auto_pad)
    lengths, rank = x.shape[2:], x.ndim - 2
    extra = output_padding or [0] * rank
    if len(extra) != rank or min(extra) < 0 or len(output_shape) not in (0, rank, x.ndim):
        raise ShapeError(f"its output_padding {extra} or output_shape {output_shape} does not fit its input")
    full = [(n - 1) * s + extent + e for n, s, extent, e in zip(lengths, window.stride, window.extent, extra)]
    check_size([x.shape[0], w.shape[1] * group, *full], x.dtype, "its uncropped result")
    crops = window.padding
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * step for n, step in zip(lengths, window.stride)]
        totals = [have - want for have, want in zip(full, wanted)]
        starts = [max(0, (total + (auto_pad != "SAME_UPPER")) // 2) for total in totals]
        crops = [(start, total - start) for start, total in zip(starts, totals)]
    # Pixels past the last window's end hold only the bias. `output_padding` adds up to a stride of them.
    added = [max(0, e - after) for e, (_, after) in zip(extra, crops)]
    padding = [(before, max(0, after - e)) for e, (before, after) in zip(extra, crops)]
    window = window._replace(padding=padding)
    if all(n < step for n, step in zip(added, window.stride)):
        return sw.conv_transpose(x, w, bias, output_padding=added, groups=group, **window.options)
    y = sw.conv_transpose(x, w, groups=group, **window.options)
    y = sw.pad(y, [(0, 0), (0, 0), *((0, n) for n in added)])
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ShapeError(f"its bias has shape {bias.shape}: it needs {y.shape[1]} values, one a channel")
    return y if bias is None else y + bias.reshape(bias.shape + (1,) * rank)


def _coordinates(lengths: Ints, axis: int) -> Array:
    """Along one axis, of all the points of a grid in row-major order."""
    return np.broadcast_to(along(arange(lengths[axis]), axis, len(lengths)), lengths).reshape(-1)


def _deformed_taps(offsets: Array, lengths: Ints, outputs: Ints, window: _Window) -> tuple[Array, Array]:
    """The pixels around each moved point, or -1 outside the image, and their interpolation weights.

    The offsets are (batch, window, axis, output), and the results (batch, corner, window, output).
    """
    corners: list[tuple[Array, Array]] = [(0, 1)]
    for axis, length in enumerate(lengths):
        starts = _coordinates(outputs, axis) * window.stride[axis] - window.padding[axis][0]
        regular = _coordinates(window.size, axis)[:, None] * window.dilation[axis] + starts
        whole = np.floor(offsets[:, :, axis])
        low, fraction = (
            regular + whole.clip(-(2.0**62), 2.0**62).astype(np.int64),
            offsets[:, :, axis] - whole,
        )
        corners = [
            (
                np.where((pixel >= 0) & (side >= 0) & (side < length), pixel * length + side, -1),
                weight * share,
            )
            for pixel, weight in corners
            for side, share in ((low, 1 - fraction), (low + 1, fraction))
        ]
    pixels, weights = (np.stack(arrays, 1) for arrays in zip(*corners))
    return pixels, weights


@operator("DeformConv", widens=True)
def deformable_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    """Samples each window into a column, and multiplies those by the weights."""
    window = _window(x, _kernel(w, kernel_shape), strides, dilations, pads, "NOTSET")
    plain = sw.conv(x, w, bias, groups=group, **window.options)  # For its checks and its shape only.
    (batch, channels, *lengths), outputs, taps = x.shape, plain.shape[2:], math.prod(window.size)
    if offset_group < 1 or channels % offset_group:
        raise ShapeError(f"its offset_group {offset_group} must divide its {channels} channels")
    for name, given, count in (("offsets", offsets, len(lengths)), ("mask", mask, 1)):
        if given is not None and given.shape != (wanted := (batch, offset_group * taps * count, *outputs)):
            raise ShapeError(f"its {name} must have shape {wanted}")
    if not (x.size and plain.size):
        return plain
    images, points = batch * offset_group, math.prod(outputs)
    check_size([batch, channels, taps, points], x.dtype, "its sampled windows")
    pixels, weights = _deformed_taps(offsets.reshape(images, taps, -1, points), lengths, outputs, window)
    weights = weights if mask is None else weights * mask.reshape(images, 1, taps, points)
    pixels, weights = (a.reshape(images, 1, -1, taps * points) for a in (pixels, weights))
    columns = sample(x.reshape(images, -1, math.prod(lengths)), pixels, weights)
    y = (w.reshape(group, w.shape[0] // group, -1) @ columns.reshape(batch, group, -1, points)).reshape(
        plain.shape
    )
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("Col2Im")
def columns_to_image(
    x: Array, image: Ints, block: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Array:
    if x.ndim != 3 or min(block, default=0) < 1:
        raise ShapeError(f"it takes three axes, and a block of positive lengths, not {block}")
    check_size(shape := (x.shape[0], x.shape[1] // math.prod(block), *image), x.dtype, "its result")
    window = _window(_zeros(shape, x), specialised(block), strides, dilations, pads, "NOTSET")
    y = sw.fold(x if is_float(x.dtype) else x.astype(np.float64), image, window.size, **window.options)
    return y.astype(x.dtype)


def _zeros(shape: Ints, like: Array) -> Array:
    return np.broadcast_to(constant(0, like.dtype), shape)


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
    node: Node,
) -> Array:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool = functools.partial(sw.max_pool, x, window.size, ceil_mode=bool(ceil_mode), **window.options)
    if any(node.outputs[1:]):
        y, indices = pool(return_indices=True)
        return y.astype(x.dtype), _flat_indices(indices, x.shape, column_major=bool(storage_order))
    return pool().astype(x.dtype)


def _flat_indices(indices: Array, shape: tuple[int, ...], column_major: bool) -> Array:
    """From indices within one channel of one image to indices in the whole array."""
    lengths = shape[2:]
    if column_major:
        indices = sum(
            indices // math.prod(lengths[axis + 1 :]) % length * math.prod(lengths[:axis])
            for axis, length in enumerate(lengths)
        )
    channels = arange(math.prod(shape[:2])).reshape(shape[:2] + (1,) * len(lengths))
    return indices + channels * math.prod(lengths)


@operator("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    rank = len(_spatial_axes(x))
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if not rank == len(kernel_shape) == len(strides) == len(pads) / 2:
        raise ShapeError(f"its kernel_shape, strides and pads do not fit {rank} spatial axes")
    axes = zip(x.shape[2:], strides, kernel_shape, pads, pads[rank:])
    least = [*x.shape[:2], *((n - 1) * step + size - before - after for n, step, size, before, after in axes)]
    shape = least if output_shape is None else output_shape
    if indices.shape != x.shape or len(shape) != x.ndim or tuple(shape[:2]) != x.shape[:2]:
        raise ShapeError(f"its indices must have its input's shape, and {shape} its batch and channels")
    check_size(shape, x.dtype, "its result")
    zeros = _zeros([math.prod(shape)], x)
    return scattered(zeros, indices.ravel(), x.ravel(), 0, "none", "MaxUnpool's `I`").reshape(shape)


@operator("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    counts_padding = bool(count_include_pad) or not any(map(any, window.padding))
    options = window.options | {"ceil_mode": bool(ceil_mode), "count_include_pad": counts_padding}
    return sw.avg_pool(x, window.size, **options)


@operator("LpPool", widens=True)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    # The overhang of `ceil_mode` adds nothing to a sum, where sw.lp_pool would scale the sum up.
    sums = sw.avg_pool(_powers(x, p), window.size, **_with_overhang(x, window, ceil_mode).options)
    return (sums * math.prod(window.size)) ** (1 / p)


def _powers(x: Array, p: int) -> Array:
    if p < 1:
        raise ValueError(f"its p must be at least 1, not {p}")
    return abs(x) ** float(p)


def _with_overhang(x: Array, window: _Window, ceil_mode: Flag) -> _Window:
    """Pads the end as far as the last window runs over it, if that window starts inside the input."""
    padding = []
    for length, extent, step, (before, after) in zip(
        x.shape[2:], window.extent, window.stride, window.padding
    ):
        last = math.ceil((before + length + after - extent) / step) * step
        runs_over = ceil_mode and 0 <= last < before + length
        padding.append((before, last + extent - before - length if runs_over else after))
    return window._replace(padding=padding)


def _spatial_axes(x: Array) -> tuple[int, ...]:
    if x.ndim < 3:
        raise ShapeError("it takes an array of shape (batch, channels, *spatial)")
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(_spatial_axes(x), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(_spatial_axes(x), keepdims=True)


@operator("GlobalLpPool", widens=True)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return _powers(x, p).sum(_spatial_axes(x), keepdims=True) ** (1 / p)
