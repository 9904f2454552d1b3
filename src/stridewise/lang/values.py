"""Scalars and vectors in a kernel, and the arithmetic on them.

Python numbers take the type of the value they meet, and scalars are spread over the lanes of a vector.
Floats follow IEEE 754 with no reordering: only `fma` may round once where two operations round twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, overload

from .program import Literal, Operand, Type

if TYPE_CHECKING:
    from .builder import Builder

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

    def spread(self, lanes: int) -> Value:
        return self.k.convert(self, Type(self.type.element, lanes))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        if self.type.lanes == 1 and other is None:
            return self.spread(len(lanes))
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
    if not a.type.is_float:  # Strides are often a known 0 or 1: keep their arithmetic out of the program.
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


def sqrt(x: Value) -> Value:
    return x.k.compute(x.type, "sqrt", x)


@overload
def at_least(x: Value, bound: Number) -> Value: ...
@overload
def at_least(x: Int, bound: Int) -> Int: ...
def at_least(x: Number, bound: Number) -> Number:
    """The larger of the two. A NaN in `x` passes through, and one in `bound` does not."""
    larger = bound > x
    return select(larger, bound, x) if isinstance(larger, Value) else max(x, bound)


@overload
def at_most(x: Value, bound: Number) -> Value: ...
@overload
def at_most(x: Int, bound: Int) -> Int: ...
def at_most(x: Number, bound: Number) -> Number:
    """The smaller of the two. A NaN in `x` passes through, and one in `bound` does not."""
    smaller = bound < x
    return select(smaller, bound, x) if isinstance(smaller, Value) else min(x, bound)


def join(parts: Sequence[Value]) -> Value:
    """One long vector made of shorter ones, or of scalars."""
    lanes = sum(part.type.lanes for part in parts)
    first = parts[0]
    return first if len(parts) == 1 else first.k.compute(Type(first.type.element, lanes), "join", *parts)


def split(vector: Value, parts: int) -> list[Value]:
    """The inverse of `join`, for parts of one length."""
    lanes = vector.type.lanes // parts
    return [vector.shuffle(range(start, start + lanes)) for start in range(0, vector.type.lanes, lanes)]


def front(vector: Value, lanes: int) -> Value:
    """The first lanes, in the same register. Of a spread scalar, LLVM would spread those again."""
    if lanes == vector.type.lanes:
        return vector
    return vector.k.compute(vector.type, "opaque", vector).shuffle(range(lanes))


def first_lanes(count: Value, lanes: int) -> Value:
    """True in the first `count` lanes."""
    return lane_numbers(count.k, lanes) < count.cast("int32")


def all_lanes(condition: Value) -> Value:
    """Whether it holds in every lane. Only a CPU has it."""
    return condition.k.compute(Type("bool"), "all_lanes", condition)


def lane_numbers(k: Builder, lanes: int) -> Value:
    """0, 1, 2 and so on."""
    return join([k.convert(lane, Type("int32")) for lane in range(lanes)])


def permute(vector: Value, lanes: Value) -> Value:
    """`shuffle`, with the lanes known only at run time. Each must be inside the vector."""
    return vector.k.compute(vector.type, "permute", vector, lanes)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors whose side is a power of two, by swapping ever smaller blocks.

    The widest swaps come first, since they fold into loads. Four floats, which share 128 bits, are then
    transposed by two rounds of interleaving, one instruction each.
    """
    rows, side = list(rows), len(rows)

    def exchange(distance: int, upper: Sequence[int], lower: Sequence[int]) -> None:
        for i in (i for i in range(side) if not i & distance):
            a, b = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = a.shuffle(upper, b), a.shuffle(lower, b)

    interleaves, lanes = rows[0].type.bits == 32 and side >= 4, range(side)
    for block in (1 << stage for stage in reversed(range(2 * interleaves, side.bit_length() - 1))):
        upper = [side + lane - block if lane & block else lane for lane in lanes]
        exchange(block, upper, [lane + block for lane in upper])
    if interleaves:
        low_halves = [(lane & ~3) + (lane >> 1 & 1) + side * (lane & 1) for lane in lanes]
        for distance in (2, 1):
            exchange(distance, low_halves, [lane + 2 for lane in low_halves])
    return rows
