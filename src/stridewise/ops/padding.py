"""Borders."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array
from ..primitives.pad import Mode, Pad, pads
from .windows import whole_number

# PyTorch's words and NumPy's.
_MODES: dict[str, Mode] = {
    "zeros": "constant",
    "constant": "constant",
    "replicate": "edge",
    "edge": "edge",
    "circular": "wrap",
    "wrap": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
}


def mode_of(word: str, name: str) -> Mode:
    if not isinstance(word, str) or word not in _MODES:
        raise ValueError(f"{name}={word!r} is unknown: use one of {', '.join(_MODES)}")
    return _MODES[word]


@operation(as_given=("x",), floats=("constant_values",), sizes=("pad_width",))
def pad(
    x: Array,
    pad_width: Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: float = 0,
    *,
    out: Array | None = None,
) -> Array:
    """`numpy.pad`, with one (before, after) pair for each axis of `x`."""
    pairs = isinstance(pad_width, (tuple, list)) and all(
        isinstance(p, (tuple, list)) and len(p) == 2 for p in pad_width
    )
    if not pairs or len(pad_width) != x.ndim:
        raise ShapeError(
            f"pad_width={pad_width!r} must have one (before, after) pair for each of x's {x.ndim} axes"
        )
    widths = tuple((whole_number(a, "pad_width", 0), whole_number(b, "pad_width", 0)) for a, b in pad_width)
    border = Pad(widths, mode_of(mode, "mode"))
    if border.mode != "constant" and any(any(width) and not n for width, n in zip(widths, x.shape)):
        raise ShapeError(f"mode={mode!r} has nothing to repeat along an empty axis of {x.shape}")
    fill = x.with_node(x.trace.node(constant_values, x.dtype))
    return x.apply(border, fill) if pads(widths) else x
