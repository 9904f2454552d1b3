"""`vjp` and its pullback. Inside another trace they only add nodes to it.

Tracing even one operation takes as long as ten eager calls. So on NumPy arrays a pullback, and `vjp` of a
lone operation, find their plans by the arrays' layouts, as an eager call does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autodiff.backward import Nodes, backward, remembered_backward, stand_ins, worth_keeping
from ..autodiff.eager_trace import ConcreteTrace, Piece
from ..errors import ShapeError, TracingError
from ..interop.arrays import is_plain
from ..interop.kind import wrap_result
from ..ir.node import Host, Node, Spec, scalar, substitute, walk
from ..primitives.elementwise import in_order
from ..primitives.views import broadcast, reapply
from ..runtime.size_classes import PlanCache
from ..runtime.snapshots import snapshot
from ..trace import tracing, trees
from ..trace.tracing import Trace, Traced
from .eager import call_key, is_operation
from .variables import as_variables, computed, leaves_of, refilled, some_trace

Pullback = Callable[[Any], tuple[Any, ...]]


class _Graph(NamedTuple):
    trace: Trace
    y: Any  # The outputs, nested as the function's result is.
    arguments: Any  # Likewise the variables.
    outputs: Nodes
    variables: Nodes


class _Forward(NamedTuple):
    """A lone operation's forward pass, without the arrays of any call."""

    graph: _Graph
    piece: Piece
    needed: set[Node]
    numbers: dict[Node, Host]


_forwards, _backwards = PlanCache[_Forward](), PlanCache[tuple[Nodes, Piece]]()


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Pullback]:
    """Returns `fn(*args)`, and a pullback from that result's gradient to a gradient for each argument."""
    key = None if tracing.current.get() else call_key(fn, args)
    if found := _forwards.get(key):
        known = found.numbers | {x.inputs[0]: array for x, array in zip(found.graph.variables, args)}
        y = refilled(found.graph.y, found.piece.run(known))
        return y, functools.partial(_pullback, found.graph, _retained(known, found.needed, is_copied=False))

    copies = not is_operation(fn)
    with some_trace(functools.partial(ConcreteTrace, copies)) as (trace, own):
        with as_variables(trace, args, "args") as (arguments, variables):
            returned = fn(*arguments)
        results = [trace.array(leaf, "the result") for leaf in leaves_of(returned) if leaf is not None]
    outputs = tuple(result.node for result in results)
    graph = _Graph(trace, refilled(returned, outputs), refilled(arguments, variables), outputs, variables)
    if not own:
        return refilled(returned, (x.copy() for x in results)), functools.partial(_pullback, graph, None)

    # A loop has kept what each turn started from, and the pullback computes the rest again.
    residuals, needed = ((), set(own.known)) if own.is_loop else _for_pullback(outputs, variables)
    piece = own.piece(outputs, residuals)
    if key and own.reads == len(args):
        given = {x.inputs[0] for x in variables}
        numbers = {node: number for node, number in own.known.items() if node not in given}
        _forwards.keep(key, _Forward(graph._replace(trace=own.fork({})), piece, needed, numbers))
    arrays = piece.run(own.known, own.kind)
    y = refilled(graph.y, map(own.kind.wrap, arrays) if own.kind else arrays)
    own.known = _retained(own.known, needed, copies)
    return y, functools.partial(_pullback, graph, own.known)


@functools.lru_cache(maxsize=32)
def _for_pullback(outputs: Nodes, variables: Nodes) -> tuple[Nodes, set[Node]]:
    """The residuals to store, and all the nodes that the pullback reads."""
    gradients = backward(outputs, stand_ins(y.spec for y in outputs), variables)
    residuals = worth_keeping(gradients, set(walk(outputs)))
    return residuals, set(walk(gradients, set(residuals).__contains__))


