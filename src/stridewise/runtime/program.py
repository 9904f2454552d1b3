"""A traced graph made ready to run, for one set of argument specs."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from ..backends import forks
from ..interop.kind import ArrayKind
from ..ir.devices import Device, DeviceArray, on_host
from ..ir.memory import aligned_bytes
from ..ir.node import Argument, Host, Node, Spec, apply, walk_variables
from ..passes.fold_constants import evaluate
from . import profiling, recycling

if TYPE_CHECKING:
    from ..ir.backend import Backend
    from ..ir.plan import Workspace

T = TypeVar("T")

# Results this large start on a page, which costs 2 µs each. No vector store is then split, and none lies just
# ahead of an input modulo 4 KB, where the core would take each load for dependent on the store before it.
_ALIGNED_SIZE = 1 << 16


@functools.cache
def cpu_backend() -> Backend:
    """`import stridewise` leaves the back end, and the passes, to the first plan."""
    with forks.postponed:
        from ..backends.cpu.backend import CpuBackend
        from ..passes import pipeline  # noqa: F401
        from . import tuning  # noqa: F401

        return CpuBackend()


def backend_of(device: Device | None) -> Backend:
    return device.backend if device else cpu_backend()


def result_spec(node: Node) -> Spec:
    """A result has no gaps, and the order that its node has before any algorithm is chosen."""
    return Spec.dense(node.shape, node.dtype, node.order)


class Program:
    def __init__(self, specs: Sequence[Spec], device: Device | None = None) -> None:
        self.specs, self._device = specs, device
        self._blanks = [
            (shape, dtype, None, 0, tuple(stride * dtype.itemsize for stride in strides))
            for shape, dtype, strides in specs
        ]
        size = sum(math.prod(shape) for shape, _, _ in specs)
        self._is_small = not device and size < _ALIGNED_SIZE * len(specs)

    def allocate(self, count: int | None = None) -> list[Host]:
        """New arrays for the results, or for the first few."""
        if self._is_small:
            return [np.ndarray(*blank) for blank in self._blanks[:count]]
        if self._device:
            arrays: list[Any] = list(map(self._device.empty, self.specs[:count]))
            return arrays
        return [
            np.ndarray(shape, dtype, aligned_bytes(math.prod(shape) * dtype.itemsize, 4096), 0, strides)
            for shape, dtype, _, _, strides in self._blanks[:count]
        ]

    def allocate_for(self, kind: ArrayKind | None, count: int | None = None) -> list[Host]:
        """`allocate`, for results that `kind` will wrap."""
        if kind and kind.empty and not self._device:
            return list(map(kind.empty, self.specs[:count]))
        return self.allocate(count)

    def allocate_recycled(self) -> list[Host]:
        """`allocate`, with large results in memory that earlier ones have given back."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.specs]
        if self._device or max(sizes, default=0) < recycling.LEAST_BYTES:
            return self.allocate()
        blocks = (
            recycling.recycled_bytes(n) if n >= recycling.LEAST_BYTES else aligned_bytes(n) for n in sizes
        )
        return [self.view(position, block, 0) for position, block in enumerate(blocks)]

    def view(self, position: int, block: Host, offset: int) -> Host:
        """An array for that result, in a block of bytes."""
        shape, dtype, _, _, strides = self._blanks[position]
        return np.ndarray(shape, dtype, block, offset, strides)

    def run(self, arguments: Iterable[Host], results: Sequence[Host]) -> None:
        raise NotImplementedError

    def explain(self) -> str:
        raise NotImplementedError


class NativeProgram(Program):
    def __init__(
        self,
        outputs: Sequence[Node],
        specs: Sequence[Spec | None],
        arguments: int,
        started: float,
        tune: bool = False,
        device: Device | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        """A result with no spec takes any layout. `started` is when tracing began, for the profile."""
        backend = backend_of(device)
        from ..passes.pipeline import make_plan
        from .tuning import choose

        before, chooser = backend.kernel_counts(), functools.partial(choose, backend, tune)
        # Holding the constant nodes is what lets the next shape find them already folded and packed.
        self.plan, self._constants = make_plan(outputs, specs, arguments, backend, chooser, workspace)
        super().__init__(self.plan.results, device)
        self._executable = backend.link(self.plan)
        compiled, loaded = (now - then for now, then in zip(backend.kernel_counts(), before))
        for profile in profiling.active:
            profile._record_compile(started, time.perf_counter(), compiled, loaded)

    def run(self, arguments: Iterable[Host], results: Sequence[Host]) -> None:
        if profiling.active:
            self._executable.run_timed((*arguments, *results), profiling.recorder(self.plan.steps))
        else:
            self._executable.run((*arguments, *results))

    def explain(self) -> str:
        plan = self.plan
        rows = [
            (str(i), s.name, profiling.show_shape(s.shape), s.algorithm) for i, s in enumerate(plan.steps, 1)
        ]
        buffers, constants = plan.arena_bytes / 1e6, sum(array.nbytes for array in plan.constants) / 1e6
        totals = f"{len(rows)} steps, {buffers:.2f} MB of buffers, {constants:.2f} MB of constants"
        return f"{profiling.table(('#', 'step', 'result', 'algorithm'), rows, '><<<')}\n{totals}"


class ReferenceProgram(Program):
    """The graph as it was traced, one NumPy formula after another."""

    def __init__(self, outputs: Sequence[Node], specs: Sequence[Spec], device: Device | None = None) -> None:
        super().__init__(specs, device)
        self._outputs = outputs

    def run(self, arguments: Iterable[Host], results: Sequence[Any]) -> None:
        values = evaluate(self._outputs, list(map(on_host, arguments)))
        for result, value, spec in zip(results, values, self.specs):
            if self._device:
                copy_into(result, self._device.upload(value.astype(spec.dtype), spec))
            else:
                result[...] = value

    def explain(self) -> str:
        nodes = [node for node in walk_variables(self._outputs) if node.inputs]
        rows = [
            (str(i), n.primitive.label(), profiling.show_shape(n.shape), "reference")
            for i, n in enumerate(nodes, 1)
        ]
        return profiling.table(("#", "step", "result", "algorithm"), rows, "><<<")


class PlanCache(dict[object, T], Generic[T]):
    """Forgets its oldest entry when it is full. Kernels stay loaded, so planning again is quick."""

    CAPACITY = 256

    def keep(self, key: object, value: T) -> T:
        for oldest in list(self)[: max(0, len(self) + 1 - self.CAPACITY)]:
            self.pop(oldest, None)
        self[key] = value
        return value


_copies = PlanCache[Program]()


def copy_into(target: Any, source: Any) -> None:
    """For two arrays of one shape on one device."""
    if not isinstance(target, DeviceArray):
        target[...] = source
        return
    key = specs = Spec.of(source), Spec.of(target), target.device  # type: ignore[arg-type]
    if (program := _copies.get(key)) is None:
        argument, started = apply(Argument(0, specs[0])), time.perf_counter()
        program = _copies.keep(key, NativeProgram([argument], [specs[1]], 1, started, device=target.device))
    results: list[Any] = [target]
    program.run([source], results)
