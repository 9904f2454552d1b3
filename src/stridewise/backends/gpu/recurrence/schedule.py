"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.layout import Strides, ceil_div
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....ir.symbolic import minimum
from ....primitives.elementwise import in_order
from ....primitives.recurrence import Recurrence
from ....primitives.views import transpose
from ...shared.recurrence import Sequences, by_stage
from ...shared.steps import standing_for
from ...shared.summation import MOST_TERMS
from ..algorithm import GpuAlgorithm, lanes_for, power_of_two_above, tensor
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from .kernel import RecurrenceArguments, RecurrenceSchedule, recurrence

# Half of what OpenCL promises a work-group. It holds a block of the most items with the widest vectors.
_SHARED_BYTES = 16 << 10


class Recurring(GpuAlgorithm):
    """Its inputs are the primitive's, but r is one for each stage: (direction, depth, column)."""

    primitive: Recurrence

    @property
    def name(self) -> str:
        return "recurrence"

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        cell, (_, batch, directions, hidden) = self.primitive.cell, step.shape
        weights, itemsize = step.weights[: len(cell.stages)], step.weights[0].dtype.itemsize
        lanes = lanes_for(self.device, hidden, itemsize)
        group_size = minimum(self.device.group_size, power_of_two_above(hidden // lanes))
        blocks = ceil_div(hidden, group_size * lanes)
        shared_blocks = minimum(blocks, _SHARED_BYTES // (group_size * lanes * itemsize))
        schedule = RecurrenceSchedule(cell, lanes, blocks, shared_blocks, hidden > MOST_TERMS)
        arguments = RecurrenceArguments(
            Sequences.of(self.primitive, step, prologue, tensor),
            tuple(tensor(r, r.strides) for r in weights),
            IndexSpace.of((batch, directions)),
            hidden,
        )
        return Launch(recurrence, schedule, arguments, batch * directions, group_size)


def lower(device: Properties, node: Node, primitive: Recurrence) -> Node:
    x, r, *others = node.inputs
    weights = (in_order(transpose(w, (0, 2, 1))) for w in by_stage(primitive, r))
    return apply(Recurring(*standing_for(node), device, primitive), x, *weights, *others)
