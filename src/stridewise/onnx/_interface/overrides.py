"""Gives a model the lengths and the initializers that its session's options name.

Names that the model lacks are passed over, since one set of options may serve several models.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stridewise.onnx._graph import Graph, Model, Node, Port
from stridewise.onnx._interface.errors import InvalidArgument


def with_lengths(model: Model, lengths: Mapping[str, int]) -> Model:
    """Also leaves a scalar's shape open, since ONNX Runtime takes an array such as `[16000]` for one."""

    def port(old: Port) -> Port:
        shape = [lengths.get(n, n) if isinstance(n, str) else n for n in old.shape or ()]
        return old._replace(shape=shape or None)

    inputs = {name: port(old) for name, old in model.inputs.items()}
    return model._replace(inputs=inputs, outputs=list(map(port, model.outputs)))


def with_initializers(model: Model, initializers: Mapping[str, np.ndarray]) -> Model:
    def constant(name: str, old: np.ndarray) -> np.ndarray:
        if (new := initializers.get(name)) is None:
            return old
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise InvalidArgument(
                f"initializer {name!r} is {old.dtype} of shape {old.shape}, "
                f"and add_initializer was given {new.dtype} of shape {new.shape}"
            )
        return new.copy()

    def node(old: Node) -> Node:
        return old._replace(attributes=old.attributes | {key: graph(x) for key, x in old.graphs.items()})

    def graph(old: Graph) -> Graph:
        constants = {name: constant(name, array) for name, array in old.constants.items()}
        return old._replace(nodes=list(map(node, old.nodes)), constants=constants)

    return model._replace(graph=graph(model.graph))
