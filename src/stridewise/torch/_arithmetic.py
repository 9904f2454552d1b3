"""Rules for elementwise operations, matrix products and reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.frontend import Array, Traced, axes_of, elementwise, is_float
from stridewise.torch._examples import DTYPES, DeclinedError
from stridewise.torch._rules import translates


def _unary(name: str, function: Callable[[Array], Array]) -> None:
    translates(name, promotes="all")(lambda input, inplace=False: function(input))


for _name in (
    *("relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh"),
    *("hardsigmoid", "hardswish", "softsign", "logsigmoid", "tanhshrink"),
):
    _unary(_name, getattr(sw, _name))
for _name in ("abs", "sqrt", "square", "reciprocal", "exp", "expm1", "log", "log1p"):
    _unary(_name, getattr(np, _name))
_unary("neg", operator.neg)
_unary("rsqrt", lambda x: 1 / np.sqrt(x))
_unary("erf", lambda x: elementwise("erf", x))


@translates("leaky_relu")
def _leaky_relu(input: Array, negative_slope: float = 0.01, inplace: bool = False) -> Array:
    return sw.leaky_relu(input, negative_slope)


@translates("prelu")
def _prelu(input: Array, weight: Array) -> Array:
    return sw.prelu(input, weight)


@translates("elu")
def _elu(input: Array, alpha: float = 1.0, inplace: bool = False) -> Array:
    return sw.elu(input, alpha)


@translates("celu")
def _celu(input: Array, alpha: float = 1.0, inplace: bool = False) -> Array:
    return sw.celu(input, alpha)


@translates("gelu")
def _gelu(input: Array, approximate: str = "none") -> Array:
    return sw.gelu(input, approximate)


@translates("hardtanh")
def _hardtanh(input: Array, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Array:
    return sw.hardtanh(input, min_val, max_val)


@translates("softplus")
def _softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return sw.softplus(input, beta, threshold)


@translates("hardshrink")
def _hardshrink(input: Array, lambd: float = 0.5) -> Array:
    return sw.hardshrink(input, lambd)


@translates("softshrink")
def _softshrink(input: Array, lambd: float = 0.5) -> Array:
    return sw.softshrink(input, lambd)


@translates("threshold")
def _threshold(input: Array, threshold: float, value: float, inplace: bool = False) -> Array:
    return sw.threshold(input, threshold, value)


@translates("rrelu")
def _rrelu(
    input: Array, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Array:
    if training:
        raise DeclinedError("it draws from PyTorch's generator")
    return sw.rrelu(input, lower, upper)


@translates("glu")
def _glu(input: Array, dim: int = -1) -> Array:
    return sw.glu(input, dim)


def _rounded(input: Array, dtype: Any) -> Array:
    """PyTorch converts to a `dtype=` before it computes."""
    return input.astype(DTYPES[dtype]).astype(input.dtype) if dtype in DTYPES else input


def _softmax(name: str) -> None:
    @translates(name, promotes="all")
    def softmax(input: Array, dim: int, _stacklevel: Any = None, dtype: Any = None) -> Array:
        """The third argument of the method is `dtype`."""
        return getattr(sw, name)(_rounded(input, dtype or _stacklevel), operator.index(dim))


_softmax("softmax")
_softmax("log_softmax")

# Two or three operands


@translates("add", promotes="all")
def _add(input: Array, other: Array, *, alpha: float | None = None) -> Array:
    return input + (other if alpha is None else other * alpha)


@translates("sub", promotes="all")
def _sub(input: Array, other: Array, *, alpha: float | None = None) -> Array:
    return input - (other if alpha is None else other * alpha)


def _binary(function: Callable[[Array, Array], Array], *names: str) -> None:
    translates(*names, promotes="all")(lambda input, other: function(input, other))


_binary(operator.mul, "mul")
_binary(operator.truediv, "div", "truediv")
_binary(np.maximum, "maximum")
_binary(np.minimum, "minimum")


@translates("pow", promotes="all")
def _pow(input: Array, exponent: Array) -> Array:
    return input**exponent


@translates("addcmul", promotes="all")
def _addcmul(input: Array, tensor1: Array, tensor2: Array, *, value: float = 1) -> Array:
    return input + tensor1 * tensor2 * value


@translates("clamp", "clip", "clamp_min", promotes="all")
def _clamp(input: Array, min: Array = None, max: Array = None) -> Array:
    if isinstance(min, Traced) and not min.weak and max is not None:
        # In PyTorch a lower bound that equals the upper one gets no gradient.
        min = np.where(min == max, min.detach(), min)
    return input.clip(min, max)


@translates("clamp_max", promotes="all")
def _clamp_max(input: Array, max: Array) -> Array:
    return input.clip(None, max)


def _comparison(name: str) -> None:
    @translates(name, promotes="none")
    def compare(input: Array, other: Array) -> Array:
        dtypes = {x.dtype for x in (input, other) if isinstance(x, Traced) and not x.weak}
        if len(dtypes) != 1 or not is_float(*dtypes):  # Otherwise NumPy and PyTorch promote differently.
            raise DeclinedError("it compares other things than floats of one type")
        return getattr(operator, name)(input, other)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _comparison(_name)


@translates("where")
def _where(condition: Array, input: Array, other: Array) -> Array:
    return np.where(condition, input, other)


@translates("where", only="method")
def _where_method(input: Array, condition: Array, other: Array) -> Array:
    return _where(condition, input, other)


@translates("masked_fill")
def _masked_fill(input: Array, mask: Array, value: Array) -> Array:
    return np.where(mask, value, input)


@translates("matmul", "mm", "bmm")
def _matmul(input: Array, other: Array) -> Array:
    return sw.matmul(input, other)


# Reductions


def _axes(dim: Any) -> Any:
    """To PyTorch an empty list of axes means all of them."""
    if isinstance(dim, bool):
        raise DeclinedError("it takes `unbiased` by position")
    return (tuple(dim) or None) if isinstance(dim, (list, tuple)) else dim


def _reduction(name: str, method: str) -> None:
    @translates(name, promotes="all")
    def reduce(input: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        return getattr(_rounded(input, dtype), method)(_axes(dim), keepdims=keepdim)


def _dispersion(name: str) -> None:
    @translates(name)
    def dispersion(
        input: Array, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Array:
        ddof = int(unbiased) if correction is None else correction
        if ddof >= math.prod(input.shape[axis] for axis in axes_of(_axes(dim), input.ndim)):
            raise DeclinedError("it has no degrees of freedom")
        return getattr(input, name)(_axes(dim), ddof=ddof, keepdims=keepdim)


for _name, _method in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}.items():
    _reduction(_name, _method)
_dispersion("var")
_dispersion("std")
