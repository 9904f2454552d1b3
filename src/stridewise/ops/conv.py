"""Convolution."""

from __future__ import annotations

import numpy as np

from ..errors import ShapeError
from ..graph.eager import Array, operation
from ..ir.layout import Shape
from ..ir.node import apply
from ..primitives.contraction import Conv
from ..primitives.pad import Mode, pad
from .activations import activate
from .channels import per_channel
from .windows import Padding, Sizes, make_windows, spatial_shape, whole_number

_MODES: dict[str, Mode] = {
    "zeros": "constant",
    "constant": "constant",
    "replicate": "edge",
    "edge": "edge",
    "circular": "wrap",
    "wrap": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
}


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
    out: Array | None = None,
) -> Array:
    """Convolves `x`, of shape (batch, channels, *spatial), over 1 to 3 spatial axes.

    `weight` has shape (outputs, channels // groups, *window). As in PyTorch this is a cross-correlation,
    unless `flip_kernel` is set. `padding` is a number, one for each axis, a (before, after) pair for each
    axis, "valid", "same", "full" or "causal". `activation` names one to apply after the bias.
    """
    lengths = spatial_shape(x.shape, "conv")
    groups = whole_number(groups, "groups", 1)
    _check_weight(x.shape, weight.shape, groups)
    if not isinstance(padding_mode, str) or padding_mode not in _MODES:
        raise ValueError(f"padding_mode={padding_mode!r} is unknown: use one of {', '.join(_MODES)}")
    windows = make_windows(lengths, weight.shape[2:], stride, padding, dilation, odd_first=bool(flip_kernel))
    if flip_kernel:
        weight = np.flip(weight, tuple(range(2, weight.ndim)))
    source = x.node
    if _MODES[padding_mode] != "constant":
        source = pad(source, [(0, 0), (0, 0), *((w.before, w.after) for w in windows)], _MODES[padding_mode])
        windows = tuple(window.without_padding() for window in windows)
    y = x.with_node(apply(Conv(windows, groups), source, weight.node))
    if bias is not None:
        y = y + per_channel(bias, y, "conv's `bias`")
    return activate(y, activation)


def _check_weight(x: Shape, weight: Shape, groups: int) -> None:
    if len(weight) != len(x) or 0 in weight[2:]:
        raise ShapeError(
            f"conv's weight has shape {weight}, and x of shape {x} needs "
            f"(outputs, channels // groups, *window) with a window of {len(x) - 2} positive sizes"
        )
    for count, what in ((x[1], "channels of x"), (weight[0], "output channels of weight")):
        if count % groups:
            raise ShapeError(f"groups={groups} does not divide the {count} {what}")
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
