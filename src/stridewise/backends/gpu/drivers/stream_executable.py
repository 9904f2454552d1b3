"""Runs a plan on CUDA or HIP, with every kernel's parameters built once.

A launch takes the address of each parameter. Those of the pointers lie in one table, which is all that a call
fills in. The arena, the workspace of library calls and the host's numbers share one block of *scratch*.
"""

from __future__ import annotations

import ctypes
import math
import struct
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.devices import DeviceArray, Shortcut
from ....ir.layout import round_up
from ....ir.memory import address_of
from ....ir.node import Host, Spec
from ...shared.arguments import LibraryCall
from ..executable import GpuExecutable, Linked, Loaded, Record, record_steps
from ..launch import FAULT_BYTES
from .protocols import Memory
from .replay import ALIGNMENT, Movable, Replay
from .streams import StreamDriver, StreamQueue, bytes_spec, layout_of
from .transfers import Transfers

# A replay takes up to three launches itself. A call of cuDNN's frontend takes as long as several.
_FEWEST_TO_REPLAY, _LAUNCHES_IN_LIBRARY_CALL = 8, 4
_MOST_STREAMS = _MOST_LAYOUTS = 16  # For which a plan keeps graphs or scratch.
# Scratch of up to this size stays with its plan, which spares an eager call a tenth of its time on the host.
_MOST_KEPT_BYTES = 256 << 10
_TIMED_CALLS = 3


class StreamDevice(StreamDriver):
    def executable(self, linked: Any, constants: Sequence[Host]) -> StreamExecutable:
        return StreamExecutable(linked, constants, self)

    def shortcut(self, executable: Any, arguments: Sequence[Any], specs: Sequence[Spec]) -> Shortcut:
        stand_ins = (DeviceArray(self, None, 0, *layout_of(spec)) for spec in specs)
        call, count = executable.call_for([*arguments, *stand_ins]), len(specs)
        # The scratch is made first, so that it gets its last place back even if earlier results are kept.
        specs = [*call.scratch, *specs]
        new, find = self.owner.allocator(self.gpu, specs), self.owner.addresses
        alignment = max((x.itemsize for x in arguments if isinstance(x, DeviceArray)), default=1)

        def run(arrays: list[Any], numbers: Sequence[Any]) -> list[Any] | None:
            try:
                made = new()
            except MemoryError:
                made = self.retry(new, specs)
            if call.scratch:
                made.append(made.pop(0))
            addresses = find(held := arrays + made)
            if 0 in addresses or math.gcd(*addresses) % alignment:
                return None
            call.run(addresses, numbers, (held, executable))
            return made[:count]

        return Shortcut(self.owner.types, self.owner.describe, run)


class StreamExecutable(GpuExecutable):
    _driver: StreamDriver

    def __init__(self, linked: Linked, constants: Sequence[Host], driver: StreamDriver) -> None:
        super().__init__(linked, constants, driver)
        self._calls: dict[Hashable, _Call] = {}

    def call_for(self, arrays: Sequence[Any]) -> _Call:
        """An argument with no axes may be on the host in one call, and on the GPU in another.

        A plan that reads only `x[:5]` is the same for any length of `x`, but a replay copies all of it.
        """
        key = tuple([type(x) is DeviceArray and (x.shape, x.strides) for x in arrays])
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= _MOST_LAYOUTS:
                self._calls.clear()
            call = self._calls.setdefault(key, _Call(self, self._driver, arrays))
        return call

    def run(self, arrays: tuple[Any, ...], record: Record | None = None) -> None:
        call = self.call_for(arrays)
        scratch = [self._driver.allocate(spec.shape[0]) for spec in call.scratch]
        addresses = [x.memory.address + x.offset for x in arrays if type(x) is DeviceArray]
        addresses += [memory.address for memory in scratch]
        call.run(addresses, [x for x in arrays if type(x) is not DeviceArray], (arrays, scratch), record)

    def seconds(self, arrays: tuple[Any, ...]) -> float:
        """A first call keeps the GPU busy while the others are queued, as it is in a program."""
        with self._driver.queue(is_timed=True) as queue:
            self.run(arrays)
            queue.mark()
            for _ in range(_TIMED_CALLS):
                self.run(arrays)
            queue.mark()
            return queue.marks()[1] / _TIMED_CALLS


