"""Rewrites a function's vectors as scalars, for a dialect that has no arithmetic on vectors.

A vector remains only where an aligned load gives it, or an aligned store takes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .program import (
    POINTER,
    Branch,
    Function,
    Instruction,
    Literal,
    Loop,
    Operand,
    Register,
    Statement,
    Type,
    walk,
)


def scalarized(function: Function, index: Type) -> Function:
    lanes = _Lanes(function, index)
    variables = [lane for variable in function.variables for lane in lanes.define(variable)]
    return replace(function, variables=variables, body=lanes.block(function.body))


class _Lanes:
    def __init__(self, function: Function, index: Type) -> None:
        registers = [*function.parameters, *function.variables, *dict(function.shared)]
        registers += [x.counter for x in walk(function.body) if isinstance(x, Loop)]
        registers += [x.result for x in walk(function.body) if isinstance(x, Instruction) and x.result]
        last = max((x.number for x in registers), default=0)
        self._index, self._numbers = index, itertools.count(last + 1)
        self._lanes: dict[Operand, Sequence[Operand]] = {}

    def _new(self, type: Type) -> Register:
        return Register(type, next(self._numbers))

    def define(self, x: Register) -> list[Register]:
        lanes = [x] if x.type.lanes == 1 else [self._new(Type(x.type.element)) for _ in range(x.type.lanes)]
        self._lanes[x] = lanes
        return lanes

    def _of(self, x: Operand) -> Sequence[Operand]:
        if isinstance(x, Literal):
            return [Literal(Type(x.type.element), x.value)] * x.type.lanes
        return self._lanes.get(x, [x])

    def block(self, statements: list[Statement]) -> list[Statement]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Instruction():
                yield from self._instruction(statement)
            case Loop(counter, start, stop, step, body):
                yield Loop(counter, self._of(start)[0], self._of(stop)[0], step, self.block(body))
            case Branch(condition, body, otherwise):
                yield Branch(self._of(condition)[0], self.block(body), self.block(otherwise))
            case _:
                yield statement

    def _instruction(self, instruction: Instruction) -> Iterator[Instruction]:
        result, operation, operands, detail = instruction
        given = list(map(self._of, operands))
        if result and operation in ("splat", "join", "shuffle"):
            lanes = [lane for each in given for lane in each]
            self._lanes[result] = [lanes[i % len(lanes)] for i in detail or range(result.type.lanes)]
        elif result and operation == "load_aligned":
            yield instruction
            for number, lane in enumerate(self.define(result)):
                yield Instruction(lane, "lane", (result,), number)
        elif operation == "store_aligned":
            yield Instruction(vector := self._new(operands[1].type), "pack", tuple(given[1]))
            yield Instruction(None, operation, (operands[0], vector))
        else:
            results: Sequence[Register | None] = self.define(result) if result else [None]
            for number in range(max(map(len, (results, *given)))):
                own = [each[number % len(each)] for each in given]
                if number and operation in ("load", "store"):
                    address = self._new(POINTER)
                    yield Instruction(address, "offset", (own[0], Literal(self._index, number)))
                    own[0] = address
                slot = self._of(detail)[number] if operation in ("get", "set") else detail
                yield Instruction(results[number % len(results)], operation, tuple(own), slot)
