"""Prologue and epilogue fusion: decides which nodes share a step.

First each elementwise node joins the step that makes one of its inputs, as part of its epilogue. Then
each step that is elementwise alone, and that one other step reads, sinks into that reader as its
prologue or epilogue.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..ir.backend import Algorithm
from ..ir.layout import Shape, Strides, broadcast_strides, dense_strides, same_addresses
from ..ir.node import Node, walk_variables
from ..primitives.assemble import Place, is_assembly
from ..primitives.elementwise import Copy, Elementwise
from ..primitives.views import base_of
from .rematerialize import Recomputed, only_summed, operations_of

# A longer formula would spill registers and take long to compile, for one pass over memory saved.
_LONGEST_FORMULA = 48
# Each array takes up to 40 bytes of a GPU kernel's arguments, for which OpenCL promises only 1024.
MOST_OPERANDS = 16


@dataclass(eq=False)
class FusionGroup:
    """The nodes of one step. Its first node sets the shape and the order of all that it stores."""

    first: Node
    position: tuple[int, ...]  # Groups run in this order.
    main: Node | None = None
    prologue: list[Node] = field(default_factory=list)
    epilogue: list[Node] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)  # Fused reductions.
    producers: Sequence[FusionGroup] = ()
    siblings: Sequence[FusionGroup] = ()
    is_read: bool = False

    @property
    def algorithm(self) -> Algorithm | None:
        return self.main.primitive if self.main and isinstance(self.main.primitive, Algorithm) else None

    @property
    def nodes(self) -> list[Node]:
        before = [node for group in self.producers for node in group.nodes] or self.prologue
        beside = (node for group in self.siblings for node in group.nodes)
        return [*before, *([self.first] if self.algorithm else []), *self.epilogue, *self.sums, *beside]

    def takes_epilogue(self, nodes: Sequence[Node]) -> bool:
        formula = [*self.epilogue, *nodes]
        arrays = {source for node in formula for source in node.inputs if source.size > 1}.difference(formula)
        if len(formula) > _LONGEST_FORMULA or len(arrays) > MOST_OPERANDS:
            return False
        operands = _operand_strides(nodes, self.first.shape)
        operands += [node.strides for node in nodes if isinstance(node.primitive, Copy)]
        return self.algorithm is None or self.algorithm.takes_epilogue(self.first, operands)

    def takes_reduction(self, node: Node) -> bool:
        """It must have been lowered for this step, and read nothing more than the step does."""
        is_meant = isinstance(node.primitive, Algorithm) and node.primitive.fuses_into == self.first.primitive
        return is_meant and node.inputs[1:] in ((), self.first.inputs)

    def adopt_prologue(self, nodes: list[Node]) -> bool:
        operations = [op.name for node in nodes for op in operations_of(node)]
        operands = _operand_strides(nodes, self.first.inputs[0].shape)
        if self.algorithm and self.algorithm.takes_prologue(self.first, operations, operands):
            self.prologue = nodes
        return self.prologue is nodes

    def adopt(self, other: FusionGroup) -> bool:
        """Puts an elementwise group first in the epilogue, unless broadcasting would repeat its work."""
        fits = other.first.size in (1, self.first.size) and self.takes_epilogue(other.epilogue)
        if fits:
            self.epilogue = other.epilogue + self.epilogue
        return fits


Owners = dict[Node, FusionGroup]


def fuse(outputs: Sequence[Node]) -> list[FusionGroup]:
    """The groups, in an order in which they can run."""
    nodes = walk_variables(outputs)
    owners = _join_producers(nodes, only_summed(nodes, outputs))
    groups = sorted(dict.fromkeys(owners.values()), key=lambda group: group.position)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in owners:
        for source in node.inputs:
            readers[base_of(source)].append(node)
    results = {*outputs, *(node for node in owners if isinstance(node.primitive, Place))}
    return [group for group in groups if not _sink(group, owners, readers, results)]


def without_repeated_prologues(groups: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    """Gives those a step of their own. Loops are fused by now, so this changes the order of no sum."""
    for group in groups:
        if group.prologue and group.algorithm and group.algorithm.repeats_prologue(group.first):
            yield FusionGroup(group.first.inputs[0], group.position, epilogue=group.prologue)
            yield replace(group, prologue=[])
        else:
            yield group


def _join_producers(nodes: Sequence[Node], summed: dict[Node, set[Node]]) -> Owners:
    owners: Owners = {}
    clock = zip(itertools.count())
    for node in nodes:
        if not isinstance(node.primitive, (Elementwise, Algorithm)):
            continue
        producers = [owners[part] for source in node.inputs for part in parts_of(source) if part in owners]
        hosts = [host for host in _hosts(node, owners, producers) if _is_worth_joining(node, host, summed)]
        group = max(hosts, key=lambda host: (host.main is not None, host.position), default=None)
        group = owners[node] = group or FusionGroup(
            node, next(clock), node if isinstance(node.primitive, Algorithm) else None
        )
        if group.first is node and isinstance(node.primitive, Recomputed) and node.primitive.use == "inline":
            # It will move into its reader, which therefore need not wait for it.
            group.position = max((producer.position for producer in producers), default=(-1,)) + next(clock)
        if any(producer.position > group.position for producer in producers):
            group.position = next(clock)
        if node is not group.main:
            (group.epilogue if isinstance(node.primitive, Elementwise) else group.sums).append(node)
        for producer in producers:
            producer.is_read |= producer is not group
    return owners


def _is_worth_joining(node: Node, group: FusionGroup, summed: dict[Node, set[Node]]) -> bool:
    """Not if the step would store an array that its reader can as well compute."""
    if node in summed and group.algorithm:
        return all(map(group.takes_reduction, summed[node]))
    return node in summed or not isinstance(node.primitive, Recomputed) or node.primitive.use == "prompt"


def parts_of(node: Node) -> Sequence[Node]:
    """The nodes that write the memory which this one looks at."""
    base = base_of(node)
    return base.inputs if is_assembly(base) else [base]


def _hosts(node: Node, owners: Owners, producers: list[FusionGroup]) -> Iterator[FusionGroup]:
    """The groups that `node` could join."""
    for group in dict.fromkeys(producers):
        inside = [source for source in node.inputs if group in map(owners.get, parts_of(source))]
        if any(source not in owners or source in group.sums for source in inside):
            continue  # It needs a view or a sum of the group's work, which exists only once the step ends.
        if group.is_read and any(other.position > group.position for other in producers):
            continue  # The group cannot wait for the other input, since it may be what that input needs.
        first = group.first
        if isinstance(node.primitive, Elementwise):
            # The order must match, but a part of an assembly has gaps.
            packed = (dense_strides(x.shape, x.order) for x in (node, first))
            alike = node.shape == first.shape and same_addresses(node.shape, *packed)
            if alike and group.takes_epilogue([node]):
                yield group
        elif group.takes_reduction(node):
            yield group


def _sink(group: FusionGroup, owners: Owners, readers: dict[Node, list[Node]], results: set[Node]) -> bool:
    """Moves an elementwise group into its only reader, if that reader can take it."""
    members = group.epilogue
    if group.main or not results.isdisjoint(members):
        return False
    outside = [reader for node in members for reader in readers[node] if owners[reader] is not group]
    used = [source for reader in outside for source in reader.inputs if owners.get(base_of(source)) is group]
    target, *others = {owners[reader] for reader in outside}
    if others or not set(used) <= set(members):  # What is read through a view must be in memory.
        return False
    is_prologue = outside == [target.main] and used == [target.first.inputs[0]]
    is_epilogue = not is_prologue and set(outside) <= set(target.epilogue)
    moved = (is_prologue and target.adopt_prologue(members)) or (is_epilogue and target.adopt(group))
    if moved:
        owners.update(dict.fromkeys(members, target))
    return moved


def _operand_strides(nodes: Sequence[Node], shape: Shape) -> list[Strides]:
    sources = (source for node in nodes for source in node.inputs if source not in nodes)
    return [broadcast_strides(source.shape, source.strides, shape) for source in sources]
