"""A kernel with its arguments and tasks.

A kernel is a Python function of (builder, tasks, schedule, arguments).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import name_of
from ...ir.plan import Buffer, MemRef
from ...ir.symbolic import specialised
from ...lang.builder import Builder, Int, Value
from ...lang.memory import Pointer
from ...lang.program import INDEX, Function
from ...lang.vectors import at_most
from ..shared.arguments import Leaf, LibraryCall, Streamed, outline, received
from . import isa

__all__ = ["FAULT", "Launch", "LibraryCall", "Tasks"]

# Where a kernel reports a bad index, just before the arena's buffers: a flag, and the index.
FAULT = MemRef(Buffer("arena"), -16, (2,), np.dtype(np.int64), (1,))


class Tasks(NamedTuple):
    """What one call of a kernel is to do, and the scratch memory of the thread that does it."""

    first: Value
    end: Value
    scratch: Pointer
    resumes: Value  # Whether the scratch is as the task before the first left it.

    def span(self, task_size: Int, size: Int) -> tuple[Value, Value]:
        """The first and the end of these tasks' elements, where each task takes `task_size` of `size`."""
        return self.first * task_size, at_most(self.end * task_size, size)


class Launch(NamedTuple):
    """Tasks are independent. How they are cut depends on shapes alone, so any threads give the same bits."""

    kernel: Callable[[Builder, Tasks, Any, Any], None]
    schedule: Any  # Compiled in.
    arguments: Any  # A tree of tuples.
    tasks: int
    scratch_bytes: int = 0
    flushes_denormals: bool = False
    error: Callable[[int], Exception] | None = None  # For the index that its kernel reports.
    producers: tuple[Launch, ...] = ()  # Fused kernels. They run each task first, in the same scratch.
    reread_bytes: int = 0  # What it reads over and over, where that may take longer than its arithmetic.

    @property
    def stages(self) -> list[Launch]:
        return [*self.producers, self]

    def flatten(self) -> tuple[object, list[Leaf]]:
        """All that is compiled in, and the leaves that are passed at run time."""
        leaves: list[Leaf] = []
        return (specialised(self.schedule), outline(self.arguments, leaves)), leaves

    def trace(self) -> Function:
        """kernel(argument words, base addresses, *tasks). A location takes two words."""
        k, target = Builder(), isa.current()
        k.converts_halves, k.dots = target.name != "generic", target.native_dots
        k.matrix_dots = [dot for name, dot in isa.MATRIX_EXTENSIONS.items() if name in target.extensions]
        k.rounds_bfloat16 = "avx512bf16" in target.extensions
        words, bases = Pointer(k.parameter(), "int64"), Pointer(k.parameter(), "pointer")
        first, end = k.parameter(INDEX), k.parameter(INDEX)
        tasks = Tasks(first, end, Pointer(k.parameter(), "uint8"), k.parameter(INDEX) != 0)
        loads = ((words + position).load() for position in itertools.count())

        def read(leaf: Leaf) -> Value | Pointer:
            if isinstance(leaf, int):
                return next(loads)
            start = (bases + next(loads)).follow("uint8") + next(loads)
            return Pointer(start.address, name_of(leaf.dtype), streams=type(leaf) is Streamed)

        self.kernel(k, tasks, specialised(self.schedule), received(self.arguments, read))
        return k.program
