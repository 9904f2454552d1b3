"""Cuts up a convolution or a matrix product whose sums are too long even for a kernel's blocked summation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir.node import Node, apply, scalar
from ...primitives.contraction import Conv, Matmul
from ...primitives.elementwise import elementwise
from ...primitives.geometry import window_over
from ...primitives.reduction import Reduce
from ...primitives.views import broadcast, cut, reshape, transpose

# A few hundred blocks.
_MOST_TERMS = 1 << 17


def is_too_long(node: Node) -> bool:
    x, w = node.inputs
    return (x.shape[-1] if isinstance(node.primitive, Matmul) else w.size // w.shape[0]) > _MOST_TERMS


def lower_matmul(node: Node, lower_one: Callable[[Node], Node]) -> Node:
    """Split-K: a stack of products over equal parts of the depth, their sum, and a product for the rest."""
    a, b = node.inputs
    parts, rest = divmod(a.shape[-1], _MOST_TERMS)
    whole, tail = range(parts * _MOST_TERMS), range(parts * _MOST_TERMS, a.shape[-1])
    rows = reshape(cut(a, {-1: whole}), (*a.shape[:-1], parts, _MOST_TERMS))
    rows = transpose(rows, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2, a.ndim))
    columns = reshape(cut(b, {-2: whole}), (*b.shape[:-2], parts, _MOST_TERMS, b.shape[-1]))
    y = lower_one(apply(Matmul(), rows, columns))
    y = reshape(lower_one(apply(Reduce("sum", (y.ndim - 3,)), y)) if parts > 1 else y, node.shape)
    return (
        elementwise("add", y, lower_one(apply(Matmul(), cut(a, {-1: tail}), cut(b, {-2: tail}))))
        if rest
        else y
    )


def lower(node: Node, conv: Conv, lower_conv: Callable[[Node], Node]) -> Node:
    """The sum of two convolutions, each over half of the channels or of the window's longest axis."""
    x, w = node.inputs
    axis = max(range(1, w.ndim), key=w.shape.__getitem__)
    halves = []
    for elements in (range(w.shape[axis] // 2), range(w.shape[axis] // 2, w.shape[axis])):
        if axis == 1:
            by_group = reshape(x, (x.shape[0], conv.groups, w.shape[1], *x.shape[2:]))
            seen = reshape(
                cut(by_group, {2: elements}), (x.shape[0], conv.groups * len(elements), *x.shape[2:])
            )
            half = conv
        else:
            a = conv.windows[axis - 2]
            start = elements.start * a.dilation - a.before
            sources, window = window_over(a.length, start, a.outputs, len(elements), a.stride, a.dilation)
            if window is None:
                halves.append(broadcast(scalar(0, node.dtype), node.shape))
                continue
            windows = (*conv.windows[: axis - 2], window, *conv.windows[axis - 1 :])
            seen, half = cut(x, {axis: sources}), replace(conv, windows=windows)
        halves.append(lower_conv(apply(half, seen, cut(w, {axis: elements}))))
    return elementwise("add", *halves)
