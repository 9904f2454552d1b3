"""A plan linked to its kernels: a table that the scheduler walks with no Python in between."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.layout import round_up
from ....ir.memory import CACHE_LINE, address_of
from ....ir.node import Host
from ....ir.plan import MemRef, Plan, Step, is_light
from .. import isa
from ..launch import FAULT, Launch, LibraryCall
from . import arenas, jit, pool, scheduler
from .scheduler import LaunchWord, PlanWord

# A plan returns to Python this often, so that Ctrl-C is heard.
_SEGMENT_SECONDS = 0.1
# A guess at what one core does in a second. Being ten times too hopeful would still answer within a second.
_VECTOR_OPERATIONS, _BYTES = 4e9, 2e9
# What the guess counts for an operation that is not light: `exp` takes about 15 operations, and `power` 100.
_HEAVY_OPERATIONS = 40
# A long launch's slices start this much too short, and grow by no more: its first tasks may be quick ones.
_GROWTH = 4

# Work is counted in arithmetic operations, and a byte of memory traffic as this many.
_BYTE_COST = 8
# A step this small, about 2 µs, is done sooner than other threads could join in.
_SHARED_COST = 1e5
# A plan this small, about 10 µs, keeps the GIL: taking it back from a busy thread costs 70 µs or more.
_TINY_COST = 3e5

# The floating-point control register with every exception masked: with denormals, and flushing them.
_FLOAT_MODES = {"x86_64": (0x1F80, 0x9FC0), "aarch64": (0, 1 << 24)}.get(isa.ARCHITECTURE, (0, 0))

_RUN = jit.Request("run", (), scheduler.run)


class _Segment(NamedTuple):
    """Launches that run in one native call, and what Python then does with the call's arrays."""

    first: int
    end: int
    then: Callable[[tuple[Host, ...], pool.Pool], None] | None = None


