"""Fusion: decides which nodes share a step.

First each elementwise node joins the step that makes one of its inputs, as part of its epilogue. Then
each step that is elementwise alone, and that one other step reads, sinks into that reader.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..ir.backend import Algorithm
from ..ir.layout import Shape, Strides, broadcast_strides, same_addresses
from ..ir.node import Node, walk_variables
from ..primitives.elementwise import Elementwise
from ..primitives.views import base_of

# A longer formula would spill registers and take long to compile, for one pass over memory saved.
_LONGEST_FORMULA = 48


@dataclass(eq=False)
class Group:
    """The nodes of one step. Its first node sets the shape and the order of all that it stores."""

    first: Node
    position: int
    load: list[Node] = field(default_factory=list)
    epilogue: list[Node] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)
    is_read: bool = False

    @property
    def algorithm(self) -> Algorithm | None:
        return self.first.primitive if isinstance(self.first.primitive, Algorithm) else None

    @property
    def anchor(self) -> Node | None:
        return self.first if self.algorithm else None

    @property
    def nodes(self) -> list[Node]:
        return [*self.load, *([self.first] if self.algorithm else []), *self.epilogue, *self.sums]

    def takes_epilogue(self, nodes: Sequence[Node]) -> bool:
        if len(self.epilogue) + len(nodes) > _LONGEST_FORMULA:
            return False
        operands = _operand_strides(nodes, self.first.shape)
        return self.algorithm is None or self.algorithm.takes_epilogue(self.first, operands)


def fuse(outputs: Sequence[Node]) -> list[Group]:
    """The groups, in an order in which they can run."""
    nodes = walk_variables(outputs)
    owners = _join_producers(nodes)
    groups = sorted(dict.fromkeys(owners.values()), key=lambda group: group.position)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in owners:
        for source in node.inputs:
            readers[base_of(source)].append(node)
    results = set(outputs)
    return [group for group in groups if not _sink(group, owners, readers, results)]


def _join_producers(nodes: Sequence[Node]) -> dict[Node, Group]:
    owners: dict[Node, Group] = {}
    clock = itertools.count()
    for node in nodes:
        if not isinstance(node.primitive, (Elementwise, Algorithm)):
            continue
        producers = [owners[base] for base in map(base_of, node.inputs) if base in owners]
        hosts = _hosts(node, owners, producers)
        group = max(hosts, key=lambda host: (host.anchor is not None, host.position), default=None)
        group = owners[node] = group or Group(node, next(clock))
        if any(producer.position > group.position for producer in producers):
            group.position = next(clock)
        if node is not group.anchor:
            (group.epilogue if isinstance(node.primitive, Elementwise) else group.sums).append(node)
        for producer in producers:
            producer.is_read |= producer is not group
    return owners


def _hosts(node: Node, owners: dict[Node, Group], producers: list[Group]) -> Iterator[Group]:
    """The groups that `node` could join."""
    for group in dict.fromkeys(producers):
        inside = [source for source in node.inputs if owners.get(base_of(source)) is group]
        if any(source not in owners or source in group.sums for source in inside):
            continue  # It needs a view or a sum of the group's work, which exists only once the step ends.
        if group.is_read and any(other.position > group.position for other in producers):
            continue  # The group cannot wait for the other input, since it may be what that input needs.
        first = group.first
        if isinstance(node.primitive, Elementwise):
            alike = node.shape == first.shape and same_addresses(node.shape, node.strides, first.strides)
            if alike and group.takes_epilogue([node]):
                yield group
        elif group.algorithm and group.algorithm.takes_sum(first, node):
            yield group


def _sink(
    group: Group, owners: dict[Node, Group], readers: dict[Node, list[Node]], results: set[Node]
) -> bool:
    """Moves an elementwise group into its only reader, if that reader can take it."""
    members = group.epilogue
    if group.anchor or not results.isdisjoint(members):
        return False
    outside = [reader for node in members for reader in readers[node] if owners[reader] is not group]
    target = owners[outside[0]]
    used = [source for reader in outside for source in reader.inputs if owners.get(base_of(source)) is group]
    if any(owners[reader] is not target for reader in outside) or any(node not in owners for node in used):
        return False

    if target.algorithm and outside == [target.first] and used == [target.first.inputs[0]]:
        operations = [node.primitive.label() for node in members]
        if not target.algorithm.takes_load(
            target.first, operations, _operand_strides(members, used[0].shape)
        ):
            return False
        target.load = members
    else:
        repeats_work = group.first.size not in (1, target.first.size)
        if repeats_work or not set(outside) <= set(target.epilogue) or not target.takes_epilogue(members):
            return False
        target.epilogue = members + target.epilogue
    owners.update(dict.fromkeys(members, target))
    return True


def _operand_strides(nodes: Sequence[Node], shape: Shape) -> list[Strides]:
    sources = (source for node in nodes for source in node.inputs if source not in nodes)
    return [broadcast_strides(source.shape, source.strides, shape) for source in sources]
