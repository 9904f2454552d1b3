"""Makes a formula on traced arrays into a public operation.

There is one path: a call on real arrays is a small graph, planned once and then found by its arguments.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..autodiff.eager_trace import ConcreteTrace
from ..autodiff.forward_backward import ForwardBackward, Planner
from ..errors import DTypeError, TracingError
from ..interop.arrays import as_argument, host_view, is_addressable, is_plain, kind_of
from ..interop.tracked import Tensors, outside_dynamo
from ..ir.devices import Device, device_of, mixed_devices, on_host
from ..ir.dtypes import FLOAT32, compute_dtype, is_float
from ..ir.node import Array, Host, Node, Spec
from ..ir.symbolic import SymFloat
from ..runtime.program import Program, copy_into, native_program, result_spec
from ..runtime.size_classes import PlanCache, SizeClasses, integers_in, with_integers
from ..trace.tracing import Trace, Traced
from .out import check_distinct, check_fit, overlaps, writable
from .shortcuts import Shortcuts

P = ParamSpec("P")
T = TypeVar("T")

# A layer's parameters have the same shapes in every call, and its kernels are made for those.
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
_LITERALS = {int, float, bool, str, type(None)}


def operation(
    *arrays: str,
    as_given: tuple[str, ...] = (),
    floats: tuple[str, ...] = (),
    sizes: tuple[str, ...] = (),
    name: str = "",
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Names the formula's array parameters, and the floats and sizes that may change without a new plan.

    The formula gets `arrays` in one float type, float32 or float64, and those `as_given` in their own. It
    never sees `out`. Its first result is stored in the type of the first of `arrays` that holds floats.
    The integers in `sizes`, such as those of a result's shape, may reach it as symbols.
    """

    def decorate(formula: Callable[P, Array]) -> Callable[P, Array]:
        formula.__name__ = name or formula.__name__  # Errors use it.
        call = _Operation(formula, arrays, arrays + as_given, floats, sizes).call

        @functools.wraps(formula)
        def public(*args: P.args, **kwargs: P.kwargs) -> Array:
            return outside_dynamo(call)(args, kwargs) if "torch" in sys.modules else call(args, kwargs)

        _operations.add(public)
        return public

    return decorate


_operations: set[Callable[..., Any]] = set()


def is_operation(fn: Callable[..., Any]) -> bool:
    """Whether calling it runs nothing but one operation, which writes to no array of the user's."""
    while type(fn) is functools.partial:
        fn = fn.func
    return isinstance(fn, types.FunctionType) and fn in _operations


def call_key(fn: Any, arrays: Sequence[Any]) -> object:
    """Equal for calls that trace alike. None, unless it is one operation and these are all its arrays."""
    options: Any = ()
    if type(fn) is functools.partial:
        fn, options = fn.func, (fn.args, *fn.keywords.items())
    if type(fn) is not types.FunctionType or fn not in _operations:
        return None
    if not (all(map(is_plain, arrays)) and _is_literal(options)):
        return None
    return fn, repr(options), *[(x.shape, x.strides, x.dtype) for x in arrays]


def _is_literal(value: Any) -> bool:
    """Whether its `repr` says all about it."""
    return all(map(_is_literal, value)) if type(value) in (tuple, list) else type(value) in _LITERALS


