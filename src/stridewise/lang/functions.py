"""Elementary functions on vectors, from arithmetic and bit operations alone, so no libm is needed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import polynomials
from .builder import Value, fma, select
from .vectors import at_least, at_most


class _Format(NamedTuple):
    integer: str  # The signed type of the same width.
    mantissa: int  # Stored bits.
    bias: int
    ln2_high: float  # ln(2) cut short, so that its product with any exponent is exact.
    ln2_low: float
    erf_limit: float  # From here on erf rounds to 1.

    @property
    def exp_limit(self) -> float:
        """Beyond it, on either side, exp is 0 or infinite."""
        return (self.bias + self.mantissa + 2) * _LN2


FORMATS = {
    "float32": _Format("int32", 23, 127, 355 / 512, math.log(2) - 355 / 512, 4.0),
    "float64": _Format("int64", 52, 1023, 2977044471 / 2**32, 1.9082149292705877e-10, 6.0),
}
_LN2 = math.log(2)

# 2 atanh(s) = 2 s + 2 s^3 / 3 + s^5 P(s^2). For s^2 up to 0.03 the first term left out is under 2^-14 ulp.
_ATANH = {"float32": [2 / n for n in range(5, 14, 2)], "float64": [2 / n for n in range(5, 26, 2)]}


def _polynomial(x: Value, tables: Mapping[str, Sequence[float]]) -> Value:
    *lower, highest = tables[x.type.element]
    total = x.k.convert(highest, x.type)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def _nearest_exponent(x: Value) -> tuple[Value, Value]:
    """n = round(x / ln 2) as a float, and an integer whose low bits are the biased exponent of 2^n."""
    format = FORMATS[x.type.element]
    shifter = 1.5 * 2.0**format.mantissa + format.bias  # Adding it rounds off the fraction.
    shifted = fma(x, 1 / _LN2, shifter)
    return shifted - shifter, shifted.bitcast(format.integer)


def power_of_two(biased: Value, element: str) -> Value:
    return (biased << FORMATS[element].mantissa).bitcast(element)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """Range reduction: exp(x) = exp(r) a b. Two powers of two, unlike one, reach denormals and overflow."""
    element = x.type.element
    format = FORMATS[element]
    x = at_most(at_least(x, -format.exp_limit), format.exp_limit)
    n, bits = _nearest_exponent(x)
    r = fma(n, -format.ln2_low, fma(n, -format.ln2_high, x))
    both = (bits + format.bias) & (4 * format.bias + 3)
    return r, power_of_two(both >> 1, element), power_of_two(both - (both >> 1), element)


def exp(x: Value) -> Value:
    r, a, b = _reduce(x)
    return (fma(r * r, _polynomial(r, polynomials.EXP), r) + 1) * a * b


def exp_of_nonpositive(x: Value) -> Value:
    """For a softmax's terms. It takes the shortcuts of `one_plus_exp_of_minus`, so it has no denormals."""
    element = x.type.element
    x = at_least(x, -FORMATS[element].bias * _LN2)  # There the power of two is 0.
    n, bits = _nearest_exponent(x)
    series = {element: (1.0, 1.0, *polynomials.EXP[element])}
    return _polynomial(fma(n, -_LN2, x), series) * power_of_two(bits, element)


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
    bias = FORMATS[element].bias
    x = at_most(at_least(x, -(bias + 1) * _LN2), (bias - 1) * _LN2)
    shifter = 1.5 * 2.0 ** FORMATS[element].mantissa + bias
    shifted = fma(x, -1 / _LN2, shifter)
    s = fma(shifted - shifter, _LN2, x)  # -r, which saves negating x.
    series = (1.0, 1.0, *polynomials.EXP[element])
    alternating = [(-1) ** power * coefficient for power, coefficient in enumerate(series)]
    scale = power_of_two(shifted.bitcast(FORMATS[element].integer), element)
    return fma(_polynomial(s, {element: alternating}), scale, 1.0)


