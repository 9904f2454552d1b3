"""The arrays that a compiled function closes over. Each is copied once, when it is first used."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from ..ir.arrays import address_of, host_view, kind_of
from ..ir.node import Constant, Node, apply, scalar


class Captures:
    """Arrays are known by their memory, so `w.T` is the same constant each time that it is evaluated."""

    def __init__(self) -> None:
        self._nodes: dict[object, tuple[weakref.ref[Any], Node]] = {}

    def node(self, value: Any, what: str) -> Node:
        array = host_view(value, what)
        native = array.dtype.newbyteorder("=")
        if isinstance(value, (np.generic, bool, int, float)):
            return scalar(array, native)
        owner = value if kind_of(value) else array
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        key = (id(owner), address_of(array), array.shape, array.strides, array.dtype)
        if (known := self._nodes.get(key)) is None or known[0]() is not owner:
            known = self._nodes[key] = weakref.ref(owner), apply(Constant(array.astype(native, order="K")))
        return known[1]

    def forget_temporaries(self) -> None:
        """Drops the copies of arrays that are gone. The plans that use them keep their own hold."""
        for key, (owner, _) in list(self._nodes.items()):
            if owner() is None:
                self._nodes.pop(key, None)
