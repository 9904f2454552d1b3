"""OpenCL, through pyopencl. Each command queue is a driver, and those of one context share their kernels."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import NoneType
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ....errors import DeviceError
from ....ir.devices import DeviceArray
from ....ir.node import Host
from ....lang.dialects import OPENCL, opencl_shuffle_options
from ... import cache, forks
from ..backend import GpuDevice
from ..driver import Properties, Source, gpu_properties
from .opencl_executable import OpenClExecutable

# A driver keeps its queue, kernels and pooled memory alive, so only those of this many queues are remembered.
_MOST_QUEUES = 32
# Once an array has this many events, the finished ones are dropped.
_MOST_EVENTS = 8
# A pool is emptied once this share of the device's memory lies idle in it, as it may after many shapes.
_IDLE_SHARE = 0.25
_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_first_process = functools.cache(os.getpid)
_drivers: weakref.WeakSet[OpenClDriver] = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """PoCL crashes if the process ends while one of its threads compiles a queued kernel."""
    if os.getpid() == _first_process():
        for driver in list(_drivers):
            with warnings.catch_warnings(action="ignore"):  # That a queue's `with` block has ended.
                driver.commands.finish()


def _refuse_if_forked() -> None:
    """A child has none of the driver's threads, so it would wait for them for ever."""
    if os.getpid() != _first_process():
        raise DeviceError(
            "OpenCL does not work in a process that was forked after its parent had used it: start "
            'processes with multiprocessing\'s "spawn" method, or fork before the first use of OpenCL'
        )


def default() -> OpenClDriver:
    """The device that PYOPENCL_CTX names, or else the first GPU, or else the first of any kind."""
    _refuse_if_forked()
    with forks.postponed:  # Threads that come at once must get one context.
        return _default()


@functools.cache
def _default() -> OpenClDriver:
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
    _refuse_if_forked()
    driver = driver_of(array.queue)
    memory = array.base_data if array.size else driver.allocate(1)
    shape, strides = (tuple(map(int, numbers)) for numbers in (array.shape, array.strides))
    return DeviceArray(driver, memory, int(array.offset), shape, array.dtype, strides, array)


@functools.lru_cache(maxsize=_MOST_QUEUES)
def driver_of(queue: Any) -> OpenClDriver:
    return OpenClDriver(queue)


def properties_of(device: Any) -> Properties:
    name, units = device.name.strip(), device.max_compute_units
    has_float64 = "cl_khr_fp64" in device.extensions.split()
    most = 1 << min(device.max_work_group_size, device.max_work_item_sizes[0]).bit_length() - 1
    if device.local_mem_type == cl.device_local_mem_type.LOCAL:
        gpu = gpu_properties(name, units, device.global_mem_size, has_float64)
        return gpu._replace(group_size=min(gpu.group_size, most), argument_bytes=device.max_parameter_size)
    # On a CPU a work-group is a task for one core, so they are small and a few dozen a core are plenty.
    width = 4 * max(device.preferred_vector_width_float, device.native_vector_width_float)
    return Properties(name, min(32, most), width, 512 * units, False, has_float64, device.global_mem_size)


class _Kernels:
    """Those of one device in one context. A kernel holds its arguments, so launching takes the lock."""

    def __init__(self, context: Any, device: Any) -> None:
        self._context, self._device, self.lock = context, device, threading.Lock()
        self._known: dict[str, Any] = {}
        rounds_exactly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds_exactly)]
        if device.type & cl.device_type.GPU:
            self._options += opencl_shuffle_options(device.extensions, device.version)

    def get(self, sources: Sequence[Source]) -> list[Any]:
        """The disk cache holds their text. OpenCL's drivers keep the binaries in caches of their own."""
        if missing := {source.name: source for source in sources if source.name not in self._known}:
            text = OPENCL.preamble + "".join(map(_text, missing.values()))
            for kernel in build(self._context, self._device, text, self._options):
                self._known.setdefault(kernel.function_name, kernel)
        return [self._known[source.name] for source in sources]


def build(context: Any, device: Any, text: str, options: list[str]) -> list[Any]:
    """One thread at a time, since they share the filters of warnings."""
    with forks.postponed, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        return list(cl.Program(context, text).build(options, [device]).all_kernels())