class CpuExecutable:
    def __init__(self, plan: Plan, launches: Sequence[Launch | LibraryCall]) -> None:
        self._plan = plan
        self._tables: list[Host] = []  # What the launches point to.
        arrays = 1 + plan.arguments + len(plan.results)
        self._buffers_at = round_up(8 * (1 + arrays) - FAULT.offset, CACHE_LINE)
        self._scratch_at = self._buffers_at + plan.arena_bytes
        native = [stage for launch in launches if isinstance(launch, Launch) for stage in launch.stages]
        self._scratch_bytes = round_up(max((launch.scratch_bytes for launch in native), default=0), 128)
        self._can_fault = any(launch.error for launch in native)

        flattened = [launch.flatten() for launch in native]
        requests = [jit.Request(x.kernel.__name__, key, x.trace) for x, (key, _) in zip(native, flattened)]
        kernels = jit.functions([*requests, _RUN, pool.SERVE, pool.WAKE])
        linked = zip(kernels, (leaves for _, leaves in flattened))
        header = [arrays, *_object_offsets(), self._scratch_at, self._scratch_bytes]
        words = [*header]
        seconds: list[float] = []  # For each launch among the words.
        self._steps: list[list[_Segment]] = []
        for step, launch in zip(plan.steps, launches):
            at = len(seconds)
            if isinstance(launch, LibraryCall):
                self._steps.append([_Segment(at, at, functools.partial(self._call, launch))])
                continue
            stages: list[int] = []
            for kernel, leaves in itertools.islice(linked, len(launch.stages)):
                arguments = np.array([word for leaf in leaves for word in self._words(leaf)], np.int64)
                stages += kernel, self._keep(arguments)
            mode, is_shared = _FLOAT_MODES[launch.flushes_denormals], _cost(step) >= _SHARED_COST
            table = self._keep(np.array(stages, np.int64))
            row = [table, len(launch.stages), 0, launch.tasks, mode, is_shared]
            if (guess := _seconds(step)) > _SEGMENT_SECONDS:
                segments = [_Segment(at, at, functools.partial(self._run_in_slices, header + row, guess))]
            else:
                segments = [_Segment(at, at + 1)]
                words += row
                seconds.append(guess)
            if launch.error:
                check = functools.partial(_check, self._buffers_at + FAULT.offset, launch.error)
                segments.append(_Segment(len(seconds), len(seconds), check))
            self._steps.append(segments)
        self._address = self._keep(np.array(words, np.int64))
        self._segments = _joined([segment for step in self._steps for segment in step], seconds)
        self._enter = _entry(holds_gil=sum(map(_cost, plan.steps)) < _TINY_COST)

    def run(self, arrays: tuple[Any, ...], segments: Iterable[_Segment] | None = None) -> None:
        threads = pool.current()
        arena, free_list = arenas.borrow(self._scratch_at + threads.size * self._scratch_bytes)
        try:
            arrays = (arena, *arrays)
            if self._can_fault:
                arena[self._buffers_at + FAULT.offset] = 0
            for first, end, then in segments or self._segments:
                self._enter(self._address, first, end, threads.address, arrays)
                if then:
                    then(arrays, threads)
        finally:
            free_list.append(arena)

    def run_timed(self, arrays: tuple[Any, ...], record: Callable[[int, float, float], None]) -> None:
        times: list[float] = []

        def one_at_a_time() -> Iterable[_Segment]:
            for segments in self._steps:
                times.append(time.perf_counter())
                yield from segments
            times.append(time.perf_counter())

        self.run(arrays, one_at_a_time())
        for number, (start, end) in enumerate(itertools.pairwise(times)):
            record(number, start, end)

    def _run_in_slices(
        self, words: list[int], seconds: float, arrays: tuple[Host, ...], threads: pool.Pool
    ) -> None:
        """Runs a plan of one long launch, as many tasks at a time as the clock says fill a segment."""
        plan = np.array(words, np.int64)
        launch = plan[PlanWord.LAUNCHES :]
        first, tasks = 0, int(launch[LaunchWord.END])
        count = tasks * _SEGMENT_SECONDS / seconds / _GROWTH
        while first < tasks:
            count = round_up(max(1, int(count)), threads.size)  # No thread is left without a task.
            launch[LaunchWord.FIRST], launch[LaunchWord.END] = first, min(first + count, tasks)
            started = time.perf_counter()
            self._enter(address_of(plan), 0, 1, threads.address, arrays)
            first += count
            count *= _SEGMENT_SECONDS / max(time.perf_counter() - started, _SEGMENT_SECONDS / _GROWTH)

    def _call(self, call: LibraryCall, arrays: tuple[Host, ...], _: pool.Pool) -> None:
        views = []
        for operand in call.operands:
            entry, offset = self._words(operand)
            interface = {
                "data": (offset + (address_of(arrays[entry - 1]) if entry else 0), False),
                "shape": operand.shape,
                "strides": tuple(stride * operand.dtype.itemsize for stride in operand.strides),
                "typestr": operand.dtype.str,
                "version": 3,
            }
            views.append(np.asarray(types.SimpleNamespace(__array_interface__=interface)))
        call.function(*views)

    def _keep(self, table: Host) -> int:
        self._tables.append(table)
        return address_of(table)

    def _words(self, leaf: int | MemRef | Host) -> tuple[int, ...]:
        """A location is (entry in the table of base addresses, offset). Entry 0 is null."""
        if isinstance(leaf, int):
            return (leaf,)
        if not isinstance(leaf, MemRef):
            return 0, self._keep(leaf)
        kind, number = leaf.buffer
        if kind == "constant":
            return 0, address_of(self._plan.constants[number]) + leaf.offset
        if kind == "arena":
            return 1, self._buffers_at + leaf.offset
        return 2 + number + (self._plan.arguments if kind == "result" else 0), leaf.offset


def _cost(step: Step) -> int:
    return step.flops + _BYTE_COST * step.nbytes


def _seconds(step: Step) -> float:
    """About how long one core takes."""
    operations, itemsize = step.flops, 4
    for expression in filter(None, (step.prologue, step.epilogue, *(p.epilogue for p in step.producers))):
        terms, arrays = expression.formula.terms, expression.arrays
        heavy = sum(not is_light([term.operation]) for term in terms if term.arguments)
        elements = max((math.prod(array.shape) for array in arrays), default=0)
        operations += _HEAVY_OPERATIONS * heavy * elements
        itemsize = max([itemsize, *(array.dtype.itemsize for array in arrays)])
    return operations / isa.current().lanes(itemsize) / _VECTOR_OPERATIONS + step.nbytes / _BYTES


def _check(at: int, error: Callable[[int], Exception], arrays: tuple[Host, ...], _: pool.Pool) -> None:
    if arrays[0][at]:
        raise error(int(arrays[0][at : at + 16].view(np.int64)[1]))


def _joined(segments: Sequence[_Segment], seconds: Sequence[float]) -> list[_Segment]:
    joined, total = [_Segment(0, 0)], 0.0
    for first, end, then in segments:
        more = sum(seconds[first:end])
        if joined[-1].then or total + more > _SEGMENT_SECONDS:
            joined.append(_Segment(first, first))
            total = 0.0
        joined[-1], total = _Segment(joined[-1].first, end, then), total + more
    return joined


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
