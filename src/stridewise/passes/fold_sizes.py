"""Arithmetic on shapes, as exported graphs do it: small arrays whose elements may be symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.dtypes import DType
from ..ir.layout import Shape
from ..ir.nested import mapped
from ..ir.node import Host, Node, Primitive, apply, walk
from ..ir.symbolic import deferred, is_static, maximum, minimum, specialised
from ..primitives.assemble import Assemble
from ..primitives.elementwise import Elementwise
from ..primitives.gather import Gather
from ..primitives.reduction import Reduce
from ..primitives.sizes import FromSizes, listed
from ..primitives.views import View
from .fold_constants import evaluate

# The most elements in such an array.
SMALL = 64

# These keep an integer's formula in sight. Any other operation gives a symbol that nothing is known about.
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negative": operator.neg,
    "floor_divide": lambda a, b: a // b if b else 0, "remainder": lambda a, b: a % b if b else 0,
    "less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne,
    "greater": operator.gt, "greater_equal": operator.ge, "minimum": minimum, "maximum": maximum,
    "where": lambda condition, a, b: a if condition else b, "cast": lambda a: a, "copy": lambda a: a,
}  # fmt: skip


def elements_of(node: Node) -> tuple[Any, ...] | None:
    """The numbers in a node that depends on no argument, row-major. None unless all its work is small."""
    values: dict[Node, Host] = {}
    for x in walk([node], lambda x: x.is_constant):
        if not (is_static(x.shape) and x.size <= SMALL):
            return None
        if (value := _value(x, [values.get(source) for source in x.inputs])) is None:
            return None
        values[x] = value
    return tuple(values[node].flat)


def specialised_value(node: Node) -> Host:
    """The values of a node that depends on no argument. The plan serves only sizes that give these."""
    if node.is_constant:
        return evaluate([node])[0]
    if (elements := elements_of(node)) is not None:
        return np.array(specialised(elements), node.dtype).reshape(node.shape)
    plain: dict[Node, Node] = {}
    for x in walk([node], lambda x: x.is_constant):
        plain[x] = (
            x if x.is_constant else apply(mapped(x.primitive, specialised), *map(plain.__getitem__, x.inputs))
        )
    return evaluate([plain[node]])[0]


def _value(node: Node, inputs: list[Any]) -> Host | None:
    primitive = node.primitive
    if node.is_constant:
        return _objects(evaluate([node])[0].ravel().tolist(), node)
    if isinstance(primitive, FromSizes):
        return _objects(primitive.arguments, node) if primitive.rule is listed else None
    if isinstance(primitive, Elementwise):
        columns = [np.broadcast_to(x, node.shape).flat for x in inputs]
        return _objects([_element(node, primitive, numbers) for numbers in zip(*columns)], node)
    if isinstance(primitive, Gather) and node.inputs[1].is_constant:
        return primitive.reference(inputs[0], evaluate(node.inputs[1:])[0])
    if isinstance(primitive, Reduce) and node.dtype != np.int64:
        return _objects(_reduced(primitive, node.dtype, inputs[0].shape, tuple(inputs[0].flat)), node)
    is_followed = isinstance(primitive, (Reduce, View, Assemble)) and is_static(primitive)
    return primitive.reference(*inputs) if is_followed else None


def _objects(numbers: Any, like: Node) -> Host:
    return np.fromiter(numbers, object, like.size).reshape(like.shape)


def _element(node: Node, primitive: Elementwise, numbers: tuple[Any, ...]) -> Any:
    dtypes = tuple(x.dtype for x in node.inputs)
    if dtypes[-1].kind == "i" and (rule := _ON_INTEGERS.get(primitive.operation)):
        number = rule(*numbers)
        if type(number) is bool or (node.dtype.kind == "i" and abs(number) <= np.iinfo(node.dtype).max):
            return number
    return _by_numpy(primitive, dtypes, numbers)


@deferred
def _by_numpy(primitive: Primitive, dtypes: tuple[DType, ...], numbers: tuple[Any, ...]) -> Any:
    with np.errstate(all="ignore"):
        return primitive.reference(*map(np.array, numbers, dtypes)).item()


@deferred
def _reduced(primitive: Reduce, dtype: DType, shape: Shape, numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):
        return tuple(primitive.reference(np.array(numbers, dtype).reshape(shape)).ravel().tolist())
