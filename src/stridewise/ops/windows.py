"""From the arguments of convolution and pooling to their windows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ..errors import ShapeError
from ..ir.layout import Shape, ceil_div
from ..ir.symbolic import as_size, is_integer, maximum
from ..primitives.geometry import Window, Windows

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_PADDING_WORDS = "valid, same, full, causal"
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
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= _LARGEST:
        raise ValueError(
            f"{name} must be {f'at least {least}' if value < least else 'under 2**31'}, not {value}"
        )
    return as_size(value)


def per_axis(value: Any, name: str, rank: int) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        return [value] * rank
    if len(value) != rank:
        raise ShapeError(
            f"{name}={value} has {len(value)} entries, and x has {rank} spatial axes: give one for each"
        )
    return value


def sizes(value: Sizes, name: str, rank: int, least: int = 1) -> list[int]:
    return [whole_number(entry, name, least) for entry in per_axis(value, name, rank)]


def make_windows(
    lengths: Shape,
    size: Sequence[int],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    odd_first: bool = False,
) -> Windows:
    """`odd_first` puts the odd pixel of "same" padding before the axis."""
    return tuple(
        Window(length, taps, step, gap, *padding_pair(wanted, length, (taps - 1) * gap, step, odd_first))
        for length, taps, step, wanted, gap in by_axis(lengths, size, stride, padding, dilation)
    )


def transposed_windows(
    lengths: Shape,
    size: Sequence[int],
    stride: Sizes,
    padding: Padding,
    extra: Sizes,
    dilation: Sizes,
    odd_first: bool,
) -> Windows:
    """The windows of a convolution with outputs of these lengths, or more where `extra` reaches a stride."""
    windows = []
    extras = sizes(extra, "output_padding", len(lengths), least=0)
    axes = by_axis(lengths, size, stride, padding, dilation)
    for (outputs, taps, step, wanted, gap), added in zip(axes, extras):
        before, after = padding_pair(wanted, outputs * step, (taps - 1) * gap, step, odd_first)
        length = (outputs - 1) * step + (taps - 1) * gap + 1 - before - after + added
        if wanted == "same":
            length = outputs * step
        if added >= (1 if wanted == "same" else max(step, gap)):
            limit = (
                '0 with "same" padding' if wanted == "same" else f"less than stride {step} or dilation {gap}"
            )
            raise ValueError(f"output_padding must be {limit}, not {added}")
        if length < 1:
            raise ShapeError(
                f"padding {before, after} removes all {length + before + after} elements of the result"
            )
        windows.append(Window(length, taps, step, gap, before, after))
    return tuple(windows)


def by_axis(
    lengths: Shape, size: Sequence[int], stride: Sizes, padding: Padding, dilation: Sizes
) -> Iterator[tuple[int, int, int, Any, int]]:
    rank = len(lengths)
    strides, dilations = sizes(stride, "stride", rank), sizes(dilation, "dilation", rank)
    return zip(lengths, size, strides, per_axis(padding, "padding", rank), dilations)


def padding_pair(
    wanted: Any, length: int, overhang: int, stride: int, odd_first: bool = False
) -> tuple[int, int]:
    match wanted:
        case [before, after]:
            return whole_number(before, "padding", 0), whole_number(after, "padding", 0)
        case "valid":
            return 0, 0
        case "full":
            return overhang, overhang
        case "causal":
            return overhang, 0
        case "same":
            total = maximum(0, (ceil_div(length, stride) - 1) * stride + overhang + 1 - length)
            return (total + odd_first) // 2, (total + 1 - odd_first) // 2
        case str():
            raise ValueError(f"padding={wanted!r} is unknown: use numbers or one of {_PADDING_WORDS}")
    return (whole_number(wanted, "padding", 0),) * 2
