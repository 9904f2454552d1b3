"""The circular and hyperbolic functions that kernels lack, composed from those that they have.

Each is within a few units in the last place, for any argument.
"""

import math
from collections.abc import Callable

import numpy as np

from stridewise.frontend import Array
from stridewise.onnx._operators.table import operator

# From here on x^2 + 1 and x^2 - 1 round to x^2, even in float64. Far above it, x^2 overflows.
_LARGE = 2.0**27


def _odd(x: Array, of_size: Callable[[Array], Array]) -> Array:
    """An odd function, from its values for arguments that are not negative."""
    y = of_size(abs(x))
    return np.where(x == 0, x, np.where(x < 0, -y, y))


@operator("Tan", widens=True)
def tan(x: Array) -> Array:
    wide = x.astype(np.float64)
    return np.sin(wide) / np.cos(wide)


def _positive_atan(x: Array) -> Array:
    """The nearest multiple of pi / 4, and Taylor's series for the angle that is left."""
    is_low, is_high = x < math.tan(math.pi / 8), x > math.tan(3 * math.pi / 8)
    t = np.where(is_low, x, np.where(is_high, -1, x - 1) / np.where(is_high, x, x + 1))
    # t^2 is under 0.172, so the first term left out is under a quarter of the last place.
    terms, square = 9 if x.dtype == np.float32 else 20, t * t
    series: Array = 0
    for n in range(terms - 1, 0, -1):
        series = (series + (-1) ** n / (2 * n + 1)) * square
    eighth = x.dtype.type(math.pi / 4)
    return np.where(is_low, 0, np.where(is_high, 2 * eighth, eighth)) + (t + t * series)


@operator("Atan", widens=True)
def atan(x: Array) -> Array:
    return _odd(x, _positive_atan)


@operator("Asin", widens=True)
def asin(x: Array) -> Array:
    return _odd(x, lambda a: _positive_atan(a / np.sqrt((1 - a) * (1 + a))))


@operator("Acos", widens=True)
def acos(x: Array) -> Array:
    return 2 * _positive_atan(np.sqrt((1 - x) / (1 + x)))


def _unless_overflowed(y: Array, size: Array) -> Array:
    """sinh and cosh are exp / 2 for large arguments, which is finite for a little longer than exp."""
    root = np.exp(size * 0.5)
    return np.where(np.isfinite(y), y, root * 0.5 * root)


@operator("Sinh", widens=True)
def sinh(x: Array) -> Array:
    growth = np.expm1(abs(x))
    return _odd(x, lambda a: _unless_overflowed((growth + growth / (growth + 1)) * 0.5, a))


@operator("Cosh", widens=True)
def cosh(x: Array) -> Array:
    power = np.exp(abs(x))
    return _unless_overflowed((power + 1 / power) * 0.5, abs(x))


def _log_of_sum(x: Array, excess: Array) -> Array:
    """log(1 + excess), where that sum is x and a root which nears x as it grows."""
    return np.log1p(np.where(x < _LARGE, excess, x - 1)) + np.where(x < _LARGE, 0, x.dtype.type(math.log(2)))


@operator("Asinh", widens=True)
def asinh(x: Array) -> Array:
    return _odd(x, lambda a: _log_of_sum(a, a + a * a / (1 + np.sqrt(1 + a * a))))


@operator("Acosh", widens=True)
def acosh(x: Array) -> Array:
    return _log_of_sum(x, x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))


@operator("Atanh", widens=True)
def atanh(x: Array) -> Array:
    return _odd(x, lambda a: np.log1p(2 * a / (1 - a)) * 0.5)
