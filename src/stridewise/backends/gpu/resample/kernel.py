"""Sums and maxima over tables of taps. Each work-item gathers one output, so gradients need no atomics."""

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
    indices: Tensor | None  # Receives the position of each maximum in its plane.
    argmax: Tensor | None  # Shaped like x. A tap then counts only for the output whose position it holds.
    space: IndexSpace
    axes: tuple[TapAxis | None, ...]
    plane_strides: tuple[Int, ...]  # Each axis's stride within a plane.
    plane_size: Int


def resample(k: Builder, item: Item, reducer: Reducer, a: ResampleArguments) -> None:
    lanes = reducer.lanes

    def position_of(index: Sequence[Value], like: Tensor) -> Value:
        offset = sum((i * stride for i, stride in zip(index, a.plane_strides)), k.convert(0))
        return offset.cast(like.data.storage)

    with a.space.place_of(item, lanes) as index:
        total = reducer.start(k, lanes)
        with _taps(k, a.axes, index) as (source, weight):
            value = a.x.moved(*source).load(k, lanes)
            if a.argmax:
                is_argmax = a.argmax.moved(*source).load(lanes) == position_of(index, a.argmax)
                value = select(is_argmax, value, 0.0)
            if reducer.kind == "sum" and weight is not None:
                total.add_product(value, weight)
            else:
                total.value = reducer.combine(total.value, value)
        a.y.moved(*index).store(k, lanes, main=total.value)
        if a.indices:
            first = k.variable(k.convert(a.plane_size).cast(a.indices.data.storage).splat(lanes))
            with _taps(k, a.axes, index) as (source, _):
                value = a.x.moved(*source).load(k, lanes)
                is_found = (value == total.value) | (value != value)
                earliest = at_most(first.value, position_of(source, a.indices))
                first.value = select(is_found, earliest, first.value)
            a.indices.moved(*index).store(first.value)


@contextmanager
def _taps(
    k: Builder, axes: Sequence[TapAxis | None], index: Sequence[Value]
) -> Iterator[tuple[list[Value], Value | None]]:
    """Loops over an output's taps. Yields each one's index into x, and its weight."""
    if not axes:
        yield [], None
        return
    with _taps(k, axes[:-1], index[:-1]) as (source, weight):
        if (axis := axes[-1]) is None:
            yield [*source, index[-1]], weight
            return
        first, end = ((axis.starts + index[-1] + side).load().cast(k.index.element) for side in (0, 1))
        with k.loop(first, end) as tap:
            own, position = (axis.weights + tap).load(), (axis.sources + tap).load().cast(k.index.element)
            yield [*source, position], own if weight is None else weight * own
