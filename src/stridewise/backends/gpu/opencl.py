"""OpenCL, through pyopencl. Each command queue is a driver, and those of one context share their kernels."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ...errors import DeviceError
from ...ir.devices import DeviceArray
from ...ir.node import Host
from ...lang.dialects import OPENCL
from .. import cache
from .driver import Driver, Properties, Source, gpu_properties

# A driver keeps its queue, kernels and pooled memory alive, so only those of this many queues are remembered.
_MOST_QUEUES = 32
# An array's events are dropped once they are done, which is looked into when it has this many.
_MOST_EVENTS = 8


@functools.cache
def default() -> OpenClDriver:
    """The device that PYOPENCL_CTX names, or else the first GPU, or else the first of any kind."""
    try:
        if "PYOPENCL_CTX" in os.environ:
            return driver_of(cl.CommandQueue(cl.create_some_context(interactive=False)))
        found = [device for platform in cl.get_platforms() for device in _devices_of(platform)]
    except (cl.Error, RuntimeError) as error:
        found, cause = [], f" ({error})"
    else:
        cause = ""
    if not found:
        raise DeviceError(
            f"no OpenCL device was found{cause}: install your GPU's OpenCL driver, or for the CPU PoCL "
            "(on Debian, pocl-opencl-icd)"
        )
    device = min(found, key=lambda device: not device.type & cl.device_type.GPU)
    return driver_of(cl.CommandQueue(cl.Context([device])))


def _devices_of(platform: Any) -> list[Any]:
    try:
        return list(platform.get_devices())
    except cl.Error:  # A driver with no hardware.
        return []


def view(array: Any, what: str) -> DeviceArray:
    if array.queue is None:
        raise DeviceError(f"{what} has no command queue to run on: pass array.with_queue(queue)")
    driver = driver_of(array.queue)
    memory = array.base_data if array.size else driver.allocate(1)
    return DeviceArray(driver, memory, array.offset, array.shape, array.dtype, tuple(array.strides), array)


@functools.lru_cache(maxsize=_MOST_QUEUES)
def driver_of(queue: Any) -> OpenClDriver:
    return OpenClDriver(queue)


def properties_of(device: Any) -> Properties:
    name, units, has_float64 = (
        device.name.strip(),
        device.max_compute_units,
        "cl_khr_fp64" in device.extensions,
    )
    most = 1 << min(device.max_work_group_size, device.max_work_item_sizes[0]).bit_length() - 1
    if device.local_mem_type == cl.device_local_mem_type.LOCAL:
        gpu = gpu_properties(name, units, device.global_mem_size, has_float64)
        return gpu._replace(group_size=min(gpu.group_size, most))
    # On a CPU a group is a task for one core, so groups are small and a few dozen for each core are plenty.
    width = 4 * max(device.preferred_vector_width_float, device.native_vector_width_float)
    return Properties(name, min(32, most), width, 512 * units, False, has_float64, device.global_mem_size)


class _Kernels:
    """Those of one device in one context. A kernel holds its arguments, so launching takes the lock."""

    def __init__(self, context: Any, device: Any) -> None:
        self._context, self._device, self.lock = context, device, threading.Lock()
        self._known: dict[str, Any] = {}
        rounds_exactly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds_exactly)]

    def get(self, sources: Sequence[Source]) -> list[Any]:
        """The disk cache holds their text. OpenCL's drivers keep the binaries in caches of their own."""
        if missing := {source.name: source for source in sources if source.name not in self._known}:
            text = OPENCL.preamble + "".join(map(_text, missing.values()))
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self._context, text).build(self._options, [self._device])
            for kernel in program.all_kernels():
                self._known.setdefault(kernel.function_name, kernel)
        return [self._known[source.name] for source in sources]


def _text(source: Source) -> str:
    if (data := cache.read(source.name)) is None:
        cache.write(source.name, data := source.text().encode())
    return data.decode()


_kernels_of = functools.lru_cache(maxsize=_MOST_QUEUES)(_Kernels)


