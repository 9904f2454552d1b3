"""The driver of CUDA and of HIP, which differ only in how their calls are spelled.

A *runtime* is a vendor's calls for one GPU. An *owner* is the library whose arrays a call brings, CuPy or
torch: work goes on its current stream, and memory comes from its allocator. That allocator hands freed memory
only to later work on the same stream, so a call lets go of its buffers without waiting.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from ....errors import DeviceError
from ....ir.devices import DeviceArray
from ....ir.memory import address_of
from ....ir.node import Host
from ....lang.dialects import Dialect
from ... import cache, forks
from ..backend import GpuDevice
from ..driver import Library, Source, gpu_properties

# A write of up to this many bytes, such as a call's floats, does not wait for the stream.
_SMALL_WRITE = 1 << 16


class Card(NamedTuple):
    name: str
    architecture: str  # Such as "sm_90" or "gfx942:sramecc+:xnack-".
    units: int
    memory_bytes: int


class Memory(NamedTuple):
    address: int
    holder: Any  # The owner's object, which keeps the memory alive.


class Owner(Protocol):
    name: str
    family: str  # "cuda" or "hip".
    extension: str  # A shared object of its own, which is linked to the runtime that it uses.

    def current_gpu(self) -> int:
        """Raises DeviceError if it sees none."""

    def card(self, gpu: int) -> Card: ...

    def stream(self, gpu: int) -> int:
        """This thread's current one."""

    def allocate(self, gpu: int, nbytes: int) -> Memory:
        """Raises MemoryError."""

    def wrap(self, array: DeviceArray) -> Any:
        """For memory from `allocate`."""


class Runtime(Protocol):
    """Only `compile` may be called outside `current`. A failure is a DeviceError or a MemoryError."""

    dialect: Dialect
    compiler: object  # All that decides what `compile` makes of a text.

    def libraries(self, driver: StreamDriver) -> Sequence[Library]: ...

    def compile(self, text: str) -> bytes: ...

    def current(self) -> AbstractContextManager[None]:
        """Makes the GPU this thread's, and then puts back the one that was."""

    def load(self, code: bytes, name: str) -> Any: ...

    def launch(self, kernel: Any, groups: int, group_size: int, parameters: int, stream: int) -> None:
        """`parameters` is the address of an array that holds the address of each."""

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """In any direction. Pageable memory of the host has been read when it returns."""

    def wait(self, stream: int) -> None: ...

    def wait_for_all(self) -> None: ...

    def record(self, stream: int) -> Any:
        """A new event."""

    def seconds_between(self, first: Any, last: Any) -> float: ...

    def destroy(self, event: Any) -> None: ...


