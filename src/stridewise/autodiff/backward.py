"""Reverse mode on nodes: a gradient is more graph, so it fuses, and can be differentiated again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from ..ir.dtypes import compute_dtype, is_float
from ..ir.layout import Shape, broadcast_shapes
from ..ir.node import Argument, Node, Spec, apply, scalar, walk
from ..primitives.elementwise import Elementwise, in_order, operation_of
from ..primitives.pad import Pad
from ..primitives.reduction import is_zero
from ..primitives.views import Broadcast, View, broadcast
from ..trace.tracing import Trace, Traced

Nodes = tuple[Node, ...]

# The search for a split array's parts stops here, since a sum whose terms share nodes may have very many.
_MOST_PARTS = 16


def backward(
    outputs: Nodes,
    cotangents: Nodes,
    variables: Nodes,
    piece_of: Callable[[Node], int] = lambda node: 0,
    after_piece: Callable[[Nodes], None] = lambda gradients: None,
) -> Nodes:
    """The gradient of each variable, in its own memory order. Paths to no variable are never built.

    The graph may come in numbered pieces. `after_piece` then gets the gradients that each hands on.
    """
    ends, active = set(variables), set(variables)
    nodes = sorted(walk(outputs, lambda node: node.is_constant or node in ends), key=piece_of)
    for node in nodes:
        if is_float(node.dtype) and not active.isdisjoint(node.inputs):
            active.add(node)

    traced = functools.partial(Traced, Trace())
    totals: dict[Node, Traced] = {}

    def add(node: Node, gradient: Traced) -> None:
        gradient = _unbroadcast(gradient, node)
        if node in totals:  # In bfloat16, a sum of ones would stop at 256.
            a, b = (_compact(term).astype(compute_dtype(node.dtype)) for term in (totals[node], gradient))
            gradient = _spread(a + b, node.shape)
        totals[node] = gradient

    for output, cotangent in zip(outputs, cotangents):
        if output in active:
            add(output, traced(cotangent))
    for _, piece in itertools.groupby(reversed(nodes), piece_of):
        for node in filter(totals.__contains__, piece):
            totals[node] = _assembled(totals[node])
            if totals[node].dtype != node.dtype:
                totals[node] = _spread(_compact(totals[node]).astype(node.dtype), node.shape)
            if node not in ends:
                dy = totals.pop(node)
                for position, source in enumerate(node.inputs):
                    if source in active and (gradient := _passed_back(dy, node, position)) is not None:
                        add(source, gradient)
        after_piece(tuple(total.node for total in totals.values()))
    gradients = (totals[v].node if v in totals else broadcast(scalar(0, v.dtype), v.shape) for v in variables)
    return tuple(in_order(gradient, variable.order) for gradient, variable in zip(gradients, variables))


def stand_ins(cotangents: Iterable[Spec | None]) -> Nodes:
    """Nodes for gradients that do not exist yet. Their negative positions are no real argument's."""
    return tuple(apply(Argument(-1 - i, spec)) for i, spec in enumerate(cotangents) if spec)


# A training loop outside `compile` asks the same on every step. Its graphs have arguments for arrays, whereas
# a compiled function's would keep its constants alive here.
remembered_backward = functools.lru_cache(maxsize=32)(backward)


def _passed_back(dy: Traced, node: Node, position: int) -> Traced | None:
    is_elementwise, arrays = isinstance(node.primitive, Elementwise), map(dy.with_node, (node, *node.inputs))
    gradient = node.primitive.gradient(position, _compact(dy) if is_elementwise else dy, *arrays)
    return _spread(gradient, node.shape) if is_elementwise and gradient is not None else gradient


def _assembled(gradient: Traced) -> Any:
    """The parts of a split array each give their gradient padded with zeros. That sum is a concatenation."""
    pads: list[tuple[Any, Traced]] = []
    terms = [gradient.node]
    while terms:
        term = terms.pop()
        if operation_of(term) == "add" and len(pads) + len(terms) < _MOST_PARTS:
            terms += term.inputs
        elif isinstance(pad := term.primitive, Pad) and pad.mode == "constant" and is_zero(term.inputs[1]):
            pads.append((pad.widths, gradient.with_node(term.inputs[0])))
        else:
            return gradient
    padded = {axis for widths, _ in pads for axis, width in enumerate(widths) if width != (0, 0)}
    if len(pads) < 2 or len(padded) != 1 or any(part.ndim != gradient.ndim for _, part in pads):
        return gradient
    (axis,), end = padded, 0
    pads.sort(key=lambda pad: pad[0][axis][0])
    for widths, part in pads:
        length = part.shape[axis]
        if widths[axis][0] != end or part.shape != (
            *gradient.shape[:axis],
            length,
            *gradient.shape[axis + 1 :],
        ):
            return gradient
        end += length
    parts: Any = [part for _, part in pads]
    return np.concatenate(parts, axis) if end == gradient.shape[axis] else gradient


def _compact(gradient: Traced) -> Traced:
    """Without the broadcast that a sum's gradient starts as.

    Elementwise work would take that for a large array: it would follow its order, and fold it at full size.
    """
    node = gradient.node
    return gradient.with_node(node.inputs[0]) if isinstance(node.primitive, Broadcast) else gradient


def _spread(gradient: Traced, shape: Shape) -> Traced:
    return gradient.with_node(broadcast(gradient.node, shape))


def _unbroadcast(gradient: Traced, node: Node) -> Traced:
    shape = broadcast_shapes(gradient.shape, node.shape)
    added = len(shape) - node.ndim
    axes = tuple(a for a, length in enumerate(shape) if a < added or length != node.shape[a - added])
    gradient = _spread(gradient, shape)
    return _summed(gradient, axes).reshape(node.shape) if axes else gradient


def _summed(x: Traced, axes: tuple[int, ...]) -> Any:
    """Signs and factors that are the same for all terms are taken out, so that gradients share their sums."""
    operation = operation_of(x.node)
    if operation in ("negative", "multiply", "divide") and x.node.inputs[0].shape == x.shape and x.size:
        terms, *factor = map(x.with_node, x.node.inputs)
        if all(f.shape[axis - x.ndim] == 1 for f in factor for axis in axes if x.ndim - axis <= f.ndim):
            return getattr(np, operation)(_summed(terms, axes), *factor)
    return x.sum(axes, keepdims=True)


def worth_keeping(gradients: Nodes, forward: Container[Node]) -> Nodes:
    """The forward nodes to store for a later backward pass. Elementwise ones are cheaper to compute again."""

    def is_stored(node: Node) -> bool:
        if node.primitive.is_residual:
            return all(source in forward for source in node.inputs)
        return node in forward and bool(node.inputs) and not isinstance(node.primitive, (Elementwise, View))

    nodes = walk(gradients, lambda node: node.is_constant or is_stored(node))
    return tuple(node for node in nodes if is_stored(node) and not node.is_constant)
