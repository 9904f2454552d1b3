"""Runs a plan on OpenCL, where a kernel object holds its arguments from one launch to the next.

A first call sets them all, on the objects that every plan shares. A plan that is called again gets objects of
its own, which take a fifth of a millisecond each to make, and from then on sets only what has changed.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ....ir.devices import DeviceArray
from ....ir.node import Host
from ... import forks
from ...shared.arguments import LibraryCall
from ..executable import GpuExecutable, Linked, Loaded, Record, record_steps
from ..launch import FAULT_BYTES

_BYTE = np.dtype(np.uint8)


class OpenClExecutable(GpuExecutable):
    _driver: Any

    def __init__(self, linked: Linked, constants: Sequence[Host], driver: Any) -> None:
        super().__init__(linked, constants, driver)
        self._lock, self._has_run = threading.Lock(), False
        self._own: _OwnKernels | None = None

    def run(self, arrays: tuple[Any, ...], record: Record | None = None) -> None:
        driver, nbytes = self._driver, self.linked.arena_bytes
        given = [x if isinstance(x, DeviceArray) else driver.upload(self._narrowed(x)) for x in arrays]
        memory, token = driver.arena(nbytes)
        arena = DeviceArray(driver, memory, 0, (nbytes,), _BYTE, (1,))
        report = driver.upload(np.zeros(FAULT_BYTES, _BYTE)) if self.can_fault else arena
        slots, started = [arena, report, *given, *self.constants], time.perf_counter()
        starts = [array.offset for array in slots]
        with driver.queue(given, is_timed=record is not None) as queue, self._lock:
            # A warm call does not wait for a thread that compiles: a later one can make the objects.
            if self._has_run and not self._own and forks.postponed.acquire(blocking=False):
                try:
                    self._own = _OwnKernels(self.steps, len(slots))
                finally:
                    forks.postponed.release()
            self._has_run = True
            if own := self._own:
                own.update(slots, starts, [token, None, *map(_token, given), *self.constants])
            for number, step in enumerate(self.steps):
                queue.mark()
                if isinstance(step, LibraryCall):
                    step.function(queue, *(self.view(x, lambda i: slots[i][1:3]) for x in step.operands))
                elif own:
                    queue.enqueue(own.kernels[number], step.groups, step.group_size)
                else:
                    memories = [slots[slot].memory for slot, _, _ in step.pointers]
                    queue.launch(step.kernel, step.groups, step.group_size, memories, step.numbers(starts))
            queue.mark()
            if record:
                record_steps(record, started, queue.marks())
        if self.can_fault:
            self.check(driver.download(report))


def _token(array: DeviceArray) -> object:
    """The same object for as long as a user's array lives. A handle would not do: OpenCL reuses those.

    An empty array has no memory of its own, and gets another stand-in at each call.
    """
    return None if array.source is None or 0 in array.shape else weakref.ref(array.source)


class _OwnKernels:
    def __init__(self, steps: Sequence[Loaded | LibraryCall], slots: int) -> None:
        self._steps = {number: step for number, step in enumerate(steps) if isinstance(step, Loaded)}
        self.kernels = {
            n: cl.Kernel(x.kernel.program, x.kernel.function_name) for n, x in self._steps.items()
        }
        self._readers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # A step and a position.
        for number, step in self._steps.items():
            for position, (slot, _, _) in enumerate(step.pointers):
                self._readers[slot].append((number, position))
        self._tokens: list[object] = [None] * slots
        self._starts: list[int | None] = [None] * slots

    def update(self, slots: Sequence[DeviceArray], starts: Sequence[int], tokens: Sequence[object]) -> None:
        """A slot's memory is as it was if its token is the same object, other than None."""
        for slot, readers in self._readers.items():
            if tokens[slot] is None or tokens[slot] is not self._tokens[slot]:
                self._tokens[slot] = None
                for number, position in readers:
                    self.kernels[number].set_arg(position, slots[slot].memory)
                self._tokens[slot] = tokens[slot]
        if starts != self._starts:
            shifted = (slot for slot in self._readers if starts[slot] != self._starts[slot])
            numbers = {number for slot in shifted for number, _ in self._readers[slot]}
            self._starts = [None] * len(starts)  # In case this is interrupted.
            for number in numbers:
                step = self._steps[number]
                self.kernels[number].set_arg(len(step.pointers), step.numbers(starts))
            self._starts = [*starts]