class _Scratch(NamedTuple):
    """Where its parts start. The arena comes first."""

    workspace: int
    numbers: range
    report: int
    nbytes: int

    @staticmethod
    def of(arena_bytes: int, workspace_bytes: int, numbers: int, has_report: bool) -> _Scratch:
        workspace = round_up(arena_bytes, ALIGNMENT)
        first = workspace + round_up(workspace_bytes, ALIGNMENT)
        report = first + round_up(8 * numbers, FAULT_BYTES)
        return _Scratch(
            workspace, range(first, first + 8 * numbers, 8), report, report + FAULT_BYTES * has_report
        )


class _Call:
    """Its addresses are those of the arguments on the GPU, the results, the scratch and a bad index's report.

    The caller makes arrays with the specs in `scratch`, and gives the addresses up to theirs.
    """

    def __init__(self, executable: StreamExecutable, driver: StreamDriver, arrays: Sequence[Any]) -> None:
        self._executable, self._driver, self._runtime = weakref.proxy(executable), driver, driver.runtime
        self._can_fault, self._lock, linked = executable.can_fault, threading.Lock(), executable.linked
        functions = [step.function for step in executable.steps if isinstance(step, LibraryCall)]
        # Only a vendor's library has a workspace. The reference has none, and waits for the GPU.
        workspaces = [getattr(function, "workspace_bytes", 0) for function in functions]
        self._uses_host, self._has_library_calls = 0 in workspaces, bool(functions)

        numbers = sum(type(x) is not DeviceArray for x in arrays)
        self._parts = _Scratch.of(linked.arena_bytes, max(workspaces, default=0), numbers, self._can_fault)
        nbytes = self._parts.nbytes
        self._keeps_scratch = 0 < nbytes <= _MOST_KEPT_BYTES and not self._can_fault
        self.scratch = [bytes_spec(nbytes)] if nbytes and not self._keeps_scratch else []
        self._stores = Transfers(driver, [0] * (numbers + FAULT_BYTES // 8 * self._can_fault))

        results = linked.first_slots["result"] - linked.first_slots["argument"]
        self._movables = [_movable(x, i >= results) for i, x in enumerate(arrays) if type(x) is DeviceArray]
        self._scratch_entry = len(self._movables)
        self._movables += [Movable("scratch", nbytes)] * bool(nbytes)
        self._movables += [Movable("written", FAULT_BYTES)] * self._can_fault
        self._build_parameters(arrays)

        self._work = len(executable.steps) + (_LAUNCHES_IN_LIBRARY_CALL - 1) * len(functions)
        self._is_replayed = self._work >= _FEWEST_TO_REPLAY and not self._uses_host
        self._replays: dict[Hashable, Replay] = {}  # By stream, like the scratch that is kept.
        self._kept: dict[Hashable, Memory] = {}

    def _build_parameters(self, arrays: Sequence[Any]) -> None:
        constants, count, scratch = self._executable.constants, len(self._movables), self._scratch_entry
        there, numbers = iter(range(count)), iter(self._parts.numbers)
        # For each slot, the entry of the table that is its pointer, and where it starts after that.
        self._places = [
            (scratch, 0),
            (scratch + 1, 0),
            *((next(there), 0) if type(x) is DeviceArray else (scratch, next(numbers)) for x in arrays),
            *((count + i, x.offset) for i, x in enumerate(constants)),
        ]
        self._table = (ctypes.c_uint64 * (count + len(constants) + 1))()
        self._table[count:-1] = [constant.memory.address for constant in constants]
        self._fill = struct.Struct(f"{count}Q").pack_into
        self._steps: list[Any] = []
        self._parameters: list[Host] = []  # Keeps them alive.
        table, starts = ctypes.addressof(self._table), [start for _, start in self._places]
        for step in self._executable.steps:
            if isinstance(step, Loaded):
                words = np.frombuffer(step.numbers(starts), np.uint64).copy()
                pointers = (table + 8 * self._places[slot][0] for slot, _, _ in step.pointers)
                places = np.array([*pointers, address_of(words)], np.uint64)
                self._parameters += words, places
                self._steps.append((step.kernel, step.groups, step.group_size, address_of(places)))
            else:
                self._steps.append(step)

    def run(
        self, addresses: list[int], numbers: Sequence[Any], holders: object, record: Record | None = None
    ) -> None:
        """`holders` keep the memory at those addresses alive."""
        driver, runtime = self._driver, self._runtime
        (stream, key), before = driver.stream(), runtime.enter()
        try:
            with self._lock:
                if stream and driver.is_capturing(stream):
                    return self._run_captured(addresses, numbers, holders, stream, record is not None)
                if self._keeps_scratch:
                    addresses.append((self._kept.get(key) or self._keep_scratch(key)).address)
                elif self._can_fault:
                    addresses.append(addresses[-1] + self._parts.report)
                if record:
                    self._run_timed(addresses, numbers, record)
                elif not (self._is_replayed and self._replay(addresses, numbers, stream, key)):
                    if numbers or self._can_fault:
                        self._store(addresses.__getitem__, numbers, stream)
                    if self._has_library_calls:
                        self._enqueue(StreamQueue(driver, stream), addresses)
                    else:  # The same, for an eager call that counts its microseconds.
                        self._fill(self._table, 0, *addresses)
                        for kernel, groups, group_size, parameters in self._steps:
                            runtime.launch(kernel, groups, group_size, parameters, stream)
            if self._can_fault:
                report = np.zeros(FAULT_BYTES, np.uint8)
                runtime.copy(address_of(report), addresses[-1], FAULT_BYTES, stream)
                runtime.wait(stream)
                self._executable.check(report)
        finally:
            runtime.leave(before)

    def _keep_scratch(self, key: Hashable) -> Memory:
        if len(self._kept) >= _MOST_STREAMS:
            self._kept.clear()
        return self._kept.setdefault(key, self._driver.allocate(self._parts.nbytes))

    def _store(self, address: Callable[[int], int], numbers: Sequence[Any], stream: int) -> None:
        """Puts the host's numbers into the scratch, and clears the report."""
        words = [int.from_bytes(np.asarray(x).tobytes(), "little", signed=True) for x in numbers]
        targets = [address(self._scratch_entry) + start for start in self._parts.numbers]
        if self._can_fault:
            report = address(self._scratch_entry + 1)
            targets += range(report, report + FAULT_BYTES, 8)
        self._stores.run(words + [0] * (len(targets) - len(words)), targets, stream)

    def _enqueue(self, queue: StreamQueue, addresses: Sequence[int]) -> None:
        self._fill(self._table, 0, *addresses)
        queue.workspace = self._table[self._scratch_entry] + self._parts.workspace
        for step in self._steps:
            queue.mark()
            if type(step) is LibraryCall:
                step.function(queue, *(self._executable.view(x, self._place) for x in step.operands))
            else:
                kernel, groups, group_size, parameters = step
                self._runtime.launch(kernel, groups, group_size, parameters, queue.stream)
        queue.mark()

    def _place(self, slot: int) -> tuple[Memory, int]:
        entry, start = self._places[slot]
        return Memory(self._table[entry], None), start

    def _replay(self, addresses: list[int], numbers: Sequence[Any], stream: int, key: Hashable) -> bool:
        if key not in self._replays:
            if len(self._replays) >= _MOST_STREAMS:
                self._replays.clear()
            self._replays[key] = Replay(self._driver, self._movables, self._work)
        replay = self._replays[key]
        if (graph := replay.graph_for(addresses, self._enqueue)) is None:
            return False
        self._store(lambda i: replay.staging.places.get(i, addresses[i]), numbers, stream)
        replay.staging.copy_in(addresses, stream)
        self._runtime.launch_graph(graph, stream)
        replay.staging.copy_out(addresses, stream)
        return True

    def _run_timed(self, addresses: list[int], numbers: Sequence[Any], record: Record) -> None:
        with self._driver.queue(is_timed=True) as queue:
            started = time.perf_counter()
            self._store(addresses.__getitem__, numbers, queue.stream)
            self._enqueue(queue, addresses)
            record_steps(record, started, queue.marks())

    def _run_captured(
        self, addresses: list[int], numbers: Sequence[Any], holders: object, stream: int, is_timed: bool
    ) -> None:
        """Into the user's graph, which may outlive the plan."""
        driver, queue = self._driver, StreamQueue(self._driver, stream)
        if self._can_fault:
            driver.refuse_capture("waits to check its indices: make it outside the capture")
        if self._uses_host or is_timed:
            driver.refuse_capture("is profiled, or runs the reference on the host")
        if self._keeps_scratch:  # The graph may run on any stream.
            addresses.append(queue.allocate(self._parts.nbytes))
        self._store(addresses.__getitem__, numbers, stream)
        self._enqueue(queue, addresses)
        driver.captured[id(self._steps)] = self._steps, self._executable.constants
        if not driver.owner.follows_captures:
            driver.captured[id(queue)] = queue, holders


def _movable(array: DeviceArray, is_result: bool) -> Movable:
    """What lies between a result's elements must stay, and a reversed array starts before its address."""
    span = array.span
    fits = span.start == array.offset and (not is_result or len(span) == array.size * array.itemsize)
    return Movable("written" if is_result else "read", len(span) * fits)
