"""What `grad` and `vjp` share: from a function's arguments to variables, and from its results to arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..autodiff.backward import Nodes
from ..autodiff.eager_trace import ConcreteTrace
from ..errors import DTypeError
from ..ir.dtypes import FLOAT64, is_float
from ..ir.node import Node, apply
from ..primitives.views import GradientSource
from ..trace import tracing, trees
from ..trace.tracing import Trace, Traced


@contextmanager
def some_trace(fresh: Callable[[], ConcreteTrace]) -> Iterator[tuple[Trace, ConcreteTrace | None]]:
    """The trace that is running, or else a new one, given twice because its results are ours to compute."""
    if outer := tracing.current.get():
        yield outer, None
    else:
        trace = fresh()
        with trace.running():
            yield trace, trace


@contextmanager
def as_variables(trace: Trace, tree: Any, name: str) -> Iterator[tuple[Any, Nodes]]:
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


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    trees.flatten(tree, leaves)
    return leaves


def refilled(tree: Any, values: Iterable[Any]) -> Any:
    """The tree with these values for its leaves, but for those that are None."""
    leaves: list[Any] = []
    structure, remaining = trees.flatten(tree, leaves), iter(values)
    return trees.unflatten(structure, (None if leaf is None else next(remaining) for leaf in leaves))


def computed(tree: Any, trace: ConcreteTrace | None) -> Any:
    """The tree with real arrays for its traced ones, if the trace is ours."""
    if trace is None:
        return tree
    leaves: list[Any] = []
    structure = trees.flatten(tree, leaves)
    nodes = [leaf.node for leaf in leaves if isinstance(leaf, Traced)]
    arrays = iter(trace.compute(nodes))
    wrap = trace.kind.wrap if trace.kind else lambda array: array
    return trees.unflatten(structure, (wrap(next(arrays)) if isinstance(x, Traced) else x for x in leaves))
