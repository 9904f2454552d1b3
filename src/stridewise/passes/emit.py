"""Writes fusion groups down as steps: each node gets its memory, and elementwise nodes become formulas."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..ir.dtypes import name_of
from ..ir.layout import Shape, broadcast_strides, round_up
from ..ir.memory import CACHE_LINE
from ..ir.node import Argument, Node, Scalar, walk_variables
from ..ir.plan import Buffer, Expression, Formula, MemRef, Step, Term, Workspace
from ..ir.symbolic import is_static
from ..primitives.assemble import Place, is_assembly
from ..primitives.reduction import is_zero
from ..primitives.sizes import FromSizes
from ..primitives.views import base_and_offset, base_of
from .fuse import FusionGroup
from .plan_memory import LiveRange, place, place_symbolic
from .rematerialize import operations_of


class Buffers:
    """Where each node that is not held in registers lives."""

    def __init__(
        self, groups: list[FusionGroup], roots: Sequence[Node], count: int, workspace: Workspace, last: int
    ) -> None:
        """The first `count` roots are results; the rest check indices. The workspace is argument `last`."""
        results = roots[:count]
        self.constants: dict[Node, int] = {}
        self._results = {node: position for position, node in enumerate(results)}
        self._wholes = {part: x for x in walk_variables(roots) if is_assembly(x) for part in x.inputs}
        self._scratch = {x.first.inputs[0] for group in groups for x in [*group.producers, group][1:]}
        self._workspace = Buffer("argument", last)
        first_writes: dict[Node, int] = {}
        last_reads: dict[Node, int] = {}
        for step, group in enumerate(groups):
            nodes = group.nodes
            sources = (base_of(source) for node in nodes for source in node.inputs)
            last_reads.update(dict.fromkeys(set(sources).difference(nodes), step))
            for node in nodes:
                first_writes.setdefault(self._wholes.get(node, node), step)
        last_reads.update({node: first_writes[node] for node in roots[count:]})
        fixed = [
            (offset, LiveRange(results[position].nbytes, first_writes.get(results[position], 0), len(groups)))
            for position, offset in workspace.results.items()
        ]
        for node, step in last_reads.items():
            if isinstance(node.primitive, Argument) and node.primitive.position in workspace.arguments:
                fixed.append((workspace.arguments[node.primitive.position], LiveRange(node.nbytes, 0, step)))
        live_ranges = {
            node: LiveRange(node.nbytes, step, last_reads[node])
            for node, step in first_writes.items()
            if node in last_reads and node not in self._results
        }
        ranges = list(live_ranges.values())
        if is_static((ranges, fixed, workspace.size)):
            offsets, self._workspace_bytes = place(ranges, fixed, workspace.size), workspace.size
            ends = (offset + round_up(live.size, CACHE_LINE) for offset, live in zip(offsets, ranges))
            self.arena_bytes = max([workspace.size, *ends]) - workspace.size
        else:  # Whether an array fits a gap in the workspace would change with the size.
            (offsets, self.arena_bytes), self._workspace_bytes = place_symbolic(ranges), 0
        self._offsets = dict(zip(live_ranges, offsets))

    def holds(self, node: Node) -> bool:
        return any(node in nodes for nodes in (self._offsets, self._results, self._wholes, self._scratch))

    def operand(self, node: Node, shape: Shape | None = None) -> MemRef:
        """The node's memory, broadcast to `shape`."""
        base, first = base_and_offset(node)
        offset = first * base.dtype.itemsize
        if isinstance(base.primitive, Place):
            offset += base.primitive.offset * base.dtype.itemsize
            base = self._wholes[base]
        if isinstance(base.primitive, Argument):
            buffer = Buffer("argument", base.primitive.position)
        elif base.is_constant or isinstance(base.primitive, FromSizes):
            buffer = Buffer("constant", self.constants.setdefault(base, len(self.constants)))
        elif base in self._results:
            buffer = Buffer("result", self._results[base])
        elif base in self._scratch:
            buffer = Buffer("scratch")
        elif self._workspace_bytes and self._offsets[base] < self._workspace_bytes:
            buffer, offset = self._workspace, offset + self._offsets[base]
        else:
            buffer, offset = Buffer("arena"), offset + self._offsets[base] - self._workspace_bytes
        shape = node.shape if shape is None else shape
        return MemRef(buffer, offset, shape, node.dtype, broadcast_strides(node.shape, node.strides, shape))


