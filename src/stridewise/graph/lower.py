"""Layout: the back end picks an algorithm for each primitive, and the rest follows the orders it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.backend import Backend
from ..ir.layout import same_addresses
from ..ir.node import Argument, Node, Spec, apply, rewrite, scalar
from ..primitives.elementwise import Copy, Elementwise
from ..primitives.pad import Pad
from ..primitives.views import Slice, View, base_of, broadcast, reapply


@dataclass(frozen=True)
class _Deliver(Copy):
    """A copy into one of the call's results, which must happen on every call even if it is constant."""

    position: int
    foldable = False


def lower(outputs: Sequence[Node], backend: Backend) -> list[Node]:
    def rule(node: Node, inputs: list[Node]) -> Node:
        primitive = node.primitive
        if isinstance(primitive, (Argument, Elementwise, View)):
            return reapply(primitive, inputs)
        if isinstance(primitive, Pad) and not inputs[0].size:
            return broadcast(inputs[1], node.shape)
        if not node.size or not all(source.size for source in inputs):  # No value, or sums of no terms.
            return broadcast(scalar(0, node.dtype), node.shape)
        return backend.lower(apply(primitive, *inputs))

    return rewrite(outputs, rule)


def deliver(outputs: Sequence[Node], specs: Sequence[Spec]) -> list[Node]:
    """For each output, a node whose memory can be the array with that spec: its own base, or a copy."""
    homes: list[Node] = []
    for position, (node, spec) in enumerate(zip(outputs, specs)):
        base = base_of(node)
        is_computed = not (base.is_constant or isinstance(base.primitive, Argument))
        fits = _shows_whole_base(node) and same_addresses(node.shape, node.strides, spec.strides)
        direct = is_computed and fits and base not in homes
        homes.append(base if direct else apply(_Deliver(spec.strides, position), node))
    return homes


def _shows_whole_base(node: Node) -> bool:
    while isinstance(node.primitive, View):
        if isinstance(node.primitive, Slice) or node.size != node.inputs[0].size:
            return False
        (node,) = node.inputs
    return True
