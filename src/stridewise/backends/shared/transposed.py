"""The input gradient, which is the transposed convolution, as forward convolutions with no inserted zeros.

Outputs a stride apart form a *phase*. Each phase is a convolution of dy, with no stride, by those taps that
reach it. A few phases with many channels are computed one by one, each into its own pixels of the result.

Otherwise phases with equally many taps are the output channels of one convolution, and a copy moves them from
depth to space. This is sub-pixel convolution. A window of 1024 at a stride of 256 becomes 256 channels and 4
taps: a GEMM whose sum over the taps is the overlap-add, so the overlapping windows are never stored.

With dilation, neighbouring taps reach phases that lie apart. The channels then follow the taps, and `fold`
takes the copy's place.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.layout import Order, Range, ceil_div, channels_last, reshape_strides
from ...ir.node import Node, apply, scalar
from ...primitives.assemble import assemble_in_place
from ...primitives.contraction import Conv, ConvGradInput
from ...primitives.elementwise import in_order
from ...primitives.geometry import Window, pads_cheaply, window_over
from ...primitives.resample import Resample
from ...primitives.taps import folding_taps
from ...primitives.unfold import Unfold
from ...primitives.views import broadcast, cut, reshape, transpose

# Channels that fill a GEMM's tile.
_WIDE = 16
# With that many, or in narrow groups, so many phases go one by one, which spares a border and a copy.
_MOST_APART = 4
# Narrow groups would have their phases and channels transposed in small pieces, which takes longer than the
# convolution. They go one by one while planning that takes under 0.1 s.
_MOST_NARROW_APART = 64
# So do dilated phases, which would need a pass that folds them.
_MOST_DILATED_APART = 64

Lower = Callable[[Node], Node]


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that are one convolution."""

    outputs: Range  # Of a lone phase, its pixels. In a sub-pixel convolution, their places in a block.
    taps: Range  # The first phase's, last first, since the weights are flipped. The next has the next taps.
    sources: Range
    window: Window | None  # None if nothing reaches them.