def emit_step(group: FusionGroup, memory: Buffers) -> Step:
    main, shape = group.main, group.first.shape
    stored = [node for node in (main, *group.epilogue) if node and memory.holds(node)]
    summed = [node.inputs[0] for node in group.sums]
    epilogue = _expression(group.epilogue, [*stored, *summed], shape, memory, main)._replace(
        results=tuple(map(memory.operand, stored)), sums=tuple(map(memory.operand, group.sums))
    )
    prologue, weights = None, tuple(map(memory.operand, main.inputs[1:] if main else ()))
    if main:
        prologue = _expression(group.prologue, main.inputs[:1], main.inputs[0].shape, memory)
    flops = sum(node.size for node in summed) + _operations(epilogue, group.first)
    flops += _operations(prologue, main.inputs[0]) if prologue and main else 0
    flops += main.primitive.flops(main) if main else 0
    algorithm = group.algorithm.name if group.algorithm else "reduce" if group.sums else "elementwise"
    producers = tuple(emit_step(producer, memory) for producer in group.producers)
    name = " > ".join([*(step.name for step in producers), _name(group, prologue, epilogue)])
    siblings = tuple(emit_step(sibling, memory) for sibling in group.siblings)
    name = " | ".join([name, *(step.name for step in siblings)])
    flops += sum(step.flops for step in (*producers, *siblings))
    fused = tuple(group.sums), producers, siblings
    return Step(main, prologue, weights, epilogue, shape, name, algorithm, flops, *fused)


def _operations(expression: Expression, over: Node) -> int:
    return over.size * sum(bool(x.arguments) and x.operation != "copy" for x in expression.formula.terms)


def _expression(
    members: Sequence[Node], results: Sequence[Node], shape: Shape, memory: Buffers, main: Node | None = None
) -> Expression:
    terms: dict[Term, int] = {}  # Equal terms are one, so recomputed copies share their work.
    operands: dict[MemRef, int] = {}

    def add(term: Term) -> int:
        return terms.setdefault(term, len(terms))

    positions = {main: add(Term("main", name_of(main.dtype)))} if main else {}

    def position(node: Node, reader: str = "") -> int:
        # Scalars are operands, so that one which follows the size costs no new kernel. Bounds are the
        # exception: a maximum is one instruction only if its bound is known not to be NaN.
        if reader in ("maximum", "minimum") and isinstance(node.primitive, Scalar):
            bound = node.primitive.reference().item()
            if not math.isnan(bound) and repr(bound) != "-0.0":  # As a key, that would equal 0.0.
                return add(Term("literal", name_of(node.dtype), value=bound))
        if reader.endswith("quantize") and is_zero(node):  # The usual zero point, which costs nothing.
            return add(Term("literal", name_of(node.dtype)))
        if node not in positions:
            number = operands.setdefault(memory.operand(node, shape), len(operands))
            positions[node] = add(Term("operand", name_of(node.dtype), value=number))
        return positions[node]

    for node in members:
        count, made = len(node.inputs), list[int]()
        for operation, dtype, places in operations_of(node):
            inputs = (position(node.inputs[i], operation) if i < count else made[i - count] for i in places)
            made.append(add(Term(operation, name_of(dtype), tuple(inputs))))
        positions[node] = made[-1]
    outcome = tuple(map(position, results))
    return Expression(Formula(tuple(terms), outcome), tuple(operands))


def _name(group: FusionGroup, prologue: Expression | None, epilogue: Expression) -> str:
    """Such as "multiply > conv 1×1 > add, silu"."""
    before, after = (
        [t.operation for t in x.formula.terms if t.arguments] if x else [] for x in (prologue, epilogue)
    )
    main, sums = ([node.primitive.label() for node in nodes if node] for nodes in ([group.main], group.sums))
    stages = before, main, after, sums
    return " > ".join(", ".join(label for label, _ in itertools.groupby(stage)) for stage in stages if stage)
