"""Finds the padding that an array was just given, so that a window can do without that step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..ir.node import Array, Scalar
from ..primitives.elementwise import Cast
from ..primitives.pad import Pad
from ..primitives.resample import Resample
from ..primitives.taps import Taps, after_border


class Border(NamedTuple):
    inside: Array
    pad: Pad
    fill: float | None  # None unless it is a constant that is known while tracing.


def border_of(x: Array) -> Border | None:
    """If `x` is an array with a border on its spatial axes alone, perhaps widened since."""
    node = x.node.inputs[0] if isinstance(x.node.primitive, Cast) else x.node
    pad = node.primitive
    if not isinstance(pad, Pad) or any(map(any, pad.widths[:2])) or not node.inputs[0].size:
        return None
    inside, fill = node.inputs
    while isinstance(fill.primitive, Cast):
        (fill,) = fill.inputs
    is_known = pad.mode == "constant" and isinstance(fill.primitive, Scalar)
    value = float(fill.primitive.reference().astype(node.dtype)) if is_known else None
    return Border(x.with_node(inside).astype(x.dtype), pad, value)


def resampled(x: Array, kind: Literal["sum", "max"], taps: Sequence[Taps], title: str) -> Array:
    """Resamples the spatial axes. Taps on a border that adds nothing, or repeats cells, go to `x` unpadded.

    A maximum does that only for an edge, since other borders would change which of equal cells comes first.
    """
    if border := border_of(x):
        repeats = border.pad.mode != "constant" if kind == "sum" else border.pad.mode == "edge"
        if repeats or border.fill == (0 if kind == "sum" else -math.inf):
            x, sides = border.inside, border.pad.taps(border.inside.shape)[2:]
            taps = [after_border(along, side) if side else along for along, side in zip(taps, sides)]
    return x.apply(Resample(kind, (None, None, *taps), title))
