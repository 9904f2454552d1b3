"""Moving arrays between devices, which happens only when it is asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.gpu import vendors
from ..errors import DeviceError
from ..ir import arrays
from ..ir.devices import Device, DeviceArray, on_host
from ..ir.layout import order_of
from ..ir.node import Spec
from .trees import tree_map

arrays.KINDS[:0] = vendors.KINDS


def devices() -> list[str]:
    """The names that `to_device` can use here. `stridewise info` says why others are missing."""
    return ["cpu", *(name for name in vendors.NAMES if not why_not(name))]


def why_not(name: str) -> str | None:
    try:
        find(name)
    except DeviceError as error:
        return str(error)
    return None


def find(name: str) -> Device | None:
    """None is the CPU."""
    if not isinstance(name, str) or name not in ("cpu", *vendors.NAMES):
        raise DeviceError(f"device {name!r} is unknown: use one of cpu, {', '.join(vendors.NAMES)}")
    return None if name == "cpu" else vendors.default(name)


def to_device(tree: Any, device: str) -> Any:
    """The arrays of some nested dicts, lists and tuples, on "cpu", "opencl", "cuda" or "hip".

    They keep their memory order. Arrays that are there already, and leaves that are no arrays, stay as they
    are.
    """
    target = find(device)

    def move(value: Any) -> Any:
        array = arrays.as_argument(value, "to_device's array")
        if isinstance(array, DeviceArray) and target and array.device.family == target.family:
            return value
        if target is None:
            return on_host(array) if isinstance(array, DeviceArray) else value
        host = on_host(array)
        spec = Spec.of(host)
        return target.wrap(
            target.upload(host, Spec.dense(host.shape, host.dtype, order_of(spec.shape, spec.strides)))
        )

    return tree_map(lambda leaf: move(leaf) if _is_array(leaf) else leaf, tree)


def to_numpy(tree: Any) -> Any:
    """The arrays of some nested dicts, lists and tuples as NumPy's. Those on the CPU are not copied."""
    return tree_map(
        lambda leaf: on_host(arrays.host_view(leaf, "to_numpy's array")) if _is_array(leaf) else leaf, tree
    )


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and not isinstance(leaf, (np.generic, np.dtype, type))
