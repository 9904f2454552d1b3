"""Keeps quantised arrays narrow between steps: a reader in a later step dequantises for itself.

Left to fusion, that work would join the step that makes the integers, which would then store floats.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.backend import Algorithm
from ..ir.layout import broadcast_strides
from ..ir.node import Node, apply, rewrite
from ..primitives.elementwise import Elementwise, operation_of
from ..primitives.quantization import Dequantize
from .rematerialize import Recomputed, RecomputedOp, rebuilt


def widen_late(outputs: Sequence[Node]) -> list[Node]:
    # For each array, the last algorithm or argument that it waits for. Those with the same can share a step.
    latest: dict[Node, Node] = {}
    readers = iter(range(-(1 << 30), 0))  # Apart from those of `rematerialize`.

    def rule(node: Node, inputs: list[Node]) -> Node:
        waits = [latest[x] for x in node.inputs if x in latest]
        is_formula = isinstance(node.primitive, Elementwise) and bool(waits)
        latest[node] = max(waits, key=lambda x: x.depth) if is_formula else node
        for position, x in enumerate(node.inputs):
            if x in latest and _is_dequantized(x) and _reads_later(node, position, latest):
                inputs[position] = _own_copy(inputs[position], next(readers))
        return node if tuple(inputs) == node.inputs else rebuilt(node, inputs, next(readers))

    return rewrite(outputs, rule)


def _is_dequantized(x: Node) -> bool:
    """Whether it is `q - zero`, or that times a scale."""
    is_scaled = operation_of(x) == "multiply" and x.inputs[1].is_constant and x.inputs[0].shape == x.shape
    return isinstance((x.inputs[0] if is_scaled else x).primitive, Dequantize)


def _reads_later(node: Node, position: int, latest: dict[Node, Node]) -> bool:
    x, reader = node.inputs[position], node.primitive
    if isinstance(reader, Elementwise):
        return latest[x] is not latest[node]
    if position or not isinstance(reader, Algorithm) or reader.fuses_into:
        return False
    if isinstance(latest[x].primitive, Algorithm) and reader.takes_producers(node, [latest[x]]):
        return False
    copy = _own_copy(x, 0)
    assert isinstance(copy.primitive, Recomputed)
    operands = [broadcast_strides(source.shape, source.strides, x.shape) for source in copy.inputs]
    return reader.takes_prologue(node, [op.name for op in copy.primitive.operations], operands)


def _own_copy(x: Node, reader: int) -> Node:
    steps, *scale = (x,) if isinstance(x.primitive, Dequantize) else x.inputs
    operations = [RecomputedOp("dequantize", x.dtype, (0, 1))]
    operations += [RecomputedOp("multiply", x.dtype, (3, 2))] * len(scale)
    return apply(Recomputed("recomputed", tuple(operations), x.spec, reader, "inline"), *steps.inputs, *scale)
