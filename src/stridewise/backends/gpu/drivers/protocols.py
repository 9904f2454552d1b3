"""What the driver of CUDA and HIP is made of.

A *runtime* is a vendor's calls for one GPU. An *owner* is the library whose arrays a call brings, CuPy or
torch: work goes on its current stream, and memory comes from its allocator. That allocator hands freed memory
only to later work on the same stream, so a call lets go of its buffers without waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ....ir.devices import DeviceArray
from ....ir.node import Spec
from ....lang.dialects import Dialect
from ..driver import Library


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
    types: tuple[type, ...]  # Of its plain arrays.
    follows_captures: bool  # Whether its allocator keeps for a captured graph what is freed in the capture.

    def current_gpu(self) -> int:
        """Raises DeviceError if it sees none."""

    def card(self, gpu: int) -> Card: ...

    def stream(self, gpu: int) -> int:
        """This thread's current one."""

    def allocator(self, gpu: int, specs: Sequence[Spec]) -> Callable[[], list[Any]]:
        """For specs with no gaps. It makes new arrays in that order, or raises MemoryError."""

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        """Of their first elements. One that has no memory gives 0."""

    def describe(self, arrays: Sequence[Any]) -> Hashable:
        """All that decides how a call reads them, but their addresses."""

    def wrap(self, array: DeviceArray) -> Any:
        """For a part of an array of bytes from `allocator`."""


class Runtime(Protocol):
    """Only `compile` may be called before `enter`. A failure is a DeviceError or a MemoryError."""

    dialect: Dialect
    compiler: object  # All that decides what `compile` makes of a text.

    def libraries(self, driver: Any) -> Sequence[Library]: ...

    def compile(self, text: str) -> bytes: ...

    def enter(self) -> Any:
        """Makes the GPU this thread's. `leave` takes the result, and puts back the one that was."""

    def leave(self, before: Any) -> None: ...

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

    def is_capturing(self, stream: int) -> bool: ...

    def new_stream(self) -> int:
        """One that does not wait for the default stream."""

    def begin_capture(self, stream: int) -> None:
        """In the relaxed mode, which forbids no thread to allocate memory meanwhile."""

    def end_capture(self, stream: int) -> Any:
        """The graph, ready to launch."""

    def launch_graph(self, graph: Any, stream: int) -> None: ...

    def destroy_graph(self, graph: Any) -> None:
        """Launches that are queued still run."""


@contextmanager
def current(runtime: Runtime) -> Iterator[None]:
    before = runtime.enter()
    try:
        yield
    finally:
        runtime.leave(before)
