"""From the arguments of convolution and pooling to their windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import ShapeError
from ..ir.layout import Shape, ceil_div
from ..primitives.geometry import Window, Windows

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_PADDING_WORDS = ("valid", "same", "full", "causal")
_LARGEST = 2**31 - 1  # Beyond any real size, and small enough that index arithmetic stays in 64 bits.


def spatial_shape(shape: Shape, operation: str) -> Shape:
    if not 3 <= len(shape) <= 5:
        raise ShapeError(
            f"{operation} takes x of shape (batch, channels, *spatial) with 1 to 3 spatial axes, not {shape}"
            + (": add the missing axes, as in x[None]" if len(shape) < 3 else "")
        )
    if 0 in shape[2:]:
        raise ShapeError(f"{operation}'s x has an empty spatial axis: its shape is {shape}")
    return shape[2:]


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= _LARGEST:
        raise ValueError(
            f"{name} must be {f'at least {least}' if value < least else 'under 2**31'}, not {value}"
        )
    return int(value)


def _per_axis(value: Any, name: str, rank: int) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        return [value] * rank
    if len(value) != rank:
        raise ShapeError(
            f"{name}={value} has {len(value)} entries, and x has {rank} spatial axes: give one for each"
        )
    return value


def sizes(value: Sizes, name: str, rank: int) -> list[int]:
    return [whole_number(entry, name, 1) for entry in _per_axis(value, name, rank)]


def make_windows(
    lengths: Shape,
    size: Sequence[int],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    odd_first: bool = False,
) -> Windows:
    """`odd_first` puts the odd cell of "same" padding before the axis."""
    rank = len(lengths)
    axes = zip(lengths, size, sizes(stride, "stride", rank), sizes(dilation, "dilation", rank))
    windows = []
    for (length, cells, step, gap), wanted in zip(axes, _per_axis(padding, "padding", rank)):
        overhang = (cells - 1) * gap
        match wanted:
            case "valid":
                pair = 0, 0
            case "full":
                pair = overhang, overhang
            case "causal":
                pair = overhang, 0
            case "same":
                total = max(0, (ceil_div(length, step) - 1) * step + overhang + 1 - length)
                before = (total + odd_first) // 2
                pair = before, total - before
            case str():
                raise ValueError(
                    f"padding={wanted!r} is unknown: use numbers or one of {', '.join(_PADDING_WORDS)}"
                )
            case [before, after]:
                pair = whole_number(before, "padding", 0), whole_number(after, "padding", 0)
            case _:
                pair = (whole_number(wanted, "padding", 0),) * 2
        windows.append(Window(length, cells, step, gap, *pair))
    return tuple(windows)
