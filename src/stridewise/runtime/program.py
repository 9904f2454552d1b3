"""A traced graph made ready to run."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import forks
from ..interop.kind import ArrayKind
from ..ir.devices import Device, DeviceArray, Shortcut, on_host
from ..ir.memory import aligned_bytes
from ..ir.node import Argument, Host, Node, Spec, apply, walk_variables
from ..ir.symbolic import less
from ..passes.fold_constants import evaluate, fold
from . import profiling, recycling
from .size_classes import PlanCache, SizeClasses

if TYPE_CHECKING:
    from ..ir.backend import Backend, Executable
    from ..ir.plan import Workspace


# Results this large start on a page, which costs 2 µs each. No vector store is then split, and none lies just
# ahead of an input modulo 4 KB, where the core would take each load for dependent on the store before it.
_ALIGNED_SIZE = 1 << 16


@functools.cache
def cpu_backend() -> Backend:
    """`import stridewise` leaves the back end to the first plan."""
    with forks.postponed:
        from ..backends.cpu.backend import CpuBackend

        return CpuBackend()


def backend_of(device: Device | None) -> Backend:
    return device.backend if device else cpu_backend()


def result_spec(node: Node) -> Spec:
    """A result has no gaps, and the order that its node has before any algorithm is chosen."""
    return Spec.dense(node.shape, node.dtype, node.order)


class Program:
    def __init__(self, specs: Sequence[Spec], device: Device | None = None) -> None:
        self.specs, self.device = specs, device
        self._blanks = [
            (shape, dtype, None, 0, tuple(stride * dtype.itemsize for stride in strides))
            for shape, dtype, strides in specs
        ]
        size = sum(math.prod(shape) for shape, _, _ in specs)
        self.nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in specs)  # For one call.
        self._is_small = not device and less(size, _ALIGNED_SIZE * len(specs))
        self._allocators: dict[int | None, Callable[[], list[Any]]] = {}  # On a device, by count.

    def allocate(self, count: int | None = None) -> list[Host]:
        """New arrays for the results, or for the first few."""
        if self._is_small:
            return [np.ndarray(*blank) for blank in self._blanks[:count]]
        if self.device:
            if count not in self._allocators:
                self._allocators[count] = self.device.allocator(self.specs[:count])
            return self._allocators[count]()
        return [
            np.ndarray(shape, dtype, aligned_bytes(math.prod(shape) * dtype.itemsize, 4096), 0, strides)
            for shape, dtype, _, _, strides in self._blanks[:count]
        ]

    def allocate_for(self, kind: ArrayKind | None, count: int | None = None) -> list[Host]:
        """`allocate`, for results that `kind` will wrap."""
        if kind and kind.empty and not self.device:
            return list(map(kind.empty, self.specs[:count]))
        return self.allocate(count)

    def allocate_recycled(self) -> list[Host]:
        """`allocate`, with large results in memory that earlier ones have given back."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.specs]
        if self.device or max(sizes, default=0) < recycling.LEAST_BYTES:
            return self.allocate()
        blocks = (
            recycling.recycled_bytes(n) if n >= recycling.LEAST_BYTES else aligned_bytes(n) for n in sizes
        )
        return [self.view(position, block, 0) for position, block in enumerate(blocks)]

    def view(self, position: int, block: Any, offset: int) -> Any:
        """An array for that result, in a block of bytes."""
        shape, dtype, _, _, strides = self._blanks[position]
        if isinstance(block, DeviceArray):
            return DeviceArray(block.device, block.memory, block.offset + offset, shape, dtype, strides)
        return np.ndarray(shape, dtype, block, offset, strides)

    def run(self, arguments: Iterable[Host], results: Sequence[Host]) -> None:
        raise NotImplementedError

    def shortcut(self, arguments: Sequence[Any]) -> Shortcut | None:
        """After a run on these arguments, if their device has one."""
        return None

    def explain(self) -> str:
        raise NotImplementedError


