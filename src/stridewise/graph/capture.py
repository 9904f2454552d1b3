"""The arrays that a compiled function closes over. Each is copied once, when it is first used."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.arrays import host_view, kind_of
from ..ir.devices import DeviceArray, on_host
from ..ir.node import Constant, Host, Node, apply, scalar
from .snapshots import Location, locate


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
        self._by_memory: dict[Location, _Capture] = {}
        self._by_contents: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
        self._foreign: list[tuple[weakref.ref[Any], str]] = []

    def node(self, value: Any, view: Host | DeviceArray, what: str) -> Node:
        """`view` shows `value`. An array on a device comes to the host, where constants are folded."""
        if isinstance(value, (np.generic, bool, int, float)):
            return scalar(view, view.dtype.newbyteorder("="))
        location, owner = locate(value, view)
        known = self._by_memory.get(location)
        if not (known and known.is_settled and known.owner() is owner()):
            known = self._by_memory[location] = _Capture(owner, self.copy(on_host(view)))
            self._foreign += [(owner, what)] if kind_of(value) else []
        return known.node

    def has_new_views(self) -> bool:
        """Whether this trace has copied, say, `table[:8]`, and an earlier one `table[:4]`."""
        alive = [
            (at.owner, known) for at, known in list(self._by_memory.items()) if known.owner() is not None
        ]
        settled = {owner for owner, known in alive if known.is_settled}
        return any(owner in settled for owner, known in alive if not known.is_settled)

    def settle(self) -> None:
        """Ends a trace. Arrays that are gone are forgotten; the plans that use their copies keep those."""
        for location, known in list(self._by_memory.items()):
            known.is_settled = True
            if known.owner() is None:
                self._by_memory.pop(location, None)

    def discard(self) -> None:
        """Ends a trace that has failed, so that the next one reads its arrays again."""
        for location, known in list(self._by_memory.items()):
            if not known.is_settled:
                self._by_memory.pop(location, None)

    def afresh(self) -> Captures:
        """Captures that read every array again. One that is unchanged gives the node that it gave here."""
        captures = Captures()
        captures._by_contents = self._by_contents
        return captures

    def check(self) -> None:
        """Raises if a tensor that was copied asks for a gradient now."""
        for owner, what in self._foreign:
            if (tensor := owner()) is not None and getattr(tensor, "requires_grad", False):
                host_view(tensor, what)

    def copy(self, array: Host) -> Node:
        sample = array[tuple(slice(None, None, 1 + length // 8) for length in array.shape)]
        key = array.shape, array.strides, array.dtype, zlib.crc32(np.asarray(sample).tobytes())
        if (node := self._by_contents.get(key)) is None or not _holds(node, array):
            copy = array.astype(array.dtype.newbyteorder("="), order="K")
            node = self._by_contents[key] = apply(Constant(copy))
        return node


_tables = Captures()


def constant(value: Any) -> Node:
    """Equal arrays give one node, for as long as a plan holds it."""
    array = np.asarray(value)
    return _tables.copy(array) if array.shape else scalar(array, array.dtype)


def _holds(node: Node, array: Host) -> bool:
    copy = node.primitive.reference()
    return copy.tobytes() == array.astype(copy.dtype, copy=False).tobytes()