def _factor(x: Value) -> tuple[Value, Value]:
    """n and f with x = 2^n (1 + f), where 1 + f is from sqrt(1/2) to sqrt(2). For a positive, finite x."""
    element = x.type.element
    format = FORMATS[element]
    denormal = x < 2.0 ** (1 - format.bias)
    bits = select(denormal, x * 2.0**format.mantissa, x).bitcast(format.integer)
    lowest = x.k.convert(math.sqrt(0.5), x.type).bitcast(format.integer)
    exponent = (bits - lowest) >> format.mantissa
    f = (bits - (exponent << format.mantissa)).bitcast(element) - 1
    n = exponent.cast("int32").cast(element)
    return select(denormal, n - format.mantissa, n), f


def _with_limits_of_log(x: Value, result: Value) -> Value:
    return select((x > 0) & (x < math.inf), result, select(x == 0, -math.inf, select(x < 0, math.nan, x)))


def log(x: Value) -> Value:
    format = FORMATS[x.type.element]
    n, f = _factor(x)
    s = f / (f + 2)
    correction = fma(s, fma(s * s, _polynomial(s * s, polynomials.LOG), -f), n * format.ln2_low)
    return _with_limits_of_log(x, fma(n, format.ln2_high, f + correction))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return select(rounded == 1, x, log(rounded) + select(abs(lost) < 1, lost, 0.0))


def copysign(magnitude: Value, sign: Value) -> Value:
    """For a `magnitude` that is not negative."""
    integer = FORMATS[sign.type.element].integer
    sign_bit = sign.bitcast(integer) & -(1 << sign.type.bits - 1)
    return (magnitude.bitcast(integer) | sign_bit).bitcast(sign.type.element)


def rint(x: Value) -> Value:
    """By addition, since a CPU with no rounding instruction would call a helper."""
    shifter = 2.0 ** FORMATS[x.type.element].mantissa  # Adding it rounds off the fraction.
    return select(abs(x) < shifter, copysign(abs(x) + shifter - shifter, x), x)


def tanh(x: Value) -> Value:
    growth = expm1(at_most(abs(x) * 2, 40.0))
    return copysign(growth / (growth + 2), x)


def erf(x: Value) -> Value:
    """As -expm1 of a polynomial, whose range is so short that it needs few of `expm1`'s precautions."""
    size = at_most(abs(x), FORMATS[x.type.element].erf_limit)
    exponent = size * _polynomial(size, polynomials.ERF)
    n, bits = _nearest_exponent(exponent)
    r, scale = fma(n, -_LN2, exponent), power_of_two(bits, x.type.element)
    near = fma(r * r, _polynomial(r, polynomials.EXPM1), r)
    return copysign(fma(near, -scale, 1 - scale), x)


def normal_cdf(x: Value) -> Value:
    """For GELU. Like (1 + erf) / 2 it errs by a few roundings of 1, however small its value.

    In float32 it is a ratio of polynomials, whose two short chains take half the time of `erf`'s long one.
    """
    if x.type.element != "float32":
        return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    square = at_most(x * x, polynomials.NORMAL_LIMIT)
    ratio = _polynomial(square, polynomials.NORMAL_P) / _polynomial(square, polynomials.NORMAL_Q)
    return at_most(at_least(fma(x, ratio, 0.5), 0.0), 1.0)


def _is_whole(x: Value) -> Value:
    shifter = 2.0 ** FORMATS[x.type.element].mantissa
    return (abs(x) >= shifter) | (abs(x) + shifter - shifter == abs(x))


