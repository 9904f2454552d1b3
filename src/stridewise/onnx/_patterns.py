"""Finds the functions that exporters spell out, and puts the library's own form in their place.

Matching is done on traced nodes. The spelled-out form is dropped only if nothing else reads it, and it
does not matter which operators, or which opset, made it.

A *pattern* is a name, which stands for the same node wherever it appears; a number, for a known one of
about that value; or a tuple of a primitive's label and the patterns of its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import stridewise as sw
from stridewise.graph.evaluate import evaluate
from stridewise.ir.dtypes import FLOAT64, is_float
from stridewise.ir.node import Array, Node

Pattern: TypeAlias = str | float | tuple[Any, ...]
Bindings: TypeAlias = dict[str, Node]

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")


def matches(pattern: Pattern, node: Node, bound: Bindings | None = None) -> Iterator[Bindings]:
    """Each way in which the node fits the pattern."""
    bound = bound or {}
    if isinstance(pattern, str):
        if bound.get(pattern, node) is node:
            yield bound | {pattern: node}
    elif not isinstance(pattern, tuple):
        # Some exporters print a few digits too few, so about 8 roundings of the type are let pass.
        slack = 2e-15 if node.dtype == FLOAT64 else 1e-6
        if node.is_constant and node.size == 1 and math.isclose(_number(node), pattern, rel_tol=slack):
            yield bound
    elif not node.is_constant and node.primitive.label() == pattern[0]:
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (pattern[0] in _COMMUTATIVE)]:
            for first in matches(pattern[1], inputs[0], bound):
                yield from matches(pattern[2], inputs[1], first) if pattern[2:] else [first]


def _number(node: Node) -> float:
    return float(evaluate([node])[0].item())


def _products(a: Pattern, b: Pattern, c: Pattern) -> list[Pattern]:
    """`a * b * c`, however it is bracketed."""
    return [("multiply", ("multiply", p, q), r) for p, q, r in ((a, b, c), (a, c, b), (b, c, a))]


def _gelu_tanh(x: Array) -> Array:
    return sw.gelu(x, "tanh")


_RAMP = ("minimum", ("maximum", ("add", "x", 3), 0), 6)
_ERFS = [("erf", ("divide", "x", math.sqrt(2))), ("erf", ("multiply", "x", math.sqrt(0.5)))]
_CUBIC = ("add", "x", ("multiply", ("multiply", ("multiply", "x", "x"), "x"), 0.044715))
_TANH = ("tanh", ("multiply", _CUBIC, math.sqrt(2 / math.pi)))

_ACTIVATIONS: list[tuple[list[Pattern], Callable[[Array], Array]]] = [
    ([("multiply", "x", ("sigmoid", x)) for x in ("x", ("multiply", "x", 1))], sw.silu),
    ([("divide", _RAMP, 6)], sw.hardsigmoid),
    ([("divide", ("multiply", "x", _RAMP), 6)], sw.hardswish),
    ([form for erf in _ERFS for form in _products("x", 0.5, ("add", erf, 1))], sw.gelu),
    (_products("x", 0.5, ("add", _TANH, 1)), _gelu_tanh),
]


_DEVIATION = ("subtract", "x", ("divide", ("sum", "x"), "count"))
_VARIANCE = ("divide", ("sum", ("multiply", _DEVIATION, _DEVIATION)), "count")
_LAYER_NORM = ("divide", _DEVIATION, ("sqrt", ("add", _VARIANCE, "eps")))


def _layer_norm(y: Array, found: Bindings) -> Array:
    """The pattern does not say which axes are summed. The sums' shapes do."""
    x, count, eps = y.with_node(found["x"]), found["count"], found["eps"]
    deviation, spread = y.node.inputs
    if not (count.is_constant and eps.is_constant and count.size == eps.size == 1):
        return y
    for axis in range(x.ndim):
        kept = x.shape[:axis] + (1,) * (x.ndim - axis)
        if deviation.inputs[1].shape == spread.shape == kept and math.prod(x.shape[axis:]) == _number(count):
            return sw.layer_norm(x, x.shape[axis:], eps=_number(eps))
    return y


def simplified(y: Array) -> Array:
    if not is_float(y.dtype):
        return y
    for patterns, activation in _ACTIVATIONS:
        for found in (found for pattern in patterns for found in matches(pattern, y.node)):
            return activation(y.with_node(found["x"])).reshape(y.shape)
    for found in matches(_LAYER_NORM, y.node):
        return _layer_norm(y, found)
    return y
