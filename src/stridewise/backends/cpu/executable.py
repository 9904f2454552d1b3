"""A plan linked to its kernels: a table that the scheduler walks with no Python in between."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...ir.arrays import address_of, aligned_bytes
from ...ir.layout import ceil_div, round_up
from ...ir.node import Host
from ...ir.plan import Operand, Plan, Step
from . import isa, jit, pool, scheduler
from .launch import Launch

# Work is counted in arithmetic operations, and a byte of memory traffic as this many.
_BYTE_COST = 8
# A plan returns to Python after this much work, about 0.1 s of one core, so that Ctrl-C is heard.
_SEGMENT_COST = 8e9
# A plan this small, about 10 µs, keeps the GIL: taking it back from a busy thread costs 70 µs or more.
_TINY_COST = 3e5

# The floating-point control register with every exception masked: with denormals, and flushing them.
_FLOAT_MODES = {"x86_64": (0x1F80, 0x9FC0), "aarch64": (0, 1 << 24)}.get(isa.ARCHITECTURE, (0, 0))

# Arenas that no call is using. There are as many as calls have ever run at once.
_arenas: list[Host] = []


class CpuExecutable:
    def __init__(self, plan: Plan, launches: Sequence[Launch]) -> None:
        self._plan = plan
        self._tables: list[Host] = []  # What the launches point to.
        arrays = 1 + plan.arguments + len(plan.results)
        self._buffers_at = round_up(8 * (1 + arrays), 64)
        self._scratch_at = self._buffers_at + plan.arena_bytes
        self._scratch_bytes = round_up(max((launch.scratch_bytes for launch in launches), default=0), 128)

        words = [arrays, *_object_offsets(), self._scratch_at, self._scratch_bytes]
        costs: list[float] = []
        self._step_starts = [0]
        for step, launch in zip(plan.steps, launches):
            parameters, leaves = launch.flatten()
            kernel = jit.function(launch.kernel.__name__, parameters, launch.trace)
            arguments = self._keep(
                np.array([word for leaf in leaves for word in self._words(leaf)], np.int64)
            )
            pieces = min(ceil_div(_cost(step), int(_SEGMENT_COST)), launch.tasks) or 1
            for first, end in itertools.pairwise(launch.tasks * i // pieces for i in range(pieces + 1)):
                words += kernel, arguments, first, end, _FLOAT_MODES[launch.flushes_denormals]
                costs.append(_cost(step) / pieces)
            self._step_starts.append(len(costs))
        self._address = self._keep(np.array(words, np.int64))
        self._segments = _segments(costs)
        self._enter = _entry(holds_gil=sum(costs) < _TINY_COST)

    def run(self, arrays: tuple[Any, ...]) -> None:
        self._run(arrays, self._segments)

    def run_timed(self, arrays: tuple[Any, ...], record: Callable[[int, float, float], None]) -> None:
        times: list[float] = []

        def one_at_a_time() -> Iterable[tuple[int, int]]:
            for first, end in itertools.pairwise(self._step_starts):
                times.append(time.perf_counter())
                for launch in range(first, end):
                    yield launch, launch + 1
            times.append(time.perf_counter())

        self._run(arrays, one_at_a_time())
        for number, (start, end) in enumerate(itertools.pairwise(times)):
            record(number, start, end)

    def _run(self, arrays: tuple[Any, ...], segments: Iterable[tuple[int, int]]) -> None:
        threads = pool.current()
        arena = _borrow(self._scratch_at + threads.size * self._scratch_bytes)
        try:
            arrays = (arena, *arrays)
            for first, end in segments:
                self._enter(self._address, first, end, threads.address, arrays)
        finally:
            _arenas.append(arena)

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


def _segments(costs: Sequence[float]) -> list[tuple[int, int]]:
    starts, total = [0], 0.0
    for launch, cost in enumerate(costs):
        if total and total + cost > _SEGMENT_COST:
            starts.append(launch)
            total = 0.0
        total += cost
    return list(itertools.pairwise([*starts, len(costs)]))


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
