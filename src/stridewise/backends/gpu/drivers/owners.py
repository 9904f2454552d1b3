"""CuPy and torch as the owners of arrays on a GPU. Each is built either for CUDA or for HIP."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ....errors import DeviceError, DTypeError
from ....ir.devices import DeviceArray
from ....ir.dtypes import DType, name_of
from ....ir.node import Spec
from .protocols import Card, Memory, Owner, Runtime
from .stream_executable import StreamDevice
from .streams import layout_of

_CUPY_LAYOUT = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
_CUPY_ADDRESS = operator.attrgetter("data.ptr")


class CuPy:
    name, follows_captures = "CuPy", False

    def __init__(self) -> None:
        self._cupy = import_module("cupy")
        self.family = "hip" if self._cupy.cuda.runtime.is_hip else "cuda"
        self.extension = str(import_module("cupy_backends.cuda.api.runtime").__file__)
        self.types: tuple[type, ...] = (self._cupy.ndarray,)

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

    def allocator(self, gpu: int, specs: Sequence[Spec]) -> Callable[[], list[Any]]:
        ndarray, cuda = self._cupy.ndarray, self._cupy.cuda
        blanks = [(*layout_of(spec), max(math.prod(spec.shape), 1) * spec.dtype.itemsize) for spec in specs]

        def allocate() -> list[Any]:
            with cuda.Device(gpu):
                return [ndarray(shape, dtype, cuda.alloc(n), strides) for shape, dtype, strides, n in blanks]

        return allocate

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return list(map(_CUPY_ADDRESS, arrays))

    def describe(self, arrays: Sequence[Any]) -> Hashable:
        return tuple(map(_CUPY_LAYOUT, arrays))

    def wrap(self, array: DeviceArray) -> Any:
        pointer = array.memory.holder.data + array.offset
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def view(self, array: Any) -> DeviceArray:
        """An empty array may have no memory, and so no GPU."""
        gpu = array.data.device_id if array.data.device_id >= 0 else self.current_gpu()
        memory, offset = _memory(array.data.ptr, array)
        return DeviceArray(driver_of(self, gpu), memory, offset, array.shape, array.dtype, array.strides)


class Torch:
    name, follows_captures = "torch", True

    def __init__(self) -> None:
        self._torch = import_module("torch")
        self.family = "hip" if self._torch.version.hip else "cuda"
        self.extension = self._torch._C.__file__
        self.types: tuple[type, ...] = self._torch.Tensor, self._torch.nn.Parameter
        self._forward_mode = self._torch.autograd.forward_ad

    def current_gpu(self) -> int:
        if not self._torch.cuda.is_available():
            raise DeviceError(f"torch {self._torch.__version__} sees no GPU")
        return int(self._torch.cuda.current_device())

    def card(self, gpu: int) -> Card:
        p = self._torch.cuda.get_device_properties(gpu)
        architecture = p.gcnArchName if self.family == "hip" else f"sm_{p.major}{p.minor}"
        return Card(p.name, architecture, p.multi_processor_count, p.total_memory)

    def stream(self, gpu: int) -> int:
        """As Inductor's generated code asks. The public call builds an object, which takes microseconds."""
        stream: int = self._torch._C._cuda_getCurrentRawStream(gpu)
        return stream

    def allocator(self, gpu: int, specs: Sequence[Spec]) -> Callable[[], list[Any]]:
        """Inductor's function takes a third of the public one's time, and serves only the current GPU."""
        torch, native = self._torch, self._torch._C
        shapes = [tuple(map(int, spec.shape)) for spec in specs]  # It takes no other kind of integer.
        strides = [tuple(map(int, spec.strides)) for spec in specs]
        dtypes = [getattr(torch, name_of(spec.dtype)) for spec in specs]

        def allocate() -> list[Any]:
            try:
                if native._cuda_getDevice() != gpu:
                    with torch.cuda.device(gpu):
                        return list(map(native._dynamo.guards._empty_strided_cuda, shapes, strides, dtypes))
                return list(map(native._dynamo.guards._empty_strided_cuda, shapes, strides, dtypes))
            except torch.OutOfMemoryError:
                raise MemoryError from None

        return allocate

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        try:
            return [x.data_ptr() for x in arrays]
        except RuntimeError:  # One is sparse, or wrapped by torch.func.
            return [0] * len(arrays)

    def describe(self, arrays: Sequence[Any]) -> Hashable:
        """With the modes that decide whether autograd tracks them. In forward mode each call differs."""
        torch = self._torch
        try:
            return (
                torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
                self._forward_mode._current_level >= 0 and object(),
                *[
                    (x.shape, x.stride(), x.dtype, x.requires_grad, x.is_cuda, x.get_device(), x.is_neg())
                    for x in arrays
                ],
            )
        except RuntimeError:  # One is sparse or nested.
            return object()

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
            dtype, shape = _numpy_type(tensor.dtype), tuple(tensor.shape)
            strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
            memory, offset = _memory(tensor.data_ptr(), tensor.detach())
            if not memory.address and tensor.numel():
                raise TypeError("it has no memory of its own")
        except (TypeError, RuntimeError, ImportError) as error:
            message = f"{what} is a torch tensor that Stridewise cannot read in place: {error}"
            raise DTypeError(message) from None
        return DeviceArray(driver_of(self, tensor.get_device()), memory, offset, shape, dtype, strides)

    def view_like(self, like: DeviceArray, tensor: Any) -> DeviceArray | None:
        """For a tensor of that layout and GPU. None if its address needs a closer look."""
        (address,), (device, _, _, shape, dtype, strides, _) = self.addresses([tensor]), like
        if not address or address % dtype.itemsize:
            return None
        return DeviceArray(device, Memory(address, tensor), 0, shape, dtype, strides)


cupy, torch = functools.cache(CuPy), functools.cache(Torch)


def _memory(address: int, holder: Any) -> tuple[Memory, int]:
    """Aligns the address down to 8 bytes. The rest is the offset, which the check for misalignment reads."""
    return Memory(address - address % 8, holder), address % 8


@functools.cache
def _numpy_type(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


_drivers: dict[tuple[str, int], StreamDevice] = {}


def driver_of(owner: Owner, gpu: int) -> StreamDevice:
    """Threads that ask at once get the same one, since arrays of different drivers do not mix."""
    if (owner.name, gpu) not in _drivers:
        card = owner.card(gpu)
        if owner.family == "hip":
            from .hip import Hip

            runtime: Runtime = Hip(gpu, card.architecture, owner.extension)
        else:
            from .cuda import Cuda

            runtime = Cuda(gpu, card.architecture)
        _drivers.setdefault((owner.name, gpu), StreamDevice(owner, gpu, card, runtime))
    return _drivers[owner.name, gpu]
