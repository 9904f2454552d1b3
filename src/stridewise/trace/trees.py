"""Nested dicts, lists and tuples, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

# None for a leaf; otherwise the container's type, its keys if it is a dict, and its children.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"

_CONTAINERS = (dict, list, tuple)
_MANY = 8  # From this many children on, it pays to see whether all are leaves, as a model's weights are.


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the tree's leaves to `leaves`."""
    if not isinstance(tree, _CONTAINERS):
        leaves.append(tree)
        return None
    keys, children = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    if len(tree) >= _MANY and not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, children))):
        leaves += children
        return type(tree), keys, (None,) * len(tree)
    return type(tree), keys, tuple([flatten(child, leaves) for child in children])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    container, keys, branches = structure
    children = [next(leaves) if branch is None else unflatten(branch, leaves) for branch in branches]
    if keys is None:
        return container(*children) if hasattr(container, "_fields") else container(children)
    mapping = container()
    mapping.update(zip(keys, children))
    return mapping


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How a user would write each leaf, such as `params['head'][0]`."""
    if structure is None:
        yield root
        return
    _, keys, branches = structure
    for key, branch in zip(keys or range(len(branches)), branches):
        yield from paths(branch, f"{root}[{key!r}]")


def tree_map(fn: Callable[..., Any], *trees: Any) -> Any:
    """Calls `fn` on the leaves at each place of some nested dicts, lists and tuples, and nests the results.

    Dicts are matched by key. `None` is an absent leaf, and stays `None`.
    """
    if not trees:
        raise TypeError("tree_map needs at least one tree after the function")

    return _map(fn, "tree", *trees)


def _map(fn: Callable[..., Any], path: str, first: Any, *others: Any) -> Any:
    for other in others:
        if _keys(other) != _keys(first):
            raise ValueError(f"tree_map's trees differ at {path}: {_outline(first)} and {_outline(other)}")
    if _keys(first) is None:
        return None if first is None else fn(first, *others)
    keys = tuple(first) if isinstance(first, dict) else None
    children = [
        _map(fn, f"{path}[{key!r}]", first[key], *(other[key] for other in others))
        for key in keys or range(len(first))
    ]
    return unflatten((type(first), keys, (None,) * len(children)), iter(children))


def _keys(tree: Any) -> set[Any] | int | None:
    return set(tree) if isinstance(tree, dict) else len(tree) if isinstance(tree, (list, tuple)) else None


def _outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict with keys {list(tree)}"
    return f"{len(tree)} items" if isinstance(tree, (list, tuple)) else "a leaf"
