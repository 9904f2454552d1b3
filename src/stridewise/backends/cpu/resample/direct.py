"""Resampling along a line whose taps the kernel computes. It reads x where it lies, and packs nothing.

A task takes one piece of a few *rows*. Vectors run along the taps of one output, where those are many
neighbours. Otherwise they run along the outputs: windows that hold no padding are loads and shuffles, and all
other taps are *listed* in scratch, once for all the rows. Where most outputs have no taps, the few others
are found from the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ....lang.builder import Builder, Value, select
from ....lang.program import Type
from ....lang.vectors import at_least, at_most, first_lanes, join, lane_numbers
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.taps import Interpolating, Sliding, Tap, in_type, with_numbers_loaded
from ..launch import Tasks
from ..loops import INTERLEAVED, runs, vector_loop
from .kernel import Line, ResampleArguments, Visit
from .listing import Listing
from .pixels import Direct, also, each_entry, visit_tap


def resample_directly(
    k: Builder, tasks: Tasks, reducer: Reducer, arguments: tuple[ResampleArguments, Direct]
) -> None:
    a, d = arguments
    d = d._replace(taps=with_numbers_loaded(d.taps))
    y, span = a.y.with_scalars_loaded(), tasks.span(a.task_size, a.size)
    with runs(k, *span, a.extents) as ((*index, group), first, end), k.loop(first, end) as piece:

        @contextmanager
        def each_line() -> Iterator[Line]:
            with k.loop(group * d.rows, at_most((group + 1) * d.rows, d.row_count)) as row:
                yield Line(k, reducer, a, y, [*index, row])

        start, stop = piece * a.piece, at_most((piece + 1) * a.piece, d.outputs)
        if d.has_gaps:
            _among_gaps(k, d, each_line, start, stop)
            return
        if d.tap_lanes:
            with each_line() as line:
                _along_taps(line, d, start, stop)
            return
        if d.stride:
            low, high = _without_padding(d, reducer.lanes, start, stop)
            with each_line() as line:
                _whole_windows(line, d, low, high)
        with k.loop(2) if d.stride else nullcontext() as side:
            if side is not None:
                start, stop = select(side == 0, start, high), select(side == 0, low, stop)
            with k.when(start < stop):
                listing = Listing(k, reducer, d, tasks.scratch, start * d.inner, stop * d.inner)
                listing.write()
                with each_line() as line:
                    listing.apply(line)


def _among_gaps(
    k: Builder, d: Direct, each_line: Callable[[], AbstractContextManager[Line]], first: Value, end: Value
) -> None:
    """Stores empty sums, and then over them those of the few outputs that each input reaches."""
    assert isinstance(d.taps, Interpolating)
    with each_line() as line:

        def clear(at: Value, width: int, count: Value | None) -> None:
            line.store(at, width, count, line.identity(width), None)

        vector_loop(k, first * d.inner, end * d.inner, line.reducer.lanes, clear, line.unrolls, overlaps=True)

    with k.loop(d.taps.entries(first)[0], d.taps.entries(end - 1)[1]) as source:
        low, high = d.taps._replace(is_transposed=False).entries(source)
        with k.loop(at_least(low, first), at_most(high, end)) as output:
            entries = d.taps.entries(output)
            with each_line() as line, k.loop(d.inner) as element:

                def each_tap(visit: Visit) -> None:
                    with k.loop(*entries) as entry:
                        tap = d.taps.tap(output, entry)
                        visit_tap(line, d, visit, tap, lambda x: x.moved(entry * d.inner + element).load(k))

                line.store(output * d.inner + element, 1, None, *line.combined(each_tap, 1))


def _along_taps(line: Line, d: Direct, first: Value, end: Value) -> None:
    k, taps, width = line.k, in_type(d.taps, d.index_type), d.tap_lanes
    with k.loop(first, end) as output, k.loop(d.inner) as element:
        low, high = d.taps.entries(output)
        whole = high - (at_least(high - low, 0) & (width - 1))

        def vector(visit: Visit, at: Value, count: Value | None) -> None:
            tap = taps.tap(
                output.cast(d.index_type), lane_numbers(k, width).cast(d.index_type) + at.cast(d.index_type)
            )
            tap = tap if count is None else tap._replace(is_present=also(tap, first_lanes(count, width)))
            visit_tap(
                line, d, visit, tap, lambda x: x.moved(element).every(d.inner).moved(at).load(k, width, count)
            )

        def each_vector(visit: Visit) -> None:
            with k.loop(low, whole, width) as at:
                vector(visit, at, None)
            with k.when(whole < high):
                vector(visit, whole, high - whole)

        line.store(output * d.inner + element, 1, None, *line.combined(each_vector, width, across_lanes=True))


def _without_padding(d: Direct, lanes: int, first: Value, end: Value) -> tuple[Value, Value]:
    """Those whole vectors of the outputs whose windows hold no padding."""
    k, w = first.k, d.taps
    assert isinstance(w, Sliding)
    low = (k.convert(w.before) + (d.stride * lanes - 1)) // (d.stride * lanes) * lanes
    slack = k.convert(w.length) + w.before - (k.convert(w.most) - 1) * w.dilation - 1
    low, high = at_most(at_least(low, first), end), at_most(at_least(slack + d.stride, 0) // d.stride, end)
    return low, low + (at_least(high - low, 0) & -lanes)


def _whole_windows(line: Line, d: Direct, first: Value, end: Value) -> None:
    k, lanes, w = line.k, line.reducer.lanes, d.taps
    assert isinstance(w, Sliding)

    def block(at: Value, width: int) -> None:
        pixels = [n // d.inner * d.stride for n in range(width)]
        offsets = [pixel * d.inner + n % d.inner for n, pixel in enumerate(pixels)]
        steps = join([k.convert(pixel, Type(d.index_type)) for pixel in pixels])

        def one_tap(visit: Visit, number: Value) -> None:
            def read(x: Fused) -> Value:
                (start,) = x.moved(origin * d.inner).operands
                parts = (_load_at(start, offsets[n : n + lanes]) for n in range(0, width, lanes))
                return join([x.evaluate(k, [part])[0] for part in parts])

            origin = at * d.stride - w.before + number * w.dilation
            visit_tap(line, d, visit, Tap(steps + origin.cast(d.index_type)), read)

        def each_tap(visit: Visit) -> None:
            each_entry(k, w.most, k.convert(0), w.most, lambda number: one_tap(visit, number))

        value, position = line.combined(each_tap, width)
        for n in range(0, width, lanes):
            own = None if position is None else position.shuffle(range(n, n + lanes))
            line.store(at * d.inner + n, lanes, None, value.shuffle(range(n, n + lanes)), own)

    for count in (INTERLEAVED * lanes, lanes) if d.inner == 1 else (lanes,):
        stop = end - ((end - first) & (count - 1))
        with k.loop(first, stop, count) as at:
            block(at, count * d.inner)
        first = stop


def _load_at(x: Tensor, offsets: Sequence[int]) -> Value:
    """The elements at these rising offsets, from whole vectors that read nothing beyond them."""
    lanes = len(offsets)
    last = offsets[-1] + 1 - lanes
    starts = [*range(offsets[0], last, lanes), last]
    loaded = [start + lane for start in starts for lane in range(lanes)]
    return join([x.moved(start).load(lanes) for start in starts]).shuffle(list(map(loaded.index, offsets)))
