"""Layout: the back end picks an algorithm for each primitive, and the rest follows the orders it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.backend import Backend
from ..ir.layout import Shape, reshape_strides, same_addresses
from ..ir.node import Argument, Node, Spec, apply, rewrite, scalar
from ..primitives.elementwise import Copy, Elementwise
from ..primitives.pad import Pad
from ..primitives.views import Reshape, Slice, View, base_of, broadcast, reapply, reshape


@dataclass(frozen=True)
class _Deliver(Copy):
    """A copy into one of the call's results, which must happen on every call even if it is constant."""

    position: int
    foldable = False


def lower(outputs: Sequence[Node], backend: Backend) -> list[Node]:
    def rule(node: Node, inputs: list[Node]) -> Node:
        primitive = node.primitive
        if not node.size:
            return broadcast(scalar(0, node.dtype), node.shape)
        if isinstance(primitive, Elementwise) and (shape := _shape_before_reshape(node, inputs)) is not None:
            inner = (reshape(source, shape if source.size > 1 else ()) for source in inputs)
            return reshape(apply(primitive, *inner), node.shape)
        if isinstance(primitive, (Argument, Elementwise, View)):
            return reapply(primitive, inputs)
        if isinstance(primitive, Pad) and not inputs[0].size:
            return broadcast(inputs[1], node.shape)
        if not all(source.size for source in inputs):  # Sums of no terms.
            return broadcast(scalar(0, node.dtype), node.shape)
        return backend.lower(apply(primitive, *inputs))

    return rewrite(outputs, rule)


def _shape_before_reshape(node: Node, inputs: Sequence[Node]) -> Shape | None:
    """Elementwise work moves ahead of a reshape where it can, to join the step that makes its input."""
    latest = max(inputs, key=lambda source: (source.size, source.depth))
    if isinstance(node.primitive, Copy) or node.size < 2 or not isinstance(latest.primitive, Reshape):
        return None
    (made,) = latest.inputs
    if made.is_constant or isinstance(made.primitive, (Argument, View)):
        return None
    full = [source for source in inputs if source.size > 1]
    fits = all(x.shape == node.shape and reshape_strides(x.shape, x.strides, made.shape) for x in full)
    return made.shape if fits else None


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
