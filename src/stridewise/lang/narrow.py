"""Values narrower than float32: how they are made, and how words of them (`ir/dots.py`) are multiplied."""

from __future__ import annotations

import numpy as np

from ..ir.dots import Dot
from . import half
from .builder import Value, Variable, select
from .program import Type
from .vectors import at_most

# Adding it rounds a float32 to an integer, which is then the low bits of the sum.
_SHIFTER = 1.5 * 2**23


def multiply_add(total: Variable, x: Value, w: Value, dot: Dot | None) -> None:
    """Adds `x * w`, or with a `dot` the widening dot product of those words."""
    if dot is None:
        total.add_product(x, w)
        return
    k, type = x.k, total.value.type
    x, w = k.convert(x, type), k.convert(w, type)
    if dot in k.dots:
        total.value = k.compute(type, "dot", total.value, x, w, detail=dot)
        return
    for a, b in zip(_members(x, dot.x, dot.group), _members(w, dot.w, dot.group)):
        if type.is_float:
            total.add_product(a, b)
        else:  # Unsigned, since C leaves a signed overflow undefined.
            total.value = (total.value.bitcast("uint32") + (a * b).bitcast("uint32")).bitcast("int32")


def _members(word: Value, member: str, count: int) -> list[Value]:
    """Each one in the word's own type, lowest first."""
    bits, width = word.bitcast("uint32"), 32 // count
    if member == "bfloat16":
        return [(bits << 16).bitcast("float32"), (bits & 0xFFFF0000).bitcast("float32")]
    at_top = (bits << 32 - width * (n + 1) for n in range(count))
    extended = (x.bitcast("uint32" if member == "uint8" else "int32") >> 32 - width for x in at_top)
    return [x.bitcast("int32") for x in extended]


def bfloat16_bits(x: Value) -> Value:
    """For a factor of a dot product. The instruction flushes denormals, as that product would."""
    if x.k.rounds_bfloat16 and x.type.lanes >= 8:
        return x.k.compute(Type("uint16", x.type.lanes), "narrow_bfloat16", x)
    return half.narrow(x, "bfloat16")


def quantize(steps: Value, zero: Value, storage: str) -> Value:
    """The integer that is nearest to so many steps from the zero point. NaN gives the lowest."""
    shifted = _shifted(steps, zero, storage)
    return (shifted if zero.literal == 0 else shifted + zero).bitcast("int32").cast(storage)


def dequantize(q: Value, zero: Value) -> Value:
    steps = q.cast("int32").cast("float32")
    return steps if zero.literal == 0 else steps - zero


def fake_quantize(steps: Value, zero: Value, storage: str) -> Value:
    """`dequantize` of `quantize`, with no trip through the integers."""
    return _shifted(steps, zero, storage) - _SHIFTER


def _shifted(steps: Value, zero: Value, storage: str) -> Value:
    lowest, highest = np.iinfo(storage).min - zero, np.iinfo(storage).max - zero
    return at_most(select(steps > lowest, steps, lowest), highest) + _SHIFTER
