"""Plain data (`ir/nested.py`) as JSON, for the disk cache.

The text is a list of rows, `[kind, *parts]`, of which the last is the tree. A part is one of JSON's own
scalars, or `[n]` for the nth value: first those that the caller gives, such as weights, and then the rows.
Functions and classes are written by name. Only those of this package, and a few operators, are looked up.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import importlib
import json
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from ..backends import forks
from ..ir.dtypes import DType
from ..ir.memory import aligned_bytes
from ..ir.nested import branches, rebuilt
from ..ir.node import Host, Node, apply

_PACKAGE = __name__.partition(".")[0]
_SCALARS = frozenset([type(None), bool, int, float, str])
_OPERATORS = "add sub mul truediv floordiv mod pow lt le eq ge gt ne getitem"
_FOREIGN: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict, "method": MethodType}
_FOREIGN |= {name: getattr(operator, name) for name in _OPERATORS.split()}


class UnencodableError(Exception):
    """The tree holds something that means nothing to another process, such as a closure."""


def encode(tree: Any, given: Sequence[Any] = ()) -> bytes:
    values = list(given)  # Holding them keeps their ids apart.
    numbers, rows = {id(x): number for number, x in enumerate(given)}, []

    def part(x: Any) -> Any:
        if type(x) in _SCALARS:
            return x
        if id(x) not in numbers:
            kind, *parts = _taken_apart(x)
            rows.append([kind, *map(part, parts)])
            numbers[id(x)] = len(values)
            values.append(x)
        return [numbers[id(x)]]

    try:
        part([tree])
    except RecursionError:
        raise UnencodableError("it is nested too deeply") from None
    return json.dumps(rows, separators=(",", ":")).encode()


def decode(data: bytes, given: Sequence[Any] = ()) -> Any:
    values = list(given)
    for kind, *parts in json.loads(data):
        values.append(_MAKERS[kind](*[values[x[0]] if type(x) is list else x for x in parts]))
    return values[-1][0]


def _taken_apart(x: Any) -> Sequence[Any]:
    """Its kind, and the arguments of that kind's maker."""
    match x:
        case _ if (parts := branches(x)) is not None:
            return ("tuple", *x) if type(x) is tuple else ("record", type(x), *parts)
        case int():  # Of a class of its own.
            return "record", type(x), int(x)
        case Node():
            return "node", x.primitive, *x.inputs
        case np.ndarray() if not x.dtype.hasobject:
            dense = x.copy("K")
            return "array", x.dtype, x.shape, dense.strides, dense.ravel("K").tobytes()
        case np.generic():
            return "number", np.array(x)
        case np.dtype():
            return "dtype", x.name
        case bytes():
            return "bytes", base64.b64encode(x).decode()
        case frozenset():
            return "set", *sorted(x)
        case slice():
            return "slice", x.start, x.stop, x.step
        case functools.partial():
            return "partial", x.func, x.args, x.keywords
        case type() | FunctionType() | BuiltinFunctionType():
            name = x.__name__ if x in _FOREIGN.values() else f"{x.__module__}:{x.__qualname__}"
            with contextlib.suppress(LookupError):
                if _named(name) is x:
                    return "name", name
    raise UnencodableError(repr(x))


@functools.cache
def _named(name: str) -> Any:
    module, _, path = name.partition(":")
    if module.partition(".")[0] != _PACKAGE:
        return _FOREIGN[name]
    with forks.postponed:
        found: Any = importlib.import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    if getattr(found, "__module__", None) != module:
        raise LookupError(name)
    return found


def _array(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], data: bytes) -> Host:
    memory = aligned_bytes(len(data))
    memory[:] = np.frombuffer(data, np.uint8)
    return np.ndarray(shape, dtype, memory, 0, strides)


def _dtype(name: str) -> DType:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "record": lambda kind, *parts: rebuilt(kind, parts),
    "node": apply,
    "array": _array,
    "number": lambda array: array[()],
    "dtype": _dtype,
    "bytes": base64.b64decode,
    "set": lambda *parts: frozenset(parts),
    "slice": slice,
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "name": _named,
}
