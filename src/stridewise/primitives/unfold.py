"""Windows as axes of their own, and the sum that puts them back."""

from __future__ import annotations

from ..ir.layout import Shape, Strides
from ..ir.node import Array
from .geometry import Windows
from .resample import Resample
from .taps import folding_taps
from .views import Overlapping


class Unfold(Overlapping):
    """Shows an array as (batch, channels, *window, *outputs). The windows have no padding."""

    windows: Windows

    def layout(self, shape: Shape, strides: Strides) -> tuple[Shape, Strides]:
        axes = list(zip(self.windows, strides[2:]))
        return (
            (*shape[:2], *(w.size for w, _ in axes), *(w.outputs for w, _ in axes)),
            (*strides[:2], *(w.dilation * step for w, step in axes), *(w.stride * step for w, step in axes)),
        )

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        return folded(dy, self.windows)


def folded(patches: Array, windows: Windows) -> Array:
    """Adds each value of (batch, channels, *window, *outputs) to the element it was read from: col2im."""
    rank = len(windows)
    if all(w.stride == w.size == w.reach and w.padded == w.length == w.outputs * w.size for w in windows):
        blocks = patches.transpose(0, 1, *(2 + axis + side for axis in range(rank) for side in (rank, 0)))
        return blocks.reshape(*patches.shape[:2], *(w.length for w in windows))  # There is nothing to add.
    pairs = patches.transpose(0, 1, *(2 + axis + side for axis in range(rank) for side in (0, rank)))
    pairs = pairs.reshape(*patches.shape[:2], *(window.size * window.outputs for window in windows))
    return pairs.apply(Resample("sum", (None, None, *map(folding_taps, windows)), "fold"))
