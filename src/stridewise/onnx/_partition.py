"""Cuts a graph into the parts that are compiled, and the nodes that run on the host between them.

A trace has no values. So a part ends where a computed value must be read: by a node such as `Loop` or
`NonZero`, or as a shape or a condition. The next part takes such a value as *sizes*, which are symbols like
any length. Most graphs are one part.

Work goes in *stages*, each of host nodes and then one part, and every node takes the earliest that it can.
What is *known* follows from constants and sizes alone, and each part that needs it works it out again.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from stridewise.onnx._graph import Graph, HostStep, Node, Part, Port, Program
from stridewise.onnx._operators import OPERATORS

_SHAPES = {"Shape", "Size"}
# Their results hold their inputs' numbers, so it is the inputs that become sizes, and the others stay known.
_MOVES = {"Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# Symbols can follow these, so what they make of integer inputs needs no part of its own.
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Cast", "Equal", "Less", "Greater", "Not", "And", "Or", *_MOVES}


class _Kind(enum.Enum):
    """Of a value that a graph is given."""

    WEIGHT = enum.auto()
    CONSTANT = enum.auto()  # Made from weights by the graph around it.
    KNOWN = enum.auto()  # Only in a branch that is traced along with that graph.
    INTEGERS = enum.auto()
    TENSOR = enum.auto()
    CONTAINER = enum.auto()  # It may be a sequence or an optional.


_Analyses: TypeAlias = "dict[object, _Stages]"


def partition(graph: Graph, outputs: Sequence[str]) -> Program:
    return _Stages(graph, {port.name: _kind_of(port) for port in graph.inputs}, outputs, {}).program()


def _kind_of(port: Port) -> _Kind:
    if port.dtype is None or port.containers:
        return _Kind.CONTAINER
    return _Kind.INTEGERS if port.dtype.kind in "biu" else _Kind.TENSOR


class _Stages:
    """`analyses` holds those of the subgraphs, which nesting would otherwise repeat exponentially."""

    def __init__(
        self, graph: Graph, given: Mapping[str, _Kind], outputs: Sequence[str], analyses: _Analyses
    ) -> None:
        self._graph, self._outputs, self._analyses = graph, tuple(outputs), analyses
        self._kinds = dict.fromkeys(graph.constants, _Kind.WEIGHT) | dict(given)
        self._makers: dict[str, Node] = {}  # Of the values that parts compute.
        self._ready = dict.fromkeys(self._kinds, 0)  # The first stage whose part can have each value,
        fixed = _Kind.WEIGHT, _Kind.CONSTANT, _Kind.KNOWN
        self._known = {name: 0 for name, kind in self._kinds.items() if kind in fixed}  # and can know it.
        self._sizes: dict[str, None] = {}
        self._host_nodes: list[tuple[int, Node]] = []
        self._draws = False
        for node in graph.nodes_for(outputs):
            self._place(node)

    def _place(self, node: Node) -> None:
        operator, reads = OPERATORS[node.operator], node.reads
        kinds = {self._kinds[name] for name in reads}
        if operator.on_host or (node.operator == "Identity" and _Kind.CONTAINER in kinds):
            return self._place_on_host(node)
        branches = [self._analysis(graph, is_traced=True) for graph in node.graphs.values()]
        if not all(branch._is_one_trace() for branch in branches):
            return self._place_on_host(node)

        needs = operator.needs(node)
        if branches:
            needs += [name for name in reads if name in self._known]
            needs += [name for branch in branches for name in branch._sizes]
        for name in needs:
            self._need(name)
        stage = max([0, *map(self._ready.__getitem__, reads), *map(self._known.__getitem__, needs)])
        kind, draws = _Kind.TENSOR, operator.draws(node)
        if kinds <= {_Kind.WEIGHT, _Kind.CONSTANT} and not draws:
            kind = _Kind.CONSTANT
        elif node.operator in _ARITHMETIC and all(map(self._is_followed, reads)):
            kind = _Kind.INTEGERS
        self._draws |= draws
        for position, name in enumerate(node.outputs):
            self._makers[name], self._ready[name], self._kinds[name] = node, stage, kind
            if node.operator in _SHAPES or (branches and all(x._gives_known(position) for x in branches)):
                self._known[name] = stage
            elif all(source in self._known for source in reads) and not draws:
                self._known[name] = max([0, *map(self._known.__getitem__, reads)])

    def _place_on_host(self, node: Node) -> None:
        stage = max([0, *map(self._on_host, node.reads)])
        kind = _Kind.TENSOR if OPERATORS[node.operator].gives_tensors else _Kind.CONTAINER
        self._host_nodes.append((stage, node))
        for name in node.outputs:
            self._ready[name], self._kinds[name] = stage, kind

    def _is_followed(self, name: str) -> bool:
        return name in self._known or self._kinds[name] is _Kind.INTEGERS

    def _is_computed(self, name: str) -> bool:
        return name in self._makers or self._kinds[name] is _Kind.CONSTANT

    def _on_host(self, name: str) -> int:
        """The first stage whose host nodes can read it."""
        return self._ready[name] + self._is_computed(name)

    def _need(self, wanted: str) -> None:
        """Makes it known."""
        pending = [wanted]
        while pending:
            node = self._makers.get(name := pending[-1])
            if name in self._known:
                pending.pop()
            elif not (node and (node.operator in _MOVES or self._is_followed(name))):
                self._sizes[name], self._known[name] = None, self._on_host(name)
            elif unknown := [source for source in node.reads if source not in self._known]:
                pending += unknown
            else:
                self._known[name] = max(map(self._known.__getitem__, node.reads))

    # Subgraphs

    def _analysis(self, graph: Graph, is_traced: bool) -> _Stages:
        given = {port.name: _kind_of(port) for port in graph.inputs}
        for name in graph.free_names:
            kind = self._kinds[name]
            is_known = is_traced and name in self._known and kind not in (_Kind.WEIGHT, _Kind.CONSTANT)
            given[name] = _Kind.KNOWN if is_known else kind
        if (key := (id(graph), *given.values())) not in self._analyses:
            self._analyses[key] = _Stages(graph, given, graph.outputs, self._analyses)
        return self._analyses[key]

    def _is_one_trace(self) -> bool:
        gives_container = any(self._kinds[name] is _Kind.CONTAINER for name in self._outputs)
        is_cut = self._host_nodes or not self._makers.keys().isdisjoint(self._sizes)
        return not (is_cut or gives_container or self._draws or self._graph.inputs)

    def _gives_known(self, position: int) -> bool:
        return position < len(self._outputs) and self._outputs[position] in self._known

    # The steps

    def program(self) -> Program:
        """From the last stage to the first, since each part gives what the later steps read."""
        stages = range(max([0, *self._ready.values()]) + 1)
        wanted: list[dict[str, None]] = [{} for _ in stages]
        host_nodes: list[list[Node]] = [[] for _ in stages]
        for stage, node in self._host_nodes:
            host_nodes[stage].append(node)
        positions = {id(node): position for position, node in enumerate(self._graph.nodes)}
        steps: list[tuple[Part | HostStep, tuple[str, ...]]] = []
        read: dict[str, None] = {}

        def want(names: Iterable[str]) -> tuple[str, ...]:
            """Gives those that no later step reads."""
            last = tuple(dict.fromkeys(name for name in names if name not in read))
            read.update(dict.fromkeys(last))
            for name in filter(self._is_computed, last):
                wanted[self._ready[name]][name] = None
            return last

        want(self._outputs)
        for stage in reversed(stages):
            if wanted[stage]:
                part = self._part(stage, tuple(wanted[stage]))
                steps.append((part, want([*part.arrays, *part.sizes])))
            for node in reversed(host_nodes[stage]):
                bodies = {key: self._analysis(x, is_traced=False).program() for key, x in node.graphs.items()}
                names = [*filter(None, node.inputs), *(name for x in bodies.values() for name in x.captured)]
                steps.append((HostStep(positions[id(node)], bodies), want(names)))
        weights = tuple(name for name in read if self._kinds[name] is _Kind.WEIGHT)
        outer = set(self._graph.free_names).difference(weights)
        captured = tuple(name for name in read if name in outer and not self._is_computed(name))
        return Program(tuple(reversed(steps)), self._outputs, weights, captured)

    def _part(self, stage: int, outputs: tuple[str, ...]) -> Part:
        arrays, sizes, draws = list[str](), list[str](), False
        pending, seen = list(outputs), set(outputs)
        while pending:
            node = self._makers.get(name := pending.pop())
            is_known, is_earlier = self._known.get(name, stage + 1) <= stage, self._ready[name] < stage
            if self._kinds[name] in (_Kind.WEIGHT, _Kind.CONSTANT):
                continue
            if is_known and (name in self._sizes or (is_earlier and self._measures_a_result(node))):
                sizes.append(name)
            elif node and (is_known or not is_earlier):
                draws |= OPERATORS[node.operator].draws(node)
                pending += (new := [source for source in dict.fromkeys(node.reads) if source not in seen])
                seen.update(new)
            else:
                arrays.append(name)
        return Part(tuple(arrays), tuple(sizes), outputs, draws)

    def _measures_a_result(self, node: Node | None) -> bool:
        """Then only the shape goes to later parts, and the array need never be stored."""
        return node is not None and node.operator in _SHAPES and node.inputs[0] in self._makers
