"""The body of each elementwise primitive, shared by every back end."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from ..ir.random import threefry
from . import functions, half, narrow, periodic, trigonometry
from .builder import Value, select
from .memory import compute_element
from .vectors import at_least, at_most, sqrt


def cast(x: Value, storage: str) -> Value:
    """`x` rounded to a storage type, and held in that type's compute type."""
    x = x.cast(compute_element(storage))
    return half.widen(half.narrow(x, storage), storage) if storage in half.FORMATS else x


def _keeping_nan(extreme: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Makes a NaN in the second operand pass through, as one in the first does."""

    def body(a: Value, b: Value) -> Value:
        if not a.type.is_float or (b.literal is not None and not math.isnan(b.literal)):
            return extreme(a, b)
        # All bits set is a NaN and is what a comparison yields, so this costs an `or`, not a blend.
        bits = extreme(a, b).bitcast(f"int{a.type.bits}")
        return (bits | -(b != b).cast(bits.type.element)).bitcast(a.type.element)

    return body


def _add(a: Value, b: Value) -> Value:
    return a | b if a.type.element == "bool" else a + b


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As NumPy's: the quotient rounds down, and dividing integers by 0 gives zeros."""
    if a.type.is_float:
        return periodic.floored_divmod(a, b)
    unsigned = f"uint{a.type.bits}"
    size = (abs(a).bitcast(unsigned) // abs(select(b == 0, 1, b)).bitcast(unsigned)).bitcast(a.type.element)
    quotient = select((a < 0) ^ (b < 0), -size - (size * abs(b) != abs(a)).cast(a.type.element), size)
    return select(b == 0, 0, quotient), select(b == 0, 0, a - quotient * b)


def _shifted(shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """A shift by the whole width or more, which hardware leaves undefined, is done in two."""

    def body(a: Value, b: Value) -> Value:
        most = a.type.bits - 1
        is_outside = (b < 0) | (b > most)
        shifted_out = shift(shift(a, a.k.convert(most, a.type)), a.k.convert(1, a.type))
        return select(is_outside, shifted_out, shift(a, b & most))

    return body


def _uniform(counter0: Value, counter1: Value, key0: Value, key1: Value, like: Value) -> Value:
    word: Value = threefry(counter0, counter1, key0, key1)
    return (word >> 8).bitcast("int32").cast(like.type.element) * 2.0**-24


BODIES: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": _add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": functions.power,
    "maximum": _keeping_nan(at_least),
    "minimum": _keeping_nan(at_most),
    "negative": operator.neg,
    "absolute": abs,
    "sign": _sign,
    "floor": functions.floor,
    "rint": functions.rint,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "left_shift": _shifted(operator.lshift),
    "right_shift": _shifted(operator.rshift),
    "uniform": _uniform,
    "sqrt": sqrt,
    "exp": functions.exp,
    "expm1": functions.expm1,
    "log": functions.log,
    "log1p": functions.log1p,
    "tanh": functions.tanh,
    "erf": functions.erf,
    "normal_cdf": functions.normal_cdf,
    "fmod": periodic.fmod,
    "sin": periodic.sin,
    "cos": periodic.cos,
    "copysign": lambda a, b: functions.copysign(abs(a), b),
    **{name: getattr(functions, name) for name in ("exp2", "log2", "log10", "cbrt", "logaddexp")},
    **{name: getattr(trigonometry, name) for name in ("arcsin", "arccos", "arctan", "arctan2", "hypot")},
    **{name: getattr(trigonometry, name) for name in ("sinh", "cosh", "arcsinh", "arccosh", "arctanh")},
    "sigmoid": lambda x: 1 / functions.one_plus_exp_of_minus(x),
    "silu": lambda x: x / functions.one_plus_exp_of_minus(x),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "where": select,
    "dequantize": narrow.dequantize,
    "bfloat16_bits": narrow.bfloat16_bits,
}
