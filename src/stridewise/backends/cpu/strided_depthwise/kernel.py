"""Depthwise convolution at a long stride, with vectors along the channels.

Neighbouring windows then share few columns, so a tile's independent sums come from elsewhere: it is a few
outputs by a *block* of several vectors, and only the weights are shared. That also reads each row of x in
long runs. An output whose window holds padding along the last axis is a tile by itself, of just its own taps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....lang.builder import Builder, Int
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.summation import BlockedSums
from ..depthwise.cuts import DepthwiseAxis, Taps
from ..launch import Tasks
from ..loops import runs


class StridedSchedule(NamedTuple):
    reducer: Reducer
    outputs: int  # In a full tile.
    channels: int  # In a block, whose last vector may overlap the one before. So may the last block.
    is_long: bool  # Whether an output's sum needs blocked summation.


class StridedArguments(NamedTuple):
    x: Fused  # Axes (image, *spatial, channel)
    y: Fused  # Likewise.
    w: Tensor  # (*window, channel)
    axes: tuple[DepthwiseAxis, ...]
    channels: Int
    size: Int  # In pixels of y.
    task_size: Int


def strided_depthwise(k: Builder, tasks: Tasks, s: StridedSchedule, a: StridedArguments) -> None:
    (*others, last), y = a.axes, a.y.with_scalars_loaded()
    extents = 0, *(axis.outputs for axis in a.axes)
    with runs(k, *tasks.span(a.task_size, a.size), extents) as ((image, *row), first, end):
        x, line, output = a.x.at(image), y.at(image, *row), k.variable(first)
        row_taps = [axis.taps(position) for axis, position in zip(others, row)]
        with k.repeat():
            k.leave_if(output.value >= end)
            at, taps = output.value, last.taps(output.value)
            is_whole = (taps[2] == last.size) & (last.taps(at + (s.outputs - 1))[2] == last.size)
            with k.when(is_whole & (at + s.outputs <= end)):
                _tiles(k, s, a, x, line.moved(at), [*row_taps, taps], s.outputs)
                output.value = at + s.outputs
            with k.otherwise():
                _tiles(k, s, a, x, line.moved(at), [*row_taps, taps], 1)
                output.value = at + 1


def _tiles(
    k: Builder,
    s: StridedSchedule,
    a: StridedArguments,
    x: Fused,
    y: Fused,
    taps: Sequence[Taps],
    outputs: int,
) -> None:
    """All the channels of so many outputs. `taps` are the first one's."""
    lanes, last, (first_input, first_tap, count) = s.reducer.lanes, a.axes[-1], taps[-1]
    starts = [min(start, s.channels - lanes) for start in range(0, s.channels, lanes)]
    with k.loop(0, a.channels, s.channels) as block:
        channel = at_most(block, a.channels - s.channels)
        totals = {(output, at): s.reducer.start(k, lanes) for output in range(outputs) for at in starts}
        sums = BlockedSums(k, list(totals.values()), s.is_long)
        with _window_rows(k, a.axes, taps[:-1], x, a.w) as (row, weights):
            windows = [row.moved(first_input + n * last.stride, channel) for n in range(outputs)]
            weights = weights.moved(first_tap, channel)
            with sums.loop(count) as tap:
                for at in starts:
                    weight = weights.moved(tap, at).load(lanes)
                    for output, window in enumerate(windows):
                        value = window.every(last.dilation).moved(tap, at).load(k, lanes)
                        totals[output, at].add_product(value, weight)
        sums.finish()
        for (output, at), total in totals.items():
            y.moved(output, channel + at).store(k, lanes, main=total.value)


@contextmanager
def _window_rows(
    k: Builder, axes: Sequence[DepthwiseAxis], taps: Sequence[Taps], x: Fused, w: Tensor
) -> Iterator[tuple[Fused, Tensor]]:
    """A loop over the taps of the first few axes."""
    if not taps:
        yield x, w
        return
    first_input, first_tap, count = taps[0]
    with k.loop(count) as tap:
        inner = x.at(first_input + tap * axes[0].dilation), w.at(first_tap + tap)
        with _window_rows(k, axes[1:], taps[1:], *inner) as row:
            yield row
