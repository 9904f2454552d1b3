"""Writes a plan's launches down as the words that the scheduler walks, but with no addresses in them yet."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ....ir.layout import round_up
from ....ir.memory import CACHE_LINE
from ....ir.plan import MemRef, Plan, Step, is_light
from ....ir.symbolic import SymInt, less, maximum
from ....ir.templates import Words
from ...shared.arguments import Leaf
from .. import isa
from ..launch import FAULT, Launch, LibraryCall
from . import jit
from .executable import RUNTIME, Linked, Target, locate
from .scheduler import LaunchWord, PlanWord

# A guess at what one core does in a microsecond. Ten times too hopeful would still hear Ctrl-C in a second.
_VECTOR_OPERATIONS, _BYTES, _REREAD_BYTES = 4000, 2000, 20_000
# What the guess counts for an operation that is not light: `exp` takes about 15 operations, and `power` 100.
_HEAVY_OPERATIONS = 40
# Work is counted in arithmetic operations, and a byte of memory traffic as this many.
_BYTE_COST = 8
# A step this small, about 2 µs, is done sooner than other threads could join in.
_SHARED_COST = 100_000
# The same next to a library call, which works on a megabyte on the caller's thread alone. On Zen 2 an FFT
# takes 1.7 times as long if another core wrote half of its input.
_SHARED_COST_BESIDE_LIBRARY = _BYTE_COST << 20
# A plan this small, about 10 µs, keeps the GIL: taking it back from a busy thread costs 70 µs or more.
_TINY_COST = 300_000
# The floating-point control register with every exception masked: with denormals, and flushing them.
_FLOAT_MODES = {"x86_64": (0x1F80, 0x9FC0), "aarch64": (0, 1 << 24)}.get(isa.ARCHITECTURE, (0, 0))


def link(plan: Plan, launches: Sequence[Launch | LibraryCall]) -> Linked:
    """The words are a header, a row for each step, and then each launch's stages and arguments."""
    native = [stage for launch in launches if isinstance(launch, Launch) for stage in launch.stages]
    flattened = [launch.flatten() for launch in native]
    requests = [jit.Request(x.kernel.__name__, key, x.trace) for x, (key, _) in zip(native, flattened)]
    stages = zip(jit.names([*requests, *RUNTIME]), (leaves for _, leaves in flattened))

    arrays = 1 + plan.arguments + len(plan.results)
    buffers_at = round_up(8 * (1 + arrays) - FAULT.offset, CACHE_LINE)
    words = _Words(plan, buffers_at)
    words.numbers[PlanWord.ARRAYS], words.numbers[PlanWord.SCRATCH_AT] = arrays, buffers_at + plan.arena_bytes
    words.numbers[PlanWord.SCRATCH_BYTES] = round_up(maximum(0, *(x.scratch_bytes for x in native)), 128)
    calls = {number: x for number, x in enumerate(launches) if isinstance(x, LibraryCall)}
    for number, (launch, step) in enumerate(zip(launches, plan.steps)):
        if isinstance(launch, Launch):
            shares = is_shared(step, is_beside_library=number - 1 in calls or number + 1 in calls)
            words.add_launch(number, launch, [next(stages) for _ in launch.stages], shares)
    return Linked(
        Words.of(words.numbers),
        np.array(words.relocations, np.int64).reshape(-1, 2),
        tuple(words.targets),
        Words.of(list(map(_microseconds, plan.steps, launches))),
        calls,
        {number: x.error for number, x in enumerate(launches) if isinstance(x, Launch) and x.error},
        plan.arguments,
        buffers_at,
        less(sum(map(_cost, plan.steps)), _TINY_COST),
    )


def is_shared(step: Step, is_beside_library: bool = False) -> int:
    """Whether other threads take part in it."""
    return less(_SHARED_COST_BESIDE_LIBRARY if is_beside_library else _SHARED_COST, _cost(step))


def _cost(step: Step) -> int:
    return step.flops + _BYTE_COST * step.nbytes


class _Words:
    def __init__(self, plan: Plan, buffers_at: int) -> None:
        self.numbers = [0] * (PlanWord.LAUNCHES + len(plan.steps) * LaunchWord.SIZE)
        self.relocations: list[tuple[int, int]] = []
        self.targets: list[Target] = []
        self._plan, self._buffers_at = plan, buffers_at
        self._known: dict[object, int] = {}

    def add_launch(
        self, number: int, launch: Launch, stages: list[tuple[str, list[Leaf]]], is_shared: int
    ) -> None:
        starts = []
        for _, leaves in stages:
            starts.append(len(self.numbers))
            for leaf in leaves:
                self._add(leaf)
        row = PlanWord.LAUNCHES + number * LaunchWord.SIZE
        mode = _FLOAT_MODES[launch.flushes_denormals]
        self.numbers[row : row + LaunchWord.SIZE] = (
            8 * len(self.numbers),
            len(stages),
            0,
            launch.tasks,
            mode,
            is_shared,
        )
        self.relocations.append((row + LaunchWord.STAGES, -1))
        for (kernel, _), start in zip(stages, starts):
            self._add_address(kernel, 0)
            self._add_address(None, 8 * start)

    def _add(self, leaf: Leaf) -> None:
        if isinstance(leaf, (int, SymInt)):
            self.numbers.append(leaf)
        elif not isinstance(leaf, MemRef):
            self.numbers.append(0)
            self._add_address(leaf, 0)
        elif leaf.buffer.kind == "constant":
            self.numbers.append(0)
            self._add_address(leaf.buffer.number, leaf.offset)
        else:
            self.numbers += locate(leaf, self._plan.arguments, self._buffers_at)

    def _add_address(self, target: Target | None, offset: int) -> None:
        """None stands for the words themselves."""
        key = target if isinstance(target, (str, int)) else (id(target),)
        if target is not None and self._known.setdefault(key, len(self.targets)) == len(self.targets):
            self.targets.append(target)
        self.relocations.append((len(self.numbers), self._known.get(key, -1)))
        self.numbers.append(offset)


def _microseconds(step: Step, launch: Launch | LibraryCall) -> int:
    """About how long one core takes."""
    operations, itemsize = step.flops, 4
    for expression in filter(None, (step.prologue, step.epilogue, *(p.epilogue for p in step.producers))):
        terms, arrays = expression.formula.terms, expression.arrays
        if heavy := sum(not is_light([term.operation]) for term in terms if term.arguments):
            operations += _HEAVY_OPERATIONS * heavy * maximum(0, *(math.prod(x.shape) for x in arrays))
        itemsize = max([itemsize, *(array.dtype.itemsize for array in arrays)])
    rereading = launch.reread_bytes // _REREAD_BYTES if isinstance(launch, Launch) else 0
    arithmetic = operations // (isa.current().lanes(itemsize) * _VECTOR_OPERATIONS)
    return arithmetic + step.nbytes // _BYTES + rereading
