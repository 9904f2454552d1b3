"""Computes cheap values again for each reader, in place of storing them.

A *root* is an array that is in memory anyway. A *chain* is elementwise work on one root and small operands,
such as a norm with its activation. Each reader gets a copy of the chain, which fusion then puts inside that
reader or just before it. So a backward pass keeps only the roots, and never reads two arrays for one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ..ir.backend import Algorithm
from ..ir.dtypes import DType
from ..ir.node import Argument, Host, Node, Spec, apply, walk, walk_variables
from ..primitives.elementwise import Copy, Elementwise, operation_of
from ..primitives.views import View

# A smaller array is read from the nearest cache, sooner than it is computed.
_LEAST_SIZE = 1024
# In vector instructions, where a vector takes 20 cycles or more to come from memory.
_MOST_COST = 24
_COSTS = {"divide": 4, "sqrt": 6, "exp": 12, "sigmoid": 12, "silu": 12}
_COSTS |= dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf", "power", "uniform"), 2 * _MOST_COST)
# Within this many algorithms of each other, readers find what was stored still in cache.
_NEAR = 2


# What reads a chain: a formula or a sum, or else an algorithm. That may come so soon after the root that
# the root's own step can as well store the chain.
Use = Literal["inline", "prompt", "late"]


class Operation(NamedTuple):
    operation: str
    dtype: DType
    arguments: tuple[int, ...]  # Positions among the chain's inputs, and after those its links.


class Recomputed(Elementwise):
    """Its first input is the root."""

    operations: tuple[Operation, ...]
    spec: Spec
    reader: int  # Keeps the copies apart.
    use: Use

    def infer(self, *inputs: Node) -> Spec:
        return self.spec

    def reference(self, *arrays: Host) -> Host:
        raise NotImplementedError("chains exist only in plans")


def operations_of(node: Node) -> tuple[Operation, ...]:
    """An elementwise node's operations: one, unless it is a chain."""
    if isinstance(node.primitive, Recomputed):
        return node.primitive.operations
    return (Operation(operation_of(node), node.dtype, tuple(range(len(node.inputs)))),)


def only_summed(nodes: Sequence[Node], outputs: Iterable[Node]) -> dict[Node, set[Node]]:
    """The elementwise nodes that nothing but reductions needs, each with those reductions."""
    summed: dict[Node, set[Node]] = defaultdict(set)
    others = set(outputs)
    for node in reversed(nodes):
        is_reduction = (
            isinstance(node.primitive, Algorithm) and node.primitive.iteration_space(node) is not None
        )
        if node in others or not isinstance(node.primitive, Elementwise):
            summed.pop(node, None)
        reductions = {node} if is_reduction else summed.get(node)
        for source in node.inputs:
            if reductions and (is_reduction or source.size == node.size):
                summed[source] |= reductions
            else:
                others.add(source)
    return dict(summed)


def by_depth(output: Node) -> int:
    """Work runs as the outputs need it. In this order a weight's gradient follows its own layer's step."""
    return output.depth


def rematerialize(outputs: Sequence[Node]) -> list[Node]:
    nodes = walk_variables(sorted(outputs, key=by_depth))
    roots = _roots(nodes, outputs)
    replaced: dict[Node, Node] = {}
    times: dict[Node, int] = {}
    stored: dict[Node, tuple[int, Node]] = {}  # The last copy that a reader needed in memory, and when.
    clock = 0

    def copy(node: Node, reader: int, use: Use = "inline") -> Node:
        members = walk([node], lambda member: roots.get(member) is not roots[node])
        leaves = list(dict.fromkeys([roots[node], *(x for x in members if roots.get(x) is not roots[node])]))
        members = [member for member in members if member not in leaves]
        places = {member: place for place, member in enumerate(leaves + members)}
        operations = tuple(
            Operation(operation_of(x), x.dtype, tuple(map(places.__getitem__, x.inputs))) for x in members
        )
        return apply(
            Recomputed("chain", operations, node.spec, reader, use), *(read(leaf, reader) for leaf in leaves)
        )

    def read(node: Node, reader: int) -> Node:
        return copy(node, reader) if node in roots else replaced.get(node, node)

    def in_memory(node: Node, reader: int) -> Node:
        if node in roots and clock - stored.get(node, (-_NEAR - 1,))[0] > _NEAR:
            stored[node] = (
                clock,
                copy(node, reader, "prompt" if clock - times[roots[node]] <= _NEAR else "late"),
            )
        return stored[node][1] if node in roots else replaced.get(node, node)

    for position, node in enumerate(nodes):
        times[node] = clock
        if node not in roots:
            is_reduction = (
                isinstance(node.primitive, Algorithm) and node.primitive.iteration_space(node) is not None
            )
            get = read if is_reduction or isinstance(node.primitive, Elementwise) else in_memory
            inputs = tuple(get(source, position) for source in node.inputs)
            replaced[node] = node if inputs == node.inputs else _rebuilt(node, inputs, position)
            clock += isinstance(node.primitive, Algorithm) and not is_reduction and node.size >= _LEAST_SIZE
    return [copy(node, ~i, "prompt") if node in roots else read(node, ~i) for i, node in enumerate(outputs)]


def _rebuilt(node: Node, inputs: Sequence[Node], reader: int) -> Node:
    """Layouts are settled, but a formula follows its deepest input, and a chain is shallower than it was."""
    if (new := apply(node.primitive, *inputs)).spec == node.spec:
        return new
    return apply(Recomputed("chain", operations_of(node), node.spec, reader, "prompt"), *inputs)


def _roots(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, Node]:
    """The root of each node that is part of a chain."""
    summed, stored = only_summed(nodes, outputs), set(outputs)
    for node in nodes:
        if isinstance(node.primitive, (Argument, View)):
            stored.add(node)
        if node in summed or not isinstance(node.primitive, Elementwise):
            stored.update(source for source in node.inputs if source not in summed)
    roots: dict[Node, Node] = {}
    members: dict[Node, set[Node]] = {}
    for node in nodes:
        if (
            not isinstance(node.primitive, Elementwise)
            or isinstance(node.primitive, Copy)
            or node.size < _LEAST_SIZE
        ):
            continue
        large = [source for source in node.inputs if source.size == node.size]
        root, *others = {roots.get(source, source) for source in large} or [node]
        own = {node}.union(*(members.get(source, ()) for source in large))
        is_cheap = sum(_COSTS.get(operation_of(member), 1) for member in own) <= _MOST_COST
        if root in stored and root is not node and not (others or root.is_constant) and is_cheap:
            roots[node], members[node] = root, own
    return roots
