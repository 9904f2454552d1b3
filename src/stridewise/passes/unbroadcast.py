"""Gives a matrix product only one of the matrices that a broadcast repeats.

The product broadcasts its stacks by itself. Shown the repeats, it would widen, round and pack each of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.layout import Range
from ..ir.node import Node, apply, rewrite
from ..primitives.contraction import Matmul
from ..primitives.elementwise import cast
from ..primitives.views import before_widening, broadcast, cut, reapply


def unbroadcast(outputs: Sequence[Node]) -> list[Node]:
    def rule(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.primitive, Matmul) and node.size:
            return broadcast(apply(node.primitive, *map(_distinct_matrices, inputs)), node.shape)
        return node if tuple(inputs) == node.inputs else reapply(node.primitive, inputs)

    return rewrite(outputs, rule)


def _distinct_matrices(x: Node) -> Node:
    # A widened copy is dense, so only the 16-bit array's strides show the repeats.
    stored = before_widening(x, "bfloat16") or before_widening(x, "float16") or x
    repeated = [axis for axis in range(x.ndim - 2) if stored.strides[axis] == 0 and x.shape[axis] > 1]
    return cast(cut(stored, dict.fromkeys(repeated, Range(1))), x.dtype) if repeated else x
