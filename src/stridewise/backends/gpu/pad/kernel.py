"""Copies an array into a larger one, and fills the border."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from ....lang.builder import Builder, Int, select
from ....primitives.pad import Mode
from ...shared.access import Fused, Tensor
from ...shared.borders import source_element
from ..index_space import IndexSpace, Item


class PadArguments(NamedTuple):
    x: Tensor
    fill: Tensor
    y: Fused
    space: IndexSpace
    borders: tuple[tuple[Int, Int] | None, ...]  # For a padded axis: (padding before x, x's length).


def pad(k: Builder, item: Item, schedule: tuple[Mode, int], a: PadArguments) -> None:
    mode, lanes = schedule
    with a.space.place_of(item, lanes) as index:
        source = [source_element(mode, i - b[0], b[1]) if b else i for i, b in zip(index, a.borders)]
        value = a.x.moved(*source).load(lanes)
        if mode == "constant" and any(a.borders):
            inside = ((i - border[0]).within(border[1]) for i, border in zip(index, a.borders) if border)
            value = select(functools.reduce(operator.and_, inside), value, a.fill.load())
        a.y.moved(*index).store(k, lanes, main=value)
