"""Makes a formula on traced arrays into a public operation.

There is one path: a call on real arrays is a small graph, planned once and then found by its arguments.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from ..errors import DTypeError, ShapeError, TracingError
from ..ir.arrays import addressable, host_view, is_addressable, kind_of
from ..ir.dtypes import FLOAT32, compute_dtype, is_float
from ..ir.node import Argument, Host, Node, Spec, apply
from .capture import Captures
from .program import NativeProgram, PlanCache, Program, result_spec
from .tracing import Trace, Traced

P = ParamSpec("P")

# Anything that an operation takes or gives as an array. Inside a formula it is always traced.
Array: TypeAlias = Any


def operation(
    *arrays: str, floats: tuple[str, ...] = ()
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Names the formula's array parameters, and the floats that may change without a new plan.

    The formula gets its arrays in one float type, float32 or float64, and never sees `out`. Its result is
    stored in the type of the first array that holds floats.
    """

    def decorate(formula: Callable[P, Array]) -> Callable[P, Array]:
        call = _Operation(formula, arrays, floats).call

        @functools.wraps(formula)
        def public(*args: P.args, **kwargs: P.kwargs) -> Array:
            return call(args, kwargs)

        return public

    return decorate


class _Operation:
    def __init__(
        self, formula: Callable[..., Array], arrays: tuple[str, ...], floats: tuple[str, ...]
    ) -> None:
        self._formula, self._arrays, self._floats = formula, arrays, floats
        self._name = formula.__name__
        self._positional = formula.__code__.co_varnames[: formula.__code__.co_argcount]
        self._programs = PlanCache[Program]()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Array:
        values = dict(zip(self._positional, args), **kwargs)
        if len(values) != len(args) + len(kwargs):
            self._formula(*args, **kwargs)  # Raises Python's own error for the surplus argument.
        out = values.pop("out", None)
        for value in values.values():
            if type(value) is Traced:
                if out is not None:
                    raise TracingError(f"{self._name} takes no `out` inside compile: use its result instead")
                return self._apply(value.trace, values)
        return self._run(values, out)

    def _apply(self, trace: Trace, values: dict[str, Any]) -> Traced:
        given = {n: trace.array(values[n], self._what(n)) for n in self._arrays if values.get(n) is not None}
        if missing := [n for n in self._arrays if n in values and n not in given and self._is_required(n)]:
            raise DTypeError(f"{self._what(missing[0])} must be an array, not None")
        dtype = next((x.dtype for x in given.values() if is_float(x.dtype)), FLOAT32)
        converted = {name: x.astype(compute_dtype(dtype)) for name, x in given.items()}
        for name in self._floats:
            if name in values and not isinstance(values[name], Traced):
                converted[name] = self._float(name, values[name])
            elif name in values and not values[name].weak:
                converted[name] = values[name].astype(compute_dtype(dtype))
        result: Traced = self._formula(**values | converted).astype(dtype)
        return result

    def _run(self, values: dict[str, Any], out: Any) -> Array:
        key: list[Any] = []
        arguments: dict[str, Host] = {}
        kind = None
        for name, value in values.items():
            if name in self._arrays and value is not None:
                kind = kind or kind_of(value)
                array = arguments[name] = addressable(host_view(value, self._what(name)))
                key += name, array.shape, array.strides, array.dtype
            elif name in self._floats:
                arguments[name] = np.array(self._float(name, value))
                key.append(name)
            else:
                key += name, _hashable(value)
        inputs = list(arguments.values())
        target = None if out is None else self._target(out)
        # Kernels read their inputs again after they start to write, so an overlapping `out` is filled last.
        direct = target is not None and is_addressable(target)
        direct = direct and not any(np.may_share_memory(target, array) for array in inputs)
        if target is not None:
            key += target.shape, target.dtype, target.strides if direct else None

        program = self._programs.get(tuple(key))
        if program is None:
            program = self._programs.keep(tuple(key), self._plan(values, arguments, target, direct))
        results = [target] if target is not None and direct else program.allocate()
        program.run(inputs, results)
        if target is None:
            return kind.wrap(results[0]) if kind else results[0]
        if not direct:
            target[...] = results[0]
        return out

    def _plan(
        self, values: dict[str, Any], arguments: dict[str, Host], out: Host | None, direct: bool
    ) -> Program:
        started, trace = time.perf_counter(), Trace(Captures())
        traced = {
            name: Traced(trace, apply(Argument(position, Spec.of(array))), weak=name in self._floats)
            for position, (name, array) in enumerate(arguments.items())
        }
        node = self._apply(trace, values | traced).node
        if out is not None:
            self._check_fit(out, node)
        spec = Spec.of(out) if out is not None and direct else result_spec(node)
        return NativeProgram([node], [spec], len(arguments), started)

    def _target(self, out: Any) -> Host:
        what = self._what("out")
        if not (isinstance(out, np.ndarray) or kind_of(out)):
            raise DTypeError(f"{what} must be an array to write into, not {type(out).__name__}")
        target = host_view(out, what)
        if not target.flags.writeable:
            raise ValueError(f"{what} is read-only")
        return target

    def _check_fit(self, out: Host, result: Node) -> None:
        what = self._what("out")
        if out.shape != result.shape:
            raise ShapeError(f"{what} has shape {out.shape}, and the result {result.shape}")
        if out.dtype.newbyteorder("=") != result.dtype:
            raise DTypeError(f"{what} holds {out.dtype}, and the result {result.dtype}")
        covered = out.itemsize
        for stride, length in sorted(
            (abs(s), n) for s, n in zip(out.strides, out.shape) if n > 1 and out.size
        ):
            if stride < covered:
                raise ValueError(
                    f"{what} has elements that share memory (strides {out.strides}): pass a plain array"
                )
            covered += stride * (length - 1)

    def _float(self, name: str, value: Any) -> Any:
        if isinstance(value, (str, bytes)) or np.ndim(value) or not hasattr(value, "__float__"):
            raise TypeError(f"{self._what(name)} must be a number, not {value!r}")
        return float(value)

    def _is_required(self, name: str) -> bool:
        return inspect.signature(self._formula).parameters[name].default is not None

    def _what(self, name: str) -> str:
        return f"{self._name}'s `{name}`"


def _hashable(value: Any) -> Any:
    """Differs for values that an operation may treat differently, such as 2 and 2.0."""
    if type(value) in (int, str, type(None)):
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(_hashable, value))
    return type(value), repr(value)