def _phases(w: Window, outputs: Range, first: int, count: int) -> _Phases:
    """For `count` pixels a stride apart, from index `first` of the padded axis on."""
    common = math.gcd(w.stride, w.dilation)
    period, gap = w.stride // common, w.dilation // common
    lowest = w.size if first % common else int(first // common * pow(gap, -1, period) % period)
    taps = Range(lowest, w.size, period).reversed()
    start = (first - taps.start * w.dilation) // w.stride
    return _Phases(outputs, taps, *window_over(w.outputs, start, count, taps.length, 1, gap))


def _apart(w: Window) -> list[_Phases]:
    pixels = (Range(first, w.length, w.stride) for first in range(min(w.stride, w.length)))
    return [_phases(w, outputs, outputs.start + w.before, outputs.length) for outputs in pixels]


class _Blocks(NamedTuple):
    """Whole strides of the padded axis that cover the result, or the result alone if one stride holds it."""

    origin: int
    number: int
    length: int

    @staticmethod
    def of(w: Window) -> _Blocks:
        if w.stride >= w.length:
            return _Blocks(w.before, 1, int(w.length))
        skipped = int(w.before % w.stride)
        return _Blocks(w.before - skipped, ceil_div(skipped + w.length, w.stride), w.stride)


def _edges(w: Window) -> list[int]:
    """The places in a block at which the number of taps changes. Dilated taps are never neighbours."""
    (origin, _, length), size = _Blocks.of(w), int(w.size)
    places = [0, size]
    if w.dilation > 1:
        places = [tap * w.dilation + side for tap in range(min(size, w.stride)) for side in (0, 1)]
    return sorted({0, length, *(min(int((place - origin) % w.stride), length) for place in places)})


def _together(w: Window) -> list[_Phases]:
    (origin, number, _), runs = _Blocks.of(w), itertools.pairwise(_edges(w))
    return [_phases(w, Range(first, end), origin + first, number) for first, end in runs]


def _by_taps(w: Window) -> tuple[Window, list[_Phases]]:
    """The window that folds the phases into place, and those, in the order of their first taps."""
    common, size = math.gcd(w.stride, w.dilation), int(w.size)
    period, gap = min(w.stride // common, size), w.dilation // common
    after = w.after + -size % period * w.dilation
    folding, phases = Window(w.length, period, w.stride, w.dilation, w.before, after), []
    for first, end in itertools.pairwise(sorted({0, size % period, period})):
        taps = Range(first, size, period).reversed()
        over = window_over(w.outputs, (1 - taps.length) * gap, folding.outputs, taps.length, 1, gap)
        phases.append(_Phases(Range(first, end), taps, *over))
    return folding, phases


def _sub_pixel_convolutions(conv: ConvGradInput) -> int:
    return math.prod(len(_edges(a)) - 1 for a in conv.windows)


def _is_folded(conv: ConvGradInput) -> bool:
    if not any(a.stride > 1 and a.dilation > 1 for a in conv.windows):
        return False
    return _sub_pixel_convolutions(conv) > _MOST_DILATED_APART and pads_cheaply(conv.windows)


def swapped(w: Node, groups: int) -> Node:
    """The weights with each group's inputs and outputs exchanged."""
    outputs, inputs, *window = w.shape
    w = reshape(w, (groups, outputs // groups, inputs, *window))
    return reshape(transpose(w, (0, 2, 1, *range(3, w.ndim))), (groups * inputs, outputs // groups, *window))


def without_overlap(conv: ConvGradInput) -> ConvGradInput:
    """Along an axis with one window any longer stride will do, and then no tap falls beside dy."""
    windows = (
        replace(w, stride=int(w.size)) if w.stride < w.size and w.dilation == 1 == w.outputs else w
        for w in conv.windows
    )
    return replace(conv, windows=tuple(windows))


def is_sub_pixel(conv: ConvGradInput, w: Node) -> bool:
    if _is_folded(conv):
        return True
    phases, outputs = math.prod(min(a.stride, a.length) for a in conv.windows), w.shape[1]
    is_narrow = conv.groups > 1 and max(w.shape[0] // conv.groups, outputs) < _WIDE // 2
    if phases <= _MOST_APART and (outputs >= _WIDE or is_narrow):
        return False
    if phases <= _MOST_NARROW_APART and is_narrow and outputs * conv.groups >= _WIDE:
        return False
    return _sub_pixel_convolutions(conv) < phases


def lower(
    node: Node,
    conv: ConvGradInput,
    dy: Node,
    lower_conv: Lower,
    lower_fold: Callable[[Node, Resample], Node],
    keep_order: bool,
) -> Node:
    if is_sub_pixel(conv, node.inputs[1]):
        how = node, conv, dy, lower_conv, node.order if keep_order else channels_last(node.ndim)
        return lower_fold(*_folded(*how)) if _is_folded(conv) else _sub_pixel(*how)
    w, regions, parts, order = swapped(node.inputs[1], conv.groups), [], [], None
    for phases in itertools.product(*map(_apart, conv.windows)):
        regions.append((*map(Range, node.shape[:2]), *(phase.outputs for phase in phases)))
        if all(phase.window for phase in phases):
            taps = cut(w, {axis: phase.taps for axis, phase in enumerate(phases, 2)})
            parts.append(lower_conv(_convolution(conv, phases, dy, taps)))
            order = parts[-1].order
        else:
            parts.append(broadcast(scalar(0, node.dtype), tuple(r.length for r in regions[-1])))
    return assemble_in_place(node.shape, regions, parts, order) if len(parts) > 1 else parts[0]


def _convolution(conv: ConvGradInput, phases: Sequence[_Phases], dy: Node, w: Node) -> Node:
    windows = tuple(phase.window for phase in phases if phase.window)
    sources = cut(dy, {axis: phase.sources for axis, phase in enumerate(phases, 2)})
    return apply(replace(conv.sibling(Conv), windows=windows), sources, w)


def _sub_pixel(node: Node, conv: ConvGradInput, dy: Node, lower_conv: Lower, order: Order) -> Node:
    """It fills blocks, and cuts the result from them."""
    blocks = list(map(_Blocks.of, conv.windows))
    axes = [(along.number, _together(a)) for along, a in zip(blocks, conv.windows)]
    whole = _in_blocks(node, conv, dy, lower_conv, axes, order, phases_inside=True)
    dx = reshape(whole, (*node.shape[:2], *(along.number * along.length for along in blocks)))
    firsts = ((a.before - along.origin, a.length) for a, along in zip(conv.windows, blocks))
    return cut(dx, {axis: Range(first, first + length) for axis, (first, length) in enumerate(firsts, 2)})


def _folded(
    node: Node, conv: ConvGradInput, dy: Node, lower_conv: Lower, order: Order
) -> tuple[Node, Resample]:
    """The result as a fold that is still to be lowered."""
    windows, phases = zip(*map(_by_taps, conv.windows))
    axes = [(a.outputs, along) for a, along in zip(windows, phases)]
    whole = _in_blocks(node, conv, dy, lower_conv, axes, order, phases_inside=False)
    whole = transpose(whole, (0, 1, 2, *(n for axis in range(3, whole.ndim, 2) for n in (axis + 1, axis))))
    fold = Resample("sum", (None, None, *map(folding_taps, windows)), "fold")
    return apply(fold, reshape(whole, (*node.shape[:2], *(a.size * a.outputs for a in windows)))), fold


def _in_blocks(
    node: Node,
    conv: ConvGradInput,
    dy: Node,
    lower_conv: Lower,
    along: Sequence[tuple[int, list[_Phases]]],
    order: Order,
    phases_inside: bool,
) -> Node:
    """(image, group, channel, *(block, phase)), for each axis's number of blocks and its phases."""
    rank, (images, channels), groups = len(conv.windows), node.shape[:2], conv.groups
    pairs = [n for number, phases in along for n in (number, phases[-1].outputs.stop)]
    shape, regions, parts = (images, groups, channels // groups, *pairs), [], []
    # A group's columns are (channel, *phase) or (*phase, channel), so that the copy moves the longest runs.
    columns = [*range(1, rank + 1), 0] if order[-1] == 1 else list(range(rank + 1))
    for phases in itertools.product(*(phases for _, phases in along)):
        spans = [r for (number, _), phase in zip(along, phases) for r in (Range(number), phase.outputs)]
        regions.append((*map(Range, shape[:3]), *spans))
        if not all(phase.window for phase in phases):
            parts.append(broadcast(scalar(0, node.dtype), tuple(r.length for r in regions[-1])))
            continue
        w = _sub_pixel_weights(node.inputs[1], groups, phases, columns)
        y = lower_conv(_convolution(conv, phases, dy, w))
        widths = channels // groups, *(phase.outputs.length for phase in phases)
        y = reshape(y, (images, groups, *(widths[column] for column in columns), *y.shape[2:]))
        axes = [n for axis in range(rank) for n in (3 + rank + axis, 2 + columns.index(axis + 1))]
        parts.append(transpose(y, (0, 1, 2 + columns.index(0), *axes)))
    halves = [(0,), (1, 2), *((n, n + 1) if phases_inside else (n + 1, n) for n in range(3, len(shape), 2))]
    order = tuple(n for axis in order for n in halves[axis])
    return assemble_in_place(shape, regions, parts, order) if parts[1:] else in_order(parts[0], order)


def _sub_pixel_weights(w: Node, groups: int, phases: Sequence[_Phases], columns: Sequence[int]) -> Node:
    """From (input, channel, *window) to (column, input, *taps of a phase)."""
    rank, inputs, windows = len(phases), w.shape[0] // groups, []
    for axis, (outputs, taps, _, _) in enumerate(phases, 2):
        w = cut(w, {axis: Range(taps.last, taps.start + outputs.length)})
        windows.append(Window(w.shape[axis], taps.length, dilation=abs(taps.step)))
    w = apply(Unfold(tuple(windows)), w)
    w = reshape(w, (groups, inputs, *w.shape[1:]))  # (group, input, channel, *taps, *phase)
    taps_axes, column_axes = range(3, 3 + rank), [2, *range(3 + rank, w.ndim)]
    w = cut(w, {axis: Range(w.shape[axis]).reversed() for axis in taps_axes})
    w = transpose(w, (0, *(column_axes[column] for column in columns), 1, *taps_axes))
    shape = (math.prod(w.shape[: rank + 2]), *w.shape[rank + 2 :])
    if reshape_strides(w.shape, w.strides, shape) is None:  # Columns go innermost, as packing wants them.
        w = in_order(w, (*range(rank + 3, w.ndim), rank + 2, *range(rank + 2)))
    return reshape(w, shape)
