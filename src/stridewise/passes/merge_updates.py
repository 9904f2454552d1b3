"""Makes each chain of assignments, such as a loop's `y[i] = ...`, one assembly that copies each part once."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from ..ir.layout import Range
from ..ir.node import Node, apply, rewrite, walk_variables
from ..primitives.assemble import Assemble, Region, Update, inside
from ..primitives.views import reapply

_Part = tuple[Region, Node]


def merge_updates(outputs: Sequence[Node]) -> Sequence[Node]:
    nodes = walk_variables(outputs)
    if not (updates := {node: _cut_axes(node) for node in nodes if isinstance(node.primitive, Update)}):
        return outputs
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    # Rows and then columns would cut each other into single elements, so those are not merged.
    earlier = ((node.inputs[0], axes) for node, axes in updates.items())
    merged = {node for node, axes in earlier if uses[node] == 1 and updates.get(node) == axes}
    chains: dict[Node, list[_Part]] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node.primitive, Update):
            return node if tuple(inputs) == node.inputs else reapply(node.primitive, inputs)
        whole = tuple(map(Range, node.shape))
        chain = chains[node] = (
            chains.pop(node.inputs[0]) if node.inputs[0] in merged else [(whole, inputs[0])]
        )
        chain.append((node.primitive.region, inputs[1]))
        if node in merged:
            return node
        regions, parts = zip(*_visible(chain, node.ndim, ()))
        return apply(Assemble(node.shape, regions, node.order), *parts)

    return rewrite(outputs, rule)


def _cut_axes(update: Node) -> list[bool]:
    return [part != whole for part, whole in zip(update.inputs[1].shape, update.shape)]


def _visible(parts: Sequence[_Part], ndim: int, box: Region) -> Iterator[_Part]:
    """What shows of some parts, each laid over those before it. They all cover `box` along the first axes."""
    if (axis := len(box)) == ndim:
        region, node = parts[-1]
        yield box, inside(node, region, box)
        return
    spans = [(region[axis].start, region[axis].stop) for region, _ in parts]
    edges = [edge for edge, _ in itertools.groupby(sorted(itertools.chain(*spans)))]
    bands: list[list[_Part]] = [[] for _ in edges[1:]]
    for part, (start, stop) in zip(parts, spans):
        for band in bands[bisect_left(edges, start) : bisect_left(edges, stop)]:
            band.append(part)
    for span, band in zip(itertools.pairwise(edges), bands):
        yield from _visible(band, ndim, (*box, Range(*span)))
