"""Finds attention that a graph spells out: a product, scales and masks, a softmax, and a second product.

The result keeps the spelled-out meaning, so a row of scores that is all -inf still gives NaN. Where anything
else reads the scores or the weights, as a gradient does, they stay as they are.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..ir.dtypes import FLOAT32, FLOAT64
from ..ir.layout import Shape, broadcast_strides, reshape_strides
from ..ir.node import Node, apply, rewrite, scalar, walk_variables
from ..primitives.attention import Attention, Weighting, multiplies_by_number
from ..primitives.contraction import Matmul
from ..primitives.elementwise import Copy, elementwise, operation_of
from ..primitives.reduction import Reduce
from ..primitives.views import Marker, Reshape, broadcast, reapply, reshape, transpose
from .fold_affine import is_tame
from .patterns import number_in

# Heads are narrow. With more channels than this, the products are large enough to do better as GEMMs.
_MOST_CHANNELS = 256
# Scales and masks between the first product and the softmax. Each mask is one more pass over a tile.
_MOST_CHANGES = 6


class _Change(NamedTuple):
    """An elementwise step from the product towards the softmax."""

    operation: str  # "multiply", "divide", "add", "subtract", "where" or "where not"
    operand: Node
    shape: Shape  # Of the scores at that step.
    fill: float = -math.inf

    @property
    def is_scale(self) -> bool:
        return self.operation in ("multiply", "divide")


def find_attention(outputs: Sequence[Node]) -> list[Node]:
    uses = Counter([*outputs, *(source for node in walk_variables(outputs) for source in node.inputs)])
    replaced: dict[Node, Node] = {}

    def new(node: Node) -> Node:
        return replaced.get(node, node)

    def rule(node: Node, inputs: list[Node]) -> Node:
        is_product = isinstance(node.primitive, Matmul) and node.dtype in (FLOAT32, FLOAT64)
        found = _attention(node, uses, new) if is_product and node.size and node.inputs[0].size else None
        is_same = tuple(inputs) == node.inputs
        replaced[node] = found or (node if is_same else reapply(node.primitive, inputs))
        return replaced[node]

    return rewrite(outputs, rule)


def _attention(y: Node, uses: Counter[Node], new: Callable[[Node], Node]) -> Node | None:
    """`new` gives what has become of a node outside the pattern."""
    weights, v = y.inputs
    softmax, hidden, zeroes_nan = _behind_views(weights, uses), None, False
    if uses[softmax] == 1 and _selects_zero(softmax):
        flag, _, softmax = softmax.inputs
        zeroes_nan = (
            operation_of(flag) == "not_equal" and flag.inputs == (softmax, softmax) and uses[flag] == 1
        )
        if not zeroes_nan:
            if flag.shape[-1:] != (1,) or softmax.shape != weights.shape:
                return None
            hidden = flag
    scores = _softmax_input(softmax, uses) if uses[softmax] == 1 + 2 * zeroes_nan else None
    if scores is None or weights.shape[:-1] != y.shape[:-1]:
        return None
    for product, changes in _ways_from_product(scores, uses, readers=2):
        if _suits_kernel(product, v) and (found := _operands(product, changes, y, new)):
            inputs, weighting = found
            result = apply(Attention(weighting._replace(zeroes="all" if zeroes_nan else "none")), *inputs)
            result = reshape(result, y.shape)
            return elementwise("where", new(hidden), scalar(0, y.dtype), result) if hidden else result
    return None


def _suits_kernel(product: Node, v: Node) -> bool:
    """A single query would use one lane of each vector."""
    channels = product.inputs[0].shape[-1]
    return 0 < channels <= _MOST_CHANNELS and v.shape[-1] <= _MOST_CHANNELS and product.shape[-2] > 1


def _operands(
    product: Node, changes: list[_Change], y: Node, new: Callable[[Node], Node]
) -> tuple[list[Node], Weighting] | None:
    """The primitive's inputs and weighting. Reshapes may have given each step other leading axes."""
    (q, k), (weights, v) = product.inputs, y.inputs
    shapes = [product.shape, *(change.shape for change in changes), weights.shape]
    scales, masks = ([x for x in changes if x.is_scale == is_scale] for is_scale in (True, False))
    target = next((shape for shape in shapes if all(_is_view(x, shape) for x in masks)), None)
    if target is None or changes != scales + masks or any(x[-2:] != product.shape[-2:] for x in shapes):
        return None

    def by_head(x: Node, whole: Shape) -> Node:
        return reshape(broadcast(x, whole[:-2] + x.shape[-2:]), target[:-2] + x.shape[-2:])

    # The keys' own factor comes after their views, where a back end finds it.
    k, *factor = map(new, k.inputs if multiplies_by_number(k) else [k])
    k = by_head(transpose(k, (*range(k.ndim - 2), k.ndim - 1, k.ndim - 2)), product.shape)
    k = elementwise("multiply", k, reshape(factor[0], ())) if factor else k
    scales = list(map(_without_division, scales))
    inputs = [
        *(by_head(new(q), product.shape), k, by_head(new(v), y.shape)),
        *(
            reshape(new(x.operand), ()) if x.operand.size == 1 else by_head(new(x.operand), x.shape)
            for x in scales
        ),
        *(_mask(x, new(x.operand), target) for x in masks),
    ]
    return inputs, Weighting(tuple(x.operation == "divide" for x in scales), tuple(x.fill for x in masks))


