"""A model as plain Python data, which pickles and holds nothing of the file that it came from."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.onnx._errors import ModelError


@functools.cache
def type_name(dtype: np.dtype) -> str:
    """As ONNX writes it, such as "tensor(float)"."""
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype.name, dtype.name) })"


class Port(NamedTuple):
    """An input or output. A length that is left open is a name or None, and so may the whole shape be."""

    name: str
    shape: list[int | str | None] | None
    dtype: np.dtype | None  # None for an output whose type the model leaves open.
    containers: tuple[str, ...] = ()  # "optional", "seq" or both, around the tensor that is described.

    @property
    def type(self) -> str | None:
        outer = "".join(f"{container}(" for container in self.containers)
        return None if self.dtype is None else outer + type_name(self.dtype) + ")" * len(self.containers)


def open_axes(port: Port | None, ndim: int) -> list[int]:
    """Those whose length the model leaves open."""
    fixed = [axis for axis, length in enumerate(port.shape or ()) if isinstance(length, int)] if port else []
    return [axis for axis in range(ndim) if axis not in fixed]


class TypeRule(NamedTuple):
    """The types that an operator allows an input. Those with the same `variable`, if any, must agree."""

    variable: str
    allowed: frozenset[str]


class Node(NamedTuple):
    """An operator's use. An empty name stands for an optional input or output that is left out."""

    operator: str  # With its domain, if that is not the default one.
    version: int  # The opset that last changed the operator.
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    types: tuple[TypeRule, ...]

    def __str__(self) -> str:
        return f"{self.operator} node {self.name or self.outputs[0]!r}"

    @property
    def graphs(self) -> dict[str, Graph]:
        return {key: value for key, value in self.attributes.items() if isinstance(value, Graph)}

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around them."""
        return [*filter(None, self.inputs), *(name for x in self.graphs.values() for name in x.free_names)]


class Graph(NamedTuple):
    nodes: list[Node]  # Each comes after those whose results it reads.
    constants: dict[str, np.ndarray]
    outputs: tuple[str, ...]
    free_names: list[str]  # What it reads from the graphs around it.
    inputs: tuple[Port, ...] = ()
    results: tuple[Port, ...] = ()  # What it declares of its outputs.

    def nodes_for(self, outputs: Iterable[str], given: Container[str] = ()) -> list[Node]:
        """The nodes that those outputs need, in order."""
        wanted, needed = {name for name in outputs if name not in given}, []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(name for name in node.reads if name not in given)
                needed.append(node)
        return needed[::-1]


class Model(NamedTuple):
    graph: Graph
    inputs: dict[str, Port]  # One that is also among the graph's constants has that as its default.
    outputs: list[Port]
    size_limit: int
    metadata: tuple[tuple[str, Any], ...] = ()  # Under the names in ONNX Runtime's `ModelMetadata`.


class Part(NamedTuple):
    """Nodes that are compiled as one function: those that lead from the arrays and sizes to the outputs."""

    arrays: tuple[str, ...]
    sizes: tuple[str, ...]  # Small values that are read on the host.
    outputs: tuple[str, ...]
    draws: bool  # Random numbers.


class HostStep(NamedTuple):
    position: int  # Among its graph's nodes.
    bodies: dict[str, Program]  # Of its subgraphs, by attribute.


class Program(NamedTuple):
    """A graph, partitioned."""

    steps: tuple[tuple[Part | HostStep, tuple[str, ...]], ...]  # Each with the values that it reads last.
    outputs: tuple[str, ...]
    weights: tuple[str, ...]  # Those that the host reads.
    captured: tuple[str, ...]  # What it takes from the graphs around it, on each call.


_RECORDS: dict[str, Any] = {"model": Model, "graph": Graph, "node": Node, "port": Port, "types": TypeRule}
_TAGS = {record: tag for tag, record in _RECORDS.items()}


def as_plain_data(value: Any) -> Any:
    """For a pickle, which must name no class of ours. A record becomes a dict, with its tag under None."""
    if tag := _TAGS.get(type(value)):
        return {None: tag} | as_plain_data(value._asdict())
    return _each(as_plain_data, value)


def from_plain_data(value: Any) -> Any:
    value = _each(from_plain_data, value)
    return _RECORDS[value.pop(None)](**value) if isinstance(value, dict) and None in value else value


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value


def connect(
    nodes: Sequence[Node], constants: dict[str, np.ndarray], inputs: Sequence[Port], outputs: Sequence[Port]
) -> Graph:
    """Puts nodes in an order in which they can run."""
    makers: dict[str, int] = {}
    given, names = {*constants, *(port.name for port in inputs)}, tuple(port.name for port in outputs)
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ModelError(f"{node} defines {name!r}, which is already defined")
            makers[name] = position
    sources = {i: [makers[name] for name in node.reads if name in makers] for i, node in enumerate(nodes)}
    try:
        ordered = [nodes[i] for i in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = [str(nodes[i]) for i in error.args[1]]
        shown = cycle if len(cycle) <= 6 else [*cycle[:4], "...", cycle[-1]]
        raise ModelError(f"the graph has a cycle: {' -> '.join(shown)}") from None
    read = dict.fromkeys([*(name for node in nodes for name in node.reads), *names])
    free_names = [name for name in read if name not in makers and name not in given]
    return Graph(ordered, constants, names, free_names, tuple(inputs), tuple(outputs))
