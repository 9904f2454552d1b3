"""Follows a graph on traced arrays, operator by operator."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array, Weights, constant, weight
from stridewise.onnx._errors import ModelError
from stridewise.onnx._graph import Graph, Node, type_name
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators import OPERATORS


class Interpreter:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def run(self, graph: Graph, given: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        return self._follow(graph, ChainMap(self._constants(graph) | dict(given)), outputs)

    def _constants(self, graph: Graph) -> dict[str, Array]:
        return {name: self._weight(array) for name, array in graph.constants.items()}

    def _follow(self, graph: Graph, values: ChainMap[str, Array], outputs: Sequence[str]) -> list[Array]:
        for node in graph.nodes_for(outputs):
            inputs = [values[name] if name else None for name in node.inputs]
            attributes = {key: self._attribute(value, values) for key, value in node.attributes.items()}
            try:
                with np.errstate(all="ignore"):
                    values.update(_apply(node, inputs, attributes))
            except (ValueError, TypeError, IndexError, ArithmeticError) as error:
                kind = type(error) if isinstance(error, ModelError | ShapeError) else ModelError
                shapes = ", ".join(str(x.shape) for x in inputs if x is not None)
                raise kind(f"{node}{f', on inputs of shape {shapes}' if shapes else ''}: {error}") from error
        return [values[name] for name in outputs]

    def _attribute(self, value: Any, values: ChainMap[str, Array]) -> Any:
        if isinstance(value, Graph):
            return lambda: self._follow(value, values.new_child(self._constants(value)), value.outputs)
        return self._weight(value) if isinstance(value, np.ndarray) else value

    def _weight(self, array: np.ndarray) -> Array:
        return weight(self._weights, array) if array.ndim else constant(array)


def _apply(node: Node, inputs: list[Array], attributes: dict[str, Any]) -> dict[str, Array]:
    _check_types(node, inputs)
    results = OPERATORS[node.operator].apply(node, inputs, attributes)
    if any(node.outputs[len(results) :]):
        raise ModelError(f"it names {len(node.outputs)} outputs, and has {len(results)}")
    return {name: _finished(y) for name, y in zip(node.outputs, results) if name}


def _finished(y: Array) -> Array:
    check_size(y.shape, y.dtype, "its result")
    return constant(y)  # So that long chains of shape arithmetic are walked only once.


def _check_types(node: Node, inputs: Sequence[Array]) -> None:
    bound: dict[str, str] = {}
    for name, x, rule in zip(node.inputs, inputs, node.types):
        if x is None:
            continue
        if (actual := type_name(x.dtype)) not in rule.allowed:
            raise ModelError(f"its input {name!r} is a {actual}, which ONNX does not allow there")
        if bound.setdefault(rule.variable, actual) != actual:
            raise ModelError(f"its input {name!r} is a {actual}, and must be a {bound[rule.variable]}")
