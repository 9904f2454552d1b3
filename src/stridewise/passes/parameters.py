"""Rewrites a graph whose weights are parameters (`runtime/parameters.py`), ahead of the other passes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..ir.layout import Range
from ..ir.node import Node, Parameter, apply, rewrite
from ..primitives.assemble import Assemble
from ..primitives.contraction import Matmul
from ..primitives.elementwise import elementwise
from ..primitives.reduction import Reduce
from ..primitives.views import base_of, reshape, transpose
from .distribute import distribute
from .fold_affine import fold_affine, is_tame, tame_elements
from .patterns import rewrite_patterns


def read_in_place(outputs: Sequence[Node]) -> list[Node]:
    """Makes one row times a parameter's rows a sum of products.

    That reads each weight once. A packed weight is read twice, since its source has to be checked.
    """

    def rule(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.primitive, Matmul) and _is_row_times_rows(*inputs):
            a, b = inputs
            terms = elementwise("multiply", reshape(a, (1, a.size)), transpose(b, (1, 0)))
            return reshape(apply(Reduce("sum", (1,)), terms), node.shape)
        return apply(node.primitive, *inputs)

    return rewrite(outputs, rule)


def _is_row_times_rows(a: Node, b: Node) -> bool:
    is_parameter = b.ndim == 2 and b.is_constant and isinstance(base_of(b).primitive, Parameter)
    return is_parameter and b.strides[0] == 1 and b.shape[0] > 1 and all(n == 1 for n in a.shape[:-1])


def fold_scales(outputs: Sequence[Node]) -> tuple[list[Node], Node | None]:
    """`fold_affine`, with any scale that follows from parameters taken to be tame.

    Also gives the assumption, if there is one: an array of bools that must all be true.
    """
    assumed: dict[Node, None] = {}

    def assume_tame(operation: str, constant: Node) -> bool:
        if not constant.reads_parameters:
            return is_tame(operation, constant)
        assumed[reshape(tame_elements(operation, constant), (constant.size,))] = None
        return True

    outputs = fold_affine(distribute(rewrite_patterns(outputs)), assume_tame)
    ends = [0, *itertools.accumulate(node.size for node in assumed)]
    regions = tuple((Range(start, end),) for start, end in itertools.pairwise(ends))
    return outputs, apply(Assemble((ends[-1],), regions, (0,)), *assumed) if assumed else None