def _shortened(x: Value, factors: int = 2) -> Value:
    """`x` rounded to so few bits that a product of `factors` such numbers is exact, fused or not."""
    format = FORMATS[x.type.element]
    precision = format.mantissa + 1
    unit = 1 << (precision - precision // factors)
    return ((x.bitcast(format.integer) + unit // 2) & -unit).bitcast(x.type.element)


def _fast_two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum, and its rounding error (Dekker's Fast2Sum)."""
    total = larger + smaller
    return total, larger - total + smaller


def _precise_log(x: Value) -> tuple[Value, Value]:
    """Two numbers whose sum is log(x), with as many extra bits as an exponent has. The first is short.

    log(1 + f) is 2 atanh(s) for s = f / (f + 2), and atanh(s) is atanh(h) + atanh(d) for a short h near s
    and a tiny d. The first two terms of h's series are exact, and the rest is small enough to round.
    """
    format = FORMATS[x.type.element]
    n, f = _factor(x)
    h, short_f = _shortened(f / (f + 2), factors=3), _shortened(f)
    d = (f - 2 * h - h * short_f - h * (f - short_f)) / (f + 2 - h * f)
    two_cubes = h * h * h * 2
    third = _shortened(two_cubes * (1 / 3))
    series, lost = _fast_two_sum(2 * h, third)
    total, also_lost = _fast_two_sum(n * format.ln2_high, series)
    rest = fma(h * h * h * (h * h), _polynomial(h * h, _ATANH), lost + also_lost)
    rest = fma(two_cubes - 3 * third + 2 * d * d * d, 1 / 3, rest)
    rest = fma(n, format.ln2_low, rest) + 2 * d
    high = _shortened(total + rest)
    return high, total - high + rest


def _positive_power(x: Value, y: Value) -> Value:
    """exp(y log x). That product is kept in two parts, since its error is the result's relative error."""
    high, low = _precise_log(x)
    short_y = _shortened(y)
    product, lost = _fast_two_sum(short_y * high, fma(y - short_y, high, y * low))
    rough = y * _with_limits_of_log(x, high)
    in_range = abs(rough) < FORMATS[x.type.element].exp_limit
    r, a, b = _reduce(select(in_range, product, rough))
    r = r + select(in_range, lost, 0.0)
    return (fma(r * r, _polynomial(r, polynomials.EXPM1), r) + 1) * a * b


def power(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    size = select((y == 0) | (abs(x) == 1), 1.0, _positive_power(abs(x), y))
    odd = _is_whole(y) & ~_is_whole(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~_is_whole(y)
    return select(undefined, math.nan, select(odd, copysign(size, x), size))


def half_of_exp(x: Value) -> Value:
    """It is finite for a little longer than `exp`."""
    r, a, b = _reduce(x)
    return (fma(r * r, _polynomial(r, polynomials.EXPM1), r) + 1) * (a * 0.5) * b


def exp2(x: Value) -> Value:
    """Exact for whole numbers."""
    limit = FORMATS[x.type.element].exp_limit / _LN2
    x = at_most(at_least(x, -limit), limit)
    _, a, b = _reduce(rint(x) * _LN2)
    r = (x - rint(x)) * _LN2
    return (fma(r * r, _polynomial(r, polynomials.EXPM1), r) + 1) * a * b


def log2(x: Value) -> Value:
    """Exact for powers of 2."""
    n, f = _factor(x)
    s = f / (f + 2)
    fraction = fma(s, fma(s * s, _polynomial(s * s, polynomials.LOG), -f), f)
    return _with_limits_of_log(x, fma(fraction, 1 / _LN2, n))


def log10(x: Value) -> Value:
    """Exact for powers of 10. The factor 1 / ln(10) is in two parts, of which the first is short."""
    (high, low), short, rest = _precise_log(x), 889 / 2048, 0.00021245065325182765
    return _with_limits_of_log(x, fma(high, short, fma(high, rest, low * (short + rest))))


def cbrt(x: Value) -> Value:
    """A step of Newton's method removes what the logarithm's rounding leaves."""
    rough = exp2(log2(abs(x)) * (1 / 3))
    root = fma(abs(x) / (rough * rough) - rough, 1 / 3, rough)
    return select((x != 0) & (abs(x) < math.inf), copysign(root, x), x)


def logaddexp(a: Value, b: Value) -> Value:
    """Equal infinities have no difference."""
    return at_least(a, b) + select(a == b, _LN2, log1p(exp(-abs(a - b))))


def floor(x: Value) -> Value:
    nearest = rint(x)
    return select(nearest > x, nearest - 1, nearest)
