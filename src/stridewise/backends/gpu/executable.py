"""A plan linked to its kernels. A call queues them all, and waits only if one of them checks indices."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.devices import DeviceArray
from ...ir.dtypes import FLOAT64
from ...ir.node import Host
from ...ir.plan import MemRef, Plan
from ...ir.templates import Words
from ..shared.arguments import LibraryCall
from .driver import Driver, LibraryProblem, Source
from .launch import Launch

Record = Callable[[int, float, float], None]


class _Launch(NamedTuple):
    """Each pointer is a slot among the call's arrays, a byte offset and an element's size."""

    kernel: str
    groups: int
    group_size: int
    pointers: Host
    numbers: Host
    index_type: str  # The type that the kernel takes the numbers in.
    error: Callable[[int], Exception] | None


class Linked(NamedTuple):
    """A call's slots are the arena, the fault report, the arguments, results, constants and tables."""

    steps: tuple[_Launch | LibraryCall, ...]
    tables: tuple[Host, ...]
    first_slots: dict[str, int]  # For each kind of buffer.
    arena_bytes: int


def link(plan: Plan, launches: Sequence[Launch | LibraryCall], driver: Driver) -> Linked:
    results = 2 + plan.arguments
    first = {"arena": 0, "argument": 2, "result": results, "constant": results + len(plan.results)}
    sources = [launch.source(driver.dialect) for launch in launches if isinstance(launch, Launch)]
    driver.kernels(sources)
    names, tables = (source.name for source in sources), list[Host]()

    def pointer(array: MemRef | Host) -> tuple[int, int, int]:
        if isinstance(array, MemRef):
            return first[array.buffer.kind] + array.buffer.number, array.offset, array.dtype.itemsize
        tables.append(array)
        return first["constant"] + len(plan.constants) + len(tables) - 1, 0, array.dtype.itemsize

    def linked(x: Launch) -> _Launch:
        pointers, numbers = Words.of([n for array in x.arrays for n in pointer(array)]), Words.of(x.numbers)
        return _Launch(next(names), x.groups, x.group_size, pointers, numbers, x.index.element, x.error)

    steps = tuple(linked(x) if isinstance(x, Launch) else x for x in launches)
    return Linked(steps, tuple(tables), first, plan.arena_bytes)


class Loaded(NamedTuple):
    kernel: Any
    groups: int
    group_size: int
    pointers: list[list[int]]
    words: bytes

    @staticmethod
    def of(launch: _Launch, kernel: Any) -> Loaded:
        data = launch.numbers.astype(launch.index_type).tobytes()
        words = data + bytes(-len(data) % 8)  # The end of the kernel's structure, padded as C pads it.
        pointers = launch.pointers.reshape(-1, 3).tolist()
        return Loaded(kernel, launch.groups, launch.group_size, pointers, words)

    def numbers(self, starts: Sequence[int]) -> bytes:
        """The kernel's last parameter, if each slot's array starts so many bytes after its pointer."""
        offsets = [(starts[slot] + offset) // size for slot, offset, size in self.pointers]
        return struct.pack(f"{len(offsets)}q", *offsets) + self.words


def _not_cached() -> str:
    raise LookupError("a stored plan's kernel has left the cache")


class GpuExecutable:
    """What is the same for every driver. Each has its own way to pass a call's arrays to the steps."""

    def __init__(self, linked: Linked, constants: Sequence[Host], driver: Driver) -> None:
        self.linked, self._driver = linked, driver
        native = [step for step in linked.steps if isinstance(step, _Launch)]
        kernels = iter(driver.kernels([Source(launch.kernel, _not_cached) for launch in native]))
        self.steps = [
            Loaded.of(step, next(kernels)) if isinstance(step, _Launch) else self._loaded(step)
            for step in linked.steps
        ]
        # Their copies on the device last as long as they do.
        self._tables = [*map(self._narrowed, constants), *linked.tables]
        self.constants = list(map(driver.constant, self._tables))
        self.can_fault = any(launch.error for launch in native)

    def _loaded(self, call: LibraryCall) -> LibraryCall:
        problem = call.function
        return (
            call._replace(function=problem.load(self._driver))
            if isinstance(problem, LibraryProblem)
            else call
        )

    def _narrowed(self, array: Host) -> Host:
        """A device with no float64 takes numbers in float32."""
        if array.dtype != FLOAT64 or self._driver.properties.has_float64:
            return array
        with np.errstate(over="ignore"):
            return array.astype(np.float32)

    def run(self, arrays: tuple[Any, ...], record: Record | None = None) -> None:
        raise NotImplementedError

    def run_timed(self, arrays: tuple[Any, ...], record: Record) -> None:
        self.run(arrays, record)

    def seconds(self, arrays: tuple[Any, ...]) -> float:
        """Of one call, by the device's clock."""
        times: list[float] = []
        self.run(arrays, lambda _, start, end: times.append(end - start))
        return sum(times)

    def view(self, operand: MemRef, place: Callable[[int], tuple[Any, int]]) -> DeviceArray:
        """`place` gives a slot's memory, and the offset in that."""
        memory, start = place(self.linked.first_slots[operand.buffer.kind] + operand.buffer.number)
        strides = tuple(stride * operand.dtype.itemsize for stride in operand.strides)
        return DeviceArray(
            self._driver, memory, start + operand.offset, operand.shape, operand.dtype, strides
        )

    def check(self, report: Host) -> None:
        step, index = struct.unpack("i4xq", report.tobytes())
        if step:
            launch = self.linked.steps[step - 1]
            assert isinstance(launch, _Launch)
            assert launch.error
            raise launch.error(index)


def record_steps(record: Record, started: float, marks: Sequence[float]) -> None:
    for number, (start, end) in enumerate(itertools.pairwise(marks)):
        record(number, started + start, started + end)
