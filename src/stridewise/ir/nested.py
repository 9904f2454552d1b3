"""Trees of plain data: tuples, lists, dicts, dataclasses and their bound methods."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any


@functools.cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    return (
        tuple(f.name for f in dataclasses.fields(kind) if f.init) if dataclasses.is_dataclass(kind) else None
    )


def branches(tree: Any) -> Sequence[Any] | None:
    """None for a leaf. A dict's branches are its items."""
    if isinstance(tree, (tuple, list)):
        return tree
    if isinstance(tree, dict):
        return list(tree.items())
    if type(tree) is MethodType:
        return tree.__func__, tree.__self__
    kind: type = type(tree)
    names = _field_names(kind)
    return None if names is None else [getattr(tree, name) for name in names]


def rebuilt(kind: type, parts: Sequence[Any]) -> Any:
    """A tree of that type with these branches."""
    if kind in (tuple, list, dict):
        return kind(parts)
    names = _field_names(kind)
    return kind(*parts) if names is None else kind(**dict(zip(names, parts)))


def leaves(tree: Any) -> Iterator[Any]:
    if (parts := branches(tree)) is None:
        yield tree
    for part in parts or ():
        yield from leaves(part)


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The tree with `change(leaf)` for each leaf. A branch in which nothing changes is shared."""
    if (old := branches(tree)) is None:
        return change(tree)
    new = [mapped(branch, change) for branch in old]
    return tree if all(a is b for a, b in zip(old, new)) else rebuilt(type(tree), new)
