"""CuPy and torch as the owners of arrays on a GPU. Each is built either for CUDA or for HIP."""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

import numpy as np

from ....errors import DeviceError, DTypeError
from ....ir.devices import DeviceArray
from ....ir.dtypes import DType, name_of
from .streams import Card, Memory, Owner, Runtime, StreamDriver


class CuPy:
    name = "CuPy"

    def __init__(self) -> None:
        self._cupy = import_module("cupy")
        self.family = "hip" if self._cupy.cuda.runtime.is_hip else "cuda"
        self.extension = str(import_module("cupy_backends.cuda.api.runtime").__file__)

    def current_gpu(self) -> int:
        runtime = self._cupy.cuda.runtime
        try:
            return int(runtime.getDevice())
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"CuPy sees no GPU ({error})") from None

    def card(self, gpu: int) -> Card:
        p = self._cupy.cuda.runtime.getDeviceProperties(gpu)
        architecture = p["gcnArchName"].decode() if self.family == "hip" else f"sm_{p['major']}{p['minor']}"
        return Card(p["name"].decode(), architecture, p["multiProcessorCount"], p["totalGlobalMem"])

    def stream(self, gpu: int) -> int:
        return int(self._cupy.cuda.get_current_stream(gpu).ptr)

    def allocate(self, gpu: int, nbytes: int) -> Memory:
        with self._cupy.cuda.Device(gpu):
            pointer = self._cupy.cuda.alloc(nbytes)
        return Memory(pointer.ptr, pointer)

    def wrap(self, array: DeviceArray) -> Any:
        return self._cupy.ndarray(array.shape, array.dtype, array.memory.holder + array.offset, array.strides)

    def view(self, array: Any) -> DeviceArray:
        """An empty array may have no memory, and so no GPU."""
        gpu = array.data.device_id if array.data.device_id >= 0 else self.current_gpu()
        memory, offset = _memory(array.data.ptr, array)
        return DeviceArray(driver_of(self, gpu), memory, offset, array.shape, array.dtype, array.strides)


class Torch:
    name = "torch"

    def __init__(self) -> None:
        self._torch = import_module("torch")
        self.family = "hip" if self._torch.version.hip else "cuda"
        self.extension = self._torch._C.__file__

    def current_gpu(self) -> int:
        if not self._torch.cuda.is_available():
            raise DeviceError(f"torch {self._torch.__version__} sees no GPU")
        return int(self._torch.cuda.current_device())

    def card(self, gpu: int) -> Card:
        p = self._torch.cuda.get_device_properties(gpu)
        architecture = p.gcnArchName if self.family == "hip" else f"sm_{p.major}{p.minor}"
        return Card(p.name, architecture, p.multi_processor_count, p.total_memory)

    def stream(self, gpu: int) -> int:
        return int(self._torch.cuda.current_stream(gpu).cuda_stream)

    def allocate(self, gpu: int, nbytes: int) -> Memory:
        torch = self._torch
        try:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", gpu))
        except torch.OutOfMemoryError:
            raise MemoryError from None
        return Memory(tensor.data_ptr(), tensor)

    def wrap(self, array: DeviceArray) -> Any:
        """Not as a view of the bytes, which autograd would not let the caller edit."""
        data, size = array.memory.holder, array.itemsize
        tensor = data.new_empty(0, dtype=getattr(self._torch, name_of(array.dtype)))
        strides = [stride // size for stride in array.strides]
        return tensor.set_(data.untyped_storage(), array.offset // size, array.shape, strides)

    def view(self, tensor: Any, what: str) -> DeviceArray:
        try:
            if tensor.layout is not self._torch.strided or tensor.is_neg():
                raise TypeError("it is sparse, or its negation is pending")
            dtype, shape = _numpy_type(str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape)
            strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
            memory, offset = _memory(tensor.data_ptr(), tensor.detach())
            if tensor.numel() and not tensor.data_ptr():
                raise TypeError("it has no memory of its own")
        except (TypeError, RuntimeError, ImportError) as error:
            message = f"{what} is a torch tensor that Stridewise cannot read in place: {error}"
            raise DTypeError(message) from None
        return DeviceArray(driver_of(self, tensor.get_device()), memory, offset, shape, dtype, strides)


cupy, torch = functools.cache(CuPy), functools.cache(Torch)


def _memory(address: int, holder: Any) -> tuple[Memory, int]:
    """Aligns the address down to 8 bytes. The rest is the offset, which the check for misalignment reads."""
    return Memory(address - address % 8, holder), address % 8


@functools.cache
def _numpy_type(name: str) -> DType:
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


_drivers: dict[tuple[str, int], StreamDriver] = {}


def driver_of(owner: Owner, gpu: int) -> StreamDriver:
    """Threads that ask at once get the same one, since arrays of different drivers do not mix."""
    if (owner.name, gpu) not in _drivers:
        card = owner.card(gpu)
        if owner.family == "hip":
            from .hip import Hip

            runtime: Runtime = Hip(gpu, card.architecture, owner.extension)
        else:
            from .cuda import Cuda

            runtime = Cuda(gpu, card.architecture)
        _drivers.setdefault((owner.name, gpu), StreamDriver(owner, gpu, card, runtime))
    return _drivers[owner.name, gpu]
