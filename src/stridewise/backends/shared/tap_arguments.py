"""From a primitive's taps to the arguments with which a kernel computes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir.layout import ceil_div
from ...ir.nested import leaves
from ...ir.node import Host
from ...ir.symbolic import deferred, is_integer, maximum, specialised
from ...primitives import interpolation
from ...primitives import taps as rules
from ...primitives.geometry import Window
from ...primitives.taps import Taps
from .access import is_fixed
from .arguments import Fixed
from .taps import (
    MOST_UNROLLED,
    Adaptive,
    Computed,
    Copies,
    Covering,
    Interpolating,
    Parts,
    Sliding,
    Unfolding,
)


def computed(taps: Taps) -> Computed:
    """For taps that have a `bound`."""
    assert taps.bound is not None
    if taps.rule is rules.even_parts:
        whole, count, most = taps.arguments
        return Parts(computed(whole), count, most)
    if sliding := taps.sliding:
        w, repeats = sliding
        return Sliding(
            w.length, unrolled(w.size), w.stride, _one(w.dilation), w.before, Fixed(specialised(repeats))
        )
    original, most = taps.original, taps.bound
    is_transposed = original is not taps
    if original.rule is rules.adaptive:
        return Adaptive(taps.length, taps.outputs, most)
    if original.rule is rules.bordered:
        return _copies(*original.arguments)
    if original.rule is rules.folding and is_transposed:
        (w,) = original.arguments
        return Unfolding(w.length, w.outputs, w.stride, w.dilation, w.before, w.padded)
    if original.rule in (rules.folding, rules.under_windows):
        return _covering(original.arguments[0], most, folds=not is_transposed)
    mode, length, outputs = original.rule.__name__, original.length, original.outputs
    real = interpolation.nearest_type(length, outputs) if mode == "nearest" else "float64"
    numbers, most = _numbers(mode, *original.arguments), most if is_transposed else Fixed(most)
    return Interpolating(length, outputs, most, numbers, mode, real, is_transposed)


def _copies(length: int, width: tuple[int, int], mode: str) -> Copies:
    before, shared = width[0], int(mode == "reflect")  # Which does not repeat the ends.
    sizes = length, before, length + sum(width)
    if mode == "wrap":
        return Copies(*sizes, before - length, before + length, Fixed(1))
    return Copies(*sizes, before - 1 + shared, before + 2 * length - 1 - shared, Fixed(-1))


def _covering(w: Window, most: int, folds: bool) -> Covering:
    by_place, pitch = w.size < ceil_div(w.reach, w.stride), w.outputs if folds else Fixed(0)
    stride = unrolled(w.stride)
    return Covering(w.outputs, unrolled(most), w.reach, stride, _one(w.dilation), w.before, pitch, by_place)


@deferred
def _numbers(mode: str, length: int, outputs: int, step: float, detail: Any) -> Host:
    """Output i lies at `(i + offset) * step - shift`. These three are followed by `readers`."""
    offset, shift = (detail, 0) if mode == "nearest" else (0, 0) if detail else (0.5, 0.5)
    return np.array([step, offset, shift, *interpolation.readers(mode, length, outputs, step, detail)])


def unrolled(number: int) -> int:
    return Fixed(specialised(number)) if number <= MOST_UNROLLED else number


def _one(number: int) -> int:
    return Fixed(1) if number == 1 else number


def has_neighbouring_sources(axis: Computed) -> bool:
    """Whether each entry is its own source."""
    if isinstance(axis, Parts):
        return has_neighbouring_sources(axis.whole)
    if isinstance(axis, Copies) or (isinstance(axis, Covering) and not is_fixed(axis.pitch, 0)):
        return False
    return is_fixed(getattr(axis, "dilation", 1), 1)


def is_plain(axis: Computed) -> bool:
    """Whether outputs with the same entries have the same taps."""
    if isinstance(axis, Interpolating):
        return axis.mode == "nearest" and not axis.is_transposed
    return isinstance(axis, Covering | Adaptive) and has_neighbouring_sources(axis)


def needs_float64(taps: Taps) -> bool:
    """Whether scalar indices do."""
    return isinstance(computed(taps.arguments[0] if taps.rule is rules.even_parts else taps), Interpolating)


def index_type(axis: Computed, length: int, outputs: int, step: int) -> str:
    """For vectors of indices, which are multiplied by `step`. With 32 bits, `_quotient` is still exact."""
    largest = maximum(length, outputs, *filter(is_integer, leaves(axis))) * step
    is_inexact = isinstance(getattr(axis, "whole", axis), Adaptive) and largest >= 1 << 26
    return "int64" if is_inexact or largest >= 1 << 29 else "int32"
