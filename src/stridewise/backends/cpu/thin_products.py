"""Matrix products that are too thin for a GEMM as they stand.

It would pack a matrix for the sake of one row, or fill few lanes of each vector for few columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir.node import Node, apply
from ...primitives.elementwise import elementwise
from ...primitives.reduction import Reduce
from ...primitives.views import transpose
from ..shared.steps import dot_of
from .algorithm import lanes_for
from .reduce import schedule as reduce

_ROWS_THAT_REPAY_PACKING = 8


def suits_transposing(node: Node) -> bool:
    """The few columns of a stack that shares its left matrix make many rows of the transposed product."""
    a, b = node.inputs
    if dot_of(node) or _matrices(a) == _matrices(node) or _matrices(b) != _matrices(node):
        return False
    columns = b.shape[-1]
    is_thin = 2 * columns <= lanes_for(node.dtype) and columns < a.shape[-2]
    return is_thin and (a.is_known or _matrices(b) * columns >= _ROWS_THAT_REPAY_PACKING)


def lower_transposed(node: Node, lower: Callable[[Node], Node]) -> Node:
    a, b = node.inputs
    return _transposed(lower(apply(node.primitive, _transposed(b), _transposed(a))))


def suits_reducing(node: Node) -> bool:
    """Packing costs a constant matrix nothing, and a stack of rows that share one repays it."""
    b = node.inputs[1]
    if dot_of(node) or b.shape[-2] == 1:
        return False
    return b.shape[-1] == 1 or (node.shape[-2] == 1 and not b.is_known and _matrices(b) == _matrices(node))


def lower_reduction(node: Node) -> Node:
    """A matrix times a vector, which reads the matrix once and where it lies."""
    a, b = node.inputs
    if b.shape[-1] == 1:
        factors, total = (a, _transposed(b)), Reduce("sum", (node.ndim - 1,))
    else:
        factors, total = (_transposed(a), b), Reduce("sum", (node.ndim - 2,))
    return reduce.lower(apply(total, elementwise("multiply", *factors)), total)


def _transposed(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _matrices(x: Node) -> int:
    return math.prod(x.shape[:-2])
