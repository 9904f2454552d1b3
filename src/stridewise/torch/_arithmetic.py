"""Rules for elementwise operations, matrix products and reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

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
for _name in (
    *("abs", "sqrt", "square", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "sinc"),
    *("floor", "ceil", "trunc", "deg2rad", "rad2deg"),
):
    _unary(_name, getattr(np, _name))
_unary("round", np.rint)
_unary("sign", lambda x: np.sign(np.where(np.isnan(x), 0, x)))
_unary("neg", operator.neg)
_unary("rsqrt", lambda x: 1 / np.sqrt(x))
_unary("erf", lambda x: elementwise("erf", x))


def _test(name: str) -> None:
    translates(name, promotes="none")(lambda input: getattr(np, name)(input))


for _name in ("isnan", "isinf", "isfinite"):
    _test(_name)


@translates("nan_to_num", promotes="none")
def _nan_to_num(input: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    return np.nan_to_num(input, nan=0.0 if nan is None else nan, posinf=posinf, neginf=neginf)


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
_binary(np.remainder, "remainder", "mod")
_binary(np.floor_divide, "floor_divide", "floordiv")
for _name in ("fmod", "atan2", "hypot", "logaddexp", "copysign"):
    _binary(getattr(np, _name), _name)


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


@translates("dot", "mv")
def _dot(input: Array, other: Array) -> Array:
    return np.dot(input, other)


@translates("outer", promotes="all")
def _outer(input: Array, vec2: Array) -> Array:
    return np.outer(input, vec2)


@translates("tensordot")
def _tensordot(a: Array, b: Array, dims: Any = 2) -> Array:
    if isinstance(dims, Traced):
        raise DeclinedError("its axes are in a tensor")
    return np.tensordot(a, b, dims)


@translates("einsum")
def _einsum(equation: str, *operands: Any) -> Array:
    if not isinstance(equation, str):
        raise DeclinedError("its axes are numbered in lists")
    return np.einsum(equation, *(operands[0] if isinstance(operands[0], (list, tuple)) else operands))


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


for _name, _method in {"sum": "sum", "prod": "prod", "mean": "mean", "amax": "max", "amin": "min"}.items():
    _reduction(_name, _method)
_dispersion("var")
_dispersion("std")


def _exact_reduction(name: str) -> None:
    @translates(name, promotes="none")
    def reduce(input: Array, dim: Any = None, keepdim: bool = False) -> Array:
        return getattr(input, name)(dim, keepdims=keepdim)


def _scan(name: str) -> None:
    @translates(name, promotes="none")
    def scan(input: Array, dim: int, *, dtype: Any = None) -> Array:
        return getattr(input, name)(operator.index(dim), None if dtype is None else DTYPES.get(dtype, object))


for _name in ("any", "all", "argmax", "argmin"):
    _exact_reduction(_name)
_scan("cumsum")
_scan("cumprod")


@translates("logsumexp", promotes="all")
def _logsumexp(input: Array, dim: Any, keepdim: bool = False) -> Array:
    y: Array = np.logaddexp.reduce(input, _axes(dim), keepdims=True)
    return y if keepdim else y.squeeze(axes_of(_axes(dim), input.ndim))


@translates("linalg_vector_norm", also=torch.linalg.vector_norm)
def _vector_norm(
    x: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    """For the orders whose gradients at 0 are PyTorch's."""
    if isinstance(ord, (Traced, str)) or not ord >= 1:
        raise DeclinedError("its order is under 1, or may change")
    return np.linalg.vector_norm(x, axis=_axes(dim), keepdims=keepdim, ord=ord)


@translates("norm")
def _norm(
    input: Array, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    return _vector_norm(input, 2 if p is None or (isinstance(p, str) and p == "fro") else p, dim, keepdim)


@translates("normalize", only="functional")
def _normalize(input: Array, p: Any = 2, dim: Any = 1, eps: float = 1e-12) -> Array:
    return input / _vector_norm(input, p, dim, keepdim=True).clip(eps)


@translates("argsort", promotes="none")
def _argsort(input: Array, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Array:
    """Equal values keep their order either way."""
    if not descending:
        return np.argsort(input, dim)
    return input.shape[dim] - 1 - np.flip(np.argsort(np.flip(input, dim), dim), dim)
