"""A GPU as a back end: which algorithm computes each primitive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from ...errors import DeviceError
from ...ir.dots import Dot
from ...ir.dtypes import FLOAT32, FLOAT64
from ...ir.node import Host, Node, apply
from ...ir.plan import Expression, Formula, MemRef, Plan, Step
from ...primitives.attention import Attention, AttentionGradient
from ...primitives.contraction import Convolution, Matmul
from ...primitives.ctc import Ctc, Trellis
from ...primitives.fourier import Fourier
from ...primitives.gather import Indexed, Sample
from ...primitives.pad import Pad
from ...primitives.recurrence import Recurrence
from ...primitives.reduction import Reduce
from ...primitives.resample import Argmax, Resample, Unpool
from ...primitives.scan import Scan
from ...primitives.sort import Argsort, Sort
from .. import cache
from ..shared import long_sums
from ..shared.arguments import LibraryCall
from ..shared.ctc import lower_likelihood
from ..shared.steps import standing_for, varying_types
from . import conv, fourier
from .algorithm import GpuAlgorithm
from .attention import schedule as attention
from .ctc.schedule import Aligning
from .driver import Driver
from .elementwise.schedule import launch_elementwise
from .executable import GpuExecutable, Linked, link
from .gather import schedule as gather
from .joined.schedule import join_launches
from .launch import Launch
from .pad.schedule import Padding
from .recurrence import schedule as recurrence
from .reduce import schedule as reduce
from .resample import schedule as resample
from .sample.schedule import Sampling
from .scan import schedule as scan
from .sort import schedule as sort


class GpuBackend:
    prefers_fused_attention = False  # That kernel has no tiles in shared memory, which the GEMM has.

    def __init__(self, driver: Driver) -> None:
        self._driver, self._device = driver, driver.properties
        self.has_float64, self.memory_bytes = self._device.has_float64, self._device.memory_bytes
        self.joined_argument_bytes = self._device.argument_bytes if self._device.has_shared_memory else 0

    def identity(self) -> str:
        return f"{self._driver.dialect.name} {self._device.name}"

    def target(self, is_narrow: bool) -> object:
        libraries = (library.name for library in self._driver.libraries if library.is_installed)
        return self._driver.dialect.name, self._device, *libraries

    def algorithms(self, node: Node) -> list[str]:
        return ["direct", "matmul", *(x.name for x in self._driver.libraries if x.lower(node)), "reference"]

    def gains_by(self, node: Node, dot: Dot) -> bool:
        return False

    def lower(self, node: Node, keep_order: bool) -> Node:
        device = self._device
        match primitive := node.primitive:
            case Convolution():
                return self._in_library(node, primitive.algorithm) or conv.lower(device, node, keep_order)
            case Matmul() if long_sums.is_too_long(node):
                return long_sums.lower_matmul(node, functools.partial(self.lower, keep_order=False))
            case Matmul():
                return conv.lower_matmul(device, node)
            case Resample() | Argmax():
                return resample.lower(device, node, primitive)
            case Recurrence():
                return recurrence.lower(device, node, primitive)
            case Attention() | AttentionGradient():
                return attention.lower(device, node, primitive)
            case Fourier():
                return fourier.lower(node, primitive, functools.partial(self.lower, keep_order=False))
            case Ctc():
                return lower_likelihood(node, primitive, functools.partial(self.lower, keep_order=False))
            case Trellis():
                return apply(Aligning(*standing_for(node), device, primitive.is_backward), *node.inputs)
            case Reduce():
                return reduce.lower(device, node, primitive)
            case Scan():
                return scan.lower(device, node, primitive)
            case Sort() | Argsort():
                return sort.lower(device, node, primitive)
            case Pad():
                return apply(Padding(*standing_for(node), device, primitive), *node.inputs)
            case Sample():
                return apply(Sampling(*standing_for(node), device), *node.inputs)
            case Unpool() if y := resample.lower_unpool(device, node, primitive):
                return y
            case Indexed():
                return gather.lower(device, node, primitive)
        raise NotImplementedError(f"a GPU has no algorithm for {primitive.label()}")

    def _in_library(self, node: Node, algorithm: str) -> Node | None:
        for library in self._driver.libraries:
            if algorithm == library.name or (algorithm == "auto" and library.is_faster(node)):
                return library.lower(node)
        return None

    def launches(self, plan: Plan) -> list[Launch | LibraryCall]:
        return [self._launch(number, step) for number, step in enumerate(plan.steps)]

    def link(self, plan: Plan) -> Linked:
        return link(plan, self.launches(plan), self._driver)

    def load(self, linked: Linked, constants: Sequence[Host]) -> GpuExecutable:
        executable: GpuExecutable = self._driver.executable(linked, constants)
        return executable

    def trial(self, plan: Plan, arrays: tuple[Host, ...]) -> Callable[[], float]:
        executable = self.load(self.link(plan), plan.constants)
        return functools.partial(executable.seconds, tuple(map(self._driver.upload, arrays)))

    def kernel_counts(self) -> tuple[int, int]:
        return cache.counts()

    def _launch(self, number: int, step: Step) -> Launch | LibraryCall:
        if step.siblings:
            parts = (self._launch(number, x) for x in (step._replace(siblings=()), *step.siblings))
            return join_launches(cast(list[Launch], list(parts)))
        step = step if self.has_float64 else self._without_float64(step)
        if step.main is None or step.prologue is None:
            launch = reduce.launch_with_reductions if step.reductions else launch_elementwise
            return launch(self._device, step)
        assert isinstance(step.main.primitive, GpuAlgorithm)
        return step.main.primitive.launch(step, step.prologue, number)

    def _without_float64(self, step: Step) -> Step:
        """Narrows scalars such as Python's floats to float32. Arrays of float64 are refused."""
        expressions = [step.epilogue, *([step.prologue] if step.prologue else [])]
        results = (array for array in step.epilogue.results if array.buffer.kind == "result")
        needs_float64 = any(x.dtype == FLOAT64 for x in (*results, *step.weights))
        needs_float64 |= any(t.operation in ("sin", "cos") for x in expressions for t in x.formula.terms)
        if needs_float64 or "float64" in varying_types(*expressions):
            raise DeviceError(
                f"{self._driver.name} has no float64, which the step `{step.name}` needs: convert the arrays "
                "to float32, integers too before they are divided or averaged"
            )
        prologue = step.prologue and _narrowed(step.prologue)
        return step._replace(prologue=prologue, epilogue=_narrowed(step.epilogue))


def _narrowed(expression: Expression) -> Expression:
    def arrays(operands: tuple[MemRef, ...]) -> tuple[MemRef, ...]:
        return tuple(replace(x, dtype=FLOAT32) if x.dtype == FLOAT64 else x for x in operands)

    formula, operands, results, sums = expression
    terms = tuple(term._replace(dtype=term.dtype.replace("float64", "float32")) for term in formula.terms)
    return Expression(Formula(terms, formula.results), arrays(operands), arrays(results), sums)


class GpuDevice(Driver):
    """What a vendor's driver derives from."""

    @functools.cached_property
    def backend(self) -> GpuBackend:  # type: ignore[override,unused-ignore]
        return GpuBackend(self)
