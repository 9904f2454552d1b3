"""Gives a GPU kernel a second body, whose vectors are each loaded or stored by one instruction.

Such an instruction faults unless its address is a multiple of the vector's size. Pointers and strides arrive
at run time, and a user's view may start anywhere. So this reads each vector's address as a sum of products,
and the kernel starts by testing the few pointers and words that decide whether all those sums are aligned.
In `x[n * stride + 4 * c]` those are `x` and `stride`. Both bodies do the same arithmetic.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from .builder import Builder
from .program import Branch, Instruction, Literal, Loop, Operand, Register, Statement, Type

_MOST_LANES = 16
_INPUTS = ("word", "group", "item")


class _Product(NamedTuple):
    """Some multiple of `factor` times these words."""

    factor: int
    words: frozenset[Register] = frozenset()

    def divides(self, other: _Product) -> bool:
        return other.factor % self.factor == 0 and self.words <= other.words


_Sum = frozenset[_Product]
_ANY: _Sum = frozenset([_Product(1)])


def add_aligned_path(k: Builder) -> None:
    """For the block that is being traced, which must end here."""
    body, addresses = k._block, _Addresses(k.program.parameters)
    addresses.aligned(k.program.body)  # For the values from outside the block.
    addresses.needs.clear()
    aligned = addresses.aligned(body)
    if not addresses.needs:
        return
    test: list[Statement] = []

    def emit(operation: str, *operands: Operand, type: Type = k.index) -> Operand:
        test.append(Instruction(result := k.register(type), operation, operands))
        return result

    def remainder(factors: tuple[Register, ...], divisor: int) -> Operand:
        mask = Literal(k.index, divisor - 1)
        low = [emit("and", x if x.type == k.index else emit("address", x), mask) for x in factors]
        return functools.reduce(lambda a, b: emit("and", emit("multiply", a, b), mask), low)

    remainders = [remainder(*need) for need in sorted(addresses.needs.items())]
    rest = functools.reduce(functools.partial(emit, "or"), remainders)
    is_aligned = emit("equal", rest, Literal(k.index, 0), type=Type("bool"))
    paths = ([x for x in path if not _is_input(x)] for path in (aligned, body))
    body[:] = *filter(_is_input, body), *test, Branch(is_aligned, *paths)


def _is_input(statement: Statement) -> bool:
    return isinstance(statement, Instruction) and statement.operation in _INPUTS


class _Addresses:
    def __init__(self, parameters: Iterable[Register]) -> None:
        self.needs: dict[tuple[Register, ...], int] = {}  # What must divide a pointer, or a product of words.
        self._bases: dict[Operand, Register] = {pointer: pointer for pointer in parameters}
        self._sums: dict[Operand, _Sum] = dict.fromkeys(self._bases, frozenset())

    def aligned(self, statements: list[Statement]) -> list[Statement]:
        return list(map(self._statement, statements))

    def _statement(self, statement: Statement) -> Statement:
        match statement:
            case Loop(counter, start, _, step, body):
                self._sums[counter] = _simplified(self._sum(start) | self._sum(step))
                return statement._replace(body=self.aligned(body))
            case Branch(condition, body, otherwise):
                return Branch(condition, self.aligned(body), self.aligned(otherwise))
            case Instruction(result, "load" | "store" as operation, operands):
                if self._require(operands[0], (result or operands[1]).type):
                    return statement._replace(operation=f"{operation}_aligned")
            case Instruction(Register() as result, operation, operands):
                self._sums[result] = self._computed(result, operation, operands)
                if operation == "offset" and operands[0] in self._bases:
                    self._bases[result] = self._bases[operands[0]]
        return statement

    def _sum(self, x: Operand) -> _Sum:
        if isinstance(x, Register) or x.type.is_float:
            return self._sums.get(x, _ANY)
        return frozenset([_Product(math.gcd(int(x.value), _MOST_LANES))])

    def _computed(self, result: Register, operation: str, operands: tuple[Operand, ...]) -> _Sum:
        if operation == "word":
            return frozenset([_Product(1, frozenset([result]))])
        if operation in ("add", "subtract", "offset", "select"):
            return _simplified(self._sum(operands[-2]) | self._sum(operands[-1]))
        if operation == "multiply":
            left, right = map(self._sum, operands)
            return _simplified(
                {_Product(a.factor * b.factor, a.words | b.words) for a in left for b in right}
            )
        return _ANY

    def _require(self, address: Operand, vector: Type) -> bool:
        """Notes what would align a vector there, if anything can."""
        if vector.lanes == 1 or address not in self._bases:
            return False
        needs: dict[tuple[Register, ...], int] = {(self._bases[address],): vector.lanes * vector.bits // 8}
        for factor, words in self._sums[address]:
            if factor % vector.lanes:
                needs[tuple(sorted(words))] = vector.lanes // factor
        if () in needs:
            return False
        for factors, divisor in needs.items():
            self.needs[factors] = max(divisor, self.needs.get(factors, 1))
        return True


def _simplified(products: frozenset[_Product] | set[_Product]) -> _Sum:
    return frozenset(b for b in products if not any(a != b and a.divides(b) for a in products))
