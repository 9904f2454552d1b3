"""Sliding windows: the one description that convolution and pooling share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import ShapeError
from ..ir.layout import Range
from ..ir.node import Host
from ..ir.symbolic import maximum, minimum


@dataclass(frozen=True)
class Window:
    """A window on one spatial axis of `length` elements, with padding `before` and `after` them."""

    length: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def __post_init__(self) -> None:
        if (missing := self.reach - self.padded) > 0:
            dilated = f" (size {self.size}, dilation {self.dilation})" if self.dilation > 1 else ""
            raise ShapeError(
                f"a window of {self.reach} elements{dilated} does not fit an axis of length {self.length} "
                f"with padding {self.before, self.after}: add {missing} more padding or use a smaller window"
            )

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.length + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.reach) // self.stride + 1

    @property
    def is_pointwise(self) -> bool:
        return self.size == 1 == self.stride and self.padded == self.length

    def without_padding(self) -> Window:
        """The same window, on an axis that already holds the padding."""
        return Window(self.padded, self.size, self.stride, self.dilation)

    def around(self, width: tuple[int, int]) -> Window:
        """The same window, with that much of each end of its axis taken for padding."""
        before, after = self.before + width[0], self.after + width[1]
        return Window(self.length - sum(width), self.size, self.stride, self.dilation, before, after)

    def taps_between(self, low: int, high: int) -> tuple[Host, Host]:
        """For each output, the first tap and the end of the taps that land on indices `low` to `high - 1`."""
        origins = np.arange(self.outputs) * self.stride - self.before
        first, end = (np.maximum(-((origins - n) // self.dilation), 0) for n in (low, high))
        return np.minimum(first, self.size), np.minimum(end, self.size)


Windows = tuple[Window, ...]


def pads_cheaply(windows: Windows) -> bool:
    """Whether a copy of the input with its padding would not be much larger."""
    return math.prod(a.padded for a in windows) <= 4 * math.prod(a.length for a in windows) + 1024


def window_over(
    length: int, start: int, outputs: int, size: int, stride: int, dilation: int
) -> tuple[Range, Window | None]:
    """For windows from index `start` on: the indices that they cover, and the window on those, if any."""
    end = start + (outputs - 1) * stride + (size - 1) * dilation + 1
    covered = Range(maximum(start, 0), minimum(end, length))
    if not (covered.length and size):
        return covered, None
    return covered, Window(covered.length, size, stride, dilation, covered.start - start, end - covered.stop)


def describe(windows: Windows) -> str:
    def numbers(values: Sequence[int]) -> str:
        return str(values[0]) if len(set(values)) == 1 else "×".join(map(str, values))

    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    words = ["×".join(str(w.size) for w in windows)]
    words += [f"stride {numbers(strides)}"] if max(strides) > 1 else []
    words += [f"dilation {numbers(dilations)}"] if max(dilations) > 1 else []
    return " ".join(words)


def padded(x: Host, windows: Windows) -> Host:
    return np.pad(x, [(0, 0), (0, 0), *((w.before, w.after) for w in windows)])


def inside(x: Host, windows: Windows) -> Host:
    """The inverse of `padded`."""
    return x[:, :, *(slice(w.before, w.before + w.length) for w in windows)]


def taps(x: Host, windows: Windows) -> Iterator[tuple[tuple[int, ...], Host]]:
    """For each tap of the window, in row-major order: its position, and its view of a padded array."""
    for tap in itertools.product(*(range(w.size) for w in windows)):
        starts = [position * w.dilation for position, w in zip(tap, windows)]
        slices = (slice(s, s + (w.outputs - 1) * w.stride + 1, w.stride) for s, w in zip(starts, windows))
        yield tap, x[:, :, *slices]
