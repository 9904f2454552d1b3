"""The values that flow through a graph while it is traced.

All are traced arrays. One that depends on no input's values, as a weight or a shape does, is *known*:
NumPy can compute it on the spot, which is how shape arithmetic leaves no step in the plan.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.ir.node import Array, Host, Node
from stridewise.passes.fold_constants import evaluate
from stridewise.trace import tracing


class NotKnownError(Exception):
    """An operator needs the values of a node that depends on the graph's inputs."""

    def __init__(self, node: Node) -> None:
        self.node = node


def current_trace() -> tracing.Trace:
    trace = tracing.current.get()
    assert trace is not None, "graphs are interpreted only inside sw.compile"
    return trace


def constant(value: Any, dtype: Any = None) -> Array:
    """A known array. One with no axes becomes a scalar, which kernels can take as a literal."""
    array = np.asarray(value, dtype)
    return current_trace().array(array if array.ndim else array[()])


def is_known(x: Array) -> bool:
    return bool(x.node.is_constant)


def known(x: Array) -> Host:
    if not is_known(x):
        raise NotKnownError(x.node)
    return evaluate([x.node])[0]


def as_scalar(x: Array) -> Array:
    """An array of one cell, without its axes."""
    return constant(known(x).reshape(())) if is_known(x) else x.reshape(())


def along(values: Array, axis: int, ndim: int) -> Array:
    """A vector, shaped to broadcast along one of `ndim` axes."""
    return values.reshape([-1 if a == axis else 1 for a in range(ndim)])


def cut(x: Array, axis: int, elements: slice | int) -> Array:
    return x[(slice(None),) * axis + (elements,)]
