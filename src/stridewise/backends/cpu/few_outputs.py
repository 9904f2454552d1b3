"""Convolutions to one or two outputs, where a GEMM's vectors would be nearly empty.

A pointwise one is a reduction, whose vectors run along the inputs if those are last. Channels-first, it reads
a few planes at a time, where a register tile would read them all.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...ir.layout import channels_last
from ...ir.node import Node, apply
from ...primitives.contraction import ConvGradWeight, Convolution
from ...primitives.elementwise import elementwise, in_order
from ...primitives.reduction import Reduce
from ...primitives.views import broadcast, reshape, transpose
from .algorithm import is_channels_first, lanes_for
from .depthwise import weight_gradient as depthwise_gradient
from .reduce import schedule as reduce

# Each output reads x again, and sums the lanes of a vector. So many vectors of inputs repay that.
_FEWEST_VECTORS = 4


def suits(conv: Convolution, x: Node, outputs: int) -> bool:
    if outputs > 2 or conv.groups > 1 or conv.dot or not all(a.is_pointwise for a in conv.windows):
        return False
    if is_channels_first(x):
        return outputs == 1
    return x.strides[1] == 1 and x.shape[1] >= _FEWEST_VECTORS * lanes_for(x.dtype) * outputs


def lower_conv(node: Node) -> Node:
    x, w = node.inputs
    y = _summed(_by_pixel(x, (1, x.shape[1])), reshape(w, w.shape[:2]), [x.ndim])
    return transpose(reshape(y, y.shape[:-1]), (0, x.ndim - 1, *range(1, x.ndim - 1)))


def lower_grad_weight(node: Node) -> Node:
    dy, x = node.inputs
    pixels = [axis for axis, length in enumerate((x.shape[0], *x.shape[2:])) if length > 1]
    return reshape(
        _summed(_by_pixel(x, (1, x.shape[1])), _by_pixel(dy, (dy.shape[1], 1)), pixels), node.shape
    )


def has_short_rows(node: Node, conv: ConvGradWeight) -> bool:
    """Whether a weight gradient's vectors had better run along its many inputs than along the width."""
    (outputs, inputs, *_), many = node.shape, _FEWEST_VECTORS * lanes_for(node.dtype)
    if outputs > 2 or conv.groups > 1 or conv.dot or conv.taps == 1:
        return False
    return inputs >= many and conv.windows[-1].outputs < many


def lower_as_depthwise(node: Node, conv: ConvGradWeight) -> Node:
    """A weight gradient as that of a depthwise convolution, whose dy repeats the outputs for each input."""
    (dy, x), (outputs, inputs, *window) = node.inputs, node.shape
    images, _, *lengths = dy.shape
    dy = broadcast(reshape(dy, (images, 1, outputs, *lengths)), (images, inputs, outputs, *lengths))
    dy = reshape(in_order(dy, (0, *range(3, dy.ndim), 1, 2)), (images, inputs * outputs, *lengths))
    conv = replace(conv, groups=inputs)
    dw = reshape(depthwise_gradient.lower(apply(conv, dy, x), conv), (inputs, outputs, *window))
    return transpose(dw, (1, 0, *range(2, dw.ndim)))


def _by_pixel(x: Node, channels: tuple[int, int]) -> Node:
    """As (image, *spatial, output, input)."""
    return reshape(transpose(x, channels_last(x.ndim)), (x.shape[0], *x.shape[2:], *channels))


def _summed(a: Node, b: Node, axes: Iterable[int]) -> Node:
    terms, total = elementwise("multiply", a, b), Reduce("sum", tuple(axes))
    return reduce.lower(apply(total, terms), total) if total.axes else terms
