"""A convolution of many images so small that much of each window is padding.

The GEMM skips a tap only if it is padding for all the rows of a tile. With the images as a last spatial axis,
those rows are one pixel of several images. On 2×2 images, a 3×3 window then takes 4 taps and not 9.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir.node import Node, apply
from ...ir.symbolic import less
from ...primitives.contraction import Conv
from ...primitives.geometry import Window
from ...primitives.views import reshape, transpose
from .gemm import schedule as gemm
from .gemm.tiling import windows_suit_matrices

# In a usual tile. Longer rows of pixels give tiles that skip taps as they are, and fewer images give none.
_ROWS = 6


def suits(node: Node, conv: Conv) -> bool:
    channels = node.inputs[1].shape[1]
    if channels < gemm.FEW_CHANNELS or len(conv.windows) > 2:
        return False
    if windows_suit_matrices(conv.dot, channels, conv.windows):  # They skip no tap.
        return False
    real, padded = math.prod(a.length for a in conv.windows), math.prod(a.padded for a in conv.windows)
    return bool(less(_ROWS - 1, node.shape[0]) * less(node.shape[-1], _ROWS) * less(3 * real, 2 * padded))


def lower(node: Node, conv: Conv) -> Node:
    (x, w), rank = node.inputs, node.ndim - 1
    x = reshape(transpose(x, (*range(1, x.ndim), 0)), (1, *x.shape[1:], x.shape[0]))
    conv = replace(conv, windows=(*conv.windows, Window(node.shape[0], 1)))
    y = gemm.lower_conv(apply(conv, x, reshape(w, (*w.shape, 1))), conv)
    return transpose(reshape(y, y.shape[1:]), (rank, *range(rank)))
