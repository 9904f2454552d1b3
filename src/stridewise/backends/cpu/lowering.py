"""Which algorithm computes each primitive, and which kernel runs each step."""

from __future__ import annotations

import functools

from ...ir.dots import Dot
from ...ir.layout import ceil_div
from ...ir.node import Node
from ...ir.plan import Plan, Step
from ...primitives.attention import Attention, AttentionGradient
from ...primitives.contraction import Convolution, Matmul, terms_of
from ...primitives.ctc import Ctc, Trellis
from ...primitives.fourier import Fourier
from ...primitives.gather import Indexed, Sample
from ...primitives.pad import Pad
from ...primitives.recurrence import Recurrence
from ...primitives.reduction import Reduce
from ...primitives.resample import Argmax, Resample, Unpool
from ...primitives.scan import Scan
from ...primitives.sort import Argsort, Sort
from ..shared import long_sums
from ..shared.ctc import lower_likelihood
from . import conv, fourier, sort, thin_products
from .algorithm import CpuAlgorithm
from .attention import schedule as attention
from .ctc import schedule as ctc
from .elementwise.schedule import launch_elementwise
from .gather import schedule as gather
from .gemm import schedule as gemm
from .gemm.tiling import needs_matrices, suits_matrices
from .launch import Launch, LibraryCall
from .pad import schedule as pad
from .recurrence import schedule as recurrence
from .reduce import schedule as reduce
from .resample import schedule as resample
from .runtime import linking
from .runtime.executable import Linked
from .sample import schedule as sample
from .scan import schedule as scan


def algorithms(node: Node) -> list[str]:
    assert isinstance(node.primitive, Convolution)
    return conv.names(node.primitive)


def gains_by(node: Node, dot: Dot) -> bool:
    if not isinstance(node.primitive, Matmul):
        return conv.gains_by(node, dot)
    words = ceil_div(terms_of(node), dot.group)
    return not needs_matrices(dot) or suits_matrices(dot, words, words)


def lower(node: Node, keep_order: bool) -> Node:
    match primitive := node.primitive:
        case Convolution():
            return conv.lower(node, keep_order)
        case Matmul() if thin_products.suits_transposing(node):
            return thin_products.lower_transposed(node, functools.partial(lower, keep_order=False))
        case Matmul() if thin_products.suits_reducing(node):
            return thin_products.lower_reduction(node)
        case Matmul() if long_sums.is_too_long(node):
            return long_sums.lower_matmul(node, functools.partial(lower, keep_order=False))
        case Matmul():
            return gemm.lower_matmul(node)
        case Resample() | Argmax():
            return resample.lower(node, primitive)
        case Sample():
            return sample.lower(node)
        case Recurrence():
            return recurrence.lower(node, primitive)
        case Attention():
            return attention.lower(node, primitive)
        case AttentionGradient():
            return attention.lower_gradient(node, primitive)
        case Fourier():
            return fourier.lower(node, primitive)
        case Ctc():
            return lower_likelihood(node, primitive, functools.partial(lower, keep_order=False))
        case Trellis():
            return ctc.lower(node, primitive)
        case Reduce():
            return reduce.lower(node, primitive)
        case Scan():
            return scan.lower(node, primitive)
        case Sort() | Argsort():
            return sort.lower(node, primitive)
        case Pad():
            return pad.lower(node, primitive)
        case Unpool() if y := resample.lower_unpool(node, primitive):
            return y
        case Indexed():
            return gather.lower(node, primitive)
    raise NotImplementedError(f"the CPU has no algorithm for {primitive.label()}")


def link(plan: Plan) -> Linked:
    return linking.link(plan, [_launch(step) for step in plan.steps])


def _launch(step: Step) -> Launch | LibraryCall:
    if step.main is None or step.prologue is None:
        return reduce.launch_with_reductions(step) if step.reductions else launch_elementwise(step)
    assert isinstance(step.main.primitive, CpuAlgorithm)
    return step.main.primitive.launch(step, step.prologue)
