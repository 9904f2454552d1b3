"""`grad` and `value_and_grad`. Inside another trace they only add nodes to it."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..autodiff.backward import Nodes, backward
from ..autodiff.eager_trace import ConcreteTrace
from ..errors import DTypeError, ShapeError
from ..ir.dtypes import is_float
from ..primitives.sizes import size_scalar
from ..primitives.views import broadcast
from ..trace.tracing import Trace, Traced
from .variables import as_variables, computed, refilled, some_trace
from .wrapper import Wrapper


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `fn`'s value, which is one number, and its gradient in the arguments `argnums`.

    With `has_aux`, `fn` returns (value, anything), and that pair takes the value's place.
    """
    return Gradient(fn, argnums, has_aux, with_value=True)


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradient of `fn`, whose value is one number, in the arguments `argnums`.

    With `has_aux`, `fn` returns (value, anything), and the function (gradient, anything).
    """
    return Gradient(fn, argnums, has_aux, with_value=False)


class Gradient(Wrapper):
    """The function that `grad` or `value_and_grad` returns."""

    def __init__(self, fn: Callable[..., Any], argnums: Any, has_aux: bool, with_value: bool) -> None:
        if not callable(fn):
            raise TypeError(f"a gradient is taken of a function, not {type(fn).__name__}")
        super().__init__(fn)
        self._settings = argnums, has_aux, with_value

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._reduced("gradient", *self._settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        argnums, has_aux, with_value = self._settings
        arguments, positions = list(args), _positions(argnums, len(args))
        variables: Nodes = ()
        with some_trace(ConcreteTrace) as (trace, own), ExitStack() as stack:
            for position in positions:
                given = as_variables(trace, args[position], f"argument {position}")
                arguments[position], nodes = stack.enter_context(given)
                variables += nodes
            value, aux = self._fn(*arguments, **kwargs), None
            if has_aux:
                if not isinstance(value, (tuple, list)) or len(value) != 2:
                    raise TypeError(f"with has_aux the function must return (value, anything), not {value!r}")
                value, aux = value
            value = _scalar_result(trace, value)
        one = broadcast(size_scalar(1, value.dtype), value.node.shape)
        gradients = (own.backward if own else backward)((value.node,), (one,), variables)
        gradient = refilled(tuple(args[p] for p in positions), (Traced(trace, g) for g in gradients))
        gradient = gradient if np.iterable(argnums) else gradient[0]
        if with_value:
            return computed(((value, aux) if has_aux else value, gradient), own)
        return computed((gradient, aux) if has_aux else gradient, own)


def _positions(argnums: Any, count: int) -> list[int]:
    given = list(argnums) if np.iterable(argnums) else [argnums]
    positions = [int(n) % count for n in given if isinstance(n, (int, np.integer)) and -count <= n < count]
    if len(set(positions)) < len(given):
        raise ValueError(
            f"argnums={argnums!r} must name different positional arguments, and the call has {count}"
        )
    return positions


def _scalar_result(trace: Trace, value: Any) -> Traced:
    if isinstance(value, (tuple, list, dict)):
        raise TypeError(
            f"the function returns a {type(value).__name__}, not one number: pass has_aux=True, or use vjp"
        )
    result = trace.array(value, "the function's value")
    if result.node.size != 1:
        raise ShapeError(f"the function returns shape {result.shape}, not one number: sum it, or use vjp")
    if not is_float(result.dtype):
        raise DTypeError(f"the function returns {result.dtype}, and only floats have gradients")
    return result
