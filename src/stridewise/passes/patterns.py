"""Pattern rewriting: replaces a function that a graph spells out, such as `x * sigmoid(x)`, by our own form.

A pattern is a tuple of an operation and the patterns of its inputs; a name, for any node; or a number, for a
constant of about that value. A name or a tuple that appears twice stands for one node. `ops/patterns.py` has
the rules.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ..ir.dtypes import FLOAT32, FLOAT64
from ..ir.node import Array, Node, walk, walk_variables
from ..primitives.elementwise import operation_of
from ..primitives.reduction import Reduce
from ..primitives.views import reapply, reshape
from ..trace.tracing import Trace, Traced
from .fold_constants import evaluate

Pattern: TypeAlias = str | float | tuple[Any, ...]
Bindings: TypeAlias = dict[Pattern, Node]

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_rules: list[tuple[Pattern, set[str], Callable[..., Array]]] = []  # Each with the operations that it needs.


def add_rule(patterns: Sequence[tuple[Any, ...]], replacement: Callable[..., Array]) -> None:
    """`replacement` takes the matched node and, as keywords, the named arrays. None declines."""
    _rules.extend((pattern, _operations_in(pattern), replacement) for pattern in patterns)


def _operations_in(pattern: Pattern) -> set[str]:
    return {pattern[0]}.union(*map(_operations_in, pattern[1:])) if isinstance(pattern, tuple) else set()


def rewrite_patterns(outputs: Sequence[Node]) -> list[Node]:
    nodes = walk_variables(outputs)
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    present = set(map(_operation, nodes))
    possible = [(pattern, make) for pattern, needs, make in _rules if needs <= present]
    replaced: dict[Node, Node] = {}
    for node in nodes:
        rules = possible if node.dtype in (FLOAT32, FLOAT64) else ()
        found = ((_named(bound), make) for pattern, make in rules for bound in _matches(pattern, node, {}))
        for bound, make in (match for match in found if _is_unshared(node, match[0], uses)):
            trace = Trace()
            y = make(node, **{name: Traced(trace, replaced.get(x, x)) for name, x in bound.items()})
            if y is not None:
                replaced[node] = reshape(y.node, node.shape)
                break
        else:
            if not replaced.keys().isdisjoint(node.inputs):
                replaced[node] = reapply(node.primitive, [replaced.get(x, x) for x in node.inputs])
    return [replaced.get(node, node) for node in outputs]


def number_in(node: Node) -> float:
    """The value of a constant with one element, and otherwise NaN."""
    is_number = node.is_constant and node.size == 1 and not node.reads_parameters
    return float(evaluate([node])[0].item()) if is_number else math.nan


def _matches(pattern: Pattern, node: Node, bound: Bindings) -> Iterator[Bindings]:
    """Each way in which the node fits the pattern."""
    if bound.get(pattern, node) is not node:
        return
    if isinstance(pattern, str):
        yield bound | {pattern: node}
    elif not isinstance(pattern, tuple):
        # Some exporters print a few digits too few, so about 8 roundings of the type are let pass.
        if math.isclose(number_in(node), pattern, rel_tol=2e-15 if node.dtype == FLOAT64 else 1e-6):
            yield bound
    elif not node.is_constant and pattern[0] == _operation(node):
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (pattern[0] in _COMMUTATIVE)]:
            for first in _matches(pattern[1], inputs[0], bound | {pattern: node}):
                yield from _matches(pattern[2], inputs[1], first) if inputs[1:] else [first]


def _named(bound: Bindings) -> dict[str, Node]:
    return {name: node for name, node in bound.items() if isinstance(name, str)}


def _operation(node: Node) -> str:
    return node.primitive.kind if isinstance(node.primitive, Reduce) else operation_of(node)


def _is_unshared(node: Node, bound: dict[str, Node], uses: Counter[Node]) -> bool:
    """Whether nothing else reads the inner nodes, as a gradient may. They would be computed twice."""

    def is_outside(x: Node) -> bool:
        return x.is_constant or x in bound.values()

    inner = [x for x in walk([node], is_outside) if not is_outside(x)]
    own = Counter(source for x in inner for source in x.inputs)
    return all(own[x] == uses[x] for x in inner[:-1])
