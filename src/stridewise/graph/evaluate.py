"""Running nodes through their NumPy references: to fold constants, and for `reference=True`."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..ir.arrays import aligned_bytes
from ..ir.node import Argument, Constant, Host, Node, walk

_folded: weakref.WeakKeyDictionary[Node, Host] = weakref.WeakKeyDictionary()


def evaluate(outputs: Sequence[Node], arguments: Sequence[Host] = ()) -> list[Host]:
    """The outputs' values, at whatever strides NumPy leaves them."""
    nodes = walk(outputs)
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    values: dict[Node, Host] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            if isinstance(node.primitive, Argument):
                values[node] = arguments[node.primitive.position]
            else:
                values[node] = node.primitive.reference(*(values[source] for source in node.inputs))
            for source in node.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
    return [values[node] for node in outputs]


def fold(node: Node) -> Host:
    """A constant node's value, at the node's strides. It is kept for as long as the node is."""
    if isinstance(node.primitive, Constant):
        return node.primitive.array
    if (array := _folded.get(node)) is None:
        strides = [stride * node.dtype.itemsize for stride in node.strides]
        array = np.ndarray(node.shape, node.dtype, aligned_bytes(node.nbytes), strides=strides)
        (array[...],) = evaluate([node])
        _folded[node] = array
    return array
