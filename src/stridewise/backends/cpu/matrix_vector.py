"""A product of a matrix and a vector, as a reduction, which reads the matrix once and where it lies.

A GEMM would pack the matrix for the sake of one row, or fill one lane of each vector for one column.
"""

from __future__ import annotations

import math

from ...ir.node import Node, apply
from ...primitives.elementwise import elementwise
from ...primitives.reduction import Reduce
from ...primitives.views import transpose
from ..shared.steps import dot_of
from .reduce import schedule as reduce


def suits(node: Node) -> bool:
    """Packing costs a constant matrix nothing, and a stack of rows that share one repays it."""
    b = node.inputs[1]
    if dot_of(node) or b.shape[-2] == 1:
        return False
    if b.shape[-1] == 1:
        return True
    return node.shape[-2] == 1 and not b.is_known and math.prod(node.shape[:-2]) == math.prod(b.shape[:-2])


def lower(node: Node) -> Node:
    a, b = node.inputs
    if b.shape[-1] == 1:
        factors, total = (a, _transposed(b)), Reduce("sum", (node.ndim - 1,))
    else:
        factors, total = (_transposed(a), b), Reduce("sum", (node.ndim - 2,))
    return reduce.lower(apply(total, elementwise("multiply", *factors)), total)


def _transposed(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
