"""Finds the padding that an array was just given, so that a window can do without that step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..ir.node import Array
from ..passes.patterns import number_in
from ..primitives.elementwise import Bound, Cast
from ..primitives.geometry import Windows
from ..primitives.pad import Pad
from ..primitives.resample import Resample
from ..primitives.taps import Taps, after_border


class Border(NamedTuple):
    inside: Array
    pad: Pad
    fill: float  # NaN unless it is a constant that is known while tracing.


def pad_widths(windows: Windows) -> tuple[tuple[int, int], ...]:
    """The windows' padding, for each axis of an array of shape (batch, channels, *spatial)."""
    return (0, 0), (0, 0), *((window.before, window.after) for window in windows)


def border_of(x: Array) -> Border | None:
    """If `x` is an array with a border on its spatial axes alone, perhaps widened since."""
    node = x.node.inputs[0] if isinstance(x.node.primitive, Cast) else x.node
    pad = node.primitive
    if not isinstance(pad, Pad) or any(map(any, pad.widths[:2])) or not node.inputs[0].size:
        return None
    inside, fill = node.inputs
    value = number_in(fill) if pad.mode == "constant" else math.nan
    return Border(x.with_node(inside).astype(x.dtype), pad, value)


def resampled(x: Array, kind: Literal["sum", "max"], taps: Sequence[Taps], title: str) -> Array:
    """Resamples the spatial axes. Padding that is neutral, or repeats pixels, is folded into the taps.

    A maximum does that only for an edge, since other borders would change which of equal values is first.
    Nor does a long axis, which would need a table for it.
    """
    if (border := border_of(x)) and not any(along.is_long for along in taps):
        inside, sides = border.inside.node, border.pad.taps(border.inside.shape)[2:]
        unpadded = [after_border(along, side) if side else along for along, side in zip(taps, sides)]
        repeats = border.pad.mode != "constant" if kind == "sum" else border.pad.mode == "edge"
        is_neutral = border.fill == (0 if kind == "sum" else -math.inf)
        is_clamped = inside.primitive == Bound("maximum") and number_in(inside.inputs[1]) == border.fill
        if kind == "max" and is_clamped:
            is_neutral = all(along.fewest for along in unpadded)  # Zeros around a ReLU's result.
        if repeats or is_neutral:
            x, taps = border.inside, unpadded
    return x.apply(Resample(kind, (None, None, *taps), title))
