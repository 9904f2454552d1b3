"""`fmod`, `sin` and `cos`, which take whole periods off an argument of any size, and lose no digits.

The work grows with the argument's exponent, so each has a loop that ordinary arguments run once or skip.
"""

from __future__ import annotations

import functools
import math

from .builder import Value, fma, select
from .functions import FORMATS, copysign, floor, power_of_two, rint
from .vectors import at_least, at_most, split


def _largest_lane(x: Value) -> Value:
    """Of small integers, as an index."""
    return functools.reduce(at_least, split(x, x.type.lanes)).cast(x.k.index.element)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """Integers m and e with |x| = m 2^e, where m is as long as a mantissa. For a finite x that is not 0."""
    format = FORMATS[x.type.element]
    denormal = abs(x) < 2.0 ** (1 - format.bias)
    bits = select(denormal, abs(x) * 2.0**format.mantissa, abs(x)).bitcast(format.integer)
    exponent = (bits >> format.mantissa) - (format.bias + format.mantissa)
    leading = 1 << format.mantissa
    return (bits & (leading - 1)) | leading, select(denormal, exponent - format.mantissa, exponent)


def fmod(a: Value, b: Value) -> Value:
    """As C's: exactly `a - trunc(a / b) * b`, by long division of the mantissas."""
    k, element = a.k, a.type.element
    format, lanes = FORMATS[element], max(a.type.lanes, b.type.lanes)
    a, b = a.splat(lanes), b.splat(lanes)
    (dividend, top), (divisor, bottom) = _decomposed(a), _decomposed(b)
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    divides = is_defined & (abs(a) >= abs(b))
    # A quotient of so few bits is within 1 of its estimate in floats, even from a GPU's inexact division.
    most_bits = format.mantissa - 4
    rest, bits_left = k.variable(dividend), k.variable(select(divides, top - bottom, 0))
    with k.loop(0, _largest_lane(bits_left.value) + 1, most_bits):
        bits = at_most(bits_left.value, most_bits)
        scaled = rest.value.cast(element) * power_of_two(bits + format.bias, element)
        estimate = scaled / divisor.cast(element)
        near = (rest.value << bits) - estimate.cast(format.integer) * divisor  # Both terms wrap alike.
        rest.value = select(near < 0, near + divisor, select(near >= divisor, near - divisor, near))
        bits_left.value = bits_left.value - bits
    # One power of two cannot reach the denormals.
    first, second = (power_of_two(e + format.bias, element) for e in (bottom >> 1, bottom - (bottom >> 1)))
    size = rest.value.cast(element) * first * second
    return select(divides, copysign(size, a), select(is_defined, a, math.nan))


def floored_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As NumPy's: the remainder is exact and has the sign of `b`, and the quotient goes with it."""
    rest = fmod(a, b)
    is_short = (rest != 0) & ((rest < 0) ^ (b < 0))
    near = (a - rest) / b - is_short.cast(a.type.element)  # A whole number, but for rounding.
    whole, zero = select(near - floor(near) > 0.5, floor(near) + 1, floor(near)), a.k.convert(0.0, a.type)
    quotient = select(b == 0, a / b, select(near == 0, copysign(zero, a / b), whole))
    return quotient, select(rest == 0, copysign(zero, b), select(is_short, rest + b, rest))


# A float64 can be 2^1024, and as near as 2^-62 to a multiple of pi / 2. With 53 bits of result, 2 / pi is
# needed to 1139 bits. They are cut in digits of 24 bits, whose product with half a mantissa is exact.
_DIGIT_BITS, _DIGITS = 24, 48
# Under this, the count of quarter turns has 20 bits, so its product with 33 bits of pi / 2 is exact.
_LARGE = 2.0**20


@functools.cache
def _pi(bits: int) -> int:
    """pi 2^bits, by Machin's formula."""
    one = 1 << (bits + 32)

    def arccotangent(n: int) -> int:
        return sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(bits // 4))

    return (16 * arccotangent(5) - 4 * arccotangent(239)) >> 32


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and its rounding error (Knuth's 2Sum)."""
    total = a + b
    return total, (a - (total - (total - a))) + (b - (total - a))


def _reduce_small(x: Value) -> tuple[Value, Value]:
    """n and r with x = n pi / 2 + r, by Cody and Waite's method: pi / 2 is subtracted in three parts."""
    shifter = 1.5 * 2.0**52  # Adding it rounds off the fraction.
    n, half_pi = fma(x, 2 / math.pi, shifter) - shifter, _pi(127)
    for part in (half_pi >> 96 << 96, half_pi % 2**96 >> 63 << 63, half_pi % 2**63):
        x = fma(n, -part / 2**128, x)
    return n, x


def _reduce_large(x: Value) -> tuple[Value, Value]:
    """The same but for whole turns, by Payne and Hanek's method: x is multiplied by each digit of 2 / pi."""
    k, bits = x.k, _DIGIT_BITS * _DIGITS
    two_over_pi = (2 << (2 * bits + 8)) // _pi(bits + 8)
    upper = (x.bitcast("int64") & -(1 << 27)).bitcast("float64")
    halves = k.variable(upper), k.variable(x - upper)
    n, high, low = (k.variable(0.0, x.type) for _ in range(3))
    with k.loop(_DIGITS) as place:
        digit = k.convert(0.0, x.type)
        for i in range(_DIGITS):
            shift = bits - _DIGIT_BITS * (i + 1)
            digit = select(place == i, (two_over_pi >> shift) % 2**_DIGIT_BITS, digit)
        for half in halves:
            half.value = half.value * 2.0**-_DIGIT_BITS
            term = half.value * digit
            total, lost = two_sum(high.value, term - rint(term * 0.25) * 4)
            n.value = n.value + rint(total)
            high.value, low.value = two_sum(total - rint(total), low.value + lost)
    return n.value, high.value * (math.pi / 2)


def _taylor(square: Value, lowest: int) -> Value:
    """1 / lowest! - square / (lowest + 2)! + ... Within pi / 4 of 0, another term would be under an ulp."""
    *lower, highest = ((-1) ** i / math.factorial(lowest + 2 * i) for i in range(square.type.bits // 8))
    total = square.k.convert(highest, square.type)
    for coefficient in reversed(lower):
        total = fma(total, square, coefficient)
    return total


def sin(x: Value, quarter_turns: int = 0) -> Value:
    """`sin(x + quarter_turns * pi / 2)`. The turns are taken off in float64, whatever the type."""
    k, element, wide, is_large = x.k, x.type.element, x.cast("float64"), abs(x) >= _LARGE
    turns, rest = (k.variable(value.cast(element)) for value in _reduce_small(wide))
    with k.when(_largest_lane(is_large.cast("int32")) > 0):
        for variable, value in zip((turns, rest), _reduce_large(wide)):
            variable.value = select(is_large, value.cast(element), variable.value)
    format = FORMATS[element]
    shifter = 1.5 * 2.0**format.mantissa  # Adding it leaves no fraction bits, so the integer is in the last.
    quadrant, r = (turns.value + (shifter + quarter_turns)).bitcast(format.integer), rest.value
    sine, cosine = fma(-(r * r) * r, _taylor(r * r, 3), r), fma(-(r * r), _taylor(r * r, 2), 1.0)
    size = select(quadrant & 1 == 0, sine, cosine)
    y = select(quadrant & 2 == 0, size, -size)
    return y if quarter_turns else select(x == 0, x, y)


def cos(x: Value) -> Value:
    return sin(x, 1)
