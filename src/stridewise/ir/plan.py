"""Plans: fused steps over buffers. A plan is immutable and holds offsets, never addresses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .dtypes import DType
from .layout import Shape, Strides
from .node import Node, Spec


class Term(NamedTuple):
    """One line of a formula. `arguments` are the positions of earlier terms.

    Beside the elementwise operations there are three leaves: "operand" reads operand number `value`,
    "literal" is the number `value`, and "main" is what the step's algorithm has accumulated.
    """

    operation: str
    dtype: str
    arguments: tuple[int, ...] = ()
    value: float = 0


@dataclass(frozen=True)
class Formula:
    """Elementwise work with no shape in it, so one kernel serves it at every size."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]

    @property
    def is_light(self) -> bool:
        return is_light([term.operation for term in self.terms if term.arguments])


def is_light(operations: Sequence[str]) -> bool:
    """Whether they take a few instructions, so that repeating or unrolling them costs little."""
    light: tuple[str, ...] = ("add", "subtract", "multiply", "maximum", "minimum", "cast", "copy")
    light += ("quantize", "dequantize", "bfloat16_bits")
    return len(operations) <= 5 and all(operation in light for operation in operations)


class Buffer(NamedTuple):
    kind: Literal["arena", "argument", "result", "constant", "scratch"]
    number: int = 0


@dataclass(frozen=True)
class MemRef:
    """An array inside a buffer. The offset is in bytes."""

    buffer: Buffer
    offset: int
    shape: Shape
    dtype: DType
    strides: Strides

    @property
    def nbytes(self) -> int:
        """The memory that it covers, with broadcast axes counted once."""
        return math.prod(n for n, stride in zip(self.shape, self.strides) if stride) * self.dtype.itemsize


class Expression(NamedTuple):
    """A formula with the arrays that it reads and writes. Operands are broadcast to the step's shape.

    The formula's results go first to `results`, and the rest are the terms of fused reductions, into `sums`.
    """

    formula: Formula
    operands: tuple[MemRef, ...]
    results: tuple[MemRef, ...] = ()
    sums: tuple[MemRef, ...] = ()

    @property
    def arrays(self) -> tuple[MemRef, ...]:
        return self.operands + self.results + self.sums


class Step(NamedTuple):
    """The contract of every kernel.

    In `relu(conv(x * gate, w) + bias)`, the convolution is the `main` op. It reads its first input through
    the `prologue`, and the others from `weights`. Each value that it accumulates goes through the `epilogue`
    on its way to memory, and into any fused `reductions`. A step with no main op is an epilogue alone.

    With `producers`, the first input is "scratch": each task first runs that chain of steps, each feeding the
    next, for just the part that it needs. `siblings` are other steps that share its launch, in any order.
    """

    main: Node | None
    prologue: Expression | None
    weights: tuple[MemRef, ...]
    epilogue: Expression
    shape: Shape
    name: str
    algorithm: str
    flops: int
    reductions: tuple[Node, ...] = ()
    producers: tuple[Step, ...] = ()
    siblings: tuple[Step, ...] = ()

    @property
    def inputs(self) -> tuple[MemRef, ...]:
        own = *(self.prologue.operands if self.prologue else ()), *self.weights, *self.epilogue.operands
        arrays = *(array for step in self.producers for array in step.inputs), *own
        return tuple(array for array in arrays if array.buffer.kind != "scratch")

    @property
    def nbytes(self) -> int:
        """What it reads and writes, if each array moves once."""
        own = sum(array.nbytes for array in {*self.inputs, *self.epilogue.arrays})
        return own + sum(step.nbytes for step in self.siblings)


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    arguments: int
    results: tuple[Spec, ...]
    constants: tuple[Any, ...]  # Arrays, and None for each that reads parameters.
    arena_bytes: int


class Workspace(NamedTuple):
    """A block of the caller's, which is a plan's last argument. The plan may use what is vacant in it.

    Arguments lie in it until their last read, and results from their first write. Both go by position.
    """

    size: int
    arguments: Mapping[int, int] = {}
    results: Mapping[int, int] = {}