@dataclass
class _Operation:
    formula: Callable[..., Array]
    converted: tuple[str, ...]
    arrays: tuple[str, ...]
    floats: tuple[str, ...]
    sizes: tuple[str, ...]
    programs: PlanCache[Program] = field(default_factory=PlanCache)
    tracked_plans: PlanCache[ForwardBackward] = field(default_factory=PlanCache)
    classes: SizeClasses[Any] = field(default_factory=SizeClasses)

    def __post_init__(self) -> None:
        self.positional = self.formula.__code__.co_varnames[: self.formula.__code__.co_argcount]
        self.shortcuts = Shortcuts[None](_hashable)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Array:
        if self.shortcuts.forms and (found := self.shortcuts.run((*kwargs,), (*args, *kwargs.values()))):
            return found[0][0] if len(found[0]) == 1 else tuple(found[0])
        values = dict(zip(self.positional, args), **kwargs)
        if len(values) != len(args) + len(kwargs):
            self.formula(*args, **kwargs)  # Raises Python's own error for the surplus argument.
        out = values.pop("out", None)
        key: list[Any] = [*values]
        arguments: dict[str, Host] = {}
        kind, tensors = None, Tensors()
        for name, value in values.items():
            if name in self.arrays and value is not None:
                if not is_plain(value):
                    if type(value) is Traced:
                        return self._apply(value.trace, values, out)
                    value = tensors.note(len(arguments), value) if out is None else value
                    kind, value = kind or kind_of(value), as_argument(value, self._what(name))
                    key.append(value.device)
                arguments[name] = value
                key.append((value.shape, value.strides, value.dtype))
            elif name in self.floats:
                if type(value) is Traced:
                    return self._apply(value.trace, values, out)
                if type(number := self._number(name, value)) is float:
                    arguments[name] = np.array(number)
                else:
                    key.append(number)
            else:
                key.append(value if type(value) is int else _hashable(value))
        if out is not None:
            self._run_into(writable(out, self._what("out")), key, values, arguments)
            if kind := kind_of(out):
                kind.mark_written(out)
            return out
        if tensors.wanted:
            return self._run_tracked(tensors, (*key, tensors.wanted), values, arguments)
        program = self.programs.get(tuple(key)) or self._plan(key, values, arguments)
        results = program.allocate_for(kind) if kind else program.allocate()
        program.run(arguments.values(), results)
        if kind:
            results = list(map(kind.wrap, results))
            if program.device:
                names, leaves = [*self.positional[: len(args)], *kwargs], (*args, *kwargs.values())
                positions = list(map(names.index, arguments))
                self.shortcuts.note((*kwargs,), leaves, positions, [*arguments.values()], program, None)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_tracked(
        self, tensors: Tensors, key: object, values: dict[str, Any], arguments: dict[str, Host]
    ) -> Array:
        arrays = list(arguments.values())
        if (plans := self.tracked_plans.get(key)) is None:
            device = self._device(arguments)

            def plan(nodes: list[Node], specs: Sequence[Spec]) -> ForwardBackward:
                return ForwardBackward.of(nodes, specs, tensors.wanted, Planner(device=device))

            found = self._find(values, arguments, arrays, device, plan, tensors.wanted)
            plans = self.tracked_plans.keep(key, found)
        results = tensors.run(plans, arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_into(
        self, out: Host, key: list[Any], values: dict[str, Any], arguments: dict[str, Host]
    ) -> None:
        # Kernels read their inputs again after they start to write, so an overlapping `out` is filled last.
        # So is that of an operation on indices, which finds a bad one only as it runs.
        is_shared = any(overlaps(out, array) for array in arguments.values())
        direct = is_addressable(out) and not is_shared and len(self.arrays) <= max(len(self.converted), 1)
        key += out.shape, out.strides, out.dtype, out.device, direct
        program = self.programs.get(tuple(key)) or self._plan(key, values, arguments, out, direct)
        results = [out] if direct else program.allocate()
        program.run(arguments.values(), results)
        if not direct:
            copy_into(out, results[0])

    def _plan(
        self,
        key: list[Any],
        values: dict[str, Any],
        arguments: dict[str, Host],
        out: Host | None = None,
        direct: bool = False,
    ) -> Program:
        started, device = time.perf_counter(), self._device(arguments, out)
        arrays = [*arguments.values(), *([out] if out is not None and direct else [])]

        def plan(nodes: list[Node], specs: Sequence[Spec]) -> Program:
            wanted = specs[len(arguments) :]
            fits = [node.spec[:2] for node in nodes] == [spec[:2] for spec in wanted]
            results = wanted if fits else list(map(result_spec, nodes))
            return native_program(nodes, results, len(arguments), started, device=device)

        if out is not None:
            check_distinct(out, self._what("out"))
        program = self._find(values, arguments, arrays, device, plan)
        if out is not None:
            check_fit(out, program.specs, self._what("out"))
        return self.programs.keep(tuple(key), program)

    def _find(
        self,
        values: dict[str, Any],
        arguments: dict[str, Host],
        arrays: Sequence[Host],
        device: Device | None,
        plan: Callable[[list[Node], Sequence[Spec]], T],
        wanted: tuple[int, ...] = (),
    ) -> T:
        """`plan(results, specs of the arrays)`, unless an earlier one serves these sizes."""
        sizes = {name: values[name] for name in self.sizes if name in values}

        def with_sizes(numbers: Iterator[int]) -> dict[str, Any]:
            return values | {name: with_integers(value, numbers) for name, value in sizes.items()}

        def traced(specs: Sequence[Spec], *numbers: int) -> T:
            return plan(self._trace(with_sizes(iter(numbers)), dict(zip(arguments, specs)), device), specs)

        fixed = [
            (n, _hashable(value))
            for n, value in with_sizes(itertools.repeat(0)).items()
            if n not in arguments
        ]
        placed = [(name, x.device, name in _PARAMETERS and x.shape) for name, x in arguments.items()]
        numbers = integers_in(list(sizes.values()))
        kind = *placed, *fixed, device, wanted
        found: T = self.classes.for_arrays(kind, list(map(Spec.of, arrays)), traced, numbers=numbers)
        return found

    def _device(self, arguments: dict[str, Host], out: Host | None = None) -> Device | None:
        named = arguments if out is None else arguments | {"out": out}
        device = device_of({self._what(name): array for name, array in named.items()})
        if device and isinstance(out, np.ndarray):
            raise mixed_devices("the result", device, self._what("out"), None)
        return device

    def _trace(self, values: dict[str, Any], specs: dict[str, Spec], device: Device | None) -> list[Node]:
        trace = Trace(device=device)
        traced = {name: trace.argument(spec, weak=name in self.floats) for name, spec in specs.items()}
        result = self._apply(trace, values | traced)
        return [x.node for x in result] if isinstance(result, tuple) else [result.node]

    def _apply(self, trace: Trace, values: dict[str, Any], out: Any = None) -> Array:
        if out is not None:
            raise TracingError(
                f"{self.formula.__name__} takes no `out` on traced arrays: use its result instead"
            )
        given = {n: trace.array(values[n], self._what(n)) for n in self.arrays if values.get(n) is not None}
        if missing := [n for n in self.arrays if n in values and n not in given and self._is_required(n)]:
            raise DTypeError(f"{self._what(missing[0])} must be an array, not None")
        converted = {name: x for name, x in given.items() if name in self.converted}
        dtype = next((x.dtype for x in converted.values() if is_float(x.dtype)), FLOAT32)
        for name in self.floats:
            if name in values and not isinstance(values[name], Traced):
                given[name] = self._number(name, values[name])
            elif name in values and values[name].shape:
                raise TypeError(
                    f"{self._what(name)} must be a number, not an array of shape {values[name].shape}"
                )
            elif name in values and not values[name].weak and self.converted:
                converted[name] = values[name]

        def traced() -> Array:
            widened = {name: x.astype(compute_dtype(dtype)) for name, x in converted.items()}
            with trace.keeping_symbols():
                y = self.formula(**values | given | widened)
            if not self.converted:
                return y.copy()  # The formula may give a view, and an operation gives a new array.
            return (y[0].astype(dtype), *y[1:]) if isinstance(y, tuple) else y.astype(dtype)

        if not isinstance(trace, ConcreteTrace):
            return traced()
        inputs = (values | given).values()
        key = [(x.node, x.weak, x.trace is trace) if type(x) is Traced else _hashable(x) for x in inputs]
        return trace.remembered((self.formula, *values, *key), traced)

    def _number(self, name: str, value: Any) -> Any:
        """As a float, but for an integer that a float would round."""
        if type(value) is float or isinstance(value, SymFloat):
            return value
        if (
            isinstance(value, (str, bytes))
            or np.ndim(value)
            or not (hasattr(value, "__float__") or kind_of(value))
        ):
            raise TypeError(f"{self._what(name)} must be a number, not {value!r}")
        value = on_host(host_view(value, self._what(name))) if kind_of(value) else value
        is_whole = np.asarray(value).dtype.kind in "iu"
        return int(value) if is_whole and int(value) != float(value) else float(value)

    def _is_required(self, name: str) -> bool:
        return inspect.signature(self.formula).parameters[name].default is not None

    def _what(self, name: str) -> str:
        return f"{self.formula.__name__}'s `{name}`"


def _hashable(value: Any) -> Any:
    """Differs for values that an operation may treat differently, such as 2 and 2.0."""
    if type(value) in (int, str, type(None)):
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(_hashable, value))
    return type(value), repr(value)
