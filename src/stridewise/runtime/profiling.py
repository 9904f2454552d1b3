"""The profiler. While it is off, a call's only cost is finding `active` empty."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.layout import Shape
from ..ir.node import Host
from ..ir.plan import Plan
from ..ir.symbolic import minimum
from ..ir.templates import Words

# A trace keeps this many events, about 30 MB, so that a profile can stay on. Totals go on counting.
_MOST_EVENTS = 200_000

active: list[Profile] = []


@dataclass
class StepProfile:
    """One step of a plan. `flops` and `bytes` are those of one call, and `seconds` is for all calls."""

    name: str
    shape: Shape
    algorithm: str
    flops: int
    bytes: int
    calls: int = 0
    seconds: float = 0.0
    share: float = 0.0

    @property
    def gflops(self) -> float:
        """GFLOP/s, counting the operations of the plain formula."""
        return self.flops * self.calls / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbps(self) -> float:
        """GB/s, counting each array that the step reads or writes once."""
        return self.bytes * self.calls / self.seconds / 1e9 if self.seconds else 0.0


class StepSummary(NamedTuple):
    name: str
    shape: Shape
    algorithm: str
    flops: int
    nbytes: int


class Summary(NamedTuple):
    """All that is shown of a plan, in a form that is quick to fill in for a new size."""

    labels: tuple[tuple[str, str, int], ...]  # Each step's name, algorithm and number of axes.
    numbers: Host  # Each step's flops, bytes and lengths.
    arena_bytes: int

    @staticmethod
    def of(plan: Plan) -> Summary:
        numbers = [n for step in plan.steps for n in (minimum(step.flops, 1 << 62), step.nbytes, *step.shape)]
        labels = tuple((step.name, step.algorithm, len(step.shape)) for step in plan.steps)
        return Summary(labels, Words.of(numbers), plan.arena_bytes)

    def steps(self) -> list[StepSummary]:
        numbers, steps = iter(self.numbers.tolist()), []
        for name, algorithm, ndim in self.labels:
            flops, nbytes, *shape = itertools.islice(numbers, 2 + ndim)
            steps.append(StepSummary(name, tuple(shape), algorithm, flops, nbytes))
        return steps


class _Event(NamedTuple):
    step: StepProfile | None  # None for compiling.
    start: float
    end: float
    thread: int


class Profile:
    """Records what runs, on any thread, while its `with` block does."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0
        self.plans = self.kernels_compiled = self.kernels_loaded = 0
        # By identity, which holding the step keeps.
        self._steps: dict[int, tuple[StepSummary, StepProfile]] = {}
        self._events: list[_Event] = []

    def __enter__(self) -> Profile:
        active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active.remove(self)

    @property
    def seconds(self) -> float:
        """The time in steps, which leaves compiling out."""
        return sum(record.seconds for _, record in list(self._steps.values()))

    @property
    def steps(self) -> list[StepProfile]:
        """In the order in which they first ran."""
        records, total = [record for _, record in list(self._steps.values())], self.seconds
        for record in records:
            record.share = record.seconds / total if total else 0.0
        return records

    def __str__(self) -> str:
        steps = self.steps
        compiling = (
            f"Compiling: {self.compile_seconds * 1e3:.1f} ms, not counted above ({self.plans} planned, "
            f"{self.kernels_compiled} kernels compiled, {self.kernels_loaded} loaded from the cache)"
        )
        if not steps:
            return f"No steps ran.\n{compiling}"
        kinds: dict[str, list[StepProfile]] = defaultdict(list)
        for step in steps:
            kinds[step.algorithm].append(step)
        slowest = sorted(enumerate(steps, 1), key=lambda numbered: -numbered[1].seconds)
        by_step = [(str(i), s.name, show_shape(s.shape), s.algorithm, *_figures([s])) for i, s in slowest]
        ranked = sorted(kinds.items(), key=lambda kind: -sum(step.seconds for step in kind[1]))
        by_kind = [(name, str(len(part)), *_figures(part)) for name, part in [*ranked, ("all", steps)]]
        figures = ("calls", "ms", "share", "GFLOP/s", "GB/s")
        return "\n\n".join([
            table(("#", "step", "result", "algorithm", *figures), by_step, "><<<>>>>>"),
            table(("algorithm", "steps", *figures), by_kind, "<>>>>>>"),
            compiling,
        ])  # fmt: skip

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto and chrome://tracing open."""
        import json

        origin = min((event.start for event in self._events), default=0.0)
        events = []
        for step, start, end, thread in self._events:
            event: dict[str, Any] = {"name": "compile", "cat": "compile"}
            if step:
                details = {"shape": step.shape, "flops": step.flops, "bytes": step.bytes}
                event = {"name": step.name, "cat": step.algorithm, "args": details}
            times = {"ph": "X", "ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            events.append(event | times | {"pid": os.getpid(), "tid": thread})
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)

    def _record_step(self, step: StepSummary, start: float, end: float) -> None:
        if id(step) not in self._steps:
            self._steps[id(step)] = step, StepProfile(*step)
        _, record = self._steps[id(step)]
        record.calls += 1
        record.seconds += end - start
        self._record_event(record, start, end)

    def _record_compile(self, start: float, end: float, plans: int, compiled: int, loaded: int) -> None:
        self.compile_seconds += end - start
        self.plans += plans
        self.kernels_compiled += compiled
        self.kernels_loaded += loaded
        self._record_event(None, start, end)

    def _record_event(self, step: StepProfile | None, start: float, end: float) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append(_Event(step, start, end, threading.get_native_id()))


def profile() -> Profile:
    """Use as `with sw.profile() as p:`, then `print(p)`, read `p.steps` or `p.save("trace.json")`."""
    return Profile()


def record_compile(started: float, plans: int, before: tuple[int, int], after: tuple[int, int]) -> None:
    """`before` and `after` are the back end's counts of kernels."""
    for profile in active:
        profile._record_compile(
            started, time.perf_counter(), plans, after[0] - before[0], after[1] - before[1]
        )


def recorder(steps: Sequence[StepSummary]) -> Callable[[int, float, float], None]:
    def record(number: int, start: float, end: float) -> None:
        for profile in active:
            profile._record_step(steps[number], start, end)

    return record


def _figures(steps: Sequence[StepProfile]) -> tuple[str, ...]:
    seconds = sum(step.seconds for step in steps)
    return (
        str(sum(step.calls for step in steps)),
        f"{seconds * 1e3:.3f}",
        f"{sum(step.share for step in steps):.1%}",
        f"{sum(step.gflops * step.seconds for step in steps) / (seconds or 1):.1f}",
        f"{sum(step.gbps * step.seconds for step in steps) / (seconds or 1):.1f}",
    )


def show_shape(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "scalar"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> str:
    lines = [heading, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    cells = (
        (f"{cell:{side}{width}}" for cell, side, width in zip(line, alignments, widths)) for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in cells)


if os.environ.get("STRIDEWISE_PROFILE", "") not in ("", "0"):
    atexit.register(print, Profile().__enter__(), file=sys.stderr)
