"""What the CPU's algorithms share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ....ir.backend import Algorithm
from ....ir.dtypes import DType, name_of
from ....ir.layout import Order, Shape, Strides, channels_last, merge_axes
from ....ir.node import Node, Spec
from ....ir.plan import Expression, Formula, Operand, Step, Term
from ....primitives.elementwise import in_order
from ....primitives.geometry import Window, Windows
from .. import isa
from ..kernels.access import Fused, Tensor
from ..launch import Fixed, Launch, LibraryCall, Streamed

# A large step offers at least this many tasks, so that it fills a large machine and balances on a small one.
MANY_TASKS = 64
# Elements in a task that is bound by memory: a few microseconds, against about 0.1 µs to claim it.
TASK_ELEMENTS = 8192
# An array this large has left the last cache by the time that it is read.
_STREAMED_BYTES = 24 << 20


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

    def launch(self, step: Step, load: Expression) -> Launch | LibraryCall:
        raise NotImplementedError

    def partial_sums(self, node: Node) -> int | None:
        """Into how many parts its tasks cut a side sum over the spatial axes, if it can make one."""
        return None


def identity_of(node: Node, order: Order | None = None) -> tuple[str, int, Spec]:
    """The first three fields of an algorithm that stands for `node`, and leaves its result in that order."""
    spec = node.spec if order is None else Spec.dense(node.shape, node.dtype, order)
    return node.primitive.label(), node.primitive.flops(node), spec


def lanes_for(dtype: DType) -> int:
    return isa.current().lanes(max(dtype.itemsize, 4))


def lanes_for_formulas(*expressions: Expression) -> int:
    """A vector of the widest type in them. What is made of scalars alone takes no lanes."""
    wide = False
    for formula, operands, results, _ in expressions:
        varies: list[bool] = []
        for operation, dtype, arguments, number in formula.terms:
            is_array = operation == "anchor" or (
                operation == "operand" and any(operands[int(number)].strides)
            )
            varies.append(is_array or any(varies[position] for position in arguments))
            wide |= varies[-1] and dtype.endswith("64")
        wide |= any(result.dtype.itemsize == 8 for result in results)
    return isa.current().lanes(8 if wide else 4)


def has_few_channels(channels: int, dtype: DType) -> bool:
    return 2 * channels <= lanes_for(dtype) or channels < 4 <= lanes_for(dtype)


def is_channels_first(x: Node) -> bool:
    return x.strides[-1] == 1 and x.order[-1] != 1


def has_even_pixels(shape: Shape, arrays: Sequence[Strides]) -> bool:
    """Whether each array steps through all the spatial axes with one stride."""
    return len(merge_axes(shape, range(2, len(shape)), arrays)) <= 1


def in_three_axes(windows: Windows) -> Windows:
    return (Window(1, 1),) * (3 - len(windows)) + windows


def with_channels_inside(x: Node) -> Node:
    """`x` itself if vectors can run along its channels, and a channels-last copy otherwise."""
    return x if x.strides[1] == 1 or x.shape[1] == 1 else in_order(x, channels_last(x.ndim))


Run = tuple[int, ...]


def extent(shape: Shape, run: Run) -> int:
    return math.prod(shape[axis] for axis in run)


def stride_along(array: Operand | Node, run: Run) -> int:
    moving = [axis for axis in run if array.shape[axis] > 1]
    return array.strides[(moving or run)[-1]] if run else 0


def small_stride(stride: int) -> int:
    """Compiled in if a vector at that stride is a few whole vectors and a shuffle."""
    return Fixed(stride) if 0 <= stride <= 4 else stride


def reading(array: Operand) -> Expression:
    return Expression(Formula((Term("operand", name_of(array.dtype)),), (0,)), (array,))


def tensor(array: Operand, strides: Strides, tiled: bool = False) -> Tensor:
    """Compiles in what changes the instructions: a small last stride, and in a tile a row stride of 0."""
    if not any(strides):
        return Tensor(array, (Fixed(0),) * len(strides))
    *outer, last = strides
    if tiled and outer[-1] == 0:
        outer[-1] = Fixed(0)
    return Tensor(array, (*outer, small_stride(last)))


def bind(
    expression: Expression, strides: Callable[[Operand], Strides], tiled: bool = False, streams: bool = False
) -> Fused:
    """The expression as a kernel sees it, given each array's strides along the kernel's axes.

    `streams` is for a kernel that walks its arrays front to back, and never reads its results.
    """

    def walked(array: Operand) -> Operand:
        return Streamed(**vars(array)) if streams and array.nbytes >= _STREAMED_BYTES else array

    def result(array: Operand, along: Strides) -> Tensor:
        *outer, last = along
        return Tensor(
            walked(array) if array.dtype.itemsize >= 4 else array,
            (*outer, Fixed(1) if last in (0, 1) else last),
        )  # Only a single cell has a 0.

    def partial(array: Operand) -> Tensor:
        *outer, _, last = strides(replace(array, strides=array.strides[:2] + (0,) * len(array.strides[2:])))
        return result(array, (array.strides[2], *outer, Fixed(0), last))

    return Fused(
        expression.formula,
        tuple(tensor(walked(array), strides(array), tiled) for array in expression.operands),
        tuple(result(array, strides(array)) for array in expression.results),
        tuple(map(partial, expression.sums)),
    )
