"""A trace that has values, for gradients outside `compile`.

The function runs on every call, so it may branch. Its arrays are still nodes, and are computed, fused, when
Python asks for a value or the function ends. Equal graphs are the same nodes, so they find their plan again.

Since work is put off, each array is copied as the function uses it: a loop may refill one buffer.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from ..interop.arrays import Location, as_argument, kind_of, locate
from ..interop.kind import ArrayKind
from ..ir.devices import on_host
from ..ir.dtypes import DType
from ..ir.node import Argument, Host, Node, Spec, apply, substitute, walk
from ..primitives.views import reapply
from ..runtime.program import NativeProgram, native_program, result_spec
from ..runtime.size_classes import PlanCache
from ..runtime.snapshots import same_bits, snapshot
from ..trace.tracing import Trace

_programs = PlanCache[NativeProgram]()


class ConcreteTrace(Trace):
    """Arrays and floats that the function meets become arguments: so a new one plans nothing anew."""

    def __init__(self, copies: bool = True) -> None:
        """It needs no `copies` if none of the user's code will run before the results are computed."""
        super().__init__()
        self._copies = copies
        self._snapshots: dict[Location, tuple[weakref.ref[Any], Node]] = {}
        self.known: dict[Node, Host] = {}
        self.kind: ArrayKind | None = None

    def fork(self) -> ConcreteTrace:
        """A trace that starts with these values, for a pullback. Its own can be dropped with it."""
        trace = ConcreteTrace(copies=False)
        trace.known, trace.kind = dict(self.known), self.kind
        trace._arguments = self._arguments
        trace.device, trace._is_placed = self.device, self._is_placed
        return trace

    def capture(self, value: Any, what: str) -> Node:
        self.kind = self.kind or kind_of(value)
        array = as_argument(value, what)
        self.place(array, what)
        if not self._copies:
            return self._argument(array)
        location, owner = locate(value, array)
        old_owner, node = self._snapshots.get(location, (None, None))
        if not (old_owner and node and old_owner() is owner() and same_bits(array, self.known[node])):
            node = self._argument(snapshot(array))
            self._snapshots[location] = owner, node
        return node

    def is_unchanged(self, value: Any, node: Node) -> bool:
        return not self._copies or same_bits(as_argument(value, "an argument"), self.known[node])

    def retain(self, nodes: Container[Node]) -> None:
        """Keeps only the values of these nodes, and none in memory of the user's."""
        self.known = {node: array for node, array in self.known.items() if node in nodes}
        if not self._copies:
            self.known |= {node: snapshot(x) for node, x in self.known.items() if not node.inputs}

    def number(self, value: float, dtype: DType) -> Node:
        if type(value) is int:
            return super().number(value, dtype)
        with np.errstate(over="ignore"):
            return self._argument(np.array(value, dtype))

    def _argument(self, array: Host) -> Node:
        node = self.argument(Spec.of(array)).node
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
                native_program(
                    substitute(nodes, given, reapply), specs, len(arrays), started, device=self.device
                ),
            )
        results = program.allocate_for(self.kind) if self.kind else program.allocate_recycled()
        program.run(arrays, results)
        self.known.update(zip(keep, results[len(outputs) :]))
        return results[: len(outputs)]
