"""Moving arrays between devices, which happens only when it is asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.gpu.drivers import vendors
from ..errors import DeviceError
from ..interop import arrays
from ..interop.torch import TORCH
from ..ir.devices import Device, DeviceArray, on_host
from ..ir.layout import order_of
from ..ir.node import Host, Spec
from ..trace.tracing import Traced
from ..trace.trees import tree_map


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

    They keep their memory order. Arrays that are there already, and other leaves, stay as they are.
    """
    target = find(device)

    def move(value: Any) -> Any:
        if place_of(value) == device:
            return value
        if target is None:
            return _as_numpy(value)
        host = arrays.as_argument(_as_numpy(value), "to_device's array")
        arrays.check_device_holds(target, host.dtype, "to_device's array")
        order = order_of(host.shape, Spec.of(host).strides)
        return target.wrap(target.upload(host, Spec.dense(host.shape, host.dtype, order)))

    return tree_map(lambda leaf: move(leaf) if _is_array(leaf) else leaf, tree)


def to_numpy(tree: Any) -> Any:
    """The arrays of some nested dicts, lists and tuples as NumPy's. Those on the CPU are not copied."""
    return tree_map(lambda leaf: _as_numpy(leaf) if _is_array(leaf) else leaf, tree)


def place_of(array: Any) -> str | None:
    """The name of an array's device. A traced array has none."""
    if isinstance(array, Traced):
        return None
    if TORCH.matches(array):  # Even one that requires a gradient has a place.
        array = array.detach()
    view = kind.unwrap(array, "the array") if (kind := arrays.kind_of(array)) else array
    return view.device.family if isinstance(view, DeviceArray) else "cpu"


def _as_numpy(array: Any) -> Host:
    """It takes any type, even one that the device could not compute with."""
    kind = arrays.kind_of(array)
    return on_host(kind.unwrap(array, "an array to move")) if kind else np.asanyarray(array)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and not isinstance(leaf, (np.generic, np.dtype, type))
