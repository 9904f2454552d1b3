"""`vjp`, `grad` and `value_and_grad`. Inside another trace they only add nodes to it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ..autodiff.backward import Nodes, backward, remembered_backward, stand_ins, worth_keeping
from ..autodiff.eager_trace import ConcreteTrace
from ..errors import DTypeError, ShapeError, TracingError
from ..interop.kind import wrap_result
from ..ir.dtypes import FLOAT64, is_float
from ..ir.node import Node, apply, scalar, substitute, walk
from ..primitives.elementwise import in_order
from ..primitives.sizes import size_scalar
from ..primitives.views import GradientSource, broadcast, reapply
from ..trace import tracing, trees
from ..trace.tracing import Trace, Traced
from .eager import is_operation
from .wrapper import Wrapper


@contextmanager
def _tracing(fresh: Callable[[], ConcreteTrace]) -> Iterator[tuple[Trace, ConcreteTrace | None]]:
    """The trace that is running, or else a new one, given twice because its results are ours to compute."""
    if outer := tracing.current.get():
        yield outer, None
    else:
        trace = fresh()
        with trace.running():
            yield trace, trace


@contextmanager
def _variables(trace: Trace, tree: Any, name: str) -> Iterator[tuple[Any, Nodes]]:
    """The tree with a new variable at each leaf but None, and their nodes, for one call of a function.

    A variable is a copy, which would miss an edit that the function made through another name.
    """
    leaves: list[Any] = []
    structure = trees.flatten(tree, leaves)
    variables: list[Traced | None] = []
    copied: list[tuple[Any, Node, str]] = []
    for leaf, path in zip(leaves, trees.paths(structure, name)):
        if leaf is None:
            variables.append(None)
            continue
        is_number = type(leaf) is float
        x = Traced(trace, trace.number(leaf, FLOAT64), weak=True) if is_number else trace.array(leaf, path)
        if not is_float(x.dtype):
            raise DTypeError(
                f"{path} holds {x.dtype}, and only floats have gradients: convert it, or leave it out"
            )
        if not (is_number or isinstance(leaf, Traced)):
            copied.append((leaf, x.node, path))
        variables.append(Traced(trace, apply(GradientSource(next(trace.variables)), x.node), x.weak))
    yield trees.unflatten(structure, iter(variables)), tuple(x.node for x in variables if x is not None)
    for leaf, node, path in copied:
        if not trace.is_unchanged(leaf, node):
            raise RuntimeError(f"{path} was changed in place while its gradient was taken: pass a copy")


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    trees.flatten(tree, leaves)
    return leaves


def _refilled(tree: Any, values: Iterable[Any]) -> Any:
    """The tree with these values for its leaves, but for those that are None."""
    leaves: list[Any] = []
    structure, remaining = trees.flatten(tree, leaves), iter(values)
    return trees.unflatten(structure, (None if leaf is None else next(remaining) for leaf in leaves))


def _computed(tree: Any, trace: ConcreteTrace | None, keep: Sequence[Node] = ()) -> Any:
    """The tree with real arrays for its traced ones, if the trace is ours."""
    if trace is None:
        return tree
    leaves: list[Any] = []
    structure = trees.flatten(tree, leaves)
    nodes = [leaf.node for leaf in leaves if isinstance(leaf, Traced)]
    arrays = iter(trace.compute(nodes, keep))
    wrap = trace.kind.wrap if trace.kind else lambda array: array
    return trees.unflatten(structure, (wrap(next(arrays)) if isinstance(x, Traced) else x for x in leaves))


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Returns `fn(*args)`, and a pullback from that result's gradient to a gradient for each argument."""
    with _tracing(functools.partial(ConcreteTrace, copies=not is_operation(fn))) as (trace, own):
        with _variables(trace, args, "args") as (arguments, variables):
            returned = fn(*arguments)
        results = [trace.array(leaf, "the result") for leaf in _leaves(returned) if leaf is not None]
    y, outputs = (
        _refilled(returned, (result.copy() for result in results)),
        tuple(result.node for result in results),
    )

    def pullback(dy: Any) -> tuple[Any, ...]:
        with _tracing(own.fork if own else ConcreteTrace) as (later, ours):
            cotangents = _cotangents(later, y, dy)
            if own and ours:
                gradients = ours.backward(outputs, cotangents, variables)
            elif own:
                gradients = _backward_elsewhere(own, later, outputs, cotangents, variables)
            elif later is trace:
                gradients = backward(outputs, cotangents, variables)
            else:
                raise TracingError("a pullback that was made inside compile or grad can only be called there")
        answer: tuple[Any, ...] = _computed(_refilled(arguments, (Traced(later, g) for g in gradients)), ours)
        return answer

    if not own:
        return y, pullback
    # A loop has kept what each turn started from, and the pullback computes the rest again.
    residuals, needed = ((), set(own.known)) if own.is_loop else _for_pullback(outputs, variables)
    computed = _computed(y, own, residuals)
    own.retain(needed)
    return computed, pullback


@functools.lru_cache(maxsize=32)
def _for_pullback(outputs: Nodes, variables: Nodes) -> tuple[Nodes, set[Node]]:
    """The residuals to store, and all the nodes that the pullback reads."""
    gradients = backward(outputs, stand_ins(y.spec for y in outputs), variables)
    residuals = worth_keeping(gradients, set(walk(outputs)))
    return residuals, set(walk(gradients, set(residuals).__contains__))


def _backward_elsewhere(
    own: ConcreteTrace, other: Trace, outputs: Nodes, cotangents: Nodes, variables: Nodes
) -> Nodes:
    """For a pullback that is called inside another trace, which meets its stored values as plain arrays."""
    unknown = stand_ins(y.spec for y in outputs)
    gradients = remembered_backward(outputs, unknown, variables)
    needed = (node for node in walk(gradients, own.known.__contains__) if node in own.known)
    given = {node: other.capture(wrap_result(own.known[node]), "a stored value") for node in needed}
    moved = substitute(gradients, given | dict(zip(unknown, cotangents)), reapply)
    return tuple(in_order(gradient, variable.order) for gradient, variable in zip(moved, variables))


def _cotangents(trace: Trace, y: Any, dy: Any) -> Nodes:
    try:
        matched = trees.tree_map(lambda _, given: given, y, dy)
    except ValueError as error:
        raise ShapeError(f"the pullback's gradient must be nested as the result is, but {error}") from None
    pairs = zip(_leaves(y), _leaves(matched))
    return tuple(_cotangent(trace, result, given) for result, given in pairs if result is not None)


def _cotangent(trace: Trace, result: Traced, given: Any) -> Node:
    if given is None:
        return broadcast(scalar(0, result.dtype), result.node.shape)
    if (given.node.shape if isinstance(given, Traced) else np.shape(given)) != result.node.shape:
        raise ShapeError(
            f"the pullback got a gradient of shape {np.shape(given)} for a result of {result.shape}"
        )
    return trace.node(given, result.dtype)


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
        with _tracing(ConcreteTrace) as (trace, own), ExitStack() as stack:
            for position in positions:
                given = _variables(trace, args[position], f"argument {position}")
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
        gradient = _refilled(tuple(args[p] for p in positions), (Traced(trace, g) for g in gradients))
        gradient = gradient if np.iterable(argnums) else gradient[0]
        if with_value:
            return _computed(((value, aux) if has_aux else value, gradient), own)
        return _computed((gradient, aux) if has_aux else gradient, own)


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
