"""A plan linked to its kernels. A call queues them all, and waits only if one of them checks indices."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.devices import DeviceArray
from ...ir.dtypes import FLOAT64
from ...ir.node import Host, Spec
from ...ir.plan import Buffer, MemRef, Plan
from ...ir.templates import Words
from ..shared.arguments import LibraryCall
from .driver import Driver, Queue, Source
from .launch import FAULT_BUFFER, FAULT_BYTES, Launch

_BYTE = np.dtype(np.uint8)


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


class _Loaded:
    def __init__(self, launch: _Launch, kernel: Any) -> None:
        self._kernel, self._grid = kernel, (launch.groups, launch.group_size)
        self._pointers = launch.pointers.reshape(-1, 3).tolist()
        data = launch.numbers.astype(launch.index_type).tobytes()
        self._words = data + bytes(-len(data) % 8)  # The end of the kernel's structure, padded as C pads it.

    def enqueue(self, queue: Queue, slots: Sequence[DeviceArray]) -> None:
        offsets = [(slots[slot].offset + offset) // size for slot, offset, size in self._pointers]
        numbers = struct.pack(f"{len(offsets)}q", *offsets) + self._words
        memories = [slots[slot].memory for slot, _, _ in self._pointers]
        queue.launch(self._kernel, *self._grid, memories, numbers)


def _not_cached() -> str:
    raise LookupError("a stored plan's kernel has left the cache")


class GpuExecutable:
    def __init__(self, linked: Linked, constants: Sequence[Host], driver: Driver) -> None:
        self._linked, self._driver = linked, driver
        native = [step for step in linked.steps if isinstance(step, _Launch)]
        kernels = iter(driver.kernels([Source(launch.kernel, _not_cached) for launch in native]))
        self._steps = [_Loaded(x, next(kernels)) if isinstance(x, _Launch) else x for x in linked.steps]
        # Their copies on the device last as long as they do.
        self._tables = [*map(self._narrowed, constants), *linked.tables]
        self._constants = list(map(driver.constant, self._tables))
        self._can_fault = any(launch.error for launch in native)

    def _slot(self, buffer: Buffer) -> int:
        return self._linked.first_slots[buffer.kind] + buffer.number

    def _narrowed(self, array: Host) -> Host:
        """A device with no float64 takes numbers in float32."""
        if array.dtype != FLOAT64 or self._driver.properties.has_float64:
            return array
        with np.errstate(over="ignore"):
            return array.astype(np.float32)

    def run(self, arrays: tuple[Any, ...], record: Callable[[int, float, float], None] | None = None) -> None:
        driver = self._driver
        given = [x if isinstance(x, DeviceArray) else driver.upload(self._narrowed(x)) for x in arrays]
        arena = driver.empty(Spec.dense((self._linked.arena_bytes,), _BYTE))
        report = driver.upload(np.zeros(FAULT_BYTES, _BYTE)) if self._can_fault else arena
        slots, started = [arena, report, *given, *self._constants], time.perf_counter()
        with driver.queue(given, is_timed=record is not None) as queue:
            for step in self._steps:
                queue.mark()
                if isinstance(step, LibraryCall):
                    step.function(queue, *(self._view(slots, operand) for operand in step.operands))
                else:
                    step.enqueue(queue, slots)
            queue.mark()
            if record:
                marks = queue.marks()
                for number in range(len(self._steps)):
                    record(number, started + marks[number], started + marks[number + 1])
        if self._can_fault:
            self._check(driver.download(slots[self._slot(FAULT_BUFFER)]))

    run_timed = run

    def _view(self, slots: Sequence[DeviceArray], operand: MemRef) -> DeviceArray:
        whole, dtype = slots[self._slot(operand.buffer)], operand.dtype
        strides = tuple(stride * dtype.itemsize for stride in operand.strides)
        offset = whole.offset + operand.offset
        return DeviceArray(self._driver, whole.memory, offset, operand.shape, dtype, strides)

    def _check(self, report: Host) -> None:
        step, index = struct.unpack("i4xq", report.tobytes())
        if step:
            launch = self._linked.steps[step - 1]
            assert isinstance(launch, _Launch)
            assert launch.error
            raise launch.error(index)
