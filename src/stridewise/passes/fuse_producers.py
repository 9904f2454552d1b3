"""Producer fusion: moves a chain of steps into the tasks of the step that reads them.

For example, a depthwise convolution takes in the 1×1 convolution that expands its channels. The array between
them then never leaves a core's cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..ir.node import Node
from ..primitives.assemble import Place
from ..primitives.views import base_of
from .fuse import FusionGroup


def fuse_producers(groups: Sequence[FusionGroup], results: Sequence[Node]) -> list[FusionGroup]:
    owners = {node: group for group in groups for node in group.nodes}
    # For each group, what is read of its work from outside, once for each use.
    uses: dict[FusionGroup, list[Node]] = defaultdict(list)
    for node in (*results, *(node for node in owners if isinstance(node.primitive, Place))):
        if node in owners:
            uses[owners[node]].append(node)
    for node, group in owners.items():
        for source in node.inputs:
            if (maker := owners.get(base_of(source), group)) is not group:
                uses[maker].append(source)

    def chain_before(group: FusionGroup) -> list[FusionGroup]:
        """The longest that its algorithm takes."""
        chain, reader = list[FusionGroup](), group
        while group.algorithm and not reader.prologue and (maker := owners.get(x := reader.first.inputs[0])):
            if not maker.algorithm or maker.prologue or maker.sums or uses[maker] != [x]:
                break
            if not group.algorithm.takes_producers(group.first, [step.first for step in (maker, *chain)]):
                break
            chain, reader = [maker, *chain], maker
        return chain

    chains, moved = dict[FusionGroup, list[FusionGroup]](), set[FusionGroup]()
    for group in reversed(groups):
        if group not in moved:
            chains[group] = chain_before(group)
            moved.update(chains[group])
    return [replace(group, producers=chain) for group, chain in reversed(chains.items())]
