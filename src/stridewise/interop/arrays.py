"""From a user's array, of any library, to one that a back end can read."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from ..errors import DeviceError, DTypeError
from ..ir.devices import Device, DeviceArray
from ..ir.dtypes import FLOAT64, DType, check_dtype
from ..ir.memory import address_of
from ..ir.node import Host, Spec
from .gpu import GPU_KINDS, torch_owner
from .kind import ArrayKind, is_instance
from .torch import TORCH

_COMMON = frozenset(map(np.dtype, ("float32", "float64", "int64")))
_MOST_VIEWS = 4096  # A network has a few hundred layouts at one size.
_checked_views: dict[object, DeviceArray] = {}


def kind_of(value: Any) -> ArrayKind | None:
    """None stands for NumPy, and for whatever NumPy converts."""
    if type(value) is np.ndarray:
        return None
    if TORCH.matches(value) and not value.is_cuda:
        return TORCH
    return next((kind for kind in GPU_KINDS if kind.matches(value)), None)


def host_view(value: Any, what: str) -> Host:
    """`value` as a plain NumPy array of a supported type, or as a DeviceArray. An array is not copied."""
    if kind := kind_of(value):
        if isinstance(value := kind.unwrap(value, what), DeviceArray):
            view: Host = _checked(value, what)
            return view
    elif is_instance(value, "numpy.ma", "MaskedArray"):
        raise DTypeError(f"{what} is a masked array, whose mask would be ignored: pass its .filled()")
    elif hasattr(value, "__cuda_array_interface__"):
        raise DTypeError(
            f"{what} is a GPU array of an unknown kind: view it with cupy.asarray or torch.as_tensor"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DTypeError(f"{what} is not an array: {error}") from None
    check_dtype(array.dtype, what)
    return array


def gpu_tensor_view(tensor: Any, what: str) -> Host:
    """A quicker `as_argument(tensor.detach(), what)`, for the hundreds that a network brings to each call.

    The tensor must be dense with no negation pending, and the view must not outlive the call.
    """
    key, owner = (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()), torch_owner()
    if (like := _checked_views.get(key)) is None or (view := owner.view_like(like, tensor)) is None:
        view = _checked(owner.view(tensor, what), what)
        if len(_checked_views) >= _MOST_VIEWS:
            _checked_views.clear()
        _checked_views[key] = view._replace(memory=None)
    array: Host = view
    return array


def _checked(array: DeviceArray, what: str) -> Any:
    check_dtype(array.dtype, what)
    if not array.dtype.isnative or math.gcd(array.offset, *array.strides) % array.dtype.itemsize:
        raise DTypeError(f"{what} is unaligned or byte-swapped, which only an array on the CPU may be")
    check_device_holds(array.device, array.dtype, what)
    return array


def check_device_holds(device: Device, dtype: DType, what: str) -> None:
    if dtype == FLOAT64 and not device.backend.has_float64:
        raise DeviceError(f"{what} holds float64, which {device.name} lacks: convert it to float32")


def is_addressable(array: Host) -> bool:
    """Whether kernels can use it in place, which they do in whole elements of native byte order."""
    if isinstance(array, DeviceArray):
        return True
    whole = not any(stride % array.itemsize for stride in array.strides)
    return whole and array.dtype.isnative and array.flags.aligned


def is_plain(value: Any) -> bool:
    """A quick test, on every call's path, that passes most arrays which kernels can read as they are."""
    return type(value) is np.ndarray and value.dtype in _COMMON and value.flags.aligned


def as_argument(value: Any, what: str) -> Host:
    """`value` as an array that kernels can read."""
    if is_plain(value):
        plain: Host = value
        return plain
    array = host_view(value, what)
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="), order="K")


class Location(NamedTuple):
    """Equal for two arrays that show the same memory in the same way, such as `w.T` evaluated twice."""

    owner: int  # The `id` of the array that owns the memory, which means nothing once that is gone.
    address: int
    spec: Spec


def locate(value: Any, view: Host | DeviceArray) -> tuple[Location, weakref.ref[Any]]:
    """Where `value` lies, which `view` shows, and the owner of its memory."""
    owner = kind.owner(value) if (kind := kind_of(value)) else view
    while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
        owner = owner.base
    address = view.offset if isinstance(view, DeviceArray) else address_of(view)
    return Location(id(owner), address, Spec(view.shape, view.dtype, view.strides)), weakref.ref(owner)
