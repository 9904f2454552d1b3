"""The CPU as a back end."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType

from ...ir.dots import Dot
from ...ir.node import Host, Node
from ...ir.plan import Plan
from .. import cache, forks
from . import isa
from .runtime.executable import CpuExecutable, Linked


class CpuBackend:
    has_float64, prefers_fused_attention, joined_argument_bytes = True, True, 0

    def __init__(self) -> None:
        isa.current()  # It checks STRIDEWISE_ISA.
        try:  # Twice the memory leaves room for swap and mapped files.
            self.memory_bytes = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, ValueError, OSError):  # Windows does not say, and refuses in time by itself.
            self.memory_bytes = 1 << 44

    def identity(self) -> str:
        return f"cpu {isa.host_cpu()} {isa.current().name}"

    def target(self, is_narrow: bool) -> object:
        target = isa.current()
        return isa.TRIPLE, isa.portable(target), (target.dots, target.matrix_dots) if is_narrow else ()

    def gains_by(self, node: Node, dot: Dot) -> bool:
        return dot in isa.current().dots and _lowering().gains_by(node, dot)

    def algorithms(self, node: Node) -> list[str]:
        return _lowering().algorithms(node)  # type: ignore[no-any-return]

    def lower(self, node: Node, keep_order: bool) -> Node:
        return _lowering().lower(node, keep_order)  # type: ignore[no-any-return]

    def link(self, plan: Plan) -> Linked:
        return _lowering().link(plan)  # type: ignore[no-any-return]

    def load(self, linked: Linked, constants: Sequence[Host]) -> CpuExecutable:
        return CpuExecutable(linked, constants)

    def trial(self, plan: Plan, arrays: tuple[Host, ...]) -> Callable[[], None]:
        return functools.partial(self.load(self.link(plan), plan.constants).run, arrays)

    def kernel_counts(self) -> tuple[int, int]:
        return cache.counts()


@functools.cache
def _lowering() -> ModuleType:
    """A process that finds its plans stored imports no algorithm."""
    with forks.postponed:
        from . import lowering

    return lowering
