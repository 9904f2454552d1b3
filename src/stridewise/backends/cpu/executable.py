"""A plan linked to its kernels: a table that the scheduler walks with no Python in between."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.arrays import CACHE_LINE, address_of, aligned_bytes
from ...ir.layout import ceil_div, round_up
from ...ir.node import Host
from ...ir.plan import Operand, Plan, Step
from . import isa, jit, pool, scheduler
from .launch import FAULT, Launch, LibraryCall

# Work is counted in arithmetic operations, and a byte of memory traffic as this many.
_BYTE_COST = 8
# A plan returns to Python after this much work, about 0.1 s of one core, so that Ctrl-C is heard.
_SEGMENT_COST = 8e9
# A step this small, about 2 µs, is done sooner than other threads could join in.
_SHARED_COST = 1e5
# A plan this small, about 10 µs, keeps the GIL: taking it back from a busy thread costs 70 µs or more.
_TINY_COST = 3e5

# The floating-point control register with every exception masked: with denormals, and flushing them.
_FLOAT_MODES = {"x86_64": (0x1F80, 0x9FC0), "aarch64": (0, 1 << 24)}.get(isa.ARCHITECTURE, (0, 0))

_RUNTIME = jit.Request("run", (), scheduler.run), jit.Request("serve", (), scheduler.serve)

# Arenas that no call is using. There are as many as calls have ever run at once.
_arenas: list[Host] = []


class _Segment(NamedTuple):
    """Launches that run in one native call, and what Python then does with the call's arrays."""

    first: int
    end: int
    then: Callable[[tuple[Host, ...]], None] | None = None


class CpuExecutable:
    def __init__(self, plan: Plan, launches: Sequence[Launch | LibraryCall]) -> None:
        self._plan = plan
        self._tables: list[Host] = []  # What the launches point to.
        arrays = 1 + plan.arguments + len(plan.results)
        self._buffers_at = round_up(8 * (1 + arrays) - FAULT.offset, CACHE_LINE)
        self._scratch_at = self._buffers_at + plan.arena_bytes
        native = [launch for launch in launches if isinstance(launch, Launch)]
        self._scratch_bytes = round_up(max((launch.scratch_bytes for launch in native), default=0), 128)
        self._can_fault = any(launch.error for launch in native)

        flattened = [launch.flatten() for launch in native]
        requests = [
            jit.Request(launch.kernel.__name__, key, launch.trace)
            for launch, (key, _) in zip(native, flattened)
        ]
        linked = zip(jit.functions([*requests, *_RUNTIME]), (leaves for _, leaves in flattened))
        words = [arrays, *_object_offsets(), self._scratch_at, self._scratch_bytes]
        costs: list[float] = []
        self._steps: list[list[_Segment]] = []
        for step, launch in zip(plan.steps, launches):
            if isinstance(launch, LibraryCall):
                self._steps.append([_Segment(len(costs), len(costs), functools.partial(self._call, launch))])
                continue
            kernel, leaves = next(linked)
            arguments = self._keep(
                np.array([word for leaf in leaves for word in self._words(leaf)], np.int64)
            )
            check = launch.error and functools.partial(_check, self._buffers_at + FAULT.offset, launch.error)
            pieces = min(ceil_div(_cost(step), int(_SEGMENT_COST)), launch.tasks) or 1
            self._steps.append([_Segment(i, i + 1, check) for i in range(len(costs), len(costs) + pieces)])
            for first, end in itertools.pairwise(launch.tasks * i // pieces for i in range(pieces + 1)):
                is_shared = _cost(step) >= _SHARED_COST
                words += kernel, arguments, first, end, _FLOAT_MODES[launch.flushes_denormals], is_shared
                costs.append(_cost(step) / pieces)
        self._address = self._keep(np.array(words, np.int64))
        self._segments = _joined([segment for step in self._steps for segment in step], costs)
        self._enter = _entry(holds_gil=sum(costs) < _TINY_COST)

    def run(self, arrays: tuple[Any, ...], segments: Iterable[_Segment] | None = None) -> None:
        threads = pool.current()
        arena = _borrow(self._scratch_at + threads.size * self._scratch_bytes)
        try:
            arrays = (arena, *arrays)
            if self._can_fault:
                arena[self._buffers_at + FAULT.offset] = 0
            for first, end, then in segments or self._segments:
                self._enter(self._address, first, end, threads.address, arrays)
                if then:
                    then(arrays)
        finally:
            _arenas.append(arena)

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

    def _call(self, call: LibraryCall, arrays: tuple[Host, ...]) -> None:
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

    def _words(self, leaf: int | Operand | Host) -> tuple[int, ...]:
        """A location is (entry in the table of base addresses, offset). Entry 0 is null."""
        if isinstance(leaf, int):
            return (leaf,)
        if not isinstance(leaf, Operand):
            return 0, self._keep(leaf)
        kind, number = leaf.buffer
        if kind == "constant":
            return 0, address_of(self._plan.constants[number]) + leaf.offset
        if kind == "arena":
            return 1, self._buffers_at + leaf.offset
        return 2 + number + (self._plan.arguments if kind == "result" else 0), leaf.offset


def _cost(step: Step) -> int:
    return step.flops + _BYTE_COST * step.nbytes


def _check(at: int, error: Callable[[int], Exception], arrays: tuple[Host, ...]) -> None:
    if arrays[0][at]:
        raise error(int(arrays[0][at : at + 16].view(np.int64)[1]))


def _joined(segments: Sequence[_Segment], costs: Sequence[float]) -> list[_Segment]:
    joined, total = [_Segment(0, 0)], 0.0
    for first, end, then in segments:
        cost = sum(costs[first:end])
        if joined[-1].then or (total and total + cost > _SEGMENT_COST):
            joined.append(_Segment(first, first))
            total = 0.0
        joined[-1], total = _Segment(joined[-1].first, end, then), total + cost
    return joined


def _borrow(size: int) -> Host:
    try:
        if len(arena := _arenas.pop()) >= size:
            return arena
        del arena  # Freed before its successor is made.
    except IndexError:
        pass
    return aligned_bytes(size, 128)


@functools.cache
def _entry(holds_gil: bool) -> Callable[..., None]:
    prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    return prototype(None, pointer, number, number, pointer, ctypes.py_object)(
        jit.function("run", (), scheduler.run)
    )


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