def _text(source: Source) -> str:
    if (data := cache.read(source.name)) is None:
        data = source.text().encode()
        cache.write(source.name, data)
    return data.decode()


_kernels_of = functools.lru_cache(maxsize=_MOST_QUEUES)(_Kernels)


class OpenClDriver(GpuDevice):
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
        self._borrowed: list[tuple[Any, list[Any]]] = []  # Other pools' memory, and the event that frees it.
        self._arenas: dict[int, tuple[object, Any]] = {}  # By handle: a token, and a hold on that handle.
        _drivers.add(self)

    @property
    def memory_space(self) -> object:
        return self.commands.context

    def allocate(self, nbytes: int) -> Any:
        if 2 * nbytes > self._largest:  # The pool rounds sizes up, which could pass the limit for one buffer.
            return self._buffer(nbytes)
        with suppress(MemoryError), self._guarded(nbytes):
            idle_bytes = self._pool.managed_bytes - self._pool.active_bytes
            if idle_bytes > _IDLE_SHARE * self.properties.memory_bytes:
                self._free_idle()
            return self._pool.allocate(nbytes)
        with self._guarded(nbytes):
            return self._pool.allocate(nbytes)

    def arena(self, nbytes: int) -> tuple[Any, object]:
        """Memory, and a token that comes again only with the same buffer.

        OpenCL may give a released buffer's handle to a new one, so each is held until the pool is emptied.
        """
        memory = self.allocate(max(nbytes, 1))
        if isinstance(memory, cl.Buffer):
            return memory, object()
        if (known := self._arenas.get(memory.int_ptr)) is None:
            known = self._arenas[memory.int_ptr] = object(), cl.Buffer.from_int_ptr(memory.int_ptr)
        return memory, known[0]

    def _free_idle(self) -> None:
        self._arenas.clear()
        self._pool.free_held()

    def write(self, data: Host) -> Any:
        return self._buffer(data.nbytes, data)

    def _buffer(self, nbytes: int, data: Host | None = None) -> Any:
        """Outside the pool, which gives up its idle memory if that is what it takes."""
        flags = cl.mem_flags.READ_WRITE | (0 if data is None else cl.mem_flags.COPY_HOST_PTR)
        with suppress(MemoryError), self._guarded(nbytes):
            return cl.Buffer(self.commands.context, flags, nbytes, data)
        with self._guarded(nbytes):
            return cl.Buffer(self.commands.context, flags, nbytes, data)

    @contextmanager
    def _guarded(self, nbytes: int | None = None) -> Iterator[None]:
        """Empties the pool and raises MemoryError if the device's memory runs out."""
        _refuse_if_forked()
        try:
            yield
        except cl.Error as error:
            cannot_allocate = nbytes and error.code == cl.status_code.OUT_OF_RESOURCES
            if error.code not in _EXHAUSTED and not cannot_allocate:
                raise
            self._free_idle()
            wanted = f"{nbytes / 1e6:,.1f} MB" if nbytes else "this call"
            raise MemoryError(
                f"{self.name} has no memory left for {wanted}, and takes at most {self._largest / 1e6:,.0f} "
                "MB in one piece: free some arrays, or use a smaller batch"
            ) from None

    def read(self, array: DeviceArray, span: range) -> Host:
        is_virtual = isinstance(array.memory, cl.SVMPointer)  # pyopencl copies that only from its start.
        start = 0 if is_virtual else span.start
        data = np.empty(span.stop - start, np.uint8)
        extent: dict[str, Any] = {"byte_count": data.size} if is_virtual else {"src_offset": start}
        with self._guarded():
            cl.enqueue_copy(self.commands, data, array.memory, wait_for=_events([array]), **extent)
        return data[span.start - start :]

    def wrap(self, array: DeviceArray) -> Any:
        if array.source is not None:
            return array.source
        ready = cl.enqueue_marker(self.commands)
        self.commands.flush()  # Another queue may wait only for what has been flushed.
        return pyopencl.array.Array(
            self.commands,
            array.shape,
            array.dtype,
            allocator=self._pool if self._is_ordered else None,
            data=array.memory,
            offset=array.offset,
            strides=array.strides,
            events=[ready],
        )

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        (first, at), (second, other_at) = _whole(a.memory), _whole(b.memory)
        intersects = a.span.start + at < b.span.stop + other_at and b.span.start + other_at < a.span.stop + at
        return first == second and intersects

    def kernels(self, sources: Sequence[Source]) -> list[Any]:
        return self._kernels.get(sources)

    def executable(self, linked: Any, constants: Sequence[Host]) -> OpenClExecutable:
        return OpenClExecutable(linked, constants, self)

    @functools.cached_property
    def _profiled(self) -> Any:
        flag = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.commands.context, self.commands.device, flag)

    @contextmanager
    def queue(self, arrays: Sequence[DeviceArray], is_timed: bool) -> Iterator[_Queue]:
        """A timed call runs by itself on a queue that has a clock."""
        commands = self._profiled if is_timed else self.commands
        queue = _Queue(commands, self._kernels.lock, is_timed, self._is_ordered)
        with self._guarded():
            if not self._is_ordered:  # Memory from the pool may still be in use by any earlier command.
                cl.enqueue_barrier(self.commands)
            if pending := _events(arrays):
                cl.enqueue_barrier(self.commands, pending)
            if is_timed:
                self.commands.finish()
            try:
                yield queue
            finally:
                if is_timed:
                    commands.finish()
                elif queue.last:
                    commands.flush()
                    self._in_use(queue.last, [array.source for array in arrays if array.source is not None])

    def _in_use(self, until: Any, sources: list[Any]) -> None:
        """Makes later work on these arrays wait, and keeps other queues' pools from reusing their memory."""
        with self._kernels.lock:
            for source in sources:
                if len(source.events) >= _MOST_EVENTS:  # `add_event` would wait for the oldest.
                    source.events[:] = filter(_is_pending, source.events)
                source.events.append(until)
            while self._borrowed and not _is_pending(self._borrowed[0][0]):
                del self._borrowed[0]
            memories = (source.base_data for source in sources if source.allocator is not self._pool)
            if pooled := [memory for memory in memories if not isinstance(memory, (cl.Buffer, NoneType))]:
                self._borrowed.append((until, pooled))


