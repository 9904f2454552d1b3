"""Sums and maxima over tables of taps. Each work-item gathers one output, so gradients need no atomics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ...shared.taps import Computed, Tap, in_type, with_numbers_loaded
from ..index_space import IndexSpace, Item


class TapAxis(NamedTuple):
    starts: Any
    sources: Any
    weights: Any

    def entries(self, output: Value) -> tuple[Value, Value]:
        return (self.starts + output).load(), (self.starts + output + 1).load()

    def tap(self, output: Value, entry: Value) -> Tap:
        return Tap((self.sources + entry).load(), (self.weights + entry).load())


class ResampleArguments(NamedTuple):
    x: Fused
    y: Fused
    indices: Tensor | None  # Receives the position of each maximum in its plane.
    argmax: Tensor | None  # Shaped like x. A tap then counts only for the output whose position it holds.
    space: IndexSpace
    axes: tuple[TapAxis | Computed | None, ...]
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
                total.add_product(value, weight.cast(reducer.element))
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
    k: Builder, axes: Sequence[TapAxis | Computed | None], index: Sequence[Value]
) -> Iterator[tuple[list[Value], Value | None]]:
    """Loops over an output's taps. Yields each one's index into x, and its weight."""
    if not axes:
        yield [], None
        return
    with _taps(k, axes[:-1], index[:-1]) as (source, weight):
        if (axis := axes[-1]) is None:
            yield [*source, index[-1]], weight
            return
        element = k.index.element if isinstance(axis, TapAxis) else "int64"  # Rules multiply lengths.
        axis, output = in_type(with_numbers_loaded(axis), element), index[-1].cast(element)
        first, end = (entry.cast(k.index.element) for entry in axis.entries(output))
        with k.loop(first, end) as entry:
            position, own, is_present = axis.tap(output, entry.cast(element))
            if own is not None:
                weight = own if weight is None else weight * own.cast(weight.type.element)
            with nullcontext() if is_present is None else k.when(is_present):
                yield [*source, position.cast(k.index.element)], weight
