"""The CPU as a back end: which algorithm computes each primitive."""

from __future__ import annotations

from ...ir.node import Node
from ...ir.plan import Plan, Step
from ...primitives.contraction import Conv, Matmul
from ...primitives.pad import Pad
from ...primitives.reduction import Pool, Reduce
from . import jit
from .algorithms import pad, product, reduce, strips
from .algorithms.base import CpuAlgorithm
from .algorithms.map import launch_map
from .executable import CpuExecutable
from .launch import Launch


class CpuBackend:
    def lower(self, node: Node) -> Node:
        match primitive := node.primitive:
            case Conv() if strips.suits(node, primitive):
                return strips.lower_conv(node, primitive)
            case Conv():
                return product.lower_conv(node, primitive)
            case Matmul():
                return product.lower_matmul(node)
            case Pool():
                return strips.lower_pool(node, primitive)
            case Reduce():
                return reduce.lower(node, primitive)
            case Pad():
                return pad.lower(node, primitive)
        raise NotImplementedError(f"the CPU has no algorithm for {primitive.label()}")

    def link(self, plan: Plan) -> CpuExecutable:
        return CpuExecutable(plan, [_launch(step) for step in plan.steps])

    def kernel_counts(self) -> tuple[int, int]:
        return jit.counts["compiled"], jit.counts["loaded"]


def _launch(step: Step) -> Launch:
    if step.anchor is None or step.load is None:
        return launch_map(step)
    assert isinstance(step.anchor.primitive, CpuAlgorithm)
    return step.anchor.primitive.launch(step, step.load)
