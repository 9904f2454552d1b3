"""CTC's forward and backward variables."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.layout import Strides
from ....ir.node import Node
from ....ir.plan import Expression, Step
from ...shared.ctc import TrellisArguments
from ..algorithm import GpuAlgorithm, tensor
from ..launch import Launch
from .kernel import trellis

# One block holds a sentence in characters. It is fixed, so that a longer target compiles nothing.
_GROUP_SIZE = 128


class Aligning(GpuAlgorithm):
    is_backward: bool

    @property
    def name(self) -> str:
        return "trellis"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        arguments = TrellisArguments.of(step, prologue, tensor)
        items = min(self.device.group_size, _GROUP_SIZE)
        return Launch(trellis, self.is_backward, arguments, step.shape[1], items)
