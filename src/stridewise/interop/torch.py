"""PyTorch's CPU tensors as arrays. Nothing here imports torch: a caller who has a tensor has done that."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import Any

import numpy as np

from ..errors import DTypeError
from ..ir.devices import DeviceArray
from ..ir.dtypes import DType, name_of
from ..ir.memory import CACHE_LINE, address_of
from ..ir.node import Host, Spec
from .kind import ArrayKind, is_instance

_NOWHERE = CACHE_LINE  # An address for a tensor with no elements. NumPy gives a null one another meaning.
_HUGE_PAGES_SIZE = 1 << 22  # From this size NumPy asks Linux for huge pages, which spares page faults.


def _is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_tracked(tensor: Any) -> bool:
    """Whether PyTorch's autograd records what is done with it now."""
    torch = sys.modules["torch"]
    return bool(tensor.requires_grad and torch.is_grad_enabled() and not torch.is_inference_mode_enabled())


def check_untracked(tensor: Any, what: str) -> None:
    """Reading its memory must lose no gradient."""
    if is_tracked(tensor):
        raise DTypeError(
            f"{what} requires a gradient, which only an array argument of an operation or of a compiled "
            "function gets: make it one, pass tensor.detach(), or call under torch.no_grad()"
        )
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise DTypeError(f"{what} has a forward-mode tangent, and Stridewise has only reverse mode")


class _TensorMemory:
    """Shows a CPU tensor to NumPy. `tensor.numpy()` would forbid resizing its storage for good.

    So the array is valid only until the user's code runs again, which may resize that storage.
    """

    __slots__ = ("__array_interface__", "storage", "tensor")

    def __init__(self, tensor: Any, typestr: str, itemsize: int) -> None:
        self.tensor, self.storage = tensor, tensor.untyped_storage()
        if not self.storage.data_ptr() and tensor.numel():
            raise TypeError("it has no memory: its storage may have been freed")
        self.__array_interface__ = {
            "data": (tensor.data_ptr() or _NOWHERE, False),
            "shape": tensor.shape,
            "strides": None if tensor.is_contiguous() else tuple(n * itemsize for n in tensor.stride()),
            "typestr": typestr,
            "version": 3,
        }


@functools.cache
def _numpy_type(dtype: Any) -> tuple[DType, str]:
    """With its code in the array interface. That has none for bfloat16, whose bits cross as integers."""
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16), np.dtype(np.int16).str
    return np.dtype(name), np.dtype(name).str


@functools.cache
def _torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], name_of(dtype))


def view_tensor(tensor: Any) -> Host:
    """The memory of a dense CPU tensor, whatever autograd does with it."""
    dtype, typestr = _numpy_type(tensor.dtype)
    array = np.asarray(_TensorMemory(tensor, typestr, dtype.itemsize))
    return array if array.dtype is dtype else array.view(dtype)


def _unwrap_tensor(tensor: Any, what: str) -> Host:
    torch = sys.modules["torch"]
    check_untracked(tensor, what)
    try:
        if not tensor.is_cpu:
            raise TypeError(f"it is on {tensor.device}")
        if tensor.layout is not torch.strided or tensor.is_neg():
            raise TypeError("it is sparse, or its negation is pending")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"it is a {type(tensor).__name__}, which computes in its own way")
        return view_tensor(tensor)
    except (TypeError, RuntimeError, ImportError) as error:
        raise DTypeError(f"{what} is a torch tensor that Stridewise cannot read in place: {error}") from None


def _empty_tensor(spec: Spec) -> Host:
    """PyTorch can resize only the memory that it has allocated itself."""
    empty = sys.modules["torch"].empty_strided
    array = view_tensor(empty(spec.shape, spec.strides, dtype=_torch_type(spec.dtype), device="cpu"))
    if array.nbytes >= _HUGE_PAGES_SIZE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address_of(array) % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address_of(array) + skipped), ctypes.c_size_t(array.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return array


def _wrap_tensor(array: Host | DeviceArray) -> Any:
    if isinstance(array, DeviceArray):
        return array.device.wrap(array)
    torch = sys.modules["torch"]
    owner: Any = array.base.base if isinstance(array.base, np.ndarray) else array.base
    if isinstance(owner, _TensorMemory):  # `_empty_tensor` made it.
        return owner.tensor
    if name_of(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


TORCH = ArrayKind(
    _is_tensor,
    _unwrap_tensor,
    _wrap_tensor,
    owner=lambda tensor: tensor if tensor._base is None else tensor._base,
    mark_written=lambda tensor: sys.modules["torch"].autograd.graph.increment_version(tensor),
    empty=_empty_tensor,
)
