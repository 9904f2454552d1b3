"""The CPU as a back end: which algorithm computes each primitive."""

from __future__ import annotations

from ...ir.node import Node
from ...ir.plan import Plan, Step
from ...primitives.contraction import Convolution, Matmul
from ...primitives.gather import Indexed
from ...primitives.pad import Pad
from ...primitives.pool import Pool
from ...primitives.reduction import Reduce
from . import isa, jit
from .algorithms import conv, gather, pad, planes, product, reduce, strips
from .algorithms.base import CpuAlgorithm, has_few_channels
from .algorithms.map import launch_map
from .executable import CpuExecutable
from .launch import Launch, LibraryCall


class CpuBackend:
    def identity(self) -> str:
        return f"cpu {isa.host_cpu()} {isa.current().name}"

    def algorithms(self, node: Node) -> list[str]:
        assert isinstance(node.primitive, Convolution)
        return conv.names(node.primitive)

    def lower(self, node: Node, keep_order: bool) -> Node:
        match primitive := node.primitive:
            case Convolution():
                return conv.lower(node, keep_order)
            case Matmul():
                return product.lower_matmul(node)
            case Pool():
                y = (
                    planes.lower_pool(node, primitive, keep_order)
                    if has_few_channels(node.shape[1], node.dtype)
                    else None
                )
                return y or strips.lower_pool(node, primitive, keep_order)
            case Reduce():
                return reduce.lower(node, primitive)
            case Pad():
                return pad.lower(node, primitive)
            case Indexed():
                return gather.lower(node, primitive)
        raise NotImplementedError(f"the CPU has no algorithm for {primitive.label()}")

    def link(self, plan: Plan) -> CpuExecutable:
        return CpuExecutable(plan, [_launch(step) for step in plan.steps])

    def kernel_counts(self) -> tuple[int, int]:
        return jit.counts["compiled"], jit.counts["loaded"]


def _launch(step: Step) -> Launch | LibraryCall:
    if step.anchor is None or step.load is None:
        return launch_map(step)
    assert isinstance(step.anchor.primitive, CpuAlgorithm)
    return step.anchor.primitive.launch(step, step.load)
