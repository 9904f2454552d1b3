"""A graph with its sizes taken out, by which a function that was traced on plain ints finds its plan.

The outline says nothing of where a graph came from, so each turn of a loop has the same one. Every size in it
is a number of its own. Where planning relies on two being equal, it compares them, which records the guard.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..ir.nested import branches
from ..ir.node import Constant, Node, Primitive, walk
from ..ir.templates import Hole, Unfilled, fill
from ..primitives.views import reapply
from ..runtime.size_classes import Sizes

# The fields of primitives, and of their windows, ranges and taps, that may hold symbols. Any other integer,
# such as an axis or a window's stride, stays in the outline.
_SIZE_FIELDS = {
    *("shape", "strides", "length", "outputs", "start", "stop", "before", "after", "widths", "arguments")
}


class _Operation(NamedTuple):
    template: Any  # Of the primitive. An array that is constant has its node here.
    holes: int
    inputs: tuple[int, ...]


class Outline(NamedTuple):
    """Nodes go by number: first the leaves, and then the result of each operation."""

    operations: tuple[_Operation, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def of(outputs: Sequence[Node], leaves: Sequence[Node]) -> tuple[Outline, Sizes]:
        numbers = {leaf: number for number, leaf in enumerate(leaves)}
        operations, sizes = [], list[int]()
        for node in walk(outputs, numbers.__contains__):
            if node not in numbers:
                template, own = (node, ()) if type(node.primitive) is Constant else _split(node.primitive)
                operations.append(_Operation(template, len(own), tuple(numbers[x] for x in node.inputs)))
                numbers[node] = len(numbers)
                sizes += own
        return Outline(tuple(operations), tuple(numbers[node] for node in outputs)), tuple(sizes)

    def graph(self, leaves: Sequence[Node], sizes: Iterator[int]) -> list[Node]:
        """Its outputs, for leaves in any layout."""
        nodes = list(leaves)
        for template, holes, inputs in self.operations:
            made = fill(template, list(itertools.islice(sizes, holes)))
            nodes.append(made if isinstance(made, Node) else reapply(made, [nodes[i] for i in inputs]))
        return [nodes[i] for i in self.outputs]


@functools.lru_cache(maxsize=1024)
def _split(primitive: Primitive) -> tuple[Any, Sizes]:
    """Its template, and the sizes that fill it."""
    sizes: list[int] = []

    def template(tree: Any, is_size: bool) -> Any:
        if is_size and type(tree) is int:
            sizes.append(tree)
            return Hole(len(sizes) - 1)
        old, names = branches(tree) or (), _field_names(tree)
        flags = (name in _SIZE_FIELDS for name in names) if names else itertools.repeat(is_size)
        new = tuple(map(template, old, flags))
        return tree if all(a is b for a, b in zip(old, new)) else Unfilled(type(tree), new)

    return template(primitive, False), tuple(sizes)


def _field_names(tree: Any) -> Sequence[str]:
    if dataclasses.is_dataclass(tree):
        return [field.name for field in dataclasses.fields(tree) if field.init]
    return getattr(tree, "_fields", ())