class OpenClDriver(Driver):
    """Its pool hands memory out again while work on it may be queued, which is safe on that one queue."""

    family, dialect = "opencl", OPENCL

    def __init__(self, queue: Any) -> None:
        super().__init__()
        self.commands, self.properties = queue, properties_of(queue.device)
        self.name = f"opencl ({self.properties.name})"
        self._kernels = _kernels_of(queue.context, queue.device)
        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
        self._is_ordered = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._largest = queue.device.max_mem_alloc_size

    @property
    def memory_space(self) -> object:
        return self.commands.context

    def allocate(self, nbytes: int) -> Any:
        with self._exhaustion(nbytes):
            # The pool rounds sizes up, which could pass the device's limit for one buffer.
            is_pooled = 2 * nbytes < self._largest
            return self._pool.allocate(nbytes) if is_pooled else self._buffer(cl.mem_flags.READ_WRITE, nbytes)

    def write(self, data: Host) -> Any:
        with self._exhaustion(data.nbytes):
            return self._buffer(cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, 0, data)

    def _buffer(self, flags: int, nbytes: int, data: Host | None = None) -> Any:
        return cl.Buffer(self.commands.context, flags, nbytes, data)

    @contextmanager
    def _exhaustion(self, nbytes: int | None = None) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            codes = cl.status_code
            exhausted = (
                codes.MEM_OBJECT_ALLOCATION_FAILURE,
                codes.OUT_OF_HOST_MEMORY,
                codes.INVALID_BUFFER_SIZE,
            )
            if error.code not in (*exhausted, *([codes.OUT_OF_RESOURCES] if nbytes else [])):
                raise
            self._pool.free_held()
            wanted = f"{nbytes / 1e6:,.1f} MB" if nbytes else "this call"
            raise MemoryError(
                f"{self.name} has no memory left for {wanted}, and takes at most "
                f"{self._largest / 1e6:,.0f} MB "
                "in one piece: free some arrays, or use a smaller batch"
            ) from None

    def read(self, array: DeviceArray, span: range) -> Host:
        data = np.empty(len(span), np.uint8)
        cl.enqueue_copy(self.commands, data, array.memory, src_offset=span.start, wait_for=_events([array]))
        return data

    def wrap(self, array: DeviceArray) -> Any:
        return pyopencl.array.Array(
            self.commands,
            array.shape,
            array.dtype,
            allocator=self._pool,
            data=array.memory,
            offset=array.offset,
            strides=array.strides,
            events=[cl.enqueue_marker(self.commands)],
        )

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        (first, at), (second, other_at) = _whole(a.memory), _whole(b.memory)
        return (
            first == second
            and a.span.start + at < b.span.stop + other_at
            and b.span.start + other_at < a.span.stop + at
        )

    def kernels(self, sources: Sequence[Source]) -> list[Any]:
        return self._kernels.get(sources)

    @functools.cached_property
    def _profiled(self) -> Any:
        flag = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.commands.context, self.commands.device, flag)

    @contextmanager
    def queue(self, arrays: Sequence[DeviceArray], is_timed: bool) -> Iterator[_Queue]:
        """A timed call runs by itself on a queue that has a clock."""
        if pending := _events(arrays):
            cl.enqueue_barrier(self.commands, pending)
        if is_timed:
            self.commands.finish()
        queue = _Queue(
            self._profiled if is_timed else self.commands, self._kernels.lock, is_timed, self._is_ordered
        )
        try:
            with self._exhaustion():
                yield queue
        finally:
            if is_timed:
                self._profiled.finish()
        self.commands.flush()
        for source in (array.source for array in arrays if array.source is not None and queue.last):
            if len(source.events) >= _MOST_EVENTS:  # A pyopencl array has no other way to be told of work.
                source.events[:] = [event for event in source.events if event.command_execution_status]
            source.events.append(queue.last)


class _Queue:
    def __init__(self, commands: Any, lock: threading.Lock, is_timed: bool, is_ordered: bool) -> None:
        self._commands, self._lock, self._is_timed, self._is_ordered = commands, lock, is_timed, is_ordered
        self._first: Any = None
        self.last: Any = None
        self._marks: list[Any] = []

    def launch(
        self, kernel: Any, groups: int, group_size: int, memories: Sequence[Any], numbers: bytes
    ) -> None:
        with self._lock:
            for position, argument in enumerate((*memories, numbers)):
                kernel.set_arg(position, argument)
            self._did(
                cl.enqueue_nd_range_kernel(self._commands, kernel, (groups * group_size,), (group_size,))
            )

    def write(self, memory: Any, offset: int, data: Host) -> None:
        self._did(cl.enqueue_copy(self._commands, memory, data, dst_offset=offset))

    def _did(self, event: Any) -> None:
        self._first, self.last = self._first or event, event
        if not self._is_ordered:
            cl.enqueue_barrier(self._commands)

    def mark(self) -> None:
        if self._is_timed:
            self._marks.append(self.last)

    def wait(self) -> None:
        self._commands.finish()

    def marks(self) -> list[float]:
        self.wait()
        return [
            (event.profile.end - self._first.profile.start) * 1e-9 if event else 0.0 for event in self._marks
        ]


def _events(arrays: Sequence[DeviceArray]) -> list[Any]:
    return [event for array in arrays if array.source is not None for event in array.source.events]


def _whole(memory: Any) -> tuple[int, int]:
    """What a memory object is a part of, and where in that it starts."""
    if isinstance(memory, cl.SVMPointer):
        return 0, memory.svm_ptr
    return (memory.associated_memobject or memory).int_ptr, memory.offset
