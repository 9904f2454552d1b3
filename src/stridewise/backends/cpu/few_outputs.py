"""A pointwise convolution from many channels-last inputs to one or two outputs, as a reduction.

A GEMM's vectors run along the outputs, and would be nearly empty. A reduction's run along the inputs.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...ir.layout import channels_last
from ...ir.node import Node, apply
from ...primitives.contraction import Convolution
from ...primitives.elementwise import elementwise
from ...primitives.reduction import Reduce
from ...primitives.views import reshape, transpose
from .algorithm import lanes_for
from .reduce import schedule as reduce

# Each output reads x again, and sums the lanes of a vector. So many vectors of inputs repay that.
_FEWEST_VECTORS = 4


def suits(conv: Convolution, x: Node, outputs: int) -> bool:
    if outputs > 2 or conv.groups > 1 or conv.dot or not all(a.is_pointwise for a in conv.windows):
        return False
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


def _by_pixel(x: Node, channels: tuple[int, int]) -> Node:
    """As (image, *spatial, output, input)."""
    return reshape(transpose(x, channels_last(x.ndim)), (x.shape[0], *x.shape[2:], *channels))


def _summed(a: Node, b: Node, axes: Iterable[int]) -> Node:
    terms, total = elementwise("multiply", a, b), Reduce("sum", tuple(axes))
    return reduce.lower(apply(total, terms), total) if total.axes else terms
