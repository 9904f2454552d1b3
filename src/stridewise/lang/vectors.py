"""Functions of a kernel's values: bounds, and ways to move lanes within and between vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from .builder import Builder, Int, Number, Value, select
from .program import Type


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
    """The first lanes, in the same register. The fence stops LLVM from broadcasting a scalar anew."""
    if lanes == vector.type.lanes:
        return vector
    floats = vector.bitcast(f"float{vector.type.bits}")  # The fence is only for those.
    return vector.k.compute(floats.type, "opaque", floats).bitcast(vector.type.element).shuffle(range(lanes))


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
    """Transposes n vectors of n lanes, where n is a power of two, by swapping ever smaller blocks.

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
