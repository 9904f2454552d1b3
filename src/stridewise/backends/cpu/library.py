"""Steps that call NumPy rather than a kernel."""

from __future__ import annotations

import numpy as np

from ...ir.node import Host, Node, Primitive, apply
from ...ir.plan import Expression, Step
from ..shared.steps import standing_for
from .algorithm import CpuAlgorithm
from .launch import LibraryCall


class LibraryAlgorithm(CpuAlgorithm):
    def compute(self, y: Host, *inputs: Host) -> None:
        """Fills `y`. The arrays are views of the plan's memory, so none may be kept."""
        raise NotImplementedError

    def launch(self, step: Step, prologue: Expression) -> LibraryCall:
        return LibraryCall(self.compute, (*step.epilogue.results, *prologue.operands, *step.weights))


class Reference(LibraryAlgorithm):
    """The plain formula, for a call that asks for it by name."""

    primitive: Primitive

    @property
    def name(self) -> str:
        return "reference"

    def compute(self, y: Host, *inputs: Host) -> None:
        with np.errstate(all="ignore"):
            y[...] = self.primitive.reference(*inputs)


def lower_reference(node: Node) -> Node:
    return apply(Reference(*standing_for(node), node.primitive), *node.inputs)
