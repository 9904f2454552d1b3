"""A line whose taps the kernel computes is a run of *pixels*, each of a few elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ...shared.access import Fused
from ...shared.arguments import Fixed
from ...shared.taps import Computed, Tap
from .kernel import Line, Source, Visit


class Direct(NamedTuple):
    taps: Computed
    length: Int  # Of x's line, in pixels.
    outputs: Int
    inner: int  # Elements in a pixel.
    position_step: Int
    rows: Int  # In a task.
    row_count: Int
    most_listed: Int  # Terms in a piece.
    index_type: str  # In vectors.
    tap_lanes: int  # If it is not 0, vectors of so many lanes run along the taps.
    stride: int  # If it is not 0, the taps are windows at this stride.
    reach: int  # If it is not 0, a vector of taps mostly lies in so many vectors of x.
    repeats: bool  # Whether a block's outputs often have the same taps, which are then listed once.
    has_gaps: bool  # Whether most outputs have none, as in the gradient of shrinking.


def visit_tap(line: Line, d: Direct, visit: Visit, tap: Tap, read: Callable[[Fused], Value]) -> None:
    """Passes on a vector from each line of x, but for the lanes that hold no tap."""

    def if_present(chosen: Value, other: Value) -> Value:
        return chosen if tap.is_present is None else select(tap.is_present, chosen, other)

    def position(source: Source) -> Value:
        element, step = line.past_end().type.element, line.k.convert(d.position_step)
        along = tap.source.cast(element) * step.cast(element)
        return if_present(along + source.position.cast(element), line.past_end())

    def use(source: Source) -> None:
        value, weight = read(source.x), own
        if source.weight is not None:
            weight = source.weight if own is None else own * source.weight
        visit(if_present(value, line.identity(value.type.lanes)), weight, lambda: position(source))

    own = None if tap.weight is None else tap.weight.cast(line.reducer.element)
    line.each_source(use)


def also(tap: Tap, condition: Value) -> Value:
    """Whether it is present, and that holds too."""
    return condition if tap.is_present is None else condition & tap.is_present


def each_entry(k: Builder, most: int | Value, first: Value, end: Int, body: Callable[[Value], None]) -> None:
    """A loop from `first` to `end`, which is `most` turns if that is fixed."""
    if isinstance(most, Fixed):
        for number in range(most):
            body(first + number)
    else:
        with k.loop(first, end) as entry:
            body(entry)
