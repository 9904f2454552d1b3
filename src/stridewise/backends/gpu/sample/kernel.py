"""Weighted sums of elements that are chosen at run time, as when sampling at a grid."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int
from ...shared.access import Fused, Tensor
from ...shared.reducer import Reducer
from ..index_space import IndexSpace, Item


class SampleArguments(NamedTuple):
    x: Tensor  # The walk's axes, after one along its pixels.
    indices: Tensor  # The walk's axes, after one along the taps.
    weights: Tensor
    y: Fused
    space: IndexSpace
    length: Int
    taps: Int


def sample(k: Builder, item: Item, reducer: Reducer, a: SampleArguments) -> None:
    with a.space.place_of(item, reducer.lanes) as index:
        total = reducer.start(k, reducer.lanes)
        with k.loop(a.taps) as tap:
            pixel = a.indices.moved(tap, *index).load().cast(k.index.element)
            with k.when(pixel.within(a.length)):
                value = a.x.moved(pixel, *index).load(reducer.lanes)
                total.add_product(value, a.weights.moved(tap, *index).load())
        a.y.moved(*index).store(k, reducer.lanes, main=total.value)
