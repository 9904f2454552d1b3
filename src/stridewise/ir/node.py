"""The graph: immutable nodes, each a primitive applied to other nodes.

Equal applications are one node. That removes repeated work from a graph, and lets a constant that was
folded for one input shape be found again for the next.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, dataclass_transform

import numpy as np

from .dtypes import DType
from .layout import Order, Shape, Strides, dense_strides, order_of
from .symbolic import is_static

Host = np.ndarray[Any, Any]
# Whatever an operation takes or gives as an array. In formulas and gradient rules it is always traced.
Array: TypeAlias = Any


class Spec(NamedTuple):
    """All there is to know about an array, but for its values."""

    shape: Shape
    dtype: DType
    strides: Strides

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: Order | None = None) -> Spec:
        return Spec(shape, dtype, dense_strides(shape, order))

    @staticmethod
    def of(array: Host) -> Spec:
        return Spec(array.shape, array.dtype, tuple(stride // array.itemsize for stride in array.strides))


@dataclass_transform(field_specifiers=(field,))
class Primitive:
    """An operation with its fixed arguments. Each subclass is a dataclass that is never changed.

    Equality lives here, since generating it for each class would be a third of the import time.
    """

    foldable: ClassVar[bool] = True
    is_residual: ClassVar[bool] = False  # Made for a gradient alone, but cheapest beside the forward pass.

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # `dataclass` would write one, slowly.
        if cls.__annotations__ or len(cls.__bases__) > 1 or not is_dataclass(cls):
            dataclass(eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        self._key: object = type(self), *vars(self).values()  # Only the fields are set yet.
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        """The hashes come first, so that different symbols are never compared, which would guard them."""
        return isinstance(other, Primitive) and self._hash == other._hash and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def infer(self, *inputs: Node) -> Spec:
        """What the result will be like."""
        raise NotImplementedError

    def reference(self, *arrays: Host) -> Host:
        """The plain NumPy formula."""
        raise NotImplementedError

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        """The gradient of one input, or None for zero. It may still have the axes of a broadcast.

        The arrays are traced, so a rule is made of primitives: it fuses, and has a gradient of its own.
        """
        raise NotImplementedError

    def flops(self, node: Node) -> int:
        """Arithmetic operations in the plain formula."""
        return 0

    def label(self) -> str:
        """Text for profiles and errors. Code tells primitives apart by their class and fields."""
        return type(self).__name__.lower()


class Node:
    def __init__(self, primitive: Primitive, inputs: tuple[Node, ...]) -> None:
        self.primitive, self.inputs = primitive, inputs
        self.shape, self.dtype, self.strides = primitive.infer(*inputs)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.depth: int = 1 + max([0, *[node.depth for node in inputs]])
        # What is known follows from constants and sizes. What is constant is the same at every size.
        self.is_known: bool = type(primitive) is not Argument and all(node.is_known for node in inputs)
        is_folded = self.is_known and primitive.foldable and all(node.is_constant for node in inputs)
        self.is_constant: bool = is_folded and is_static(primitive)
        # A constant that does so has no values while it is planned.
        self.reads_parameters: bool = type(primitive) is Parameter or any(x.reads_parameters for x in inputs)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.strides)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> Order:
        return order_of(self.shape, self.strides)


_nodes: weakref.WeakValueDictionary[tuple[Primitive, tuple[Node, ...]], Node] = weakref.WeakValueDictionary()


def apply(primitive: Primitive, *inputs: Node) -> Node:
    node = _nodes.get((primitive, inputs))
    if node is None:
        node = _nodes[primitive, inputs] = Node(primitive, inputs)
    return node


class Argument(Primitive):
    """The array at a position among those that each call brings."""

    position: int
    spec: Spec
    foldable = False

    def infer(self, *inputs: Node) -> Spec:
        return self.spec


class Parameter(Primitive):
    """An argument that is planned for as a constant. See `runtime/parameters.py`."""

    position: int
    spec: Spec

    def infer(self, *inputs: Node) -> Spec:
        return self.spec


class Constant(Primitive):
    """An array that nobody else holds."""

    array: Host

    def __post_init__(self) -> None:
        self._key, self._hash = (Constant, id(self)), id(self)

    def infer(self, *inputs: Node) -> Spec:
        return Spec.of(self.array)

    def reference(self, *arrays: Host) -> Host:
        return self.array


class Scalar(Primitive):
    """A constant with no axes. It is held as bytes, by which -0.0 differs from 0.0 and NaN equals NaN."""

    data: bytes
    dtype: DType

    def infer(self, *inputs: Node) -> Spec:
        return Spec((), self.dtype, ())

    def reference(self, *arrays: Host) -> Host:
        return np.frombuffer(self.data, self.dtype).reshape(())


def scalar(value: Any, dtype: DType) -> Node:
    with np.errstate(over="ignore"):
        return apply(Scalar(np.array(value, dtype).tobytes(), dtype))


def walk(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node that the outputs need, after its inputs. Nodes where `stop` holds are not looked into."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(outputs)]  # The outputs, and then the inputs of each node on the path.
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(() if stop and stop(node) else node.inputs))
                break
        else:
            pending.pop()
            if path:
                ordered.append(path.pop())
    return ordered


def walk_variables(outputs: Iterable[Node]) -> list[Node]:
    """`walk`, for the nodes that are not constant."""
    return [node for node in walk(outputs, lambda node: node.is_constant) if not node.is_constant]


def substitute(outputs: Sequence[Node], given: dict[Node, Node], build: Callable[..., Node]) -> list[Node]:
    """Replaces some nodes, and makes those that follow them anew by `build(primitive, inputs)`."""
    replaced = dict(given)
    for node in walk(outputs, lambda node: node in given or node.is_constant):
        if node not in given and not node.is_constant:
            replaced[node] = build(node.primitive, [replaced.get(source, source) for source in node.inputs])
    return [replaced.get(node, node) for node in outputs]


def rewrite(outputs: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Replaces each node that is not constant by `rule(node, its replaced inputs)`."""
    replaced: dict[Node, Node] = {}
    for node in walk_variables(outputs):
        replaced[node] = rule(node, [replaced.get(source, source) for source in node.inputs])
    return [replaced.get(node, node) for node in outputs]
