"""The kinds of array that users pass in and get back."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import DeviceError, DTypeError
from .devices import Device, DeviceArray
from .dtypes import FLOAT64, DType, check_dtype, name_of
from .node import Host

CACHE_LINE = 64
_COMMON = frozenset(map(np.dtype, ("float32", "float64", "int64")))


class ArrayKind(NamedTuple):
    """How a library's arrays are shown to a back end, and how results become its arrays, with no copy."""

    matches: Callable[[Any], bool]
    unwrap: Callable[[Any, str], Any]  # To a NumPy array or a DeviceArray.
    wrap: Callable[[Host], Any]
    owner: Callable[[Any], Any]  # The array that a view is of.
    mark_written: Callable[[Any], None]


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tracked(tensor: Any) -> bool:
    """Whether PyTorch's autograd records what is done with it now."""
    return bool(tensor.requires_grad and sys.modules["torch"].is_grad_enabled())


def check_untracked(tensor: Any, what: str) -> None:
    """Reading its memory must lose no gradient."""
    if is_tracked(tensor):
        raise DTypeError(
            f"{what} requires a gradient, which only an array argument of an operation or of a compiled "
            "function gets: make it one, pass tensor.detach(), or call under torch.no_grad()"
        )
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise DTypeError(f"{what} has a forward-mode tangent, and Stridewise has only reverse mode")


def _unwrap_tensor(tensor: Any, what: str) -> Host:
    torch = sys.modules["torch"]
    check_untracked(tensor, what)
    try:
        if tensor.dtype is torch.bfloat16:  # NumPy has no such type, so the bits cross as integers.
            import ml_dtypes

            array: Host = tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            array = tensor.detach().numpy()
    except (TypeError, RuntimeError, ImportError) as error:
        raise DTypeError(f"{what} is a torch tensor that Stridewise cannot read in place: {error}") from None
    return array


def wrap_result(array: Host | DeviceArray) -> Any:
    return array.device.wrap(array) if isinstance(array, DeviceArray) else array


def _wrap_tensor(array: Host | DeviceArray) -> Any:
    torch = sys.modules["torch"]
    if isinstance(array, DeviceArray):
        return wrap_result(array)
    if name_of(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


TORCH = ArrayKind(
    _is_tensor,
    _unwrap_tensor,
    _wrap_tensor,
    owner=lambda tensor: tensor if tensor._base is None else tensor._base,
    mark_written=lambda tensor: sys.modules["torch"].autograd.graph.increment_version(tensor),
)
KINDS = [TORCH]


def is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing. A module that another thread is still importing may lack the class as yet."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def kind_of(value: Any) -> ArrayKind | None:
    """None stands for NumPy, and for whatever NumPy converts."""
    if type(value) is np.ndarray:
        return None
    return next((kind for kind in KINDS if kind.matches(value)), None)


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


def _checked(array: DeviceArray, what: str) -> Any:
    check_dtype(array.dtype, what)
    if not array.dtype.isnative or any(number % array.itemsize for number in (array.offset, *array.strides)):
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


def aligned_bytes(count: int, alignment: int = CACHE_LINE) -> Host:
    """Uninitialised memory that starts on a cache line."""
    raw = np.empty(count + alignment, np.uint8)
    start = -address_of(raw) % alignment
    return raw[start : start + count]


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Host:
    array = aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    array[...] = 0
    return array


def address_of(array: Host) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
