"""What algorithms need to know about a step's arrays and formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.backend import Algorithm
from ...ir.dots import Dot
from ...ir.dtypes import name_of
from ...ir.layout import Order, Shape, Strides, merge_axes
from ...ir.node import Node, Spec
from ...ir.plan import Expression, Formula, MemRef, Term
from ...primitives.contraction import Contraction

Run = tuple[int, ...]  # Axes that are walked as one.


class Lowered(Algorithm):
    """An algorithm that keeps the name and the cost of the primitive that it stands for."""

    title: str
    work: int
    result: Spec

    def infer(self, *inputs: Node) -> Spec:
        return self.result

    def label(self) -> str:
        return self.title

    def flops(self, node: Node) -> int:
        return self.work


def standing_for(node: Node, order: Order | None = None) -> tuple[str, int, Spec]:
    """The first three fields of an algorithm that stands for `node`, and leaves its result in that order."""
    spec = node.spec if order is None else Spec.dense(node.shape, node.dtype, order)
    return node.primitive.label(), node.primitive.flops(node), spec


def dot_of(node: Node) -> Dot | None:
    """How a contraction multiplies, if its inputs are words."""
    assert isinstance(node.primitive, Contraction)
    return node.primitive.dot


def extent(shape: Shape, run: Run) -> int:
    return math.prod(shape[axis] for axis in run)


def stride_along(array: MemRef | Node, run: Run) -> int:
    moving = [axis for axis in run if array.shape[axis] > 1]
    return array.strides[(moving or run)[-1]] if run else 0


def has_even_pixels(shape: Shape, arrays: Sequence[Strides]) -> bool:
    """Whether each array steps through all the spatial axes with one stride."""
    return len(merge_axes(shape, range(2, len(shape)), arrays)) <= 1


def crossing_run(operands: Sequence[MemRef], runs: Sequence[Run], least: int) -> Run | None:
    """An axis of at least that length along which some operand is contiguous, though not along the last."""
    for array in operands:
        if stride_along(array, runs[-1]) not in (0, 1):
            for run in runs[:-1]:
                if stride_along(array, run) == 1 and extent(array.shape, run) >= least:
                    return run
    return None


def reading(array: MemRef) -> Expression:
    return Expression(Formula((Term("operand", name_of(array.dtype)),), (0,)), (array,))


def writing(array: MemRef) -> Expression:
    return Expression(Formula((Term("main", name_of(array.dtype)),), (0,)), (), (array,))


def without_sums(expression: Expression) -> Expression:
    (terms, outcomes), results = (expression.formula.terms, expression.formula.results), expression.results
    return Expression(Formula(terms, outcomes[: len(results)]), expression.operands, results)


def varying_types(*expressions: Expression) -> set[str]:
    """The types of the values that differ between lanes. What is made of scalars alone does not."""
    types = set()
    for formula, operands, results, _ in expressions:
        varies: list[bool] = []
        for operation, dtype, arguments, number in formula.terms:
            is_array = operation == "main" or (operation == "operand" and any(operands[int(number)].strides))
            varies.append(is_array or any(varies[position] for position in arguments))
            types |= {dtype} if varies[-1] else set()
        types |= {name_of(result.dtype) for result in results if math.prod(result.shape) > 1}
    return types
