"""Tracing a kernel. A Python `for` or `if` runs while tracing; `k.loop` and `k.when` run on the device.

Python numbers take the type of the value they meet, and scalars are broadcast over the lanes of a vector.
Floats follow IEEE 754 with no reordering: only `fma` may round once where two operations round twice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..ir.dots import Dot
from . import program
from .program import INDEX, POINTER, Instruction, Literal, Operand, Register, Type

Int: TypeAlias = "Value | int"
Number: TypeAlias = "Value | float"


class Value:
    __slots__ = ("k", "operand", "type")

    def __init__(self, k: Builder, operand: Operand) -> None:
        self.k, self.operand, self.type = k, operand, operand.type

    @property
    def key(self) -> object:
        """Equal for two values only if they are the same. Tells 0.0 from -0.0."""
        operand = self.operand
        return (operand.type, repr(operand.value)) if isinstance(operand, Literal) else operand.number

    @property
    def literal(self) -> float | None:
        return self.operand.value if isinstance(self.operand, Literal) else None

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while tracing: use k.when() or select(), not `if`")

    def __add__(self, other: Number) -> Value:
        return _arithmetic("add", self, other)

    def __sub__(self, other: Number) -> Value:
        return _arithmetic("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return _arithmetic("subtract", other, self)

    def __mul__(self, other: Number) -> Value:
        return _arithmetic("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Number) -> Value:
        return _arithmetic("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _arithmetic("divide", other, self)

    # Integer division is for indices: neither side may be negative.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__

    def __mod__(self, other: Int) -> Value:
        return _arithmetic("remainder", self, other)

    def __and__(self, other: Int) -> Value:
        return _arithmetic("and", self, other)

    def __or__(self, other: Int) -> Value:
        return _arithmetic("or", self, other)

    def __xor__(self, other: Int) -> Value:
        return _arithmetic("xor", self, other)

    __rand__, __ror__ = __and__, __or__

    def __lshift__(self, other: Int) -> Value:
        return _arithmetic("shift_left", self, other)

    def __rshift__(self, other: Int) -> Value:
        return _arithmetic("shift_right", self, other)

    def __invert__(self) -> Value:
        return self ^ (True if self.type.element == "bool" else -1)

    def __neg__(self) -> Value:
        return self.k.compute(self.type, "negative", self) if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.type.is_float:
            return self.k.compute(self.type, "absolute", self)
        return select(self < 0, -self, self)

    def __lt__(self, other: Number) -> Value:
        return _compare("less", self, other)

    def __le__(self, other: Number) -> Value:
        return _compare("less_equal", self, other)

    def __gt__(self, other: Number) -> Value:
        return _compare("less", other, self)

    def __ge__(self, other: Number) -> Value:
        return _compare("less_equal", other, self)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return _compare("equal", self, other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return _compare("not_equal", self, other)

    def within(self, length: Int) -> Value:
        """`0 <= self < length`, in one comparison."""
        unsigned = f"uint{self.type.bits}"
        return self.bitcast(unsigned) < self.k.convert(length, self.type).bitcast(unsigned)

    def cast(self, element: str) -> Value:
        """The nearest value of another type. Floats saturate when they become integers."""
        if element == self.type.element:
            return self
        return self != 0 if element == "bool" else self.k.compute(self._as(element), "cast", self)

    def bitcast(self, element: str) -> Value:
        return self if element == self.type.element else self.k.compute(self._as(element), "bitcast", self)

    def splat(self, lanes: int) -> Value:
        return self.k.convert(self, Type(self.type.element, lanes))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        if self.type.lanes == 1 and other is None:
            return self.splat(len(lanes))
        if list(lanes) == list(range(self.type.lanes)):
            return self
        type = Type(self.type.element, len(lanes))
        return self.k.compute(type, "shuffle", self, self if other is None else other, detail=tuple(lanes))

    def _as(self, element: str) -> Type:
        return Type(element, self.type.lanes)


def _alike(*numbers: Number, lanes: int = 1) -> list[Value]:
    values = [number for number in numbers if isinstance(number, Value)]
    type = Type(values[0].type.element, max(lanes, *(value.type.lanes for value in values)))
    return [values[0].k.convert(number, type) for number in numbers]


def _arithmetic(operation: str, left: Number, right: Number) -> Value:
    a, b = _alike(left, right)
    if not a.type.is_float:  # Strides are often a known 0 or 1: keep their arithmetic out of the kernel.
        if operation == "multiply" and b.literal in (0, 1):
            return a if b.literal else b
        if operation in ("add", "subtract") and b.literal == 0:
            return a
    return a.k.compute(a.type, operation, a, b)


def _compare(operation: str, left: Number, right: Number) -> Value:
    a, b = _alike(left, right)
    return a.k.compute(Type("bool", a.type.lanes), operation, a, b)


def select(condition: Value, chosen: Number, other: Number) -> Value:
    """`chosen` in the lanes where `condition` holds. Two plain numbers are taken as indices."""
    if not isinstance(chosen, Value) and not isinstance(other, Value):
        chosen = condition.k.convert(chosen)
    a, b = _alike(chosen, other, lanes=condition.type.lanes)
    return a.k.compute(a.type, "select", condition, a, b)


def fma(a: Number, b: Number, c: Number) -> Value:
    """`a * b + c`, in one instruction where the device has it."""
    values = _alike(a, b, c)
    return values[0].k.compute(values[0].type, "fma", *values)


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
    block: list[program.Statement]
    is_loop: bool
    computed: list[object] = field(default_factory=list)


class Builder:
    """Collects the statements of one `Function`."""

    # What the target has instructions for.
    converts_halves = False  # To float16 and back.
    rounds_bfloat16 = False
    dots: Collection[Dot] = ()
    matrix_dots: Collection[Dot] = ()

    def __init__(self, index: Type = INDEX) -> None:
        self.index = index
        self.program = program.Function()
        self._scopes = [_Scope(self.program.body, is_loop=False)]
        self._known: dict[object, Value] = {}
        self._depths: dict[object, int] = {}  # Of the scope that defines each register.
        self._registers = 0
        self.widened: dict[tuple[object, str], Value] = {}  # The bits that a 16-bit float came from.

    @property
    def _block(self) -> list[program.Statement]:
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

    def compute(self, type: Type, operation: str, *values: Value, detail: Any = None) -> Value:
        """An instruction that depends on its operands alone. One already in scope is reused."""
        key = (type, operation, detail, *(value.key for value in values))
        if key not in self._known:
            depth, result = self._scope_for(type, operation, values), self.register(type)
            scope = self._scopes[depth]
            # In an outer scope it goes before the last statement, which is the one being traced.
            position = len(scope.block) - (scope is not self._scopes[-1])
            scope.block.insert(position, Instruction(result, operation, _operands(*values), detail))
            scope.computed.append(key)
            self._known[key], self._depths[result.number] = Value(self, result), depth
        return self._known[key]

    def _scope_for(self, type: Type, operation: str, values: Sequence[Value]) -> int:
        """The scope for an instruction. Index arithmetic is hoisted out of loops that it does not depend on.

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
        loop = program.Loop(self.register(self.index), first, last, stride, [])
        self._block.append(loop)
        with self._inside(loop.body, is_loop=True):
            self._depths[loop.counter.number] += 1
            yield Value(self, loop.counter)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        branch = program.Branch(self.convert(condition, Type("bool")).operand, [], [])
        self._block.append(branch)
        with self._inside(branch.body):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._block[-1] if self._block else None
        if not isinstance(branch, program.Branch):
            raise TypeError("k.otherwise() must directly follow a k.when() block")
        with self._inside(branch.otherwise):
            yield

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """Runs its body until `leave_if` ends it."""
        body: list[program.Statement] = []
        self._block.append(program.Repeat(body))
        with self._inside(body, is_loop=True):
            yield

    def leave_if(self, condition: Value | bool) -> None:
        """Ends the innermost `repeat`."""
        with self.when(condition):
            self.do("leave")

    @contextmanager
    def _inside(self, block: list[program.Statement], is_loop: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(block, is_loop))
        yield
        for key in self._scopes.pop().computed:
            del self._known[key]


def _operands(*values: Value) -> tuple[Operand, ...]:
    return tuple(value.operand for value in values)
