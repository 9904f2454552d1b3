"""The arrays that a compiled function closes over. Each is copied once, when it is first used."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.arrays import address_of, host_view, kind_of
from ..ir.devices import DeviceArray, on_host
from ..ir.node import Constant, Host, Node, apply, scalar


@dataclass
class _Capture:
    owner: weakref.ref[Any]
    node: Node
    is_settled: bool = False  # Once the trace that copied it has ended, the copy is what counts.


class Captures:
    """Arrays are known by their memory, so `w.T` is the same constant each time that it is evaluated.

    One that the function makes anew on each trace, such as `w * 2`, is known by its contents.
    """

    def __init__(self) -> None:
        self._by_memory: dict[object, _Capture] = {}
        self._by_contents: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
        self._foreign: list[tuple[weakref.ref[Any], str]] = []

    def node(self, value: Any, view: Host | DeviceArray, what: str) -> Node:
        """`view` shows `value`. An array on a device comes to the host, where constants are folded."""
        if isinstance(value, (np.generic, bool, int, float)):
            return scalar(view, view.dtype.newbyteorder("="))
        if isinstance(view, DeviceArray):
            known = self._by_memory.get(id(value))
            if known is None or known.owner() is not value or not known.is_settled:
                known = self._by_memory[id(value)] = _Capture(weakref.ref(value), self.copy(on_host(view)))
                self._foreign.append((known.owner, what))
            return known.node
        array = view
        owner = kind.owner(value) if (kind := kind_of(value)) else array
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        key = (id(owner), address_of(array), array.shape, array.strides, array.dtype)
        known = self._by_memory.get(key)
        if known is None or known.owner() is not owner or not (known.is_settled or _holds(known.node, array)):
            known = self._by_memory[key] = _Capture(weakref.ref(owner), self.copy(array))
            self._foreign += [(known.owner, what)] if kind else []
        return known.node

    def settle(self) -> None:
        """Ends a trace. Arrays that are gone are forgotten; the plans that use their copies keep those."""
        for key, known in list(self._by_memory.items()):
            known.is_settled = True
            if known.owner() is None:
                self._by_memory.pop(key, None)

    def check(self) -> None:
        """Raises if a tensor that was copied asks for a gradient now."""
        for owner, what in self._foreign:
            if (tensor := owner()) is not None and getattr(tensor, "requires_grad", False):
                host_view(tensor, what)

    def copy(self, array: Host) -> Node:
        sample = array[tuple(slice(None, None, 1 + length // 8) for length in array.shape)]
        key = (array.shape, array.strides, array.dtype, zlib.crc32(np.asarray(sample).tobytes()))
        if (node := self._by_contents.get(key)) is None or not _holds(node, array):
            node = self._by_contents[key] = apply(
                Constant(array.astype(array.dtype.newbyteorder("="), order="K"))
            )
        return node


_tables = Captures()


def constant(value: Any) -> Node:
    """Equal arrays give one node, for as long as a plan holds it."""
    array = np.asarray(value)
    return _tables.copy(array) if array.shape else scalar(array, array.dtype)


def _holds(node: Node, array: Host) -> bool:
    return node.primitive.reference().tobytes() == array.tobytes()
