"""Arrays that follow from a call's sizes alone: the count in a mean, a shape as values, or a short table."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.budget import made_in_budget
from ..ir.dtypes import DType
from ..ir.layout import Shape
from ..ir.node import Host, Node, Primitive, Spec, apply
from ..ir.symbolic import deferred


class FromSizes(Primitive):
    """`rule(*arguments)`, where the arguments may hold symbols. A plan computes it once for each size."""

    rule: Callable[..., Any]
    arguments: tuple[Any, ...]
    shape: Shape
    dtype: DType
    foldable = False

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(self.shape, self.dtype)

    def reference(self, *arrays: Host) -> Host:
        return tabulated(self)


@deferred
def tabulated(table: FromSizes) -> Host:
    def make() -> Host:
        with np.errstate(over="ignore"):
            return np.array(table.rule(*table.arguments), table.dtype, order="C")

    nbytes = math.prod(table.shape) * table.dtype.itemsize
    return made_in_budget(make, nbytes, "its tables").reshape(table.shape)


def listed(*numbers: float) -> tuple[float, ...]:
    return numbers


def counting(count: int) -> Host:
    return np.arange(count)


def size_scalar(number: float, dtype: DType) -> Node:
    """No pass folds it, even if it is a plain number. So it rounds alike whether or not it is a symbol."""
    return apply(FromSizes(listed, (number,), (), dtype))
