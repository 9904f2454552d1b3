"""The arrays that a compiled function closes over. Each is copied once, when it is first used."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from ..interop.arrays import Location, host_view, kind_of, locate
from ..ir.budget import made_in_budget
from ..ir.devices import DeviceArray, on_host
from ..ir.memory import without_repeats
from ..ir.node import Constant, Host, Node, apply, scalar
from ..primitives.views import broadcast

_Copies = dict[Location, tuple[weakref.ref[Any], Node]]  # The owner of the memory, and its constant.


class Captures:
    """Arrays are known by their memory, so `w.T` is the same constant each time that it is evaluated.

    One that the function makes anew on each trace, such as `w * 2`, is known by its contents.
    """

    def __init__(self, earlier: Captures | None = None, reuses: bool = False) -> None:
        """An unchanged array gives the node that it gave `earlier`. With `reuses`, so does an edited one."""
        self._by_memory: _Copies = {}
        self._reused: _Copies = earlier._by_memory if earlier and reuses else {}
        self._by_contents: MutableMapping[object, Node]
        self._by_contents = earlier._by_contents if earlier else weakref.WeakValueDictionary()
        self._foreign: dict[int, tuple[weakref.ref[Any], str]] = {}

    def node(self, value: Any, view: Host | DeviceArray, what: str) -> Node:
        """`view` shows `value`. An array on a device comes to the host, where constants are folded."""
        if isinstance(value, (np.generic, bool, int, float)):
            return scalar(view, view.dtype.newbyteorder("="))
        location, owner = locate(value, view)
        if (known := self._reused.get(location)) and known[0]() is owner():
            return known[1]
        if kind_of(value):
            self._foreign[location.owner] = owner, what
        # The copy of a broadcast array holds each element once, and is broadcast in its turn.
        node = broadcast(self.copy(without_repeats(on_host(view))), view.shape)
        self._by_memory[location] = owner, node
        return node

    def has_new_views(self) -> bool:
        """Whether it has copied, say, `table[:8]`, where it could reuse only `table[:4]`."""
        owners = {at.owner for at, (owner, _) in list(self._reused.items()) if owner() is not None}
        return any(at.owner in owners for at in self._by_memory)

    def absorb(self, later: Captures) -> None:
        """Keeps the first copy of each array that is still there. The plans keep those of the others."""
        copies = (*later._by_memory.items(), *self._by_memory.items())
        self._by_memory = {location: copy for location, copy in copies if copy[0]() is not None}
        tensors = (*self._foreign.items(), *later._foreign.items())
        self._foreign = {key: tensor for key, tensor in tensors if tensor[0]() is not None}

    def check(self) -> None:
        """Raises if a tensor that was copied asks for a gradient now."""
        for owner, what in self._foreign.values():
            if (tensor := owner()) is not None and getattr(tensor, "requires_grad", False):
                host_view(tensor, what)

    def copy(self, array: Host) -> Node:
        sample = array[tuple(slice(None, None, 1 + length // 8) for length in array.shape)]
        key = array.shape, array.strides, array.dtype, zlib.crc32(np.asarray(sample).tobytes())
        if (node := self._by_contents.get(key)) is None or not _holds(node, array):
            native = array.dtype.newbyteorder("=")
            copy = made_in_budget(lambda: array.astype(native, order="K"), array.nbytes, "its constants")
            node = self._by_contents[key] = apply(Constant(copy))
        return node


_tables = Captures()


def constant(value: Any) -> Node:
    """Equal arrays give one node, for as long as a plan holds it."""
    array = np.asarray(value)
    return _tables.copy(array) if array.shape else scalar(array, array.dtype)


def _holds(node: Node, array: Host) -> bool:
    copy = node.primitive.reference()
    bits = f"u{copy.itemsize}"
    return np.array_equal(copy.view(bits), array.astype(copy.dtype, copy=False).view(bits))
