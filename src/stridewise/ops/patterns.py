"""How exporters and users spell out our operations. Each pattern is planned as the operation itself."""

from __future__ import annotations

import math
from typing import Any

from ..ir.node import Array, Node
from ..passes.patterns import Pattern, add_rule, number_in
from ..primitives.sizes import size_scalar
from .activations import gelu, hardsigmoid, hardswish, silu
from .normalization import layer_norm


def _products(a: Pattern, b: Pattern, c: Pattern) -> list[tuple[Any, ...]]:
    """`a * b * c`, however it is bracketed."""
    return [("multiply", ("multiply", p, q), r) for p, q, r in ((a, b, c), (a, c, b), (b, c, a))]


_RAMP = ("minimum", ("maximum", ("add", "x", 3), 0), 6)
_ERFS = [("erf", ("divide", "x", math.sqrt(2))), ("erf", ("multiply", "x", math.sqrt(0.5)))]
_CUBIC = ("add", "x", ("multiply", ("multiply", ("multiply", "x", "x"), "x"), 0.044715))
_TANH = ("tanh", ("multiply", _CUBIC, math.sqrt(2 / math.pi)))

add_rule([("multiply", "x", ("sigmoid", x)) for x in ("x", ("multiply", "x", 1))], lambda _, x: silu(x))
add_rule([("divide", _RAMP, 6)], lambda _, x: hardsigmoid(x))
add_rule([("divide", ("multiply", "x", _RAMP), 6)], lambda _, x: hardswish(x))
add_rule([form for erf in _ERFS for form in _products("x", 0.5, ("add", erf, 1))], lambda _, x: gelu(x))
add_rule(_products("x", 0.5, ("add", _TANH, 1)), lambda _, x: gelu(x, "tanh"))

_DEVIATION = ("subtract", "x", ("divide", ("sum", "x"), "count"))
_VARIANCE = ("divide", ("sum", ("multiply", _DEVIATION, _DEVIATION)), "count")


def _counts(count: Array, terms: int) -> bool:
    return count.node is size_scalar(terms, count.dtype) or number_in(count.node) == terms


def _layer_norm(y: Node, x: Array, count: Array, eps: Array) -> Array:
    """The pattern does not say which axes are summed. The sums' shapes do."""
    (deviation, std), epsilon = y.inputs, number_in(eps.node)
    for axis in range(x.ndim):
        kept = x.shape[:axis] + (1,) * (x.ndim - axis)
        if deviation.inputs[1].shape == std.shape == kept and _counts(count, math.prod(x.shape[axis:])):
            return None if math.isnan(epsilon) else layer_norm(x, x.shape[axis:], eps=epsilon)
    return None


add_rule([("divide", _DEVIATION, ("sqrt", ("add", _VARIANCE, "eps")))], _layer_norm)
