"""Rematerialisation: computes cheap values again for each reader, in place of storing them.

Take `a = relu(norm(y))`, where `y` is a convolution's result and so in memory anyway. The next layer reads
`a`, and so do two gradients. Each gets its own copy of that elementwise work, which fusion then puts inside
the reader or just before it. So a training step keeps only `y`, which is called the *source* of `a`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ..ir.backend import Algorithm
from ..ir.dtypes import DType
from ..ir.layout import is_short_vector
from ..ir.node import Host, Node, Spec, apply, walk, walk_variables
from ..primitives.elementwise import COSTLY, Elementwise, operation_of
from ..primitives.views import View

# A shorter vector is read from L1 sooner than it is computed.
_LEAST_SIZE = 1024
# In vector instructions, where a vector takes 20 cycles or more to come from memory.
_MOST_COST = 24
_COSTS = {"divide": 4, "sqrt": 6, "exp": 12, "normal_cdf": 2 * _MOST_COST, "sigmoid": 12, "silu": 12}
_COSTS |= dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf", "power", "uniform"), 2 * _MOST_COST)
_COSTS |= dict.fromkeys((*COSTLY, "sin", "cos", "fmod", "remainder", "floor_divide"), 2 * _MOST_COST)
# Within this many algorithms of each other, readers find what was stored still in cache.
_NEAR = 2


# Where a copy is computed: "inline" in the formula or reduction that reads it; "prompt" in its source's own
# step, if an algorithm reads it soon after that; or "late", just before the algorithm that reads it.
Use = Literal["inline", "prompt", "late"]


class RecomputedOp(NamedTuple):
    name: str
    dtype: DType
    arguments: tuple[int, ...]  # Positions among the node's inputs, and after those its earlier operations.


class Recomputed(Elementwise):
    """One reader's copy of several elementwise operations. Its first input is their source."""

    operations: tuple[RecomputedOp, ...]
    spec: Spec
    reader: int  # Keeps the copies apart.
    use: Use

    def infer(self, *inputs: Node) -> Spec:
        return self.spec

    def reference(self, *arrays: Host) -> Host:
        raise NotImplementedError("it exists only in plans")


def operations_of(node: Node) -> tuple[RecomputedOp, ...]:
    """An elementwise node's operations: one, unless it is recomputed."""
    if isinstance(node.primitive, Recomputed):
        return node.primitive.operations
    return (RecomputedOp(operation_of(node), node.dtype, tuple(range(len(node.inputs)))),)


def _is_reduction(node: Node) -> bool:
    return isinstance(node.primitive, Algorithm) and node.primitive.iteration_space(node) is not None


def _fills_cache(node: Node) -> bool:
    """Whether it is a layer's main work, unlike a copy, a reduction or a squeeze-excite gate's one pixel."""
    if not isinstance(node.primitive, Algorithm) or _is_reduction(node) or not node.primitive.flops(node):
        return False
    return math.prod(node.shape[2:] or node.shape) > 1


def only_summed(nodes: Sequence[Node], outputs: Iterable[Node]) -> dict[Node, set[Node]]:
    """The elementwise nodes that nothing but reductions needs, each with those reductions."""
    summed: dict[Node, set[Node]] = defaultdict(set)
    others = set(outputs)
    for node in reversed(nodes):
        is_reduction = _is_reduction(node)
        if node in others or not isinstance(node.primitive, Elementwise):
            summed.pop(node, None)
        reductions = {node} if is_reduction else summed.get(node)
        for x in node.inputs:
            if reductions and (is_reduction or x.size == node.size):
                summed[x] |= reductions
            else:
                others.add(x)
    return dict(summed)


def by_depth(output: Node) -> int:
    """In this order of the outputs, a weight's gradient runs right after its own layer's backward step."""
    return output.depth


def rematerialize(outputs: Sequence[Node]) -> list[Node]:
    nodes = walk_variables(sorted(outputs, key=by_depth))
    sources = _sources(nodes, outputs)
    replaced: dict[Node, Node] = {}
    times: dict[Node, int] = {}
    stored: dict[Node, tuple[int, Node]] = {}  # The last copy that a reader needed in memory, and when.
    clock = 0

    def copy(node: Node, reader: int, use: Use = "inline") -> Node:
        members = walk([node], lambda member: sources.get(member) is not sources[node])
        leaves = list(
            dict.fromkeys([sources[node], *(x for x in members if sources.get(x) is not sources[node])])
        )
        members = [member for member in members if member not in leaves]
        places = {member: place for place, member in enumerate(leaves + members)}
        operations = tuple(
            RecomputedOp(operation_of(x), x.dtype, tuple(map(places.__getitem__, x.inputs))) for x in members
        )
        inputs = [read(leaf, reader) for leaf in leaves]
        return apply(Recomputed("recomputed", operations, node.spec, reader, use), *inputs)

    def read(node: Node, reader: int) -> Node:
        return copy(node, reader) if node in sources else replaced.get(node, node)

    def in_memory(node: Node, reader: int) -> Node:
        if node in sources and clock - stored.get(node, (-_NEAR - 1,))[0] > _NEAR:
            use: Use = "prompt" if clock - times[sources[node]] <= _NEAR else "late"
            stored[node] = clock, copy(node, reader, use)
        return stored[node][1] if node in sources else replaced.get(node, node)

    for position, node in enumerate(nodes):
        times[node] = clock
        if node not in sources:
            is_reduction = _is_reduction(node)
            get = read if is_reduction or isinstance(node.primitive, Elementwise) else in_memory
            inputs = tuple(get(x, position) for x in node.inputs)
            replaced[node] = node if inputs == node.inputs else rebuilt(node, inputs, position)
            clock += _fills_cache(node)
    return [copy(node, ~i, "prompt") if node in sources else read(node, ~i) for i, node in enumerate(outputs)]


def rebuilt(node: Node, inputs: Sequence[Node], reader: int) -> Node:
    """Keeps the settled layout: a formula follows its deepest input, and a copy is shallower."""
    if (new := apply(node.primitive, *inputs)).spec == node.spec:
        return new
    return apply(Recomputed("recomputed", operations_of(node), node.spec, reader, "prompt"), *inputs)


def _sources(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, Node]:
    """The source of each node that is worth recomputing."""
    summed, stored = only_summed(nodes, outputs), set(outputs)
    for node in nodes:
        if not node.inputs or isinstance(node.primitive, View):
            stored.add(node)
        if node in summed or not isinstance(node.primitive, Elementwise):
            stored.update(x for x in node.inputs if x not in summed)
    sources: dict[Node, Node] = {}
    members: dict[Node, set[Node]] = {}
    for node in nodes:
        if operation_of(node) in ("", "copy"):
            continue
        large = [x for x in node.inputs if x.size == node.size]
        source, *others = {sources.get(x, x) for x in large} or [node]
        own = {node}.union(*(members.get(x, ()) for x in large))
        is_cheap = sum(_COSTS.get(operation_of(member), 1) for member in own) <= _MOST_COST
        if (
            source in stored
            and source is not node
            and not (others or source.is_constant)
            and is_cheap
            and not is_short_vector(node.shape, _LEAST_SIZE)
        ):
            sources[node], members[node] = source, own
    return sources
