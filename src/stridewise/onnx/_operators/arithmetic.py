"""Elementwise arithmetic, comparisons, logic and conversions."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from stridewise import frontend
from stridewise.frontend import (
    Array,
    compute_dtype,
    constant,
    elementwise,
    is_float,
    is_known,
    is_listed,
    known,
    sizes_in,
)
from stridewise.onnx._operators.table import Flag, operator
from stridewise.onnx._values import as_scalar

_UFUNCS: dict[str, Callable[..., Any]] = {
    **{"Abs": np.absolute, "Neg": np.negative, "Sign": np.sign, "Reciprocal": np.reciprocal},
    **{"Sqrt": np.sqrt, "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "IsNaN": np.isnan},
    **{"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh},
    **{"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan},
    **{"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh},
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Equal": np.equal},
    **{"Less": np.less, "LessOrEqual": np.less_equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
    **{"BitwiseNot": np.invert, "BitwiseAnd": np.bitwise_and},
    **{"BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
    "Where": np.where,
}


def _operands(*arrays: Array) -> list[Array]:
    """Some exporters give every number an axis. It is dropped where broadcasting brings it back."""
    rank = max((x.ndim for x in arrays if not is_known(x)), default=0)
    return [as_scalar(x) if x.size == 1 and is_known(x) and x.ndim <= rank else x for x in arrays]


def _enter_ufunc(name: str, ufunc: Callable[..., Any]) -> None:
    operator(name)(lambda *inputs: ufunc(*_operands(*inputs)))


for _name, _ufunc in _UFUNCS.items():
    _enter_ufunc(_name, _ufunc)


@operator("Max")
def maximum(*inputs: Array) -> Array:
    return functools.reduce(np.maximum, _operands(*inputs))


@operator("Min")
def minimum(*inputs: Array) -> Array:
    return functools.reduce(np.minimum, _operands(*inputs))


@operator("Sum", widens=True)
def total(*inputs: Array) -> Array:
    return functools.reduce(np.add, inputs)


@operator("Mean", widens=True)
def mean(*inputs: Array) -> Array:
    return total(*inputs) / len(inputs)


def _rounds_away(a: Array, b: Array) -> Array:
    """Where the floor of a quotient of integers is not the quotient rounded towards zero."""
    return (a % b != 0) & ((a < 0) != (b < 0))


@operator("Div")
def divide(a: Array, b: Array) -> Array:
    a, b = _operands(a, b)
    if is_float(a.dtype):
        return a / b
    are_sizes = all(is_listed(x) and all(n >= 0 for n in sizes_in(x)) for x in (a, b))
    return a // b if are_sizes else a // b + _rounds_away(a, b).astype(a.dtype)


@operator("Mod")
def modulo(a: Array, b: Array, *, fmod: Flag = 0) -> Array:
    """The remainder has the sign of `a` with `fmod`, and that of `b` without."""
    return np.fmod(a, b) if fmod else a % b


def _integer_power(x: Array, exponent: Array) -> Array:
    """By repeated squaring, since float64 would round a result over 2**53."""
    # Past the 63rd power only 0, 1 and -1 do not overflow, and they need just the exponent's parity.
    bits = np.where((exponent < 0) | (exponent > 63), 62 + (exponent & 1), exponent)
    y, square = constant(1, x.dtype), x
    for bit in range(6):
        y, square = np.where((bits >> bit) & 1 == 1, y * square, y), square * square
    return np.where((exponent < 0) & (x != 1) & (x != -1), 0, y)


def _fits_float32(x: Array) -> bool:
    if is_known(x):
        return np.array_equal(known(x).astype(np.float32), known(x), equal_nan=True)
    return bool(np.can_cast(compute_dtype(x.dtype), np.float32))


@operator("Pow")
def power(x: Array, exponent: Array) -> Array:
    x, exponent = _operands(x, exponent)
    fixed = float(known(exponent)) if is_known(exponent) and not exponent.ndim else math.nan
    if fixed in frontend.SIMPLE_POWERS and (is_float(x.dtype) or fixed >= 1):
        return (x.astype(compute_dtype(x.dtype)) ** (fixed if fixed < 1 else int(fixed))).astype(x.dtype)
    if not (is_float(x.dtype) or is_float(exponent.dtype)):
        return _integer_power(x, exponent)
    # The exponent must not be rounded: as a float32, 2**24 + 1 is even.
    wide = compute_dtype(x.dtype) if is_float(x.dtype) and _fits_float32(exponent) else np.float64
    exponent = exponent.astype(wide)
    y = x.astype(wide) ** exponent
    if not is_float(x.dtype):
        # A whole result, such as 9 ** 1.5, must not be cut off for falling a rounding error short.
        can_be_whole = exponent * 32 == np.floor(exponent * 32)  # Above 1, no integer has a whole 64th root.
        y = np.where(can_be_whole & (abs(y - np.rint(y)) <= abs(y) * 2.0**-51), np.rint(y), y)
    return y.astype(x.dtype)


@operator("BitShift")
def bit_shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << count if direction == "LEFT" else x >> count


@operator("Erf")
def erf(x: Array) -> Array:
    wide = compute_dtype(x.dtype) if is_float(x.dtype) else np.float64
    return elementwise("erf", x.astype(wide)).astype(x.dtype)


@operator("IsInf")
def is_infinite(x: Array, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Array:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@operator("Cast", ignores=["saturate", "round_mode"])
def cast(x: Array, *, to: np.dtype) -> Array:
    """A float outside a narrow integer's range wraps, as in other runtimes: 300.0 is 44 as a uint8."""
    if is_float(x.dtype) and to.kind in "iu" and to.itemsize < 4:
        x = x.astype(np.int32)
    elif is_float(x.dtype) and to == np.uint32:
        x = x.astype(np.int64)
    return x.astype(to)


@operator("CastLike", ignores=["saturate", "round_mode"])
def cast_like(x: Array, other: Array) -> Array:
    return cast(x, to=other.dtype)


@operator("BitCast", on_host=True)
def bit_cast(x: np.ndarray, *, to: np.dtype) -> np.ndarray:
    if to.itemsize != x.itemsize:
        raise TypeError(f"it cannot read {x.dtype} as {to}, which has another width")
    bits = x.view(f"u{x.itemsize}")
    return bits != 0 if to.kind == "b" else bits.copy().view(to)  # Kernels count on a bool being 0 or 1.
