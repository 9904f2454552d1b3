"""A linked plan at one set of sizes: a table that the scheduler walks with no Python in between."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.layout import round_up
from ....ir.memory import address_of
from ....ir.node import Host
from ....ir.plan import MemRef
from ..launch import FAULT, LibraryCall
from . import arenas, jit, pool, scheduler
from .scheduler import LaunchWord, PlanWord

# A plan returns to Python this often, so that Ctrl-C is heard.
_SEGMENT_SECONDS = 0.1
# A long launch's slices start this much too short, and grow by no more: its first tasks may be quick ones.
_GROWTH = 4

_RUN = jit.Request("run", (), scheduler.run)
RUNTIME = _RUN, pool.SERVE, pool.WAKE

Target = str | int | Host  # A kernel's name, a constant's number, or a table.


class Linked(NamedTuple):
    words: Host
    relocations: Host  # Rows of a word's position, and the target whose address it lacks. -1 is the words.
    targets: tuple[Target, ...]
    microseconds: Host  # A guess for each step.
    library_calls: dict[int, LibraryCall]  # By step.
    errors: dict[int, Callable[[int], Exception]]
    arguments: int
    buffers_at: int  # In the arena.
    is_tiny: int


def locate(array: MemRef, arguments: int, buffers_at: int) -> tuple[int, int]:
    """Its entry among the base addresses, of which entry 0 is null, and its offset. It is no constant."""
    kind, number = array.buffer
    if kind == "arena":
        return 1, buffers_at + array.offset
    return 2 + number + (arguments if kind == "result" else 0), array.offset


class _Segment(NamedTuple):
    """Steps that run in one native call, and what Python then does with the call's arrays."""

    first: int
    end: int
    then: Callable[[CpuExecutable, tuple[Host, ...], pool.Team], None] | None = None


