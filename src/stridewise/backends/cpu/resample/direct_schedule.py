"""When a line's taps are computed in the kernel, and how its vectors then read x."""

from __future__ import annotations

from typing import cast

from ....ir.layout import ceil_div, round_up
from ....ir.symbolic import hint, maximum, minimum, specialised
from ....primitives.taps import Taps
from ...shared.access import is_fixed
from ...shared.arguments import Fixed
from ...shared.tap_arguments import computed, has_neighbouring_sources, index_type, is_plain
from ...shared.taps import Covering, Interpolating, Sliding, Unfolding
from ..algorithm import MANY_TASKS
from ..loops import INTERLEAVED
from .listing import BLOCK, GROUP
from .pixels import Direct

# From so many taps on, a vector along them beats a gather for each, though its lanes must then be joined.
_MANY_TAPS = 16
# Up to this stride, or so many vectors, loads and shuffles beat a gather.
_MOST_VECTORS = 4
# Windows that hold no padding go in whole vectors, and the rest slowly. With fewer outputs a table wins.
_MANY_OUTPUTS = 64
# Packing a line is wasted if it has so many elements for each tap.
_SPARSE = 4
_PIECE_TAPS = 2048  # Their listing takes half of L1.
# From so many outputs for each input, finding the few that have taps beats listing them all, on Zen 2.
_LEAST_GAP = {"nearest": 8, "linear": 16, "cubic": 64}
_MOST_ROWS = 32  # Listing a tap costs what applying it does in about four.


def reads_directly(taps: Taps, is_alone: bool) -> bool:
    """`is_alone` says that no other axis has taps. Sums then have one order either way, so hints decide."""
    if (most := taps.bound) is None:
        return False
    if taps.is_long or taps.outputs * most * _SPARSE <= taps.length:
        return True
    if not is_alone:
        return False
    return _has_many_taps(taps) or (bool(_small_stride(taps)) and hint(taps.outputs) >= _MANY_OUTPUTS)


def _small_stride(taps: Taps) -> int:
    """That of windows, or 0."""
    sliding = taps.sliding
    is_small = sliding and sliding.repeats == 1 and sliding.window.stride <= _MOST_VECTORS
    return specialised(sliding.window.stride) if sliding and is_small else 0


def _has_many_taps(taps: Taps) -> bool:
    return (
        (taps.bound or 0) >= _MANY_TAPS
        and not _small_stride(taps)
        and has_neighbouring_sources(computed(taps))
    )


def _has_gaps(taps: Taps) -> bool:
    """The bits are the same either way, but with narrow gaps the wrong way is so slow that it is guarded."""
    axis = computed(taps)
    if not (isinstance(axis, Interpolating) and axis.is_transposed):
        return False
    return taps.outputs >= _LEAST_GAP[axis.mode] * taps.length


def direct_line(
    taps: Taps, inner: int, is_dense: bool, lines: tuple[int, int], lanes: int, position_step: int
) -> tuple[Direct, int]:
    """With the pixels in a piece. `lines` counts those along the last outer axis, and all."""
    axis, inner, most = computed(taps), specialised(inner), taps.bound or 1
    pixels = maximum(1, _PIECE_TAPS // (most * inner))
    tap_lanes = stride = reach = 0
    if _has_many_taps(taps):
        tap_lanes = lanes * (INTERLEAVED if most >= 4 * INTERLEAVED * lanes else 1)
    else:
        stride = _small_stride(taps) * is_dense
        pixels, reach = (
            round_up(pixels, (INTERLEAVED if stride else GROUP) * lanes),
            _reach(taps, inner, lanes),
        )
    growth = hint(taps.outputs) * inner / hint(taps.length) / (BLOCK * GROUP * lanes)
    repeats = growth >= 1 and not lanes % inner and is_plain(axis)
    rows = minimum(_MOST_ROWS, ceil_div(lines[1] * ceil_div(taps.outputs, pixels), MANY_TASKS))
    listed = 0 if tap_lanes else ceil_div(minimum(pixels, taps.outputs) * inner, GROUP * lanes) * most
    sizes = taps.length, taps.outputs, Fixed(inner), position_step, rows, lines[0], listed
    index = index_type(axis, taps.length, taps.outputs, inner)
    choices = index, Fixed(tap_lanes), Fixed(stride), Fixed(reach), repeats, not tap_lanes and _has_gaps(taps)
    return Direct(axis, *sizes, *choices), pixels


def _reach(taps: Taps, inner: int, lanes: int) -> int:
    """The vectors of x that the nth taps of a vector of outputs span, or 0 if they are many."""
    steps, axis = ceil_div(lanes - 1, inner), computed(taps)  # From the first pixel to the last.
    if isinstance(axis, Unfolding | Sliding):
        spanned = ceil_div(steps * cast(int, hint(axis.stride)), getattr(axis, "repeats", 1))
    elif isinstance(axis, Covering) and not is_fixed(axis.pitch, 0):
        spanned = steps if hint(axis.stride) == 1 else hint(taps.length)
    else:
        spanned = ceil_div(steps * hint(taps.length), hint(taps.outputs))
    reach = ceil_div((spanned + 1) * inner, lanes)
    return reach if reach <= _MOST_VECTORS else 0
