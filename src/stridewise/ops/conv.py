"""Convolution, its transpose and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..interop.arrays import as_argument
from ..ir.devices import device_of
from ..ir.dtypes import FLOAT32, compute_dtype, is_float
from ..ir.layout import Shape
from ..ir.node import Array
from ..ir.symbolic import specialised
from ..primitives.contraction import Conv, ConvGradInput, ConvGradWeight, Convolution
from ..primitives.geometry import Window, Windows
from ..primitives.pad import Pad, pads
from ..runtime.program import backend_of
from ..trace.tracing import Traced, placeholder
from .activations import activate
from .borders import border_of, pad_widths
from .channels import per_channel
from .padding import mode_of
from .windows import Padding, Sizes, make_windows, spatial_shape, transposed_windows, whole_number


class _Geometry(NamedTuple):
    """A convolution's arguments, checked once for the forward pass and both gradients."""

    windows: Windows  # After the border, if there is one.
    groups: int
    border: Pad | None  # Padding other than zeros is a step of its own.
    flips: bool
    algorithm: str

    def apply(self, kind: type[Convolution], first: Array, second: Array) -> Array:
        result = first.apply(kind(self.windows, self.groups, self.algorithm), second)
        if self.algorithm not in ("auto", "fastest"):
            names = backend_of(first.trace.device).algorithms(result.node)
            if not isinstance(self.algorithm, str) or self.algorithm not in names:
                choices = ", ".join(["auto", "fastest", *names])
                raise ValueError(f"algorithm={self.algorithm!r} cannot run this call: use {choices}")
        return result

    def bordered(self, x: Array) -> Array:
        return x.apply(self.border, x.dtype.type(0)) if self.border else x

    def flipped(self, w: Array) -> Array:
        return np.flip(w, tuple(range(2, w.ndim))) if self.flips else w

    def check_dy(self, dy: Shape, x: Shape, w: Shape, name: str) -> None:
        y = (x[0], w[0], *(window.outputs for window in self.windows))
        if dy != y:
            raise ShapeError(f"{name}'s dy has shape {dy}, and the convolution of {x} with {w} has {y}")


def _geometry(
    name: str,
    x: Shape,
    w: Shape,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip_kernel: bool = False,
    algorithm: str = "auto",
) -> _Geometry:
    lengths, groups = spatial_shape(x, name), whole_number(groups, "groups", 1)
    _check_weight(name, x, w := specialised(w), groups)
    windows = make_windows(lengths, w[2:], stride, padding, dilation, odd_first=bool(flip_kernel))
    mode = mode_of(padding_mode, "padding_mode")
    widths = pad_widths(windows)
    geometry = _Geometry(windows, groups, None, bool(flip_kernel), algorithm)
    if mode == "constant" or not pads(widths):
        return geometry
    return geometry._replace(windows=tuple(a.without_padding() for a in windows), border=Pad(widths, mode))


@operation("x", "weight", "bias")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip_kernel: bool = False,
    activation: str | None = None,
    algorithm: str = "auto",
    out: Array | None = None,
) -> Array:
    """Convolves `x`, of shape (batch, channels, *spatial), over 1 to 3 spatial axes.

    `weight` has shape (outputs, channels // groups, *window). As in PyTorch this is a cross-correlation,
    unless `flip_kernel` is set. `padding` is a number, one for each axis, a (before, after) pair for each
    axis, "valid", "same", "full" or "causal". `activation` names one to apply after the bias.
    `algorithm` is "auto" (a fixed rule), "fastest" (timed once and remembered) or one of `conv_algorithms`.
    """
    w = weight.shape
    g = _geometry("conv", x.shape, w, stride, padding, dilation, groups, padding_mode, flip_kernel, algorithm)
    x = g.bordered(x)
    if (border := border_of(x)) and border.fill == 0:
        x, g = border.inside, g._replace(windows=tuple(map(Window.around, g.windows, border.pad.widths[2:])))
    return _finish(g.apply(Conv, x, g.flipped(weight)), bias, activation, "conv")


def conv_primitive(x: Shape, weight: Shape, **options: Any) -> Conv:
    """For `conv`'s options, with no padding but zeros."""
    return Conv(*_geometry("conv", x, weight, **options)[:2])


