"""From a call of one of NumPy's functions or ufuncs on a traced array `x` to its rule."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ShapeError, TracingError
from ..ir.dtypes import FLOAT32, FLOAT64, compute_dtype, is_float
from ..ir.node import Array, scalar
from ..primitives.elementwise import COMPARISONS
from . import creation, diagonals, products, shapes, sorting, statistics, ufuncs  # noqa: F401  # Their rules.
from .elementary import COMPOSED
from .masked import Masked
from .reductions import REDUCING, SCANNING
from .subscripts import combine_at
from .table import FUNCTIONS, is_traced
from .unsupported import missing

# These show the caller a shape, so they do not see symbols.
_ATTRIBUTES: dict[Any, Any] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}


def call_function(x: Array, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if (rule := FUNCTIONS.get(function)) is None:
        if function in _ATTRIBUTES:
            return _ATTRIBUTES[function](*args, **options)
        raise missing(f"{function.__module__}.{function.__name__}")
    args, options = [x, *args] if function in creation.MAKERS else list(args), dict(options)
    for position in range(rule.arrays):
        if position < len(args):
            args[position] = _as_array(x, args[position])
        elif (name := rule.function.__code__.co_varnames[position]) in options:
            options[name] = _as_array(x, options[name])
    out = options.pop("out", None)
    with x.trace.keeping_symbols():
        try:
            result = rule.function(*args, **options)
        except TypeError:
            _check_arguments(function, rule.function, args, options)
            raise
        return result if out is None else _stored(function.__name__, result, out)


def _as_array(x: Array, value: Any) -> Any:
    return value if value is x or value is None else x.trace.array(value)


def _check_arguments(function: Any, rule: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
    try:
        (signature := inspect.signature(rule)).bind(*args, **options)
    except TypeError as error:
        known = ", ".join(name for name in signature.parameters if not name.startswith("_"))
        raise TracingError(f"numpy.{function.__name__} on traced arrays takes ({known}): {error}") from None


def call_ufunc(x: Array, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if Masked in map(type, inputs):
        return NotImplemented
    if method == "__call__" and not options:
        return _applied(x, ufunc, inputs)
    name, outs = ufunc.__name__, options.pop("out", ())
    with x.trace.keeping_symbols():
        if method == "at":
            return combine_at(ufunc, *inputs)
        mask = options.pop("where", True) if method in ("__call__", "outer") else True
        if mask is not True and not outs:
            raise TracingError(f"numpy.{name} leaves values unset with `where` alone: pass `out` as well")
        result = _by_method(x, ufunc, method, inputs, options)
        for part, out in zip(result if type(result) is tuple else [result], outs):
            _stored(name, part, out, mask)
        return result if not outs else outs if outs[1:] else outs[0]


def _by_method(x: Array, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    rules = {"reduce": REDUCING, "accumulate": SCANNING}.get(method, {})
    if ufunc in rules:
        return rules[ufunc](x.trace.array(inputs[0]), **{"axis": 0, **options})
    if method == "outer":
        a, b = map(x.trace.array, inputs)
        inputs = a.reshape(a.shape + (1,) * b.ndim), b
    elif method != "__call__":
        raise missing(f"numpy.{ufunc.__name__}.{method}")
    if (dtype := options.pop("dtype", None)) is not None and ufunc.__name__ not in COMPARISONS:
        inputs = [x.trace.array(value).astype(dtype) for value in inputs]
    if options:
        raise TracingError(f"numpy.{ufunc.__name__} takes no `{next(iter(options))}` with traced arrays")
    return _applied(x, ufunc, inputs)


def _applied(x: Array, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    name, trace = ufunc.__name__, x.trace
    if name not in ufuncs.RULES and name not in COMPOSED:
        raise missing(f"numpy.{name}" if getattr(np, name, None) is ufunc else f"the ufunc {name}")
    operands, types = trace.operands(inputs)
    dtypes = ufuncs.operand_dtypes(ufunc, types)
    if name in COMPARISONS and int in types and dtypes[0].kind in "iu" and dtypes[0].itemsize < 8:
        dtypes = (np.dtype(np.int64),) * 2  # The number may lie outside the array's range.
    is_fixed_power = name == "power" and type(operands[1]) in (int, float)
    if is_fixed_power and (operands[1] in ufuncs.SIMPLE_POWERS or not is_float(dtypes[1])):
        operands[1] = x.with_node(scalar(operands[1], dtypes[1]))
    nodes = list(map(trace.node, operands, dtypes))
    is_weak = not any(isinstance(t, np.dtype) for t in types)
    if name in ufuncs.RULES:
        node = ufuncs.RULES[name](*nodes)
        return x.with_node(node, is_weak and node.dtype == FLOAT64)

    def finished(y: Array) -> Array:
        y = y.astype(dtypes[0]) if y.dtype == FLOAT32 else y
        return x.with_node(y.node, is_weak and y.dtype == FLOAT64)

    with trace.keeping_symbols():
        result = COMPOSED[name](*(x.with_node(node).astype(compute_dtype(node.dtype)) for node in nodes))
    return tuple(map(finished, result)) if type(result) is tuple else finished(result)


def _stored(name: str, result: Array, out: Any, mask: Any = True) -> Array:
    if not is_traced(out):
        raise TracingError(
            f"numpy.{name} takes no `out` that is a NumPy array, as in `total += x`, with a traced operand: "
            "write `total = total + x`, or start from np.zeros_like(x)"
        )
    result = ufuncs.fit_to_store(result, out.dtype)
    if result.ndim > out.ndim:
        raise ShapeError(f"numpy.{name}'s result has shape {result.shape}, and its `out` {out.shape}")
    out[...] = result if mask is True else np.where(mask, result, out)
    return out
