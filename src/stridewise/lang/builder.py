"""Tracing a kernel. A Python `for` or `if` runs while tracing; `k.loop` and `k.when` run on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .memory import Pointer
from .program import (
    INDEX,
    POINTER,
    Branch,
    Instruction,
    Literal,
    Loop,
    Operand,
    Program,
    Register,
    Repeat,
    Statement,
    Type,
)
from .values import Int, Value, fma


class Variable:
    """A value that can change inside loops and branches."""

    def __init__(self, k: Builder, initial: Value) -> None:
        self._k, self._slot = k, k.register(initial.type)
        k.program.variables.append(self._slot)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._k.read(self._slot.type, "get", detail=self._slot)

    @value.setter
    def value(self, value: Value | float) -> None:
        self._k.do("set", self._k.convert(value, self._slot.type), detail=self._slot)

    def add_product(self, a: Value, b: Value) -> None:
        self.value = fma(a, b, self.value)


@dataclass
class _Scope:
    block: list[Statement]
    is_loop: bool
    computed: list[object] = field(default_factory=list)


class Builder:
    """Collects the statements of one program."""

    def __init__(self, converts_halves: bool = False, index: Type = INDEX) -> None:
        self.index = index
        self.converts_halves = converts_halves  # Whether the target has instructions for float16.
        self.program = Program()
        self._scopes = [_Scope(self.program.body, is_loop=False)]
        self._known: dict[object, Value] = {}
        self._depths: dict[object, int] = {}  # Of the scope that defines each register.
        self._registers = 0

    @property
    def _block(self) -> list[Statement]:
        return self._scopes[-1].block

    def register(self, type: Type) -> Register:
        self._registers += 1
        self._depths[self._registers] = len(self._scopes) - 1
        return Register(type, self._registers)

    def parameter(self, type: Type = POINTER) -> Value:
        self.program.parameters.append(self.register(type))
        return Value(self, self.program.parameters[-1])

    def convert(self, value: Value | float, type: Type | None = None) -> Value:
        """A number or a scalar as a value of `type`. Elements are never converted silently."""
        type = type or self.index
        if not isinstance(value, Value):
            return Value(self, Literal(type, float(value) if type.is_float else int(value)))
        if value.type == type:
            return value
        if value.type != Type(type.element):
            raise TypeError(f"a kernel uses {value.type} where {type} is needed: cast it")
        if isinstance(value.operand, Literal):
            return Value(self, Literal(type, value.operand.value))
        return self.compute(type, "splat", value)

    def variable(self, initial: Value | float, type: Type | None = None) -> Variable:
        return Variable(self, initial if isinstance(initial, Value) else self.convert(initial, type))

    def array(self, element: str, length: int) -> Pointer:
        """A little memory of this thread's own, for values that a loop must index."""
        address = self.register(POINTER)
        self.program.arrays.append((address, Type(element, length)))
        return Pointer(Value(self, address), element)

    def compute(self, type: Type, operation: str, *values: Value, detail: Any = None) -> Value:
        """An instruction that depends on its operands alone. One already in scope is reused."""
        key = (type, operation, detail, *(value.key for value in values))
        if key not in self._known:
            depth, result = self._home(type, operation, values), self.register(type)
            scope = self._scopes[depth]
            # In an outer scope it goes before the last statement, which is the one being traced.
            position = len(scope.block) - (scope is not self._scopes[-1])
            scope.block.insert(position, Instruction(result, operation, _operands(*values), detail))
            scope.computed.append(key)
            self._known[key], self._depths[result.number] = Value(self, result), depth
        return self._known[key]

    def _home(self, type: Type, operation: str, values: Sequence[Value]) -> int:
        """The scope for an instruction. Index arithmetic leaves each loop that it does not depend on.

        LLVM would leave it inside once registers are short, though a spill costs one load. Divisions stay,
        since the loop's bounds may be what keeps the divisor from 0.
        """
        innermost = len(self._scopes) - 1
        if type not in (self.index, POINTER, Type("bool")) or operation in ("divide", "remainder"):
            return innermost
        needed = max(self._depths.get(value.key, 0) for value in values)
        return next((d for d in range(needed, innermost) if self._scopes[d + 1].is_loop), innermost)

    def read(self, type: Type, operation: str, *values: Value, detail: Any = None) -> Value:
        """An instruction whose result depends on memory or on a variable."""
        result = self.register(type)
        self._block.append(Instruction(result, operation, _operands(*values), detail))
        return Value(self, result)

    def do(self, operation: str, *values: Value, detail: Any = None) -> None:
        """An instruction with no result."""
        self._block.append(Instruction(None, operation, _operands(*values), detail))

    @contextmanager
    def loop(self, start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Value]:
        """Like `range`, at run time."""
        bounds = (0, start, step) if stop is None else (start, stop, step)
        first, last, stride = _operands(*map(self.convert, bounds))
        loop = Loop(self.register(self.index), first, last, stride, [])
        self._block.append(loop)
        with self._inside(loop.body, is_loop=True):
            self._depths[loop.counter.number] += 1
            yield Value(self, loop.counter)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        branch = Branch(self.convert(condition, Type("bool")).operand, [], [])
        self._block.append(branch)
        with self._inside(branch.body):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._block[-1] if self._block else None
        if not isinstance(branch, Branch):
            raise TypeError("k.otherwise() must directly follow a k.when() block")
        with self._inside(branch.otherwise):
            yield

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """Runs its body until `leave_if` ends it."""
        body: list[Statement] = []
        self._block.append(Repeat(body))
        with self._inside(body, is_loop=True):
            yield

    def leave_if(self, condition: Value | bool) -> None:
        """Ends the innermost `repeat`."""
        with self.when(condition):
            self.do("leave")

    @contextmanager
    def _inside(self, block: list[Statement], is_loop: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(block, is_loop))
        yield
        for key in self._scopes.pop().computed:
            del self._known[key]


def _operands(*values: Value) -> tuple[Operand, ...]:
    return tuple(value.operand for value in values)
