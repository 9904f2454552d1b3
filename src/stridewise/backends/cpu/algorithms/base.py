"""What the CPU's algorithms share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ....ir.backend import Algorithm
from ....ir.dtypes import DType
from ....ir.layout import Shape, Strides, channels_last
from ....ir.node import Node, Spec
from ....ir.plan import Expression, Operand, Step
from ....primitives.elementwise import in_order
from .. import isa
from ..kernels.access import Fused, Tensor
from ..launch import Fixed, Launch

# A large step offers at least this many tasks, so that it fills a large machine and balances on a small one.
MANY_TASKS = 64
# Elements in a task that is bound by memory: a few microseconds, against about 0.1 µs to claim it.
TASK_ELEMENTS = 8192


@dataclass(frozen=True)
class CpuAlgorithm(Algorithm):
    title: str
    work: int
    result: Spec

    def infer(self, *inputs: Node) -> Spec:
        return self.result

    def label(self) -> str:
        return self.title

    def flops(self, node: Node) -> int:
        return self.work

    def launch(self, step: Step, load: Expression) -> Launch:
        raise NotImplementedError

    def partial_sums(self, node: Node) -> int | None:
        """Into how many parts its tasks cut a side sum over the spatial axes, if it can make one."""
        return None


def identity_of(node: Node, channels_last_result: bool = False) -> tuple[str, int, Spec]:
    """The first three fields of an algorithm that stands for `node`."""
    spec = Spec.dense(node.shape, node.dtype, channels_last(node.ndim)) if channels_last_result else node.spec
    return node.primitive.label(), node.primitive.flops(node), spec


def lanes_for(dtype: DType) -> int:
    return isa.current().lanes(max(dtype.itemsize, 4))


def lanes_for_formulas(*expressions: Expression) -> int:
    """A vector of the widest type in them."""
    wide = any(term.dtype.endswith("64") for expression in expressions for term in expression.formula.terms)
    return isa.current().lanes(8 if wide else 4)


def with_channels_inside(x: Node) -> Node:
    """`x` itself if vectors can run along its channels, and a channels-last copy otherwise."""
    return x if x.strides[1] == 1 or x.shape[1] == 1 else in_order(x, channels_last(x.ndim))


Run = tuple[int, ...]


def extent(shape: Shape, run: Run) -> int:
    return math.prod(shape[axis] for axis in run)


def stride_along(array: Operand, run: Run) -> int:
    moving = [axis for axis in run if array.shape[axis] > 1]
    return array.strides[(moving or run)[-1]] if run else 0


def tensor(array: Operand, strides: Strides, tiled: bool = False) -> Tensor:
    """Compiles in what changes the instructions: a last stride of 0 or 1, and in a tile a row stride of 0."""
    if not any(strides):
        return Tensor(array, (Fixed(0),) * len(strides))
    *outer, last = strides
    if tiled and outer[-1] == 0:
        outer[-1] = Fixed(0)
    return Tensor(array, (*outer, Fixed(last) if last in (0, 1) else last))


def bind(expression: Expression, strides: Callable[[Operand], Strides], tiled: bool = False) -> Fused:
    """The expression as a kernel sees it, given each array's strides along the kernel's axes."""

    def result(array: Operand, along: Strides) -> Tensor:
        *outer, last = along
        return Tensor(array, (*outer, Fixed(1) if last in (0, 1) else last))  # Only a single cell has a 0.

    def partial(array: Operand) -> Tensor:
        *outer, _, last = strides(replace(array, strides=array.strides[:2] + (0,) * len(array.strides[2:])))
        return result(array, (array.strides[2], *outer, Fixed(0), last))

    return Fused(
        expression.formula,
        tuple(tensor(array, strides(array), tiled) for array in expression.operands),
        tuple(result(array, strides(array)) for array in expression.results),
        tuple(map(partial, expression.sums)),
    )
