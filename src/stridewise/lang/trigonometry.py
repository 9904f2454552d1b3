"""The inverse circular functions and the hyperbolic ones, each within a few units in the last place."""

from __future__ import annotations

import math

from .builder import Value, fma, select
from .functions import FORMATS, copysign, expm1, half_of_exp, log1p
from .vectors import at_least, sqrt

# From here on x^2 + 1 and x^2 - 1 round to x^2, even in float64. Far above it, x^2 overflows.
_LARGE = 2.0**27
# The series is in a square under 0.172, so the first term left out is under a quarter of the last place.
_ARCTAN_TERMS = {"float32": 9, "float64": 20}


def _positive_arctan(x: Value) -> Value:
    """The nearest multiple of pi / 4, and Taylor's series for the angle that is left."""
    is_low, is_high = x < math.tan(math.pi / 8), x > math.tan(3 * math.pi / 8)
    t = select(is_low, x, select(is_high, -1.0, x - 1) / select(is_high, x, x + 1))
    *lower, highest = ((-1) ** n / (2 * n + 1) for n in range(1, _ARCTAN_TERMS[x.type.element]))
    series = x.k.convert(highest, x.type)
    for coefficient in reversed(lower):
        series = fma(series, t * t, coefficient)
    nearest = select(is_low, 0.0, select(is_high, math.pi / 2, x.k.convert(math.pi / 4, x.type)))
    return nearest + fma(t * t * t, series, t)


def arctan(x: Value) -> Value:
    return copysign(_positive_arctan(abs(x)), x)


def arctan2(y: Value, x: Value) -> Value:
    """Two zeros lie on the x axis, and two infinities on a diagonal."""
    slope = select(abs(y) == abs(x), (y != 0).cast(y.type.element), abs(y) / abs(x))
    angle, is_left = _positive_arctan(slope), x.bitcast(FORMATS[x.type.element].integer) < 0
    return copysign(select(is_left, math.pi - angle, angle), y)


def arcsin(x: Value) -> Value:
    return copysign(_positive_arctan(abs(x) / sqrt((1 - x) * (1 + x))), x)


def arccos(x: Value) -> Value:
    return 2 * _positive_arctan(sqrt((1 - x) / (1 + x)))


def hypot(a: Value, b: Value) -> Value:
    """Where a square would overflow or underflow, both are scaled by a power of two, which is exact."""
    format, larger = FORMATS[a.type.element], at_least(abs(a), abs(b))
    edge, factor = 2.0 ** (format.bias // 2 - 1), 2.0 ** (format.bias * 3 // 4)
    is_small = larger < 2.0**format.mantissa / edge
    scale = select(larger > edge, 1 / factor, select(is_small, factor, a.k.convert(1.0, larger.type)))
    length = sqrt(fma(a * scale, a * scale, (b * scale) * (b * scale))) / scale
    return select((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


def sinh(x: Value) -> Value:
    """From 20 on, exp(-x) is too small to count."""
    growth = expm1(abs(x))
    return copysign(select(abs(x) < 20, (growth + growth / (growth + 1)) * 0.5, half_of_exp(abs(x))), x)


def cosh(x: Value) -> Value:
    half = half_of_exp(abs(x))
    return half + 0.25 / half


def _log_of_sum(x: Value, excess: Value) -> Value:
    """log(1 + excess), where that sum is x and a root which nears x as it grows."""
    y = log1p(select(x < _LARGE, excess, x - 1))
    return select(x < _LARGE, y, y + math.log(2))


def arcsinh(x: Value) -> Value:
    return copysign(_log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1.0)))), x)


def arccosh(x: Value) -> Value:
    return _log_of_sum(x, x - 1 + sqrt(x - 1) * sqrt(x + 1))


def arctanh(x: Value) -> Value:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)
