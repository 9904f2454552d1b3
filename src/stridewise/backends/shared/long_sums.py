"""Cuts up a convolution or a matrix product whose sums are too long even for a kernel's blocked summation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir.dtypes import is_float
from ...ir.layout import Range
from ...ir.node import Node, apply, scalar
from ...primitives.contraction import Conv, terms_of
from ...primitives.elementwise import elementwise
from ...primitives.geometry import window_over
from ...primitives.reduction import Reduce
from ...primitives.views import broadcast, cut, reshape, transpose

# A few hundred blocks.
_MOST_TERMS = 1 << 17


def is_too_long(node: Node) -> bool:
    return is_float(node.dtype) and terms_of(node) > _MOST_TERMS


def lower_matmul(node: Node, lower_one: Callable[[Node], Node]) -> Node:
    """Split-K: a batch of GEMMs over equal splits of the depth, their sum, and one more for the rest."""
    a, b = node.inputs
    splits, rest = divmod(a.shape[-1], _MOST_TERMS)
    whole, tail = Range(splits * _MOST_TERMS), Range(splits * _MOST_TERMS, a.shape[-1])
    rows = reshape(cut(a, {-1: whole}), (*a.shape[:-1], splits, _MOST_TERMS))
    rows = transpose(rows, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2, a.ndim))
    columns = reshape(cut(b, {-2: whole}), (*b.shape[:-2], splits, _MOST_TERMS, b.shape[-1]))
    y = lower_one(apply(node.primitive, rows, columns))
    y = reshape(lower_one(apply(Reduce("sum", (y.ndim - 3,)), y)) if splits > 1 else y, node.shape)
    if not rest:
        return y
    return elementwise("add", y, lower_one(apply(node.primitive, cut(a, {-1: tail}), cut(b, {-2: tail}))))


def lower(node: Node, conv: Conv, lower_conv: Callable[[Node], Node]) -> Node:
    """The sum of two convolutions, each over half of the channels or of the window's longest axis."""
    x, w = node.inputs
    axis = max(range(1, w.ndim), key=w.shape.__getitem__)
    halves = []
    for span in (Range(w.shape[axis] // 2), Range(w.shape[axis] // 2, w.shape[axis])):
        if axis == 1:
            by_group = reshape(x, (x.shape[0], conv.groups, w.shape[1], *x.shape[2:]))
            x_half = reshape(cut(by_group, {2: span}), (x.shape[0], conv.groups * span.length, *x.shape[2:]))
            half = conv
        else:
            a = conv.windows[axis - 2]
            start = span.start * a.dilation - a.before
            sources, window = window_over(a.length, start, a.outputs, span.length, a.stride, a.dilation)
            if window is None:
                halves.append(broadcast(scalar(0, node.dtype), node.shape))
                continue
            windows = (*conv.windows[: axis - 2], window, *conv.windows[axis - 1 :])
            x_half, half = cut(x, {axis: sources}), replace(conv, windows=windows)
        halves.append(lower_conv(apply(half, x_half, cut(w, {axis: span}))))
    return elementwise("add", *halves)
