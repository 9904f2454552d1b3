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
from ..shared.arguments import LibraryCall
from .driver import Driver, Queue
from .launch import FAULT_BUFFER, FAULT_BYTES, Launch

_BYTE = np.dtype(np.uint8)


class _Linked(NamedTuple):
    """A launch. Each pointer is (a slot among the call's arrays, a byte offset, an element's size)."""

    kernel: Any
    groups: int
    group_size: int
    pointers: list[tuple[int, int, int]]
    words: bytes

    def enqueue(self, queue: Queue, slots: Sequence[DeviceArray]) -> None:
        offsets = [(slots[slot].offset + offset) // size for slot, offset, size in self.pointers]
        numbers = struct.pack(f"{len(offsets)}q", *offsets) + self.words
        memories = [slots[slot].memory for slot, _, _ in self.pointers]
        queue.launch(self.kernel, self.groups, self.group_size, memories, numbers)


class GpuExecutable:
    """A call's slots are the arena, the fault report, the arguments, the results and the constants."""

    def __init__(self, plan: Plan, launches: Sequence[Launch | LibraryCall], driver: Driver) -> None:
        self._plan, self._driver, self._launches = plan, driver, launches
        # Their copies on the device last as long as they do.
        self._tables = [self._narrowed(array) for array in plan.constants]
        native = [launch for launch in launches if isinstance(launch, Launch)]
        kernels = iter(driver.kernels([launch.source(driver.dialect) for launch in native]))
        self._steps = [self._link(x, next(kernels)) if isinstance(x, Launch) else x for x in launches]
        self._constants = list(map(driver.constant, self._tables))
        self._can_fault = any(launch.error for launch in native)

    def _link(self, launch: Launch, kernel: Any) -> _Linked:
        pointers = []
        for array in launch.arrays:
            if isinstance(array, MemRef):
                pointers.append((self._slot(array.buffer), array.offset, array.dtype.itemsize))
            else:
                pointers.append((self._slot(Buffer("constant", len(self._tables))), 0, array.itemsize))
                self._tables.append(array)
        return _Linked(kernel, launch.groups, launch.group_size, pointers, launch.words)

    def _slot(self, buffer: Buffer) -> int:
        arguments, results = self._plan.arguments, len(self._plan.results)
        first = {"arena": 0, "argument": 2, "result": 2 + arguments, "constant": 2 + arguments + results}
        return first[buffer.kind] + buffer.number

    def _narrowed(self, array: Host) -> Host:
        """A device with no float64 takes numbers in float32."""
        if array.dtype != FLOAT64 or self._driver.properties.has_float64:
            return array
        with np.errstate(over="ignore"):
            return array.astype(np.float32)

    def run(self, arrays: tuple[Any, ...], record: Callable[[int, float, float], None] | None = None) -> None:
        driver = self._driver
        given = [x if isinstance(x, DeviceArray) else driver.upload(self._narrowed(x)) for x in arrays]
        arena = driver.empty(Spec.dense((self._plan.arena_bytes,), _BYTE))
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
            launch = self._launches[step - 1]
            assert isinstance(launch, Launch)
            assert launch.error
            raise launch.error(index)
