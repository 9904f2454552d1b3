"""Which traced arrays NumPy would keep in the same memory, as it does `x` and `x[0]`.

`row += 1` gives `row` a new node. In NumPy it would also change `x`, whose node stays as it was. So `x`, and
any other view that overlaps `row`, can no longer be read, while `x[1]` can.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir.node import Host, Node
from ..primitives.views import base_and_offset, base_of

# Beyond this many steps of NumPy's exact test, two views are taken to overlap.
_MOST_WORK = 10_000
_NOWHERE = np.empty(1, np.uint8)


class Aliases:
    """An array and its views, in the trace that they belong to."""

    def __init__(self, trace: Any, first: Any) -> None:
        self.trace, self._members = trace, [weakref.ref(first)]
        self._written: list[Node] = []

    def add(self, view: Any) -> bool:
        """Returns whether the new view can be read."""
        self._members.append(weakref.ref(view))
        return not any(_overlap(view.node, written) for written in self._written)

    def write(self, target: Any) -> Iterator[Any]:
        """Takes `target` out, and yields the others that writing it would change."""
        self._written.append(target.node)
        others = [view for member in self._members if (view := member()) is not None and view is not target]
        self._members = list(map(weakref.ref, others))
        return (view for view in others if _overlap(view.node, self._written[-1]))


def _overlap(a: Node, b: Node) -> bool:
    try:
        return base_of(a) is base_of(b) and np.shares_memory(_addresses(a), _addresses(b), _MOST_WORK)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _addresses(view: Node) -> Host:
    """An array with one byte for each element of the view, at its place. It is never read."""
    _, offset = base_and_offset(view)
    start = np.lib.stride_tricks.as_strided(_NOWHERE, (2,), (offset,))[1:]
    return np.lib.stride_tricks.as_strided(start, view.shape, view.strides)
