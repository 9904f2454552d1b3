"""As much of CuPy, and of torch's GPU side, as the product and its tests use."""

import contextlib
import functools
import itertools
import math
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from stridewise.ir.memory import address_of

from .machine import GPUS, MEMORY_BYTES, PER_THREAD, RELAXED, UNITS

NAME, AMD = "H100 shim", "gfx942:sramecc+:xnack-"
_streams = itertools.count(1 << 40)


@contextlib.contextmanager
def _selected(machine, gpu):
    before, machine.thread.gpu = machine.thread.gpu, gpu
    try:
        yield
    finally:
        machine.thread.gpu = before


def _stream_type(machine):
    class Stream:
        def __init__(self, non_blocking=False, ptds=False, ptr=None):
            self.gpu, self.ptr = (
                machine.thread.gpu,
                PER_THREAD if ptds else next(_streams) if ptr is None else ptr,
            )

        def begin_capture(self):
            machine.begin_capture(self.gpu, self.ptr, RELAXED)

        def end_capture(self):
            graph = machine.instantiate(machine.end_capture(self.gpu, self.ptr), 0)
            return SimpleNamespace(
                launch=lambda: machine.launch_graph(self.gpu, machine.thread.streams[self.gpu], graph)
            )

        def __enter__(self):
            self.before, machine.thread.streams[self.gpu] = machine.thread.streams[self.gpu], self.ptr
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
        get_current_stream=lambda device_id=None: cuda.Stream(
            ptr=machine.thread.streams[machine.thread.gpu if device_id is None else device_id]
        ),
    )
    _module("cupy", cuda=cuda, ndarray=ndarray)


def _module(name, **contents):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)
    return sys.modules[name]


def install_torch(machine, family, monkeypatch):
    """The real torch, with its autograd. A tensor is on a GPU if its memory is the machine's.

    If the machine is prompt, every tensor is on the first GPU, and torch's own operations work beside ours.
    """
    import torch

    empty, empty_like, quick_empty = torch.empty, torch.empty_like, torch._C._dynamo.guards._empty_strided_cpu

    def gpu_of(tensor):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            return None
        return 0 if machine.is_prompt else machine.gpu_of(tensor.untyped_storage().data_ptr())

    def empty_there(shape, strides, dtype):
        """Its twin for the CPU checks the types of the arguments."""
        quick_empty(type(shape)(0 * n for n in shape), strides, dtype)
        gpu = machine.thread.gpu
        try:
            block = machine.allocate(gpu, max(math.prod(shape), 1) * dtype.itemsize)
        except MemoryError:
            raise torch.OutOfMemoryError("CUDA out of memory") from None
        if capture := machine.capture_of(gpu, machine.thread.streams[gpu]):
            capture.pool.append(block)
        return empty(0, dtype=dtype).set_(torch.from_numpy(block).untyped_storage(), 0, shape, strides)

    def empty_beside(tensor, **options):
        like = empty_like(tensor, **options)
        return like if gpu_of(tensor) is None else empty_there(tuple(like.shape), like.stride(), like.dtype)

    def copy_each(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            work = functools.partial(target.detach().copy_, source.detach())
            machine.enqueue(gpu := gpu_of(target), machine.thread.streams[gpu], work)

    class CUDAGraph:
        def capture_begin(self):
            self._stream = machine.thread.gpu, machine.thread.streams[machine.thread.gpu]
            machine.begin_capture(*self._stream, RELAXED)

        def capture_end(self):
            self._graph = machine.instantiate(machine.end_capture(*self._stream), 0)

        def replay(self):
            machine.launch_graph(gpu := machine.thread.gpu, machine.thread.streams[gpu], self._graph)

    properties = {"name": NAME, "multi_processor_count": UNITS, "total_memory": MEMORY_BYTES}
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: GPUS,
        "current_device": lambda: machine.thread.gpu,
        "get_device_properties": lambda _: SimpleNamespace(**properties, major=9, minor=0, gcnArchName=AMD),
        "device": lambda device: _selected(machine, device),
        "CUDAGraph": CUDAGraph,
        "Stream": _stream_type(machine),
        "stream": lambda stream: stream,
    }
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", cuda["current_device"], raising=False)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda n: machine.thread.streams[n], raising=False
    )
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", empty_there)
    monkeypatch.setattr(torch, "empty_like", empty_beside)
    monkeypatch.setattr(torch, "_foreach_copy_", copy_each)
    monkeypatch.setattr(torch.version, "hip", "7.0" if family == "hip" else None)
    monkeypatch.setattr(torch._C, "__file__", sys.modules["cupy"].cuda.runtime.__file__)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: gpu_of(tensor) is not None))
    monkeypatch.setattr(torch.Tensor, "get_device", gpu_of)
