"""The driver of CUDA and of HIP, which differ only in how their calls are spelled."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ....errors import DeviceError
from ....ir.devices import DeviceArray
from ....ir.dtypes import DType
from ....ir.layout import Shape
from ....ir.memory import address_of
from ....ir.node import Host, Spec
from ... import cache, forks
from ..backend import GpuDevice
from ..driver import Library, Source, gpu_properties
from .protocols import Card, Memory, Owner, Runtime, current

# A write of up to this many bytes is copied on the host, which spares waiting for the stream afterwards.
_SMALL_WRITE = 1 << 16
# Both vendors give the default stream the handles 0 and 1. Handle 2 is another stream in each thread.
_PER_THREAD = 2
WARM_UP = "make the same call once before the capture"
_BYTE = np.dtype(np.uint8)


def layout_of(spec: Spec) -> tuple[Shape, DType, tuple[int, ...]]:
    """As a DeviceArray has it, with strides in bytes."""
    return spec.shape, spec.dtype, tuple([stride * spec.dtype.itemsize for stride in spec.strides])


def bytes_spec(nbytes: int) -> Spec:
    return Spec((nbytes,), _BYTE, (1,))


class StreamDriver(GpuDevice):
    def __init__(self, owner: Owner, gpu: int, card: Card, runtime: Runtime) -> None:
        super().__init__()
        self.owner, self.gpu, self.runtime = owner, gpu, runtime
        self.family, self.dialect = owner.family, runtime.dialect
        self.properties = gpu_properties(card.name, card.units, card.memory_bytes)
        self.name = f"{self.family}:{gpu} ({card.name}, through {owner.name})"
        self._kernels: dict[str, Any] = {}
        self._libraries = runtime.libraries(self)
        self._streams: set[Hashable] = set()  # All that have been used.
        self._retired: list[DeviceArray] = []  # Constants that some stream may still be reading.
        self.captured: dict[int, object] = {}  # What users' graphs read. Nothing tells when those are gone.
        self.dropped_graphs: list[Any] = []  # Ours, which are yet to be destroyed.
        self.stagings: weakref.WeakSet[Any] = weakref.WeakSet()  # Our graphs' own memory.
        self.recording = threading.RLock()  # Held while we capture, which waiting for the GPU would spoil.

    @property
    def libraries(self) -> Sequence[Library]:
        return self._libraries

    def stream(self) -> tuple[int, Hashable]:
        """The owner's current stream, and a key that differs for each stream."""
        stream = self.owner.stream(self.gpu)
        key = (stream, threading.get_ident()) if stream == _PER_THREAD else stream
        self._streams.add(key)
        return stream, key

    def is_capturing(self, stream: int) -> bool:
        """The default stream cannot be."""
        return stream >= _PER_THREAD and self.runtime.is_capturing(stream)

    def refuse_capture(self, why: str) -> None:
        """Comes before anything that would spoil the capture, or be replayed wrongly."""
        with current(self.runtime):
            if self.is_capturing(self.stream()[0]):
                raise DeviceError(f"this call cannot be captured in a graph, since it {why}")

    def retry(self, allocator: Callable[[], list[Any]], specs: Sequence[Spec]) -> list[Any]:
        """For when an allocator of the owner's has raised MemoryError."""
        with suppress(MemoryError):
            if self._free_retired():
                return allocator()
        megabytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in specs) / 1e6
        raise MemoryError(
            f"{self.name} has no memory left for {megabytes:,.1f} MB: free some arrays, or use a "
            "smaller batch"
        ) from None

    def allocator(self, specs: Sequence[Spec]) -> Callable[[], list[DeviceArray]]:
        """Each is an array of the owner's from the start."""
        new, layouts = self.owner.allocator(self.gpu, specs), list(map(layout_of, specs))

        def allocate() -> list[DeviceArray]:
            try:
                made = new()
            except MemoryError:
                made = self.retry(new, specs)
            places = zip(self.owner.addresses(made), made, layouts)
            return [DeviceArray(self, Memory(address, x), 0, *layout, x) for address, x, layout in places]

        return allocate

    def allocate(self, nbytes: int) -> Memory:
        memory: Memory = self.allocator([bytes_spec(nbytes)])()[0].memory
        return memory

    def write(self, data: Host) -> Memory:
        self.refuse_capture(f"copies from the host: {WARM_UP}, and move arrays outside it")
        memory = self.allocate(data.nbytes)
        with self.queue() as queue:
            queue.write(memory, 0, data)
        return memory

    def read(self, array: DeviceArray, span: range) -> Host:
        self.refuse_capture("reads an array on the host")
        data = np.zeros(len(span), np.uint8)
        with self.queue() as queue:
            queue.copy(address_of(data), array.memory.address + span.start, len(span))
            queue.wait()
        return data

    def wrap(self, array: DeviceArray) -> Any:
        return self.owner.wrap(array) if array.source is None else array.source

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
                self._free_retired()
            return self._constants[id(array)]

    def _retire(self, constant: DeviceArray) -> None:
        """A finalizer may run at any time, as during a capture, so it must not wait."""
        if len(self._streams) > 1:
            self._retired.append(constant)

    def _free_retired(self) -> bool:
        """Whether there were any."""
        with self.recording, current(self.runtime):
            if not (count := len(self._retired)) or any(
                map(self.is_capturing, (self.stream()[0], self.recording_stream))
            ):
                return False
            self.runtime.wait_for_all()
            del self._retired[:count]
            return True

    def kernels(self, sources: Sequence[Source]) -> list[Any]:
        with forks.postponed:
            if missing := {source.name: source for source in sources if source.name not in self._kernels}:
                self.refuse_capture(f"loads a kernel: {WARM_UP}")
                binaries = self._binaries(list(missing.values()))
                with current(self.runtime):
                    for name, code in zip(missing, binaries):
                        self._kernels[name] = self.runtime.load(code, name)
        return [self._kernels[source.name] for source in sources]

    def _binaries(self, sources: Sequence[Source]) -> list[bytes]:
        """Compilers release the GIL, so they run while the next kernel is traced.

        NVRTC also runs in parallel. hiprtc holds one lock in all its calls.
        """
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

    @functools.cached_property
    def recording_stream(self) -> int:
        """Ours alone. The owner's may be the default one, or get another thread's work meanwhile."""
        return self.runtime.new_stream()

    @contextmanager
    def queue(self, is_timed: bool = False) -> Iterator[StreamQueue]:
        queue = StreamQueue(self, self.stream()[0], is_timed)
        with current(self.runtime):
            try:
                yield queue
            finally:
                for event in queue.events:
                    self.runtime.destroy(event)


class StreamQueue:
    def __init__(self, driver: StreamDriver, stream: int, is_timed: bool = False) -> None:
        self._driver, self._runtime, self.stream, self._is_timed = driver, driver.runtime, stream, is_timed
        self.events: list[Any] = []
        self.held: list[Memory] = []  # A graph of this work must keep them.
        self.workspace = 0  # The address of as many bytes as the plan's library calls have asked for.

    def allocate(self, nbytes: int) -> int:
        self.held.append(memory := self._driver.allocate(nbytes))
        return memory.address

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