class StreamDriver(GpuDevice):
    def __init__(self, owner: Owner, gpu: int, card: Card, runtime: Runtime) -> None:
        super().__init__()
        self.owner, self.gpu, self.runtime = owner, gpu, runtime
        self.family, self.dialect = owner.family, runtime.dialect
        self.properties = gpu_properties(card.name, card.units, card.memory_bytes)
        self.name = f"{self.family}:{gpu} ({card.name}, through {owner.name})"
        self._kernels: dict[str, Any] = {}
        self._libraries = runtime.libraries(self)
        self._streams: set[int] = set()  # All that have been used.

    @property
    def libraries(self) -> Sequence[Library]:
        return self._libraries

    def allocate(self, nbytes: int) -> Memory:
        with self._exhaustion(nbytes):
            return self.owner.allocate(self.gpu, nbytes)

    @contextmanager
    def _exhaustion(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise MemoryError(
                f"{self.name} has no memory left for {nbytes / 1e6:,.1f} MB: free some arrays, or use a "
                "smaller batch"
            ) from None

    def write(self, data: Host) -> Memory:
        with self._exhaustion(data.nbytes):
            memory = self.owner.allocate(self.gpu, data.nbytes)
        with self.queue() as queue:
            queue.write(memory, 0, data)
        return memory

    def read(self, array: DeviceArray, span: range) -> Host:
        data = np.empty(len(span), np.uint8)
        with self.queue() as queue:
            queue.copy(address_of(data), array.memory.address + span.start, len(span))
            queue.wait()
        return data

    def wrap(self, array: DeviceArray) -> Any:
        return self.owner.wrap(array)

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        apart: int = b.memory.address - a.memory.address
        return max(a.span.start, b.span.start + apart) < min(a.span.stop, b.span.stop + apart)

    def constant(self, array: Host) -> DeviceArray:
        """Any stream may read it, so it is complete before it is shared, and idle before it is freed."""
        with self._lock:
            if id(array) not in self._constants:
                weakref.finalize(array, self._retire, super().constant(array)).atexit = False
                with self.queue() as queue:
                    queue.wait()
            return self._constants[id(array)]

    def _retire(self, _: DeviceArray) -> None:
        if len(self._streams) > 1:
            with contextlib.suppress(DeviceError), self.runtime.current():  # A forked child has no GPU.
                self.runtime.wait_for_all()

    def kernels(self, sources: Sequence[Source]) -> list[Any]:
        with forks.postponed:
            if missing := {source.name: source for source in sources if source.name not in self._kernels}:
                binaries = self._binaries(list(missing.values()))
                with self.runtime.current():
                    for name, code in zip(missing, binaries):
                        self._kernels[name] = self.runtime.load(code, name)
        return [self._kernels[source.name] for source in sources]

    def _binaries(self, sources: Sequence[Source]) -> list[bytes]:
        """Compilers release the GIL, so they run in parallel, and while the next kernel is traced."""
        keys = [cache.key(source.name, self.runtime.compiler) for source in sources]
        found = {key: code for key in keys if (code := cache.read(key)) is not None}
        pool = ThreadPoolExecutor(thread_name_prefix="stridewise-compile")
        try:
            jobs = {
                key: pool.submit(self.runtime.compile, self.dialect.preamble + source.text())
                for key, source in zip(keys, sources)
                if key not in found
            }
            for key, job in jobs.items():
                found[key] = job.result()
                cache.write(key, found[key])
        finally:
            pool.shutdown(cancel_futures=True)
        return [found[key] for key in keys]

    @contextmanager
    def queue(self, arrays: Sequence[DeviceArray] = (), is_timed: bool = False) -> Iterator[StreamQueue]:
        queue = StreamQueue(self.runtime, self.owner.stream(self.gpu), is_timed)
        self._streams.add(queue.stream)
        with self.runtime.current():
            try:
                yield queue
            finally:
                for event in queue.events:
                    self.runtime.destroy(event)


class StreamQueue:
    def __init__(self, runtime: Runtime, stream: int, is_timed: bool) -> None:
        self._runtime, self.stream, self._is_timed = runtime, stream, is_timed
        self.events: list[Any] = []

    def launch(
        self, kernel: Any, groups: int, group_size: int, memories: Sequence[Memory], numbers: bytes
    ) -> None:
        """The runtime copies the parameters before it returns."""
        count = len(memories)
        values = struct.pack(f"{count}Q", *(memory.address for memory in memories)) + numbers
        block = ctypes.create_string_buffer(values)
        places = (ctypes.c_void_p * (count + 1))(*(ctypes.addressof(block) + 8 * i for i in range(count + 1)))
        self._runtime.launch(kernel, groups, group_size, ctypes.addressof(places), self.stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._runtime.copy(target, source, nbytes, self.stream)

    def write(self, memory: Memory, offset: int, data: Host) -> None:
        """The caller's memory may be pinned, and would then be read after the copy has returned."""
        is_small = data.nbytes <= _SMALL_WRITE
        source = data.copy() if is_small else data
        self.copy(memory.address + offset, address_of(source), data.nbytes)
        if not is_small:
            self.wait()

    def mark(self) -> None:
        if self._is_timed:
            self.events.append(self._runtime.record(self.stream))

    def wait(self) -> None:
        self._runtime.wait(self.stream)

    def marks(self) -> list[float]:
        self.wait()
        return [self._runtime.seconds_between(self.events[0], event) for event in self.events]
