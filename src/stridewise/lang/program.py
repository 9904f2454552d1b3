"""The structured form of a kernel, which the builder writes and a printer reads.

Control flow stays nested (loops and branches hold their bodies) and mutable state lives in declared
variables, so a function prints as directly to C as to LLVM's basic blocks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BITS = {
    "bool": 1,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits for bits in (32, 64)},
    "pointer": 64,
}


class Type(NamedTuple):
    """A scalar (one lane) or a vector. Elements go by NumPy's names."""

    element: str
    lanes: int = 1

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def is_float(self) -> bool:
        return self.element.startswith("float")

    @property
    def is_signed(self) -> bool:
        return self.element.startswith("int")


INDEX = Type("int64")
POINTER = Type("pointer")
ANY_LANE = -1  # In a shuffle: a lane whose value does not matter.


class Register(NamedTuple):
    """A value that is assigned once."""

    type: Type
    number: int


class Literal(NamedTuple):
    """A number known while tracing, the same in every lane."""

    type: Type
    value: float


Operand = Register | Literal


class Instruction(NamedTuple):
    """`result = operation(operands)`. `detail` is what else the operation must know, such as a lane."""

    result: Register | None
    operation: str
    operands: tuple[Operand, ...]
    detail: Any = None

    @property
    def type(self) -> Type:
        assert self.result is not None
        return self.result.type


class Loop(NamedTuple):
    """`for counter in range(start, stop, step)`, with a positive step."""

    counter: Register
    start: Operand
    stop: Operand
    step: Operand
    body: list[Statement]


class Branch(NamedTuple):
    condition: Operand
    body: list[Statement]
    otherwise: list[Statement]


class Repeat(NamedTuple):
    """Runs its body until a `leave` instruction."""

    body: list[Statement]


Statement = Instruction | Loop | Branch | Repeat


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement, followed by those inside it."""
    for statement in statements:
        yield statement
        if not isinstance(statement, Instruction):
            yield from walk(statement.body + (statement.otherwise if isinstance(statement, Branch) else []))


@dataclass
class Function:
    """One function with no result."""

    parameters: list[Register] = field(default_factory=list)
    variables: list[Register] = field(default_factory=list)
    arrays: list[tuple[Register, Type]] = field(default_factory=list)  # An address, and what lies there.
    shared: list[tuple[Register, Type]] = field(default_factory=list)  # Likewise, for a GPU's work-group.
    overlays: list[int] = field(default_factory=list)  # Where `shared` starts again, in the same memory.
    body: list[Statement] = field(default_factory=list)
