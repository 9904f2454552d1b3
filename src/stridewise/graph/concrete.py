"""A trace that has values, for gradients outside `compile`.

The function runs on every call, so it may branch. Its arrays are still nodes, and are computed, fused, when
Python asks for a value or the function ends. Equal graphs are the same nodes, so they find their plan again.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir.arrays import ArrayKind, as_argument, kind_of
from ..ir.devices import on_host
from ..ir.dtypes import DType
from ..ir.node import Argument, Host, Node, Spec, apply, substitute, walk
from ..primitives.views import reapply
from .capture import Captures
from .program import NativeProgram, PlanCache, result_spec
from .tracing import Trace

_programs = PlanCache[NativeProgram]()

# Work is put off, so an array that the function edits after using it would be read too late. A small one,
# such as a mask that a loop refills, is therefore copied.
_SMALL = 1024


class ConcreteTrace(Trace):
    """Arrays and floats that the function meets become arguments: so a new one plans nothing anew."""

    def __init__(self) -> None:
        super().__init__(Captures())
        self.known: dict[Node, Host] = {}
        self.kind: ArrayKind | None = None

    def fork(self) -> ConcreteTrace:
        """A trace that starts with these values, and whose own can be dropped with it."""
        trace = ConcreteTrace()
        trace.known, trace.kind = dict(self.known), self.kind
        trace.device, trace._is_placed = self.device, self._is_placed
        return trace

    def capture(self, value: Any, what: str) -> Node:
        self.kind = self.kind or kind_of(value)
        array = as_argument(value, what)
        self.place(array, what)
        is_copied = array.size <= _SMALL and isinstance(array, np.ndarray)
        return self._argument(array.copy(order="K") if is_copied else array)

    def number(self, value: float, dtype: DType) -> Node:
        if type(value) is int:
            return super().number(value, dtype)
        with np.errstate(over="ignore"):
            return self._argument(np.array(value, dtype))

    def _argument(self, array: Host) -> Node:
        node = apply(Argument(len(self.known), Spec.of(array)))
        self.known[node] = array
        return node

    def value(self, node: Node) -> Host:
        if node not in self.known:
            self.compute([], keep=[node])
        return on_host(self.known[node])

    def compute(self, outputs: Sequence[Node], keep: Sequence[Node] = ()) -> list[Host]:
        """New arrays for the outputs. The nodes to `keep` become known, in whatever layout suits."""
        started, nodes = time.perf_counter(), (*outputs, *keep)
        leaves = tuple(node for node in walk(nodes, self.known.__contains__) if node in self.known)
        arrays = [self.known[node] for node in leaves]
        key = nodes, len(outputs), leaves, tuple(array.strides for array in arrays), self.device
        if (program := _programs.get(key)) is None:
            given = {
                node: apply(Argument(i, Spec.of(array)))
                for i, (node, array) in enumerate(zip(leaves, arrays))
            }
            specs = [*map(result_spec, outputs), *(None for _ in keep)]
            program = _programs.keep(
                key,
                NativeProgram(
                    substitute(nodes, given, reapply), specs, len(arrays), started, device=self.device
                ),
            )
        results = program.allocate()
        program.run(arrays, results)
        self.known.update(zip(keep, results[len(outputs) :]))
        return results[: len(outputs)]
