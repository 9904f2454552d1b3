"""A tree of plain data with holes in it, which is filled in anew for each size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .nested import branches, rebuilt


class Hole(NamedTuple):
    position: int  # In a list of values.


class Unfilled(NamedTuple):
    """A branch with a hole in it. It is not built until it is filled, since it may check its numbers."""

    kind: type
    parts: tuple[Any, ...]


class Words(NamedTuple):
    """Thousands of integers, of which some are symbols. They are filled in at once, as an int64 array."""

    numbers: Any
    places: Any  # Of the symbols among the numbers.
    symbols: tuple[Any, ...]  # In a template, their positions among the values.

    @staticmethod
    def of(numbers: Sequence[Any]) -> Any:
        places = [i for i, number in enumerate(numbers) if not isinstance(number, int)]
        plain = np.array([number if isinstance(number, int) else 0 for number in numbers], np.int64)
        return (
            Words(plain, np.array(places, np.int64), tuple(numbers[i] for i in places)) if places else plain
        )


_OPEN = {Hole, Unfilled, Words}


def with_holes(tree: Any, kind: type, position: Callable[[Any], Any]) -> Any:
    """The tree with a hole for each leaf of that kind. A branch that has none is shared."""
    if isinstance(tree, kind):
        return Hole(position(tree))
    if type(tree) is Words:
        return tree._replace(symbols=tuple(map(position, tree.symbols)))
    if (old := branches(tree)) is None:
        return tree
    new = tuple([branch if type(branch) is int else with_holes(branch, kind, position) for branch in old])
    return tree if all(a is b for a, b in zip(old, new)) else Unfilled(type(tree), new)


def fill(template: Any, values: Sequence[Any]) -> Any:
    kind = type(template)
    if kind is Hole:
        return values[template.position]
    if kind is Unfilled:
        return rebuilt(template.kind, [fill(x, values) if type(x) in _OPEN else x for x in template.parts])
    if kind is Words:
        numbers = template.numbers.copy()
        numbers[template.places] = [values[position] for position in template.symbols]
        return numbers
    return template