@operation("x", "weight", "bias")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip_kernel: bool = False,
    activation: str | None = None,
    algorithm: str = "auto",
    out: Array | None = None,
) -> Array:
    """The adjoint of `conv`, for `weight` of shape (channels, outputs // groups, *window).

    With "same" padding an axis of length n gets length n * stride.
    """
    lengths, groups = spatial_shape(x.shape, "conv_transpose"), whole_number(groups, "groups", 1)
    if weight.ndim != x.ndim or 0 in weight.shape[2:] or weight.shape[0] != x.shape[1]:
        raise ShapeError(
            f"conv_transpose's weight has shape {weight.shape}, and x of shape {x.shape} needs "
            f"({x.shape[1]}, outputs // groups, *window) with a window of {len(lengths)} positive sizes"
        )
    _check_divides(groups, x.shape[1], "channels of x")
    flips = bool(flip_kernel)
    windows = transposed_windows(lengths, weight.shape[2:], stride, padding, output_padding, dilation, flips)
    extra = [window.outputs - length for window, length in zip(windows, lengths)]
    if any(extra):
        x = x.apply(Pad(((0, 0), (0, 0), *((0, n) for n in extra)), "constant"), x.dtype.type(0))
    g = _Geometry(windows, groups, None, flips, algorithm)
    return _finish(g.apply(ConvGradInput, x, g.flipped(weight)), bias, activation, "conv_transpose")


@operation("dy", "weight", sizes=("input_shape",))
def conv_grad_input(
    dy: Array,
    weight: Array,
    input_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip_kernel: bool = False,
    algorithm: str = "auto",
    out: Array | None = None,
) -> Array:
    """The gradient of `conv` in an `x` of shape `input_shape`, given the gradient `dy` of its result."""
    name, x, w = "conv_grad_input", _shape(input_shape, "input_shape"), weight.shape
    g = _geometry(name, x, w, stride, padding, dilation, groups, padding_mode, flip_kernel, algorithm)
    g.check_dy(dy.shape, x, w, name)
    dx = g.apply(ConvGradInput, dy, g.flipped(weight))
    return g.border.gradient(0, dx, None, placeholder(x, dx.dtype), None) if g.border else dx


@operation("dy", "x")
def conv_grad_weight(
    dy: Array,
    x: Array,
    weight_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip_kernel: bool = False,
    algorithm: str = "auto",
    out: Array | None = None,
) -> Array:
    """The gradient of `conv` in a weight of shape `weight_shape`, given the gradient `dy` of its result."""
    name, w = "conv_grad_weight", _shape(weight_shape, "weight_shape")
    g = _geometry(name, x.shape, w, stride, padding, dilation, groups, padding_mode, flip_kernel, algorithm)
    g.check_dy(dy.shape, x.shape, w, name)
    return g.flipped(g.apply(ConvGradWeight, dy, g.bordered(x)))


def conv_algorithms(
    x: Array,
    weight: Array,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip_kernel: bool = False,
) -> list[str]:
    """The names of the algorithms that can run this `conv`."""
    given = {"conv_algorithms' `x`": x, "conv_algorithms' `weight`": weight}
    arrays = {what: a if isinstance(a, Traced) else as_argument(a, what) for what, a in given.items()}
    device = x.trace.device if isinstance(x, Traced) else device_of(arrays)
    dtype = compute_dtype(next((a.dtype for a in arrays.values() if is_float(a.dtype)), FLOAT32))
    x, w = (placeholder(array.shape, dtype) for array in arrays.values())
    g = _geometry("conv", x.shape, w.shape, stride, padding, dilation, groups, padding_mode, flip_kernel)
    return backend_of(device).algorithms(g.apply(Conv, g.bordered(x), w).node)


def _finish(y: Array, bias: Array | None, activation: str | None, name: str) -> Array:
    return activate(y if bias is None else y + per_channel(bias, y, f"{name}'s `bias`"), activation)


def _shape(value: Any, name: str) -> Shape:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a tuple of lengths, not {value!r}")
    return tuple(whole_number(length, f"each of {name}", 0) for length in value)


def _check_divides(groups: int, count: int, what: str) -> None:
    if count % groups:
        remedy = f"use a divisor, such as {math.gcd(groups, count)}"
        raise ShapeError(f"groups={groups} does not divide the {count} {what}: {remedy}")


def _check_weight(name: str, x: Shape, weight: Shape, groups: int) -> None:
    if len(weight) != len(x) or 0 in weight[2:]:
        raise ShapeError(
            f"{name}'s weight has shape {weight}, and x of shape {x} needs "
            f"(outputs, channels // groups, *window) with a window of {len(x) - 2} positive sizes"
        )
    _check_divides(groups, x[1], "channels of x")
    _check_divides(groups, weight[0], "output channels of weight")
    if weight[1] * groups != x[1]:
        remedy = f"give it {x[1] // groups} on axis 1"
        if x[-1] == weight[1] * groups:
            remedy = f"if x is channels-last, pass x.transpose{(0, len(x) - 1, *range(1, len(x) - 1))}"
        elif weight[1] and x[1] % weight[1] == 0:
            remedy += f", or pass groups={x[1] // weight[1]}"
        raise ShapeError(
            f"x of shape {x} has {x[1]} channels, and weight of shape {weight} with groups={groups} "
            f"expects {weight[1] * groups}: {remedy}"
        )
