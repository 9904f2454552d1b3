"""The taps of ONNX's ways to resize an axis. A stored plan needs these, and none of the operators."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from stridewise.frontend import cubic_filter, deferred, repeated

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_REPEATING = ("asymmetric", "floor"), ("asymmetric", None), ("half_pixel", "round_prefer_floor")
_TIE = 1e-6  # A position this near the middle of two elements is there, but for rounding.


@dataclass(frozen=True)
class Axis:
    """An axis that is resized. Only "tf_crop_and_resize" heeds its region, which is in shares of it."""

    length: int
    outputs: int
    scale: float
    region: tuple[float, float] = (0, 1)

    def positions(self, coordinates: Coordinates, dtype: Any) -> Any:
        """Where each output lies, as an index of the input."""
        indices, last = np.arange(self.outputs, dtype=dtype), self.length - 1
        centres = (indices + 0.5) / self.scale
        match coordinates:
            case "asymmetric":
                return indices / self.scale
            case "tf_half_pixel_for_nn":
                return centres
            case "align_corners":
                return indices * last / max(self.outputs - 1, 1)
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.length - self.outputs / self.scale) / 2
            case "pytorch_half_pixel" if self.outputs == 1:
                return indices
            case "tf_crop_and_resize":
                start, end = self.region
                if self.outputs == 1:
                    return indices + (start + end) / 2 * last
                return start * last + indices * (end - start) * last / (self.outputs - 1)
        return centres - 0.5


@dataclass(frozen=True)
class Filter:
    mode: Mode
    coordinates: Coordinates
    rounding: Rounding | None  # None is the rule of opset 10: down when growing, and up when shrinking.
    antialias: bool = False
    cubic_a: float = -0.75
    excludes_outside: bool = False

    def _positions(self, axis: Axis) -> Any:
        # Which element is nearest at a tie depends on rounding, and other runtimes work in float32.
        return axis.positions(self.coordinates, np.float32 if self.mode == "nearest" else np.float64)

    def stretch(self, axis: Axis) -> float:
        return min(axis.scale, 1) if self.antialias else 1

    def radius(self, axis: Axis) -> int:
        return math.ceil((1 if self.mode == "linear" else 2) / self.stretch(axis))

    def rule(self, axis: Axis) -> tuple[Any, tuple[Any, ...]]:
        """A function that gives the taps, and its arguments. Repeating each element needs no table."""
        is_even = self.mode == "nearest" and (self.coordinates, self.rounding) in _REPEATING
        if is_even and axis.scale in (2, 4, 8) and axis.outputs == axis.length * int(axis.scale):
            return repeated, (axis.length, int(axis.scale))
        return self.taps, (axis,)

    def taps(self, axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each output: its number, the indices that it reads and their weights."""
        positions = self._positions(axis)[:, None].clip(-axis.length, 2 * axis.length)
        if self.mode == "nearest":
            indices, weights = self._nearest(positions, axis.scale), np.ones(positions.shape)
        else:
            stretch, radius = self.stretch(axis), self.radius(axis)
            indices = np.floor(positions) + np.arange(1 - radius, 1 + radius)
            weights = self._weights(abs(indices - positions) * stretch)
            if self.excludes_outside:
                weights = weights * ((indices >= 0) & (indices < axis.length))
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
        return np.arange(axis.outputs)[:, None], indices.clip(0, axis.length - 1).astype(np.int64), weights

    def sources(self, axis: Axis) -> np.ndarray:
        return self.taps(axis)[1]

    def _nearest(self, positions: np.ndarray, scale: float) -> Any:
        match self.rounding or ("ceil" if scale < 1 else "floor"):
            case "round_prefer_floor":
                return np.ceil(positions - np.float64(0.5 + _TIE))
            case "round_prefer_ceil":
                return np.floor(positions + np.float64(0.5 + _TIE))
            case "floor":
                return np.floor(positions)
        return np.ceil(positions)

    def _weights(self, distance: np.ndarray) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        return cubic_filter(np.minimum(distance, 2), self.cubic_a)


@deferred
def scaled_length(length: int, factor: float) -> int:
    """The product is rounded to float32, as the scale was."""
    return int(np.float32(factor) * length)
