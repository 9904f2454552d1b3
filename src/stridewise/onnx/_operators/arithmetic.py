"""Elementwise arithmetic, comparisons, logic and conversions."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from stridewise.graph.ufuncs import SIMPLE_POWERS
from stridewise.ir.dtypes import DType, compute_dtype, is_float
from stridewise.ir.node import Array
from stridewise.onnx._operators.table import Flag, operator
from stridewise.onnx._values import as_scalar, is_known, known
from stridewise.primitives.elementwise import Elementwise

_UFUNCS: dict[str, Callable[..., Any]] = {
    **{"Abs": np.absolute, "Neg": np.negative, "Sign": np.sign, "Reciprocal": np.reciprocal},
    **{"Sqrt": np.sqrt, "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "IsNaN": np.isnan},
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
    return a / b if is_float(a.dtype) else a // b + _rounds_away(a, b).astype(a.dtype)


@operator("Mod")
def modulo(a: Array, b: Array, *, fmod: Flag = 0) -> Array:
    """The remainder has the sign of `a` with `fmod`, and that of `b` without."""
    if not is_float(a.dtype):
        return np.where(_rounds_away(a, b), a % b - b, a % b) if fmod else a % b
    # In float64 the product is exact for float32 operands, while their quotient is under 2**29.
    x, y = a.astype(np.float64), b.astype(np.float64)
    rest = np.where(np.isinf(y) & np.isfinite(x), x, x - np.trunc(x / y) * y)
    if not fmod:
        rest = np.where(rest == 0, np.sign(y) * 0.0, np.where((rest < 0) != (y < 0), rest + y, rest))
    return rest.astype(a.dtype)


@operator("Pow")
def power(x: Array, exponent: Array) -> Array:
    x, exponent = _operands(x, exponent)
    fixed = float(known(exponent)) if is_known(exponent) and not exponent.ndim else math.nan
    if fixed in SIMPLE_POWERS and (is_float(x.dtype) or fixed >= 1):
        return (x.astype(compute_dtype(x.dtype)) ** (fixed if fixed < 1 else int(fixed))).astype(x.dtype)
    wide = compute_dtype(x.dtype) if is_float(x.dtype) else np.dtype(np.float64)
    exponent = exponent.astype(wide)
    y = x.astype(wide) ** exponent
    if not is_float(x.dtype):  # A whole power that falls a rounding error short must not be cut off.
        y = np.where((exponent >= 0) & (exponent == np.floor(exponent)), np.rint(y), y)
    return y.astype(x.dtype)


@operator("BitShift")
def bit_shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << count if direction == "LEFT" else x >> count


@operator("Erf")
def erf(x: Array) -> Array:
    wide = compute_dtype(x.dtype) if is_float(x.dtype) else np.float64
    return x.astype(wide).apply(Elementwise("erf")).astype(x.dtype)


def _sine(x: Array, quarter_turns: int) -> Array:
    """`sin(x + quarter_turns * pi / 2)`, in float64, by Taylor's series around the nearest zero."""
    wide = x.astype(np.float64)
    half_turns = np.rint(wide / math.pi + quarter_turns / 2)
    rest = wide - (half_turns - quarter_turns / 2) * math.pi
    # Within pi / 2 of a zero, the first term that is left out is under 1e-9 and 1e-18.
    series: Array = 0.0
    for term in reversed(range(11 if x.dtype == np.float64 else 7)):
        series = series * (rest * rest) + (-1) ** term / math.factorial(2 * term + 1)
    is_even = half_turns == 2 * np.floor(half_turns * 0.5)
    return (np.where(is_even, rest, -rest) * series).astype(x.dtype)


@operator("Sin")
def sine(x: Array) -> Array:
    return _sine(x, 0)


@operator("Cos")
def cosine(x: Array) -> Array:
    return _sine(x, 1)


@operator("IsInf")
def is_infinite(x: Array, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Array:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@operator("Cast", ignores=["saturate", "round_mode"])
def cast(x: Array, *, to: DType) -> Array:
    return x.astype(to)


@operator("CastLike", ignores=["saturate", "round_mode"])
def cast_like(x: Array, other: Array) -> Array:
    return x.astype(other.dtype)
