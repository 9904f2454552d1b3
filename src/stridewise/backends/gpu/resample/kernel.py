"""Sums and maxima over tables of taps. Each item gathers one output, so gradients need no atomics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ..index_space import IndexSpace, Item


class TapAxis(NamedTuple):
    starts: Any
    sources: Any
    weights: Any


class ResampleArguments(NamedTuple):
    x: Fused
    y: Fused
    indices: Tensor | None  # Takes the place of each maximum.
    argmax: Tensor | None  # Like x. With them, a tap counts only for the output whose place it names.
    space: IndexSpace
    axes: tuple[TapAxis | None, ...]
    place_steps: tuple[Int, ...]  # How far along a plane each axis moves.
    elements: Int  # In a plane.


def resample(k: Builder, item: Item, reducer: Reducer, a: ResampleArguments) -> None:
    lanes = reducer.lanes

    def place_of(index: Sequence[Value], like: Tensor) -> Value:
        return sum((i * step for i, step in zip(index, a.place_steps)), k.convert(0)).cast(like.data.storage)

    with a.space.place_of(item, lanes) as index:
        total = reducer.start(k, lanes)
        with _taps(k, a.axes, index) as (element, weight):
            value = a.x.moved(*element).load(k, lanes)
            if a.argmax:
                value = select(a.argmax.moved(*element).load(lanes) == place_of(index, a.argmax), value, 0.0)
            if reducer.kind == "sum" and weight is not None:
                total.add_product(value, weight)
            else:
                total.value = reducer.combine(total.value, value)
        a.y.moved(*index).store(k, lanes, main=total.value)
        if a.indices:
            first = k.variable(k.convert(a.elements).cast(a.indices.data.storage).splat(lanes))
            with _taps(k, a.axes, index) as (element, _):
                value = a.x.moved(*element).load(k, lanes)
                is_found = (value == total.value) | (value != value)
                first.value = select(
                    is_found, at_most(first.value, place_of(element, a.indices)), first.value
                )
            a.indices.moved(*index).store(first.value)


@contextmanager
def _taps(
    k: Builder, axes: Sequence[TapAxis | None], index: Sequence[Value]
) -> Iterator[tuple[list[Value], Value | None]]:
    """Loops over an output's taps. Yields each one's cell and weight."""
    if not axes:
        yield [], None
        return
    with _taps(k, axes[:-1], index[:-1]) as (element, weight):
        if (axis := axes[-1]) is None:
            yield [*element, index[-1]], weight
            return
        with k.loop(
            *((axis.starts + index[-1] + side).load().cast(k.index.element) for side in (0, 1))
        ) as tap:
            own = (axis.weights + tap).load()
            yield (
                [*element, (axis.sources + tap).load().cast(k.index.element)],
                own if weight is None else weight * own,
            )
