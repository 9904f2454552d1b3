"""Elementary functions on vectors, from arithmetic and bit operations alone, so no libm is needed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import polynomials
from .values import Value, at_least, at_most, fma, select


class _Format(NamedTuple):
    integer: str  # The signed type of the same width.
    mantissa: int  # Stored bits.
    bias: int
    ln2_high: float  # ln(2) cut short, so that its product with any exponent is exact.
    ln2_low: float
    erf_limit: float  # From here on erf rounds to 1.


_FORMATS = {
    "float32": _Format("int32", 23, 127, 355 / 512, math.log(2) - 355 / 512, 4.0),
    "float64": _Format("int64", 52, 1023, 2977044471 / 2**32, 1.9082149292705877e-10, 6.0),
}
_LN2 = math.log(2)


def _polynomial(x: Value, tables: Mapping[str, Sequence[float]]) -> Value:
    *lower, highest = tables[x.type.element]
    total = x.k.convert(highest, x.type)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def _nearest_exponent(x: Value) -> tuple[Value, Value]:
    """n = round(x / ln 2) as a float, and an integer whose low bits are the biased exponent of 2^n."""
    format = _FORMATS[x.type.element]
    shifter = 1.5 * 2.0**format.mantissa + format.bias  # Beside it, a float has no fraction bits left.
    shifted = fma(x, 1 / _LN2, shifter)
    return shifted - shifter, shifted.bitcast(format.integer)


def _power_of_two(biased: Value, element: str) -> Value:
    return (biased << _FORMATS[element].mantissa).bitcast(element)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """r, a and b with exp(x) = exp(r) a b. Two factors reach the denormals and overflow as exp does."""
    element = x.type.element
    format = _FORMATS[element]
    limit = (format.bias + format.mantissa + 2) * _LN2
    x = at_most(at_least(x, -limit), limit)
    n, bits = _nearest_exponent(x)
    r = fma(n, -format.ln2_low, fma(n, -format.ln2_high, x))
    both = (bits + format.bias) & (4 * format.bias + 3)
    return r, _power_of_two(both >> 1, element), _power_of_two(both - (both >> 1), element)


def exp(x: Value) -> Value:
    r, a, b = _reduce(x)
    return (fma(r * r, _polynomial(r, polynomials.EXP), r) + 1) * a * b


def expm1(x: Value) -> Value:
    r, a, b = _reduce(at_least(x, -40.0))  # Below that, the result rounds to -1 in either type.
    near = fma(r * r, _polynomial(r, polynomials.EXPM1), r)
    return select(x == 0, x, fma(near, a, a - 1 / b) * b)


def one_plus_exp_of_minus(x: Value) -> Value:
    """1 + exp(-x), the denominator of sigmoid and SiLU, which are too common to pay for `exp`.

    Denormal terms vanish beside the 1, so one power of two serves. Reducing in one step leaves a relative
    error that grows with |x| as the error from rounding x itself does.
    """
    element = x.type.element
    bias = _FORMATS[element].bias
    x = at_most(at_least(x, -(bias + 1) * _LN2), (bias - 1) * _LN2)
    shifter = 1.5 * 2.0 ** _FORMATS[element].mantissa + bias
    shifted = fma(x, -1 / _LN2, shifter)
    s = fma(shifted - shifter, _LN2, x)  # -r, which saves negating x.
    series = (1.0, 1.0, *polynomials.EXP[element])
    alternating = [(-1) ** power * coefficient for power, coefficient in enumerate(series)]
    scale = _power_of_two(shifted.bitcast(_FORMATS[element].integer), element)
    return fma(_polynomial(s, {element: alternating}), scale, 1.0)


def log(x: Value) -> Value:
    element = x.type.element
    format = _FORMATS[element]
    denormal = x < 2.0 ** (1 - format.bias)
    bits = select(denormal, x * 2.0**format.mantissa, x).bitcast(format.integer)
    # x = 2^n m, with m from sqrt(1/2) to sqrt(2).
    lowest = x.k.convert(math.sqrt(0.5), x.type).bitcast(format.integer)
    exponent = (bits - lowest) >> format.mantissa
    f = (bits - (exponent << format.mantissa)).bitcast(element) - 1
    n = exponent.cast("int32").cast(element)
    n = select(denormal, n - format.mantissa, n)
    s = f / (f + 2)
    correction = fma(s, fma(s * s, _polynomial(s * s, polynomials.LOG), -f), n * format.ln2_low)
    result = fma(n, format.ln2_high, f + correction)
    return select((x > 0) & (x < math.inf), result, select(x == 0, -math.inf, select(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return select(rounded == 1, x, log(rounded) + select(abs(lost) < 1, lost, 0.0))


def copysign(magnitude: Value, sign: Value) -> Value:
    """For a `magnitude` that is not negative."""
    integer = _FORMATS[sign.type.element].integer
    sign_bit = sign.bitcast(integer) & -(1 << sign.type.bits - 1)
    return (magnitude.bitcast(integer) | sign_bit).bitcast(sign.type.element)


def tanh(x: Value) -> Value:
    growth = expm1(at_most(abs(x) * 2, 40.0))
    return copysign(growth / (growth + 2), x)


def erf(x: Value) -> Value:
    size = at_most(abs(x), _FORMATS[x.type.element].erf_limit)
    near = fma(size, _polynomial(size * size, polynomials.ERF_NEAR), size)
    far = 1 - exp(_polynomial(size - 1, polynomials.ERF_FAR))
    return copysign(select(size < 1, near, far), x)


def _is_whole(x: Value) -> Value:
    shifter = 2.0 ** _FORMATS[x.type.element].mantissa
    return (abs(x) >= shifter) | (abs(x) + shifter - shifter == abs(x))


def power(x: Value, y: Value) -> Value:
    """Computed in float64, where the error grows with |y log x|."""
    size = exp(log(abs(x).cast("float64")) * y.cast("float64")).cast(x.type.element)
    size = select((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1.0, size)
    odd = _is_whole(y) & ~_is_whole(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~_is_whole(y)
    return select(undefined, math.nan, select(odd, copysign(size, x), size))
