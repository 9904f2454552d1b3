"""Moves a step into the tasks of its only reader, so that the array between them never leaves a core's cache.

The usual pair is the convolution that widens a block's channels and the depthwise one after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..ir.node import Node
from ..primitives.assemble import Place
from ..primitives.views import base_of
from .fuse import Group


def pair(groups: Sequence[Group], results: Sequence[Node]) -> list[Group]:
    owners = {node: group for group in groups for node in group.nodes}
    # For each group, what is read of its work from outside, once for each use.
    uses: dict[Group, list[Node]] = defaultdict(list)
    for node in (*results, *(node for node in owners if isinstance(node.primitive, Place))):
        if node in owners:
            uses[owners[node]].append(node)
    for node, group in owners.items():
        for source in node.inputs:
            if (maker := owners.get(base_of(source), group)) is not group:
                uses[maker].append(source)

    def producer_for(group: Group) -> Group | None:
        if not group.algorithm or group.load or group.first.inputs[0] not in owners:
            return None
        x = group.first.inputs[0]
        maker = owners[x]
        is_plain = maker.algorithm and not (maker.load or maker.sums) and uses[maker] == [x]
        return maker if is_plain and group.algorithm.takes_producer(group.first, maker.first) else None

    producers = {group: producer_for(group) for group in groups}
    moved = set(producers.values())
    return [replace(group, producer=maker) for group, maker in producers.items() if group not in moved]
