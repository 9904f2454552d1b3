"""What the GPU back end asks of a vendor's driver, beside the memory of a `Device`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ...ir.devices import Device, DeviceArray
from ...ir.node import Host, Node
from ...lang.dialects import Dialect


class Properties(NamedTuple):
    """All that schedules know about a device."""

    name: str
    group_size: int  # Work-items in a work-group: a power of two, at most 256.
    vector_bytes: int  # A work-item's preferred vector width: 4 on a GPU, where each work-item is a lane.
    items_to_fill: int  # How many work-items keep the whole device busy.
    has_shared_memory: bool  # Whether it is faster than the caches.
    has_float64: bool
    memory_bytes: int
    argument_bytes: int = 4096  # The most that a kernel takes. This is CUDA's limit, and HIP's.


def gpu_properties(name: str, units: int, memory_bytes: int, has_float64: bool = True) -> Properties:
    """A compute unit of a current GPU hides the latency of memory behind about a thousand work-items."""
    return Properties(name, 256, 4, 1024 * units, True, has_float64, memory_bytes)


class Source(NamedTuple):
    """A kernel. Its name is its key in the disk cache, so `text` is called only on a miss."""

    name: str
    text: Callable[[], str]


class Queue(Protocol):
    """The work of one call, in order."""

    def write(self, memory: Any, offset: int, data: Host) -> None:
        """Copies bytes from the host."""

    def mark(self) -> None:
        """If the queue is timed: notes when the work so far ends, by the device's clock."""

    def wait(self) -> None:
        """Returns when the work so far is done."""

    def marks(self) -> list[float]:
        """Waits for the work, and gives each mark's time in seconds from the first."""


class Library(Protocol):
    """A vendor's library, as one more algorithm for convolutions."""

    name: str

    @property
    def is_installed(self) -> bool:
        """It is not loaded to find out."""

    def lower(self, node: Node) -> Node | None:
        """The node as a call of the library, or None if the library declines it."""

    def is_faster(self, node: Node) -> bool:
        """Whether it surely beats our kernels on that convolution, though nothing fuses with it."""


class LibraryProblem:
    """Stands in a plan for the function of a library's call, as plain data that may hold symbols."""

    def load(self, driver: Driver) -> Callable[..., None]:
        """Raises LookupError if the library does not start in this process."""
        raise NotImplementedError

    def __call__(self, *arguments: Any) -> None:
        raise TypeError("a library's problem must be loaded before it runs")


class Driver(Device):
    properties: Properties
    dialect: Dialect

    def __init__(self) -> None:
        self._constants: dict[int, DeviceArray] = {}
        self._lock = threading.RLock()

    def kernels(self, sources: Sequence[Source]) -> list[Any]:
        """Compiled and loaded, once for the process."""
        raise NotImplementedError

    def executable(self, linked: Any, constants: Sequence[Host]) -> Any:
        """Its kind of `GpuExecutable`."""
        raise NotImplementedError

    @property
    def libraries(self) -> Sequence[Library]:
        return ()

    def constant(self, array: Host) -> DeviceArray:
        """A copy that lasts as long as the array, so that the plans for all shapes share packed weights."""
        with self._lock:
            if id(array) not in self._constants:
                self._constants[id(array)] = self.upload(array)
                weakref.finalize(array, self._constants.pop, id(array), None)
            return self._constants[id(array)]