@dataclass(eq=False)
class NativeProgram(Program):
    """Plain data, which may hold symbols. It runs once they have been filled in."""

    specs: Sequence[Spec]
    device: Device | None
    linked: Any
    constants: tuple[Node | Host, ...]  # A node's value lasts as long as it does, so all plans share that.
    summary: profiling.Summary

    def __post_init__(self) -> None:
        super().__init__(self.specs, self.device)
        self.nbytes += self.summary.arena_bytes
        self._executable: Executable | None = None
        self._steps: list[profiling.StepSummary] = []

    def load(self) -> Executable:
        backend, started = backend_of(self.device), time.perf_counter()
        before, folded = backend.kernel_counts(), iter(fold([x for x in self.constants if type(x) is Node]))
        constants = [next(folded) if isinstance(x, Node) else x for x in self.constants]
        self._executable = backend.load(self.linked, constants)
        if (after := backend.kernel_counts()) != before:
            profiling.record_compile(started, 0, before, after)
        return self._executable

    @property
    def steps(self) -> list[profiling.StepSummary]:
        self._steps = self._steps or self.summary.steps()
        return self._steps

    def run(self, arguments: Iterable[Host], results: Sequence[Host]) -> None:
        executable = self._executable or self.load()
        if profiling.active:
            executable.run_timed((*arguments, *results), profiling.recorder(self.steps))
        else:
            executable.run((*arguments, *results))

    def shortcut(self, arguments: Sequence[Any]) -> Shortcut | None:
        return self.device.shortcut(self._executable, arguments, self.specs) if self.device else None

    def explain(self) -> str:
        steps = enumerate(self.steps, 1)
        rows = [(str(i), s.name, profiling.show_shape(s.shape), s.algorithm) for i, s in steps]
        buffers, constants = self.summary.arena_bytes / 1e6, sum(x.nbytes for x in self.constants) / 1e6
        totals = f"{len(rows)} steps, {buffers:.2f} MB of buffers, {constants:.2f} MB of constants"
        return f"{profiling.table(('#', 'step', 'result', 'algorithm'), rows, '><<<')}\n{totals}"


def native_program(
    outputs: Sequence[Node],
    specs: Sequence[Spec | None],
    arguments: int,
    started: float,
    tune: bool = False,
    device: Device | None = None,
    workspace: Workspace | None = None,
) -> NativeProgram:
    """A result with no spec takes any layout. `started` is when tracing began, for the profile."""
    backend, (make_plan, choose) = backend_of(device), _planning()
    before, chooser = backend.kernel_counts(), functools.partial(choose, backend, tune)
    plan, nodes = make_plan(outputs, specs, arguments, backend, chooser, workspace)
    linked = backend.link(plan)
    constants = tuple(node if node.is_constant else table for node, table in zip(nodes, plan.constants))
    profiling.record_compile(started, 1, before, backend.kernel_counts())
    return NativeProgram(plan.results, device, linked, constants, profiling.Summary.of(plan))


def _planning() -> tuple[Any, Any]:
    """A process that finds its plans stored never imports the passes."""
    with forks.postponed:
        from ..passes.pipeline import make_plan
        from .tuning import choose

    return make_plan, choose


class ReferenceProgram(Program):
    """The graph as it was traced, one NumPy formula after another."""

    def __init__(self, outputs: Sequence[Node], specs: Sequence[Spec], device: Device | None = None) -> None:
        super().__init__(specs, device)
        self._outputs = outputs

    def run(self, arguments: Iterable[Host], results: Sequence[Any]) -> None:
        values = evaluate(self._outputs, list(map(on_host, arguments)))
        for result, value, spec in zip(results, values, self.specs):
            if self.device:
                copy_into(result, self.device.upload(value.astype(spec.dtype), spec))
            else:
                result[...] = value

    def explain(self) -> str:
        nodes = [node for node in walk_variables(self._outputs) if node.inputs]
        rows = [
            (str(i), n.primitive.label(), profiling.show_shape(n.shape), "reference")
            for i, n in enumerate(nodes, 1)
        ]
        return profiling.table(("#", "step", "result", "algorithm"), rows, "><<<")


_copies = PlanCache[Program]()
_copy_classes = SizeClasses[Program]()


def copy_into(target: Any, source: Any) -> None:
    """For two arrays of one shape on one device."""
    if not isinstance(target, DeviceArray):
        target[...] = source
        return

    def plan(specs: Sequence[Spec]) -> Program:
        argument, result = apply(Argument(0, specs[0])), specs[1]
        assert argument.shape == result.shape
        return native_program([argument], [result], 1, time.perf_counter(), device=target.device)

    specs = Spec.of(source), Spec.of(target)  # type: ignore[arg-type]
    if (program := _copies.get((specs, target.device))) is None:
        program = _copies.keep((specs, target.device), _copy_classes.for_arrays(target.device, specs, plan))
    results: list[Any] = [target]
    program.run([source], results)
