"""How a kernel gets its arguments.

A kernel is a Python function of (builder, tasks, schedule, arguments). The schedule is fixed when it is
compiled. The arguments are a tree of tuples that the host fills with numbers and locations, and that the
kernel receives with run-time values and pointers in their places. Any other leaf, such as a `Fixed` number
or a formula, is compiled in. So a kernel's cache key comes from the tree, without tracing the kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import name_of
from ...ir.node import Host
from ...ir.plan import Buffer, Operand
from ...lang.builder import Builder
from ...lang.memory import Pointer
from ...lang.program import INDEX, Program
from ...lang.values import Value
from . import isa


class Fixed(int):
    """A number among a kernel's arguments that is compiled in."""


class Streamed(Operand):
    """An array so large that no cache would keep it."""


# Where a kernel reports a bad index, just before the arena's buffers: a flag, and the index.
FAULT = Operand(Buffer("arena"), -16, (2,), np.dtype(np.int64), (1,))


class LibraryCall(NamedTuple):
    """A step that runs in Python, on NumPy views of its operands."""

    function: Callable[..., None]
    operands: tuple[Operand, ...]


class Tasks(NamedTuple):
    """What one call of a kernel is to do, and the scratch memory of the thread that does it."""

    first: Value
    end: Value
    scratch: Pointer


@dataclass(frozen=True)
class Launch:
    """Tasks are independent. How they are cut depends on shapes alone, so any threads give the same bits."""

    kernel: Callable[[Builder, Tasks, Any, Any], None]
    schedule: object
    arguments: tuple[Any, ...]
    tasks: int
    scratch_bytes: int = 0
    flushes_denormals: bool = False
    error: Callable[[int], Exception] | None = None  # For the index that its kernel reports.

    def flatten(self) -> tuple[object, list[int | Operand | Host]]:
        """All that is compiled in, and the leaves that are passed at run time."""
        leaves: list[int | Operand | Host] = []

        def outline(tree: Any) -> object:
            if type(tree) is int:
                leaves.append(tree)
                return "int"
            if isinstance(tree, tuple):
                return tuple([outline(branch) for branch in tree])
            if isinstance(tree, (Operand, np.ndarray)):
                leaves.append(tree)
                return name_of(tree.dtype) + "!" * (type(tree) is Streamed)
            return tree

        return (self.schedule, outline(self.arguments)), leaves

    def trace(self) -> Program:
        """kernel(argument words, base addresses, first task, end, scratch). A location takes two words."""
        k = Builder(converts_halves=isa.current().name != "generic")
        words, bases = Pointer(k.parameter(), "int64"), Pointer(k.parameter(), "pointer")
        tasks = Tasks(k.parameter(INDEX), k.parameter(INDEX), Pointer(k.parameter(), "uint8"))
        loads = ((words + position).load() for position in itertools.count())

        def read(tree: Any) -> Any:
            if type(tree) is int:
                return next(loads)
            if isinstance(tree, tuple):
                branches = [read(branch) for branch in tree]
                return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
            if isinstance(tree, (Operand, np.ndarray)):
                start = (bases + next(loads)).follow("uint8") + next(loads)
                return Pointer(start.address, name_of(tree.dtype), streams=type(tree) is Streamed)
            return tree

        self.kernel(k, tasks, self.schedule, read(self.arguments))
        return k.program
