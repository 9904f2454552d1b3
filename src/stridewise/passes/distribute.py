"""Distributes elementwise work over a concatenation of contractions, such as a mixed convolution.

A norm then folds into each part's weights, and an activation joins its epilogue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..ir.layout import Range
from ..ir.node import Node, apply, rewrite, walk_variables
from ..ir.symbolic import is_static
from ..primitives.assemble import Assemble, Region
from ..primitives.contraction import Conv, Matmul
from ..primitives.elementwise import operation_of
from ..primitives.views import cut, reapply


def distribute(outputs: Sequence[Node]) -> list[Node]:
    nodes = walk_variables(outputs)
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    # The nodes that a contraction's epilogue can compute, and the concatenations of them.
    epilogues, concatenations = set[Node](), set[Node]()
    for node in nodes:
        if isinstance(node.primitive, Assemble):
            if all(part in epilogues and uses[part] == 1 for part in node.inputs):
                concatenations.add(node)
        elif isinstance(node.primitive, (Conv, Matmul)):
            epilogues.add(node)
        elif (source := _only_variable(node)) and uses[source] == 1:
            if source in epilogues:
                epilogues.add(node)
            elif source in concatenations and source.dtype == node.dtype:  # A narrow type stays in memory.
                concatenations.add(node)
    if not concatenations:
        return list(outputs)

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node in concatenations and operation_of(node):
            (whole,) = (x for x in inputs if not x.is_constant)
            if isinstance(assembly := whole.primitive, Assemble) and _can_cut(inputs, whole, assembly.parts):
                parts = (
                    apply(node.primitive, *(part if x is whole else _share(x, region) for x in inputs))
                    for part, region in zip(whole.inputs, assembly.parts)
                )
                return apply(assembly, *parts)
        return reapply(node.primitive, inputs)

    return rewrite(outputs, rule)


def _only_variable(node: Node) -> Node | None:
    """Of an elementwise node whose other inputs are constants, if they leave its shape alone."""
    variables = [x for x in node.inputs if not x.is_constant]
    if operation_of(node) in ("", "copy") or len(variables) != 1:
        return None
    return variables[0] if variables[0].shape == node.shape else None


def _ranges(constant: Node, region: Region) -> dict[int, Range]:
    """Along the axes that it is not broadcast over."""
    return {axis: region[axis] for axis in range(-constant.ndim, 0) if constant.shape[axis] != 1}


def _share(constant: Node, region: Region) -> Node:
    return cut(constant, _ranges(constant, region))


def _can_cut(inputs: Sequence[Node], whole: Node, regions: Sequence[Region]) -> bool:
    """A constant is folded once for all sizes, so its cuts must not vary."""
    ranges = (r for x in inputs if x is not whole for region in regions for r in _ranges(x, region).values())
    return all(is_static((r.start, r.stop)) for r in ranges)
