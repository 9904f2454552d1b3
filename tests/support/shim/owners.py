"""As much of CuPy, and of torch's GPU side, as the product and its tests use."""

import contextlib
import itertools
import math
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from stridewise.ir.memory import address_of

from .machine import GPUS, MEMORY_BYTES, UNITS

NAME, AMD = "H100 shim", "gfx942:sramecc+:xnack-"
_streams = itertools.count(0x100)


@contextlib.contextmanager
def _selected(machine, gpu):
    before, machine.thread.gpu = machine.thread.gpu, gpu
    try:
        yield
    finally:
        machine.thread.gpu = before


def _stream_type(machine):
    class Stream:
        def __init__(self, non_blocking=False):
            self.gpu, self.number = machine.thread.gpu, next(_streams)

        def __enter__(self):
            self.before, machine.thread.streams[self.gpu] = machine.thread.streams[self.gpu], self.number
            return self

        def __exit__(self, *_):
            machine.thread.streams[self.gpu] = self.before

    return Stream


def install_cupy(machine, family, extension):
    class MemoryPointer:
        def __init__(self, block, device_id, offset=0):
            self.block, self.device_id, self.ptr = block, device_id, address_of(block) + offset

        def __add__(self, offset):
            return MemoryPointer(self.block, self.device_id, self.ptr + offset - address_of(self.block))

    class ndarray:
        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = shape, np.dtype(dtype), memptr, strides
            self.ndim, self.size = len(shape), math.prod(shape)
            self.nbytes = self.size * self.dtype.itemsize

        def __array__(self, *_, **__):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")

        def __getitem__(self, index):
            block = self.data.block
            whole = np.ndarray(self.shape, self.dtype, block, self.data.ptr - address_of(block), self.strides)
            part = whole[index]
            return ndarray(
                part.shape, part.dtype, self.data + (address_of(part) - self.data.ptr), part.strides
            )

    properties = {"name": NAME.encode(), "multiProcessorCount": UNITS, "totalGlobalMem": MEMORY_BYTES}
    properties |= {"major": 9, "minor": 0} | ({"gcnArchName": AMD.encode()} if family == "hip" else {})
    runtime = _module(
        "cupy_backends.cuda.api.runtime",
        __file__=extension,
        is_hip=family == "hip",
        getDevice=lambda: machine.thread.gpu,
        getDeviceCount=lambda: GPUS,
        getDeviceProperties=lambda device: properties,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        Device=lambda device: _selected(machine, device),
        Stream=_stream_type(machine),
        alloc=lambda size: MemoryPointer(machine.allocate(machine.thread.gpu, size), machine.thread.gpu),
        get_current_stream=lambda device_id: SimpleNamespace(ptr=machine.thread.streams[device_id]),
    )
    _module("cupy", cuda=cuda, ndarray=ndarray)


def _module(name, **contents):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)
    return sys.modules[name]


def install_torch(machine, family, monkeypatch):
    """The real torch, with its autograd. A tensor is on a GPU if its memory is the machine's."""
    import torch

    empty = torch.empty

    def gpu_of(tensor):
        return machine.gpu_of(tensor.untyped_storage().data_ptr())

    def empty_anywhere(*shape, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return empty(*shape, device=device, **options)
        assert options == {"dtype": torch.uint8}
        try:
            return torch.from_numpy(machine.allocate(device.index, *shape))
        except MemoryError:
            raise torch.OutOfMemoryError("CUDA out of memory") from None

    properties = {"name": NAME, "multi_processor_count": UNITS, "total_memory": MEMORY_BYTES}
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: GPUS,
        "current_device": lambda: machine.thread.gpu,
        "get_device_properties": lambda _: SimpleNamespace(**properties, major=9, minor=0, gcnArchName=AMD),
        "current_stream": lambda device: SimpleNamespace(cuda_stream=machine.thread.streams[device]),
        "Stream": _stream_type(machine),
        "stream": lambda stream: stream,
    }
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "empty", empty_anywhere)
    monkeypatch.setattr(torch.version, "hip", "7.0" if family == "hip" else None)
    monkeypatch.setattr(torch._C, "__file__", sys.modules["cupy"].cuda.runtime.__file__)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: gpu_of(tensor) is not None))
    monkeypatch.setattr(torch.Tensor, "get_device", gpu_of)
