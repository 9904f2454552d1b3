"""NumPy's functions of single elements that are composed from others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.dtypes import BOOL, FLOAT64, compute_dtype, is_float
from ..ir.node import Array, apply
from ..primitives.elementwise import Clip, Elementwise, cast, elementwise
from ..primitives.views import base_of
from . import ufuncs
from .subscripts import places_of
from .table import implements, is_traced, traced


def _fmod(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return a.apply(Elementwise("fmod"), b)
    return np.where((a % b != 0) & ((a < 0) != (b < 0)), a % b - b, a % b)


def _ignoring_nan(extreme: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.where(b != b, a, np.where(a != a, b, extreme(a, b)))


def _logaddexp2(a: Array, b: Array) -> Array:
    larger = np.maximum(a, b)
    gap = np.where(np.isinf(a) & (a == b), 0, np.minimum(a, b) - larger)
    return larger + np.log1p(np.exp2(gap)) * (1 / math.log(2))


# Ufuncs, by name. Each gets operands of one type, which is float32 for 16-bit floats.
COMPOSED: dict[str, Callable[..., Any]] = {
    "tan": lambda x: np.sin(x) / np.cos(x),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "logaddexp2": _logaddexp2,
    "float_power": lambda a, b: a.astype(FLOAT64) ** b.astype(FLOAT64),
    "fmod": _fmod,
    "divmod": lambda a, b: (a // b, a % b),
    "modf": lambda x: (np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)),
    "fmax": _ignoring_nan(np.maximum),
    "fmin": _ignoring_nan(np.minimum),
    "signbit": lambda x: np.copysign(1, x) < 0,
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "conjugate": lambda x: x,
    "vecdot": lambda a, b: np.linalg.vecdot(a, b),
    "matvec": lambda a, v: (a @ v[..., None])[..., 0],
    "vecmat": lambda v, a: (v[..., None, :] @ a)[..., 0, :],
}


@implements(np.where)
def where(condition: Array, chosen: Any = None, other: Any = None, /) -> Array:
    if chosen is None and other is None:
        return np.nonzero(places_of(condition, "numpy.where with one argument"))
    if chosen is None or other is None:
        raise ValueError("numpy.where takes both of the values to choose from, or neither")
    operands, types = condition.trace.operands([chosen, other])
    nodes = (condition.trace.node(operand, ufuncs.common_dtype(types)) for operand in operands)
    return condition.with_node(elementwise("where", cast(condition.node, BOOL), *nodes))


@implements(np.select, arrays=0)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    if len(condlist) != len(choicelist):
        raise ShapeError(f"select has {len(condlist)} conditions and {len(choicelist)} choices")
    trace = next(filter(is_traced, (*condlist, *choicelist))).trace
    choices, types = trace.operands([*choicelist, default])
    *choices, y = (trace.array(0).with_node(trace.node(x, ufuncs.common_dtype(types))) for x in choices)
    for condition, choice in zip(condlist[::-1], choices[::-1]):
        y = np.where(condition, choice, y)
    return y


@implements(np.clip)
def clip(a: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    low, high = a_min if min is None else min, a_max if max is None else max
    if a.dtype.kind in "iu":  # A bound outside the type's range binds nothing.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    return _clipped(_clipped(a, np.maximum, low), np.minimum, high)


def _clipped(x: Array, ufunc: np.ufunc, bound: Any) -> Array:
    if bound is None:
        return x.copy()
    promoted = ufunc(x, bound)
    return x.with_node(apply(Clip(ufunc.__name__), *base_of(promoted.node).inputs), promoted.weak)


@implements(np.round, np.around)
def rounded(a: Array, decimals: int = 0) -> Array:
    if not is_float(a.dtype) and decimals >= 0:
        return np.rint(a) if a.dtype == BOOL else a.copy()
    scale = 10.0 ** abs(decimals)
    y = (
        np.rint(a)
        if not decimals
        else np.rint(a * scale) / scale
        if decimals > 0
        else np.rint(a / scale) * scale
    )
    return y.astype(a.dtype)


@implements(np.nan_to_num)
def nan_to_num(
    x: Array, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    if not is_float(x.dtype):
        return x.copy() if copy else x
    largest = float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    y = np.where(x == np.inf, largest if posinf is None else posinf, np.where(x != x, nan, x))
    y = np.where(x == -np.inf, -largest if neginf is None else neginf, y).astype(x.dtype)
    if not copy:
        x[...] = y
    return y if copy else x


@implements(np.isclose, arrays=0)
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Array:
    b = float(b) if type(b) is int else b if type(b) is float or is_traced(b) else np.asarray(b)
    b = b if type(b) is float or is_float(b.dtype) else b.astype(FLOAT64)
    is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@implements(np.allclose, arrays=0)
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Array:
    return isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal, arrays=2)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Array:
    if a1.shape != a2.shape:
        return a1.constant(False)
    return ((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2).all()


@implements(np.sinc)
def sinc(x: Array) -> Array:
    """Near 0 it takes the series, whose slopes do not cancel."""
    dtype = x.dtype if is_float(x.dtype) else FLOAT64
    angle = x.astype(compute_dtype(dtype)) * math.pi
    is_small = abs(angle) < 0.25  # Then the eighth term is under 1e-20.
    square, far = np.where(is_small, angle, 0) ** 2, np.where(is_small, 1, angle)
    series = functools.reduce(lambda total, n: 1 - total * square / (n * (n + 1)), range(12, 0, -2), 1)
    return np.where(is_small, series, np.sin(far) / far).astype(dtype)


@implements(np.polyval, arrays=0)
def polyval(p: Any, x: Any) -> Array:
    p, x = traced(p, x)
    return functools.reduce(lambda y, coefficient: y * x + coefficient, p, np.zeros_like(x))


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
implements(np.real)(lambda val: val)
implements(np.imag)(lambda val: np.zeros_like(val))
implements(np.iscomplexobj)(lambda x: False)
implements(np.isrealobj)(lambda x: True)
implements(np.result_type, arrays=0)(
    lambda *given: np.result_type(*((0.0 if x.weak else x.dtype) if is_traced(x) else x for x in given))
)
