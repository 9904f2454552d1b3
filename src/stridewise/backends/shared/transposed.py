"""The input gradient, which is the transposed convolution, as forward convolutions with no inserted zeros.

Outputs a stride apart form a *phase*. Each phase is a convolution of dy, with no stride, by those taps that
reach it, and is written to its own pixels of the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...ir.layout import Range
from ...ir.node import Node, apply, scalar
from ...primitives.assemble import assemble_in_place
from ...primitives.contraction import Conv, ConvGradInput
from ...primitives.geometry import Window, window_over
from ...primitives.views import broadcast, cut, reshape, transpose


class _Phase(NamedTuple):
    outputs: Range
    taps: Range  # Last first, since the weights are flipped.
    sources: Range
    window: Window | None  # None if nothing reaches it.


def _phases(w: Window) -> list[_Phase]:
    common, phases = math.gcd(w.stride, w.dilation), []
    for first in range(min(w.stride, w.length)):
        outputs, gap = Range(first, w.length, w.stride), w.dilation // common
        reaching = (t for t in reversed(range(w.size)) if (first + w.before - t * w.dilation) % w.stride == 0)
        taps = Range(next(reaching, -1), -1, -(w.stride // common))
        start = (first + w.before - taps.start * w.dilation) // w.stride
        phases.append(
            _Phase(outputs, taps, *window_over(w.outputs, start, outputs.length, taps.length, 1, gap))
        )
    return phases


def swapped(w: Node, groups: int) -> Node:
    """The weights with each group's inputs and outputs exchanged."""
    outputs, inputs, *window = w.shape
    w = reshape(w, (groups, outputs // groups, inputs, *window))
    return reshape(transpose(w, (0, 2, 1, *range(3, w.ndim))), (groups * inputs, outputs // groups, *window))


def lower(node: Node, conv: ConvGradInput, dy: Node, lower_conv: Callable[[Node], Node]) -> Node:
    w, regions, parts, order = swapped(node.inputs[1], conv.groups), [], [], None
    for phases in itertools.product(*map(_phases, conv.windows)):
        regions.append((*map(Range, node.shape[:2]), *(phase.outputs for phase in phases)))
        windows = tuple(phase.window for phase in phases if phase.window)
        if len(windows) < len(phases):
            parts.append(broadcast(scalar(0, node.dtype), tuple(r.length for r in regions[-1])))
            continue
        sources = cut(dy, {axis: phase.sources for axis, phase in enumerate(phases, 2)})
        taps = cut(w, {axis: phase.taps for axis, phase in enumerate(phases, 2)})
        parts.append(lower_conv(apply(replace(conv.sibling(Conv), windows=windows), sources, taps)))
        order = parts[-1].order
    return assemble_in_place(node.shape, regions, parts, order) if len(parts) > 1 else parts[0]
