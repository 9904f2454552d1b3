"""Windows in which a channel meets few others: depthwise and narrow-group convolution, and pooling.

Vectors run along the channels. A *strip* is a few outputs along the last spatial axis, for one vector of
channels, summed in registers. Neighbouring outputs see the same input *columns*, so each column is loaded
once and goes into every output whose window holds it. Columns on padding are skipped by a branch, which
is why one kernel serves every width and border. A *line* is all the strips of one position on the other
spatial axes.

With dilation, a strip takes outputs that lie a dilation apart: those share their columns again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....lang.builder import Builder, Variable
from ....lang.memory import Pointer
from ....lang.values import Int, Value, at_least, at_most
from ..launch import Tasks
from .access import Fused
from .loops import Cut, Grid
from .reduce import Reducer


class StripSchedule(NamedTuple):
    reducer: Reducer
    outputs: int  # In a full strip.
    stride: int  # In columns.
    size: int  # Taps along the strip.
    chunk: int  # Taps whose weights are in registers at once.
    group_inputs: int
    group_outputs: int
    channels: int  # Output channels in a vector: whole groups, or part of one.
    tail: int  # Output channels in a last vector that has fewer.


class StripArguments(NamedTuple):
    x: Fused  # Axes (image, *other spatial, cell, channel)
    w: Any  # Packed as (vector, *other taps, input of a group, tap, lane). None for pooling.
    y: Fused  # (image, *other spatial, cell, channel)
    grid: Grid  # (image, *other spatial, block of strips, block of vectors)
    taps: tuple[Any, ...]  # For each other axis, rows of (origin, first tap inside x, end).
    sizes: tuple[Int, ...]
    dilations: tuple[Int, ...]
    strips: Any  # Rows of (first output, outputs, origin, first column inside x, end).
    strip_blocks: Cut
    vector_blocks: Cut
    spacing: Int  # Between the outputs of a strip.
    dilation: Int
    vectors: Int
    vector_weights: Int


def strips(k: Builder, tasks: Tasks, schedule: StripSchedule, a: StripArguments) -> None:
    source, epilogue = a.x.with_scalars_loaded(), a.y.with_scalars_loaded()
    with k.loop(tasks.first, tasks.end) as task:
        image, *line, strip_block, vector_block = a.grid.coordinates(task)
        first_strip, end_strip = a.strip_blocks.span(strip_block)
        first_vector, end_vector = a.vector_blocks.span(vector_block)
        part = k.convert(0)
        for position, extent in zip([*line, strip_block], a.grid.extents[1:]):
            part = part * extent + position
        y = epilogue.for_part(part).at(image, *line)
        taps = [_row(table, position, 3) for table, position in zip(a.taps, line)]

        with k.loop(first_strip, end_strip) as strip:
            output, outputs, origin, *inside = _row(a.strips, strip, 5)
            x = source.at(image).moved(*(row[0] for row in taps), origin)
            here = y.moved(output).every(a.spacing)

            def vector(number: Value, channels: int) -> None:
                totals = _accumulate(k, schedule, a, x, taps, inside, number, channels)
                tile = [[total.value] for total in totals]
                here.moved(0, number * schedule.channels).store_tile(
                    k, tile, outputs, channels, strip == first_strip
                )

            with k.loop(first_vector, at_most(end_vector, a.vectors - bool(schedule.tail))) as number:
                vector(number, schedule.channels)
            if schedule.tail:
                with k.when(end_vector == a.vectors):
                    vector(end_vector - 1, schedule.tail)


def _row(table: Pointer, row: Value, length: int) -> list[Value]:
    return [(table + row * length + column).load() for column in range(length)]


def _accumulate(
    k: Builder,
    schedule: StripSchedule,
    a: StripArguments,
    x: Fused,
    taps: Sequence[Sequence[Value]],
    inside: Sequence[Value],
    vector: Value,
    channels: int,
) -> list[Variable]:
    """One strip of one vector."""
    s, lanes = schedule, schedule.reducer.lanes
    totals = [s.reducer.start(k, lanes) for _ in range(s.outputs)]
    groups = max(1, channels // s.group_outputs)
    first_input = vector * s.channels // s.group_outputs * s.group_inputs

    def chunk(x: Fused, w: Pointer | None, start: Int, size: int, member: int) -> None:
        """Adds `size` taps from `start` on, for one input channel of each group."""
        weights = [(w + (start + tap) * lanes).load(lanes) for tap in range(size)] if w else []
        columns = (s.outputs - 1) * s.stride + size
        low, high = (at_most(at_least(edge - start, 0), columns) for edge in inside)
        present = (k.convert(1) << high) - (k.convert(1) << low)
        x = x.moved(start * a.dilation)
        for column in range(columns):
            meetings = [(total, column - i * s.stride) for i, total in enumerate(totals)]
            meetings = [(total, tap) for total, tap in meetings if 0 <= tap < size]
            if meetings:
                with k.when(present & (1 << column) != 0):
                    value = _column(k, s, x, groups, member)
                    for total, tap in meetings:
                        if weights:
                            total.add_product(value, weights[tap])
                        else:
                            total.value = s.reducer.combine(total.value, value)
            x = x.moved(a.dilation)

    def window_row(x: Fused, w: Pointer | None, member: int) -> None:
        whole = s.size // s.chunk * s.chunk
        if whole == s.chunk:
            chunk(x, w, 0, s.chunk, member)
        else:
            with k.loop(0, whole, s.chunk) as start:
                chunk(x, w, start, s.chunk, member)
        if s.size > whole:
            chunk(x, w, whole, s.size - whole, member)

    def weights(tap: Int, member: Int) -> Pointer | None:
        row = (tap * s.group_inputs + member) * (s.size * lanes)
        return None if a.w is None else a.w + vector * a.vector_weights + row

    with _other_taps(k, a, taps, len(taps)) as (tap, shifts):
        x = x.at(*shifts).moved(0, first_input)
        if groups == 1 and s.group_inputs > 1:
            with k.loop(s.group_inputs) as member:
                window_row(x.moved(0, member), weights(tap, member), 0)
        else:
            for fixed_member in range(s.group_inputs):
                window_row(x, weights(tap, fixed_member), fixed_member)
    return totals


def _column(k: Builder, s: StripSchedule, x: Fused, groups: int, member: int) -> Value:
    """A vector in which each output channel finds that input channel of its own group."""
    if groups == 1:
        return x.load(k)
    lanes, inputs = s.reducer.lanes, groups * s.group_inputs
    wanted = [min(lane // s.group_outputs, groups - 1) * s.group_inputs + member for lane in range(lanes)]
    vector = x.load(k, max(lanes, inputs), inputs)
    return vector if s.group_inputs == s.group_outputs == 1 else vector.shuffle(wanted)


@contextmanager
def _other_taps(
    k: Builder, a: StripArguments, taps: Sequence[Sequence[Value]], axes: int
) -> Iterator[tuple[Int, list[Value]]]:
    """Loops over the other spatial axes' taps that are inside x. Yields the tap's number and its shifts."""
    if not axes:
        yield 0, []
        return
    _, first, end = taps[axes - 1]
    with _other_taps(k, a, taps, axes - 1) as (tap, shifts), k.loop(first, end) as position:
        yield position + a.sizes[axes - 1] * tap, [*shifts, position * a.dilations[axes - 1]]
