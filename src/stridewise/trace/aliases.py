"""Which traced arrays NumPy would keep in the same memory, as it does `x` and `x[0]`.

`row += 1` gives `row` a new node. In NumPy it would also change `x`, whose node stays as it was. So `x`, and
any other view that overlaps `row`, can no longer be read, while `x[1]` can.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from ..ir.devices import span_of
from ..ir.node import Host, Node
from ..ir.symbolic import specialised
from ..primitives.views import base_and_offset, base_of


class Aliases:
    """An array and its views, in the trace that they belong to."""

    def __init__(self, trace: Any, first: Any) -> None:
        self.trace, self._base, self._readable = trace, base_of(first.node), [weakref.ref(first)]
        self._written: Host | None = None  # A flag for each element of the base's memory.

    def holds(self, node: Node) -> bool:
        return base_of(node) is self._base

    def add(self, view: Any) -> bool:
        """Returns whether the new view can be read."""
        is_readable = self._written is None or not self._flags(view.node).any()
        self._readable += [weakref.ref(view)] * is_readable
        return is_readable

    def write(self, target: Any) -> list[Any]:
        """Takes `target` out, and returns the others that writing it would change."""
        others = [view for member in self._readable if (view := member()) is not None and view is not target]
        self._readable = []
        if others:  # Flags need real sizes. With no array left, no view can follow that would ask for them.
            self._flags(target.node)[...] = True
        return [view for view in others if not self.add(view)]

    def _flags(self, view: Node) -> Host:
        span = span_of(0, *specialised((self._base.shape, self._base.strides)), 1)
        if self._written is None:
            self._written = np.zeros(len(span), bool)
        first = base_and_offset(view)[1] - span.start if view.size else 0
        return np.ndarray(view.shape, bool, self._written, first, view.strides)
