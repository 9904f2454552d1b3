"""Folds constant scales and shifts of a contraction's channels into its weights and one bias.

Batch norm after a convolution is the usual case, but the pass knows only the arithmetic.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir.node import Node, apply, rewrite, scalar, walk_variables
from ..primitives.contraction import Conv, Matmul
from ..primitives.elementwise import Elementwise, elementwise
from ..primitives.views import reapply, reshape
from .fold_constants import evaluate

_Test = Callable[[str, Node], bool]  # Of an operation and its factor.


class _Affine(NamedTuple):
    """A contraction with constant weights, plus a constant."""

    product: Node
    shift: Node | None = None

    def node(self) -> Node:
        return self.product if self.shift is None else elementwise("add", self.product, self.shift)

    def then(self, operation: str, constant: Node, may_scale: _Test) -> _Affine | None:
        product, shift = self
        is_conv = isinstance(product.primitive, Conv)
        channel_axis = 1 if is_conv else product.ndim - 1
        first_axis = product.ndim - constant.ndim
        if any(n != 1 and axis != channel_axis for axis, n in enumerate(constant.shape, first_axis)):
            return None
        if operation in ("add", "subtract"):
            term = constant if operation == "add" else elementwise("negative", constant)
            return _Affine(product, term if shift is None else elementwise("add", shift, term))
        if operation not in ("multiply", "divide") or not may_scale(operation, constant):
            return None
        x, w = product.inputs
        factor = reshape(constant, (constant.size,) + (1,) * (w.ndim - 1 if is_conv else 0))
        scaled = apply(product.primitive, x, elementwise(operation, w, factor))
        return _Affine(scaled, None if shift is None else elementwise(operation, shift, constant))


def tame_elements(operation: str, constant: Node) -> Node:
    """An extreme factor could take a weight out of range, and an infinite one does not distribute."""
    size = elementwise("absolute", constant)
    zero, least, most = (scalar(bound, size.dtype) for bound in (0, 1e-12, 1e12))
    tame = elementwise("bitwise_and", elementwise("less", least, size), elementwise("less", size, most))
    return (
        elementwise("bitwise_or", tame, elementwise("equal", size, zero)) if operation == "multiply" else tame
    )


def is_tame(operation: str, constant: Node) -> bool:
    return not constant.reads_parameters and bool(evaluate([tame_elements(operation, constant)])[0].all())


def fold_affine(outputs: Sequence[Node], may_scale: _Test = is_tame) -> list[Node]:
    uses = Counter([*outputs, *(source for node in walk_variables(outputs) for source in node.inputs)])
    affine: dict[Node, _Affine] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.primitive, Elementwise) and len(inputs) == 2:
            operation, (source, constant) = node.primitive.operation, node.inputs
            if source.is_constant and operation in ("add", "multiply"):
                source, constant = constant, source
            continues = source in affine and uses[source] == 1 and source.shape == node.shape
            continues = continues and constant.is_constant
            if continues and (longer := affine[source].then(operation, constant, may_scale)):
                affine[node] = longer
                return longer.node()
        rebuilt = reapply(node.primitive, inputs)
        if isinstance(node.primitive, (Conv, Matmul)) and inputs[1].is_constant:
            affine[node] = _Affine(rebuilt)
        return rebuilt

    return rewrite(outputs, rule)
