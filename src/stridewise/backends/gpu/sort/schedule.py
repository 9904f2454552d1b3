"""Sorting, with a step for each round of merges."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....ir.dtypes import BOOL
from ....ir.layout import Strides
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....primitives.elementwise import cast
from ....primitives.gather import Gather
from ....primitives.sort import Argsort, Sort
from ...shared.steps import standing_for
from ..algorithm import GpuAlgorithm, Walk, over_items
from ..driver import Properties
from ..gather.schedule import Indexing
from ..launch import Launch
from .kernel import MergeArguments, merge


class Merging(GpuAlgorithm):
    axis: int
    doublings: int

    @property
    def name(self) -> str:
        return "merge sort"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        (x,), (y,), axis = prologue.operands, step.epilogue.results, self.axis
        walk = Walk.over(step.shape, step.main.order, (a.strides for a in (x, y, *step.weights)), {axis})
        order = walk.tensor(step.weights[0]) if step.weights else None
        arguments = MergeArguments(
            walk.tensor(x), order, walk.tensor(y), walk.space, x.shape[axis], self.doublings
        )
        return over_items(self.device, merge, walk.runs.index((axis,)), arguments, walk.space.size)


def lower(device: Properties, node: Node, sort: Sort | Argsort) -> Node:
    (x,), axis = node.inputs, sort.axis
    keys = cast(x, np.dtype(np.uint8)) if x.dtype == BOOL else x
    fields, doublings = (*standing_for(apply(Argsort(axis), x)), device, axis), 0
    order = apply(Merging(*fields, doublings), keys)
    while 2 << doublings < x.shape[axis]:
        doublings += 1
        order = apply(Merging(*fields, doublings), keys, order)
    if isinstance(sort, Argsort):
        return order
    lookup = Gather(axis, x.shape[axis], "a sorted order")
    return apply(Indexing(*standing_for(apply(lookup, x, order)), device, lookup, can_fault=False), x, order)
