"""A convolution whose window is the whole image, as a matrix product, which need not reorder the weights."""

from __future__ import annotations

import math

from ...ir.node import Node, apply
from ...ir.symbolic import hint
from ...primitives.contraction import Convolution, Matmul
from ...primitives.elementwise import in_order
from ...primitives.geometry import pads_cheaply
from ...primitives.unfold import Unfold
from ...primitives.views import reshape, transpose
from .gemm.schedule import FEW_CHANNELS, lower_matmul
from .pad.schedule import padded_windows

# Fewer images than this do not repay packing the weights on each call.
_FEW_IMAGES = 32


def suits(conv: Convolution) -> bool:
    is_whole = all(a.outputs == 1 and a.size == a.length == a.padded for a in conv.windows)
    return conv.groups == 1 < conv.taps and not conv.dot and is_whole


def lower_conv(node: Node) -> Node:
    """The right factor is the one that is packed. Either order gives the same bits."""
    x, w = map(_as_rows, node.inputs)
    if w.is_constant or hint(x.shape[0]) >= min(hint(w.shape[0]), _FEW_IMAGES):
        return reshape(_product(x, _transposed(w)), node.shape)
    return reshape(in_order(_transposed(_product(w, _transposed(x)))), node.shape)


def suits_grad_weight(node: Node, conv: Convolution) -> bool:
    """Also for other windows on a few channels, if a copy of them is no larger. More are worth split-K."""
    dy, x = node.inputs
    is_shallow = conv.groups == 1 < conv.taps and not conv.dot and x.shape[1] < FEW_CHANNELS
    if not (suits(conv) or is_shallow):
        return False
    return dy.shape[0] * math.prod(dy.shape[2:]) <= dy.shape[1] and pads_cheaply(conv.windows)


def lower_grad_weight(node: Node, conv: Convolution) -> Node:
    (dy, x), pixels = node.inputs, range(node.ndim, 2 * node.ndim - 2)
    (x, windows), count = padded_windows(x, conv.windows), dy.shape[0] * math.prod(dy.shape[2:])
    x = transpose(apply(Unfold(windows), x), (0, *pixels, *range(1, node.ndim)))
    dy = reshape(transpose(dy, (1, 0, *range(2, dy.ndim))), (dy.shape[1], count))
    return reshape(_product(dy, reshape(x, (count, math.prod(node.shape[1:])))), node.shape)


def _as_rows(x: Node) -> Node:
    return reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def _transposed(matrix: Node) -> Node:
    return transpose(matrix, (1, 0))


def _product(a: Node, b: Node) -> Node:
    return lower_matmul(apply(Matmul(), a, b))