def _retained(known: dict[Node, Host], needed: set[Node], is_copied: bool) -> dict[Node, Host]:
    """Only those values, and none in memory of the user's."""
    return {
        x: array if is_copied or x.inputs else snapshot(array) for x, array in known.items() if x in needed
    }


def _pullback(graph: _Graph, known: dict[Node, Host] | None, dy: Any) -> tuple[Any, ...]:
    """`known` is None if `vjp` ran inside another trace."""
    trace, y, arguments, outputs, variables = graph
    own, known = trace if known is not None and isinstance(trace, ConcreteTrace) else None, known or {}
    if own and (arrays := _without_tracing(own, graph, known, dy)) is not None:
        return tuple(refilled(arguments, arrays))
    with some_trace(functools.partial(own.fork, known) if own else ConcreteTrace) as (later, ours):
        cotangents = _cotangents(later, y, dy)
        if own and ours:
            gradients = ours.backward(outputs, cotangents, variables)
        elif own:
            gradients = _backward_elsewhere(known, later, outputs, cotangents, variables)
        elif later is trace:
            gradients = backward(outputs, cotangents, variables)
        else:
            raise TracingError("a pullback that was made inside compile or grad can only be called there")
    return tuple(computed(refilled(arguments, (Traced(later, g) for g in gradients)), ours))


def _without_tracing(
    own: ConcreteTrace, graph: _Graph, known: dict[Node, Host], dy: Any
) -> list[Host] | None:
    """The gradients, if all arrays are NumPy's, and dy is just like the result."""
    given: list[Any] = []
    if own.kind or own.device or own.is_loop or tracing.current.get():
        return None
    if trees.flatten(dy, given) != trees.flatten(graph.y, []) or len(given) != len(graph.outputs):
        return None
    if not all(
        is_plain(x) and x.shape == y.shape and x.dtype == y.dtype for x, y in zip(given, graph.outputs)
    ):
        return None
    key = graph.outputs, graph.variables, *known, *[x.strides for x in (*known.values(), *given)]
    if (found := _backwards.get(key)) is None:
        unknown = stand_ins(map(Spec.of, given))
        gradients = remembered_backward(graph.outputs, unknown, graph.variables)
        found = _backwards.keep(key, (unknown, own.fork(known | dict(zip(unknown, given))).piece(gradients)))
    unknown, piece = found
    return piece.run(known | dict(zip(unknown, given)))


def _backward_elsewhere(
    known: dict[Node, Host], other: Trace, outputs: Nodes, cotangents: Nodes, variables: Nodes
) -> Nodes:
    """For a pullback that is called inside another trace, which meets its stored values as plain arrays."""
    unknown = stand_ins(y.spec for y in outputs)
    gradients = remembered_backward(outputs, unknown, variables)
    needed = (node for node in walk(gradients, known.__contains__) if node in known)
    given = {node: other.capture(wrap_result(known[node]), "a stored value") for node in needed}
    moved = substitute(gradients, given | dict(zip(unknown, cotangents)), reapply)
    return tuple(in_order(gradient, variable.order) for gradient, variable in zip(moved, variables))


def _cotangents(trace: Trace, y: Any, dy: Any) -> Nodes:
    try:
        matched = trees.tree_map(lambda _, given: given, y, dy)
    except ValueError as error:
        raise ShapeError(f"the pullback's gradient must be nested as the result is, but {error}") from None
    pairs = zip(leaves_of(y), leaves_of(matched))
    return tuple(_cotangent(trace, result, given) for result, given in pairs if result is not None)


def _cotangent(trace: Trace, result: Node, given: Any) -> Node:
    if given is None:
        return broadcast(scalar(0, result.dtype), result.shape)
    if (given.node.shape if isinstance(given, Traced) else np.shape(given)) != result.shape:
        wanted = trace.shown(result.shape)
        raise ShapeError(f"the pullback got a gradient of shape {np.shape(given)} for a result of {wanted}")
    return trace.node(given, result.dtype)