class CpuExecutable:
    def __init__(self, linked: Linked, constants: Sequence[Host]) -> None:
        self._linked, self._constants = linked, constants
        self._words = words = linked.words.copy()
        self._address = address_of(words)
        targets = [constants[x] if type(x) is int else x for x in (*linked.targets, words)]
        addresses = [jit.address(x) if type(x) is str else _data_of(x) for x in targets]
        words[linked.relocations[:, 0]] += np.array(addresses, np.int64)[linked.relocations[:, 1]]
        words[PlanWord.ITEMS_AT], words[PlanWord.DATA_AT] = _object_offsets()
        self._scratch_at, self._scratch_bytes = words[PlanWord.SCRATCH_AT : PlanWord.LAUNCHES].tolist()
        self._fault_at = linked.buffers_at + FAULT.offset if linked.errors else 0
        self._segments = self._cut()
        self._enter = _entry(holds_gil=bool(linked.is_tiny))

    def _cut(self) -> list[_Segment]:
        """Short steps are joined, and a long one has a segment of its own."""
        linked, segments, first, total = self._linked, list[_Segment](), 0, 0.0
        for step, seconds in enumerate((linked.microseconds / 1e6).tolist()):
            total += seconds
            if step in linked.library_calls or seconds > _SEGMENT_SECONDS:
                run = CpuExecutable._call if step in linked.library_calls else CpuExecutable._run_in_slices
                segments.append(_Segment(first, step, functools.partial(run, step=step)))
                first, total = step + 1, 0.0
            elif total > _SEGMENT_SECONDS:
                segments.append(_Segment(first, step))
                first, total = step, seconds
            if step in linked.errors:
                segments.append(_Segment(first, step + 1, functools.partial(CpuExecutable._check, step=step)))
                first, total = step + 1, 0.0
        return [*segments, _Segment(first, len(linked.microseconds))]

    def run(self, arrays: tuple[Any, ...], segments: Iterable[_Segment] | None = None) -> None:
        threads = pool.current()
        arena, free_list = arenas.borrow(self._scratch_at + threads.pool_size * self._scratch_bytes)
        try:
            arrays = (arena, *arrays)
            if self._fault_at:
                arena[self._fault_at] = 0
            for first, end, then in segments or self._segments:
                self._enter(self._address, first, end, threads.address, arrays)
                if then:
                    then(self, arrays, threads)
        finally:
            free_list.append(arena)

    def run_timed(self, arrays: tuple[Any, ...], record: Callable[[int, float, float], None]) -> None:
        times = [0.0] * (len(self._linked.microseconds) + 1)

        def one_at_a_time() -> Iterable[_Segment]:
            for first, end, then in self._segments:
                for step in range(first, end):
                    times[step] = time.perf_counter()
                    yield _Segment(step, step + 1)
                times[end] = time.perf_counter()
                yield _Segment(end, end, then)

        self.run(arrays, one_at_a_time())
        for number, (start, end) in enumerate(itertools.pairwise(times)):
            record(number, start, end)

    def _run_in_slices(self, arrays: tuple[Host, ...], threads: pool.Team, step: int) -> None:
        """Runs one long launch, as many tasks at a time as the clock says fill a segment."""
        row = self._words[PlanWord.LAUNCHES + step * LaunchWord.SIZE :][: LaunchWord.SIZE]
        plan = np.concatenate([self._words[: PlanWord.LAUNCHES], row])
        launch = plan[PlanWord.LAUNCHES :]
        first, tasks = 0, int(launch[LaunchWord.END])
        count = tasks * _SEGMENT_SECONDS / (self._linked.microseconds[step] / 1e6) / _GROWTH
        while first < tasks:
            count = round_up(max(1, int(count)), threads.size)  # No thread is left without a task.
            launch[LaunchWord.FIRST], launch[LaunchWord.END] = first, min(first + count, tasks)
            started = time.perf_counter()
            self._enter(address_of(plan), 0, 1, threads.address, arrays)
            first += count
            count *= _SEGMENT_SECONDS / max(time.perf_counter() - started, _SEGMENT_SECONDS / _GROWTH)

    def _call(self, arrays: tuple[Host, ...], _: pool.Team, step: int) -> None:
        call, views = self._linked.library_calls[step], []
        for operand in call.operands:
            interface = {
                "data": (self.address_of(operand, arrays), False),
                "shape": operand.shape,
                "strides": tuple(stride * operand.dtype.itemsize for stride in operand.strides),
                "typestr": operand.dtype.str,
                "version": 3,
            }
            views.append(np.asarray(types.SimpleNamespace(__array_interface__=interface)))
        call.function(*views)

    def _check(self, arrays: tuple[Host, ...], _: pool.Team, step: int) -> None:
        if (report := arrays[0][self._fault_at : self._fault_at + 16])[0]:
            raise self._linked.errors[step](int(report.view(np.int64)[1]))

    def address_of(self, array: MemRef, arrays: tuple[Host, ...]) -> int:
        if array.buffer.kind == "constant":
            return address_of(self._constants[array.buffer.number]) + array.offset
        entry, offset = locate(array, self._linked.arguments, self._linked.buffers_at)
        return address_of(arrays[entry - 1]) + offset


def _data_of(array: Any) -> int:
    return ctypes.c_uint64.from_address(id(array) + _object_offsets()[1]).value


@functools.cache
def _entry(holds_gil: bool) -> Callable[..., None]:
    prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    return prototype(None, pointer, number, number, pointer, ctypes.py_object)(jit.function(*_RUN))


@functools.cache
def _object_offsets() -> tuple[int, int]:
    """Where a tuple keeps its items and an array its data pointer. Asking NumPy costs 1 µs an array."""
    items, data = tuple.__basicsize__, object.__basicsize__
    array = np.empty(1)
    holder = (array,)
    found = [ctypes.c_void_p.from_address(id(o) + at).value for o, at in ((holder, items), (array, data))]
    if found != [id(array), address_of(array)]:
        raise RuntimeError(
            "Stridewise needs CPython's layout of tuples and NumPy's of arrays, and found another"
        )
    return items, data
