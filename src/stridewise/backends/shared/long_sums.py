"""Cuts a convolution with very many terms to an output in two, since one float32 sum of them would drift."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir.dtypes import FLOAT32
from ...ir.node import Node, apply, scalar
from ...primitives.contraction import Conv
from ...primitives.elementwise import elementwise
from ...primitives.geometry import window_over
from ...primitives.views import broadcast, cut, reshape

# Equal terms are the worst case, and this many of them err by just under 1e-4 of their sum.
_MOST_TERMS = 6144


def is_too_long(node: Node, conv: Conv) -> bool:
    return node.dtype == FLOAT32 and node.inputs[1].shape[1] * conv.taps > _MOST_TERMS


def lower(node: Node, conv: Conv, lower_conv: Callable[[Node], Node]) -> Node:
    x, w = node.inputs
    axis = max(range(1, w.ndim), key=w.shape.__getitem__)
    halves = []
    for cells in (range(w.shape[axis] // 2), range(w.shape[axis] // 2, w.shape[axis])):
        if axis == 1:
            by_group = reshape(x, (x.shape[0], conv.groups, w.shape[1], *x.shape[2:]))
            seen = reshape(cut(by_group, {2: cells}), (x.shape[0], conv.groups * len(cells), *x.shape[2:]))
            half = conv
        else:
            a = conv.windows[axis - 2]
            start = cells.start * a.dilation - a.before
            sources, window = window_over(a.length, start, a.outputs, len(cells), a.stride, a.dilation)
            if window is None:
                halves.append(broadcast(scalar(0, node.dtype), node.shape))
                continue
            windows = (*conv.windows[: axis - 2], window, *conv.windows[axis - 1 :])
            seen, half = cut(x, {axis: sources}), replace(conv, windows=windows)
        halves.append(lower_conv(apply(half, seen, cut(w, {axis: cells}))))
    return elementwise("add", *halves)
