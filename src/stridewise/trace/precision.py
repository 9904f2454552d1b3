"""Marks the contractions that may round their factors to bfloat16."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from ..ir.node import Node, apply, walk
from ..primitives.contraction import Contraction
from . import trees
from .tracing import Traced

PRECISIONS = ("float32", "bfloat16")


def checked_precision(precision: str) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32" or "bfloat16", not {precision!r}')
    return precision


def in_precision(precision: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, with that precision for its work on the traced arrays among those."""
    if precision == "float32":
        return fn(*args, **kwargs)
    given, returned = list[Any](), list[Any]()
    trees.flatten((args, kwargs), given)
    sources = [x.node for x in given if isinstance(x, Traced)]
    structure = trees.flatten(fn(*args, **kwargs), returned)
    old = [y.node for y in returned if isinstance(y, Traced)]
    new = dict(zip(old, with_precision(old, sources, precision)))

    def marked(y: Any) -> Any:
        return y.with_node(new[y.node]) if isinstance(y, Traced) and new[y.node] is not y.node else y

    return trees.unflatten(structure, map(marked, returned))


def with_precision(outputs: Sequence[Node], sources: Collection[Node], precision: str) -> list[Node]:
    """The same outputs, with that precision for each contraction between the sources and them."""
    marked = {source: source for source in sources}
    for node in walk(outputs, lambda node: node in marked or node.is_known) if precision != "float32" else ():
        if node not in marked and not marked.keys().isdisjoint(node.inputs):
            old = node.primitive
            new = replace(old, precision=precision) if isinstance(old, Contraction) else old
            marked[node] = apply(new, *(marked.get(x, x) for x in node.inputs))
    return [marked.get(node, node) for node in outputs]
