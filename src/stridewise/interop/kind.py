"""What Stridewise needs to know of another library's arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..ir.devices import DeviceArray
from ..ir.node import Host, Spec


class ArrayKind(NamedTuple):
    """How a library's arrays are shown to a back end, and how results become its arrays, with no copy."""

    matches: Callable[[Any], bool]
    unwrap: Callable[[Any, str], Any]  # To a NumPy array or a DeviceArray.
    wrap: Callable[[Host], Any]
    owner: Callable[[Any], Any]  # The array that a view is of.
    mark_written: Callable[[Any], None]
    empty: Callable[[Spec], Host] | None = None  # Allocates a result on the CPU, if NumPy must not.


def wrap_result(array: Host | DeviceArray) -> Any:
    return array.device.wrap(array) if isinstance(array, DeviceArray) else array


def is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing. A module that another thread is still importing may lack the class as yet."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
