"""How a kernel gets its arguments.

They are a tree of tuples that the host fills with numbers and arrays, and that the kernel receives with
run-time values and pointers in their places. Any other leaf, such as a `Fixed` number or a formula, is
compiled in. So a kernel's cache key comes from the tree, without tracing the kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import name_of
from ...ir.node import Host
from ...ir.plan import MemRef
from ...ir.symbolic import Symbol, SymInt, deferred, hint

Leaf = int | MemRef | Host
_NUMBERS = int, SymInt
_ARRAYS: Any = MemRef, np.ndarray, Symbol  # Any other symbol stands for a table.


class Fixed(int):
    """A number among a kernel's arguments that is compiled in."""


class Streamed(MemRef):
    """An array so large that no cache would keep it."""


class LibraryCall(NamedTuple):
    """A step that runs in Python, on views of its operands."""

    function: Callable[..., None]
    operands: tuple[MemRef, ...]


def outline(tree: Any, leaves: list[Leaf]) -> object:
    """All that is compiled in. What is passed at run time is appended to `leaves`."""
    if type(tree) in _NUMBERS:
        leaves.append(tree)
        return "int"
    if isinstance(tree, tuple):
        return tuple([outline(branch, leaves) for branch in tree])
    if isinstance(tree, _ARRAYS):
        leaves.append(tree)
        return name_of(tree.dtype) + "!" * (type(tree) is Streamed)
    return tree


def received(tree: Any, read: Callable[[Leaf], Any]) -> Any:
    """The tree as the kernel sees it. `read` meets the leaves in the order of `outline`."""
    if isinstance(tree, tuple):
        branches = [received(branch, read) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
    tree = hint(tree)
    return read(tree) if type(tree) is int or isinstance(tree, _ARRAYS) else tree


@deferred
def offsets(extents: tuple[int, ...], steps: tuple[int, ...]) -> Host:
    """A table of the offset of each place in a small box, row-major."""
    table: Host = functools.reduce(np.add.outer, [np.arange(n) * step for n, step in zip(extents, steps)])
    return table.ravel().astype(np.int64)
