"""Convolutions that are mostly padding, as when the padding or the dilation is far larger than the input.

Taps and outputs that meet only padding are cut off, and their results are zeros. A 3×3 window at a dilation
and padding of 2048 is thus, on a small image, a pointwise convolution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.layout import Range, Shape, ceil_div
from ...ir.node import Node, apply, scalar
from ...primitives.assemble import assemble_in_place
from ...primitives.contraction import Conv, ConvGradInput, Convolution
from ...primitives.geometry import Window, pads_cheaply, window_over
from ...primitives.views import broadcast, cut

Lower = Callable[[Node], Node]


class _Kept(NamedTuple):
    """The indices that are left along one axis of each array."""

    x: Range
    w: Range
    y: Range
    window: Window | None  # None if all is padding.


def _kept(a: Window, taps: Range) -> _Kept:
    """Drops those of `taps` that no output brings to the input, and then the outputs that none does."""

    def landing(among: Range, step: int, others: Range, others_step: int) -> Range:
        first = ceil_div(a.before - others.last * others_step, step)
        end = ceil_div(a.before + a.length - others.start * others_step, step)
        return Range(max(first, among.start), min(end, among.stop))

    taps = landing(taps, a.dilation, Range(a.outputs), a.stride)
    outputs = landing(Range(a.outputs), a.stride, taps, a.dilation) if taps.length else taps
    if not outputs.length:
        return _Kept(outputs, taps, outputs, None)
    start = outputs.start * a.stride + taps.start * a.dilation - a.before
    dilation = a.dilation if taps.length > 1 else 1
    sources, window = window_over(a.length, start, outputs.length, taps.length, a.stride, dilation)
    return _Kept(sources, taps, outputs, window)


def is_worth_trimming(conv: Convolution) -> bool:
    """A usual window is left alone on all but one pixel, since each tiny size would be a class of its own."""
    if pads_cheaply(conv.windows) and not any(a.size > 1 == a.length for a in conv.windows):
        return False
    kept = ((a, _kept(a, Range(a.size)).window) for a in conv.windows)
    return any(not left or left.padded < a.padded for a, left in kept)


def is_worth_halving(conv: Convolution) -> bool:
    """Of a trimmed window: whether its padding dwarfs both the input and the weights.

    With no dilation and no stride, each axis is padded to at most twice the window and the input.
    """
    return not pads_cheaply(conv.windows) and math.prod(a.padded for a in conv.windows) > 8 * conv.taps


def trimmed(node: Node, conv: Convolution, lower: Lower) -> Node:
    return _part(node, conv, [Range(a.size) for a in conv.windows], lower)


def halved(node: Node, conv: Convolution, lower: Lower) -> Node:
    """A weight gradient as those of two halves of its window, each of which needs less padding."""
    axis, a = max(enumerate(conv.windows), key=lambda pair: pair[1].padded / pair[1].length)
    halves, regions = [], []
    for half in Range(a.size // 2), Range(a.size // 2, a.size):
        taps = [half if n == axis else Range(w.size) for n, w in enumerate(conv.windows)]
        halves.append(_part(node, conv, taps, lower))
        regions.append((*map(Range, node.shape[:2]), *taps))
    return assemble_in_place(node.shape, regions, halves)


def _part(node: Node, conv: Convolution, taps: Sequence[Range], lower: Lower) -> Node:
    """What those taps give. Of a weight gradient that is just their own weights."""
    x, w, y, windows = zip(*map(_kept, conv.windows, taps))
    shape = node.shape
    if isinstance(conv, Conv):
        operands, result = (x, w), y
    elif isinstance(conv, ConvGradInput):
        operands, result = (y, w), x
    else:
        operands, shape = (y, x), (*shape[:2], *(span.length for span in taps))
        result = tuple(Range(kept.start - span.start, kept.stop - span.start) for kept, span in zip(w, taps))
    if not all(windows):
        return broadcast(scalar(0, node.dtype), shape)
    inputs = (cut(array, dict(enumerate(spans, 2))) for array, spans in zip(node.inputs, operands))
    return _among_zeros(lower(apply(replace(conv, windows=windows), *inputs)), result, shape)


def _among_zeros(x: Node, spans: Sequence[Range], shape: Shape) -> Node:
    inside = (*map(Range, shape[:2]), *spans)
    borders = [
        (*inside[:axis], side, *map(Range, shape[axis + 1 :]))
        for axis, span in enumerate(inside)
        for side in (Range(span.start), Range(span.stop, shape[axis]))
        if side.length
    ]
    zeros = [broadcast(scalar(0, x.dtype), tuple(span.length for span in border)) for border in borders]
    return assemble_in_place(shape, [inside, *borders], [x, *zeros], x.order) if borders else x
