"""Follows a graph on traced arrays, operator by operator."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array, Weights, constant, weight
from stridewise.onnx._errors import ModelError
from stridewise.onnx._graph import Graph, Node, type_name
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators import OPERATORS
from stridewise.onnx._sequence import TensorSequence


class Interpreter:
    def __init__(self, weights: Weights, random_state: Array | None) -> None:
        self._weights, self._random_state = weights, random_state

    def run(self, graphs: Sequence[Graph], given: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """The last graph. What it reads of those around it, and is not given, follows from their weights."""
        *outer, graph = graphs
        nodes = graph.nodes_for(outputs, given)
        read = {*outputs, *(name for node in nodes for name in node.reads)}
        free = [name for name in graph.free_names if name in read and name not in given]
        values = self._constants(graph, read) | dict(zip(free, self.run(outer, {}, free) if free else ()))
        return self._follow(nodes, ChainMap({}, dict(given), values), outputs, given)

    def _constants(self, graph: Graph, read: Any) -> dict[str, Array]:
        return {name: self._weight(array) for name, array in graph.constants.items() if name in read}

    def _follow(
        self, nodes: Sequence[Node], values: ChainMap[str, Array], outputs: Sequence[str], given: Any = ()
    ) -> list[Array]:
        for node in nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            attributes = {key: self._attribute(value, values) for key, value in node.attributes.items()}
            with _blamed(node, inputs):
                _check_types(node, inputs)
                results = OPERATORS[node.operator].apply(node, inputs, attributes, self._random_state)
                named = zip(node.outputs, _counted(node, results))
                values.update({name: _finished(node, y) for name, y in named if name and name not in given})
        return [values[name] for name in outputs]

    def _attribute(self, value: Any, values: ChainMap[str, Array]) -> Any:
        if isinstance(value, Graph):
            return lambda: self._follow(
                value.nodes_for(value.outputs),
                values.new_child(self._constants(value, value.constants)),
                value.outputs,
            )
        return self._weight(value) if isinstance(value, np.ndarray) else value

    def _weight(self, array: np.ndarray) -> Array:
        return weight(self._weights, array) if array.ndim else constant(array)


def apply_on_host(node: Node, inputs: list[Any], bodies: Mapping[str, Any]) -> list[Any]:
    with _blamed(node, inputs):
        _check_types(node, inputs)
        results = OPERATORS[node.operator].apply_on_host(node, inputs, node.attributes | dict(bodies))
        return _counted(node, results)


@contextmanager
def _blamed(node: Node, inputs: Sequence[Any]) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        kind = type(error) if isinstance(error, ModelError | ShapeError) else ModelError
        shapes = ", ".join(str(x.shape) for x in inputs if hasattr(x, "shape"))
        raise kind(f"{node}{f', on inputs of shape {shapes}' if shapes else ''}: {error}") from error


def _counted(node: Node, results: list[Any]) -> list[Any]:
    if any(node.outputs[len(results) :]):
        raise ModelError(f"it names {len(node.outputs)} outputs, and has {len(results)}")
    return results


def _finished(node: Node, y: Array) -> Array:
    """A small constant is folded, so that long chains of shape arithmetic are walked only once.

    A dequantised one is not, since its reader may want the integers.
    """
    check_size(y.shape, y.dtype, "its result")
    return y if node.operator.endswith("DequantizeLinear") else constant(y)


def _check_types(node: Node, inputs: Sequence[Any]) -> None:
    """An optional that holds something is that thing. What is empty has any type of element."""
    bound: dict[str, str] = {}
    for name, x, rule in zip(node.inputs, inputs, node.types):
        if x is None or (type(x) is TensorSequence and not x):
            container, what = ("optional(", "optional") if x is None else ("seq(", "sequence")
            if name and not any(container in allowed for allowed in rule.allowed):
                raise ModelError(f"its input {name!r} is an empty {what}, which ONNX does not allow there")
            continue
        actual = f"seq({type_name(x.tensors[0].dtype)})" if type(x) is TensorSequence else type_name(x.dtype)
        if actual not in rule.allowed and f"optional({actual})" not in rule.allowed:
            raise ModelError(f"its input {name!r} is a {actual}, which ONNX does not allow there")
        if rule.variable and bound.setdefault(rule.variable, actual) != actual:
            raise ModelError(f"its input {name!r} is a {actual}, and must be a {bound[rule.variable]}")