def _without_division(scale: _Change) -> _Change:
    """A constant's reciprocal is quicker, where that is far from overflow and underflow."""
    operation, divisor, shape, _ = scale
    if operation == "divide" and divisor.is_constant and is_tame(operation, divisor):
        return _Change("multiply", elementwise("divide", scalar(1, divisor.dtype), divisor), shape)
    return scale


def _behind_views(node: Node, uses: Counter[Node], readers: int = 1) -> Node:
    """Skips what only this path reads, and leaves each row of the matrix as it is."""
    while (
        isinstance(node.primitive, (Reshape, Copy, Marker)) and uses[node] == readers and not node.is_constant
    ):
        if node.shape[-1:] != node.inputs[0].shape[-1:]:
            break
        node, readers = node.inputs[0], 1
    return node


def _selects_zero(node: Node) -> bool:
    """`where(flag, 0, x)`. PyTorch's exporter so zeroes weights that are NaN, and ONNX masked rows."""
    is_choice = operation_of(node) == "where" and not node.is_constant
    return is_choice and node.shape == node.inputs[2].shape and number_in(node.inputs[1]) == 0


def _softmax_input(node: Node, uses: Counter[Node]) -> Node | None:
    """`x`, if the node is `exp(x - max(x)) / sum(exp(x - max(x)))` over the last axis."""

    def reduces(result: Node, reduce: Reduce, x: Node) -> bool:
        result = _behind_views(result, uses)
        return result.primitive == reduce and result.inputs == (x,) and uses[result] == 1

    if operation_of(node) != "divide" or node.is_constant:
        return None
    (powers, total), axes = node.inputs, (node.ndim - 1,)
    if operation_of(powers) != "exp" or operation_of(shifted := powers.inputs[0]) != "subtract":
        return None
    x, peak = shifted.inputs
    is_softmax = reduces(peak, Reduce("max", axes), x) and reduces(total, Reduce("sum", axes), powers)
    keeps_axes = peak.shape == total.shape == (*x.shape[:-1], 1)
    return x if is_softmax and keeps_axes and (uses[powers], uses[shifted]) == (2, 1) else None


def _ways_from_product(
    scores: Node, uses: Counter[Node], readers: int = 1, later: Sequence[_Change] = ()
) -> Iterator[tuple[Node, list[_Change]]]:
    """Each product that the scores come from, with the steps from there. Either term of a sum may be one."""
    node = _behind_views(scores, uses, readers)
    if node.is_constant or uses[node] != (readers if node is scores else 1) or len(later) > _MOST_CHANGES:
        return
    if isinstance(node.primitive, Matmul):
        yield node, list(later)
    for source, change in _readings(node):
        if source.shape == node.shape:
            yield from _ways_from_product(source, uses, later=[change, *later])


def _readings(node: Node) -> Iterator[tuple[Node, _Change]]:
    """The ways to see a node as a change to one of its inputs."""
    operation = operation_of(node)
    if operation == "where":
        condition, a, b = node.inputs
        for source, fill, name in ((a, number_in(b), "where"), (b, number_in(a), "where not")):
            if not math.isnan(fill):
                yield source, _Change(name, condition, node.shape, fill)
    elif operation in ("add", "subtract", "multiply", "divide"):
        for source, operand in (node.inputs, node.inputs[::-1])[: 1 + (operation in ("add", "multiply"))]:
            change = _Change(operation, operand, node.shape)
            if not change.is_scale or all(length == 1 for length in operand.shape[-2:]):
                yield source, change


def _is_view(mask: _Change, shape: Shape) -> bool:
    """Whether strides can show it for scores of that shape. A copy would be as large as the scores."""
    strides = broadcast_strides(mask.operand.shape, mask.operand.strides, mask.shape)
    return mask.shape == shape or reshape_strides(mask.shape, strides, shape) is not None


def _mask(change: _Change, operand: Node, shape: Shape) -> Node:
    if opposite := {"subtract": "negative", "where not": "invert"}.get(change.operation):
        operand = elementwise(opposite, operand)
    return operand if change.shape == shape else reshape(broadcast(operand, change.shape), shape)
