"""CTC's forward and backward variables."""

from __future__ import annotations

from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....primitives.ctc import PAIR_MULTIPLE, Trellis
from ....primitives.elementwise import in_order
from ...shared.ctc import TrellisArguments
from ...shared.steps import standing_for
from ..algorithm import CpuAlgorithm, lanes_for, tensor
from ..launch import Launch
from .kernel import trellis


class Aligning(CpuAlgorithm):
    is_backward: bool

    @property
    def name(self) -> str:
        return "trellis"

    def launch(self, step: Step, prologue: Expression) -> Launch:
        schedule = self.is_backward, min(lanes_for(prologue.operands[0].dtype), PAIR_MULTIPLE)
        arguments = TrellisArguments.of(step, prologue, tensor)
        return Launch(trellis, schedule, arguments, step.shape[1], flushes_denormals=True)


def lower(node: Node, primitive: Trellis) -> Node:
    emissions, *others = node.inputs
    emissions = emissions if emissions.strides[2] == 1 else in_order(emissions, (1, 0, 2))
    return apply(Aligning(*standing_for(node), primitive.is_backward), emissions, *others)
