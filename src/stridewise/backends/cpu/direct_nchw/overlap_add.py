"""A long window to one or two channels, as a convolution to more channels and an overlap-add.

With one output the kernel loads a vector for each multiply-add, and with six it loads one for six of them. So
each of a few neighbouring taps becomes an output channel, which takes every sixth tap from there on. The
result is the sum of those channels, each shifted by its first tap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from ....ir.layout import Range
from ....ir.node import Node, apply, scalar
from ....primitives.contraction import Conv
from ....primitives.elementwise import elementwise
from ....primitives.geometry import window_over
from ....primitives.views import broadcast, cut, reshape, transpose
from .schedule import MOST_OUTPUTS

# The sum is a pass over memory. It takes about as long as this many terms of each output.
_FEWEST_TERMS = 256


def suits(node: Node, conv: Conv) -> bool:
    """The added channels are no more than x has, and their rows are only a little longer."""
    (outputs, inputs, *_), last = node.inputs[1].shape, conv.windows[-1]
    is_long = last.size >= 2 * MOST_OUTPUTS and inputs * conv.taps >= _FEWEST_TERMS and last.stride == 1
    is_narrow = conv.groups == 1 and outputs <= 2 and inputs >= MOST_OUTPUTS
    return is_long and is_narrow and last.outputs >= 8 * MOST_OUTPUTS * last.dilation


def lower(node: Node, conv: Conv, lower_conv: Callable[[Node], Node]) -> Node:
    (x, w), (*outer, a) = node.inputs, conv.windows
    outputs, shifts = w.shape[0], MOST_OUTPUTS // w.shape[0]
    taps = a.size // shifts

    def convolved(w: Node, first: int, length: int, dilation: int) -> Node | None:
        """None if it meets only padding."""
        start = first * a.dilation - a.before
        sources, window = window_over(a.length, start, length, w.shape[-1], 1, dilation)
        if window is None:
            return None
        return lower_conv(apply(replace(conv, windows=(*outer, window)), cut(x, {-1: sources}), w))

    whole = reshape(cut(w, {-1: Range(taps * shifts)}), (*w.shape[:-1], taps, shifts))
    whole = reshape(transpose(whole, (w.ndim, *range(w.ndim))), (shifts * outputs, *w.shape[1:-1], taps))
    wide = convolved(whole, 0, a.outputs + (shifts - 1) * a.dilation, shifts * a.dilation)
    left = Range(taps * shifts, a.size)
    terms = [convolved(cut(w, {-1: left}), left.start, a.outputs, a.dilation)] if left.length else []
    for shift in range(shifts):
        channels, first = Range(shift * outputs, (shift + 1) * outputs), shift * a.dilation
        terms.append(wide and cut(wide, {1: channels, -1: Range(first, first + a.outputs)}))
    zeros = broadcast(scalar(0, node.dtype), node.shape)
    return functools.reduce(functools.partial(elementwise, "add"), (term or zeros for term in terms))