class _Queue:
    def __init__(self, commands: Any, lock: threading.Lock, is_timed: bool, is_ordered: bool) -> None:
        self._commands, self._lock, self._is_timed, self._is_ordered = commands, lock, is_timed, is_ordered
        self._events: list[Any] = []
        self._marks: list[int] = []  # How many events came before each.

    @property
    def last(self) -> Any:
        return self._events[-1] if self._events else None

    def launch(
        self, kernel: Any, groups: int, group_size: int, memories: Sequence[Any], numbers: bytes
    ) -> None:
        with self._lock:
            for position, argument in enumerate((*memories, numbers)):
                kernel.set_arg(position, argument)
            self.enqueue(kernel, groups, group_size)

    def enqueue(self, kernel: Any, groups: int, group_size: int) -> None:
        """With the arguments that the kernel holds."""
        self._record(
            cl.enqueue_nd_range_kernel(self._commands, kernel, (groups * group_size,), (group_size,))
        )

    def write(self, memory: Any, offset: int, data: Host) -> None:
        self._record(cl.enqueue_copy(self._commands, memory, data, dst_offset=offset))

    def _record(self, event: Any) -> None:
        self._events.append(event)
        if not self._is_ordered:
            cl.enqueue_barrier(self._commands)

    def mark(self) -> None:
        if self._is_timed:
            self._marks.append(len(self._events))

    def wait(self) -> None:
        self._commands.finish()

    def marks(self) -> list[float]:
        """Only the time inside commands counts, since PoCL compiles a new kernel between them."""
        self.wait()
        times = [0, *itertools.accumulate(event.profile.end - event.profile.start for event in self._events)]
        return [times[count] * 1e-9 for count in self._marks]


def _events(arrays: Sequence[DeviceArray]) -> list[Any]:
    return list({event for array in arrays if array.source is not None for event in array.source.events})


def _is_pending(event: Any) -> bool:
    return bool(event.command_execution_status > cl.command_execution_status.COMPLETE)


def _whole(memory: Any) -> tuple[int, int]:
    """What a memory object is a part of, and where in that it starts."""
    if isinstance(memory, cl.SVMPointer):
        return 0, memory.svm_ptr
    return (memory.associated_memobject or memory).int_ptr, memory.offset
