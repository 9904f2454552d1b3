"""Attention and its gradients. A kernel serves one width of head, and any numbers of heads and tokens."""

from __future__ import annotations

from ....ir.dtypes import name_of
from ....ir.layout import ceil_div
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Step
from ....primitives.attention import Attention, AttentionGradient, Weighting
from ...shared.attention import as_stored, tensors
from ...shared.steps import standing_for
from ..algorithm import GpuAlgorithm, bind, over_items, tensor
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from .kernel import AttentionArguments, AttentionSchedule, Role, softmax_statistics, weighted_sum

# For a work-item's sums. Blocked summation doubles them, and with a token's own channels they fit the usual
# 255 registers.
_SUM_BYTES = 128
_GRADIENTS: tuple[Role, ...] = "dq", "dk", "dv"


class Attending(GpuAlgorithm):
    """Its inputs are the primitive's and then, unless it computes them, the statistics."""

    weighting: Weighting
    role: Role

    @property
    def name(self) -> str:
        return "attention"

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        arrays, (*leading, tokens, columns) = [*prologue.operands, *step.weights], step.shape
        statistics = None if self.role == "statistics" else arrays.pop()
        q, k, v, *_ = arrays
        parts = ceil_div(int(columns) * step.main.dtype.itemsize, _SUM_BYTES)
        widths = int(q.shape[-1]), int(v.shape[-1]), ceil_div(int(columns), parts)
        schedule = AttentionSchedule(self.weighting, self.role, name_of(step.main.dtype), *widths)
        arguments = AttentionArguments(
            tensors(self.weighting, arrays, tensor),
            statistics and tensor(statistics, statistics.strides),
            bind(step.epilogue, lambda array: array.strides),
            IndexSpace.of((*leading, parts, tokens)),
            leading=tuple(leading),
            queries=q.shape[-2],
            keys=k.shape[-2],
            channels=widths[:2],
        )
        kernel = weighted_sum if statistics else softmax_statistics
        return over_items(self.device, kernel, schedule, arguments, arguments.space.size)


def lower(device: Properties, node: Node, primitive: Attention | AttentionGradient) -> Node:
    """Equal applications are one node, so a result and its gradients share their statistics."""
    weighting, inputs = primitive.weighting, [*map(as_stored, node.inputs[:3]), *node.inputs[3:]]
    x = weighting.named(inputs)
    spec = Spec.dense((*x.q.shape[:-1], 2), node.dtype)
    finding = Attending("softmax statistics", 0, spec, device, weighting, "statistics")
    statistics = apply(finding, x.q, x.k, x.v, *x.scales, *x.masks, *x.dropout)
    role = _GRADIENTS[primitive.position] if isinstance(primitive, AttentionGradient) else "y"
    return apply(Attending(*standing_for(node), device, weighting, role), *inputs, statistics)
