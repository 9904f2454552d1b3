"""Activations, as PyTorch defines them. Each turns a NaN into a NaN."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array
from ..ir.symbolic import is_number
from ..primitives.elementwise import Bound, Elementwise
from ..trace.indexing import axes_of
from .channels import per_channel
from .checks import checked
from .dropout import as_seed, checked_seed, uniform

# `stridewise` exports these.
__all__ = [  # noqa: RUF022
    "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid", "hardsigmoid",
    "hardswish", "hardtanh", "tanh", "softplus", "softsign", "logsigmoid", "prelu", "glu",
    "hardshrink", "softshrink", "tanhshrink", "threshold", "rrelu",
]  # fmt: skip
# The names for a convolution's `activation`, which needs no argument and keeps the shape.
_FUSIBLE = [name for name in __all__ if name not in ("prelu", "glu", "threshold")]

# From here on the sigmoid in tanh-gelu is 0 or 1, in float64 too. Farther out its cube would overflow, and
# the gradient would be 0 times infinity.
_GELU_SATURATES = 32.0


def _bounded(x: Array, operation: str, bound: Array) -> Array:
    return x.apply(Bound(operation), x.with_node(x.trace.node(bound, x.dtype)))


def _negative_part(x: Array) -> Array:
    """Keeps exp from overflowing where its branch is not taken, which would make the gradient NaN."""
    return np.where(x > 0, 0, x)


@operation("x")
def relu(x: Array, *, out: Array | None = None) -> Array:
    """`max(x, 0)`."""
    return _bounded(x, "maximum", 0)


@operation("x")
def relu6(x: Array, *, out: Array | None = None) -> Array:
    """`clip(x, 0, 6)`."""
    return _bounded(relu(x), "minimum", 6)


@operation("x", floats=("negative_slope",))
def leaky_relu(x: Array, negative_slope: float = 0.01, *, out: Array | None = None) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return np.where(x > 0, x, x * negative_slope)


@operation("x", "weight")
def prelu(x: Array, weight: Array, *, out: Array | None = None) -> Array:
    """`leaky_relu` with one slope, or one for each channel."""
    slope = weight.reshape(()) if weight.size == 1 else per_channel(weight, x, "prelu's `weight`")
    return np.where(x > 0, x, x * slope)


def rrelu(
    x: Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    *,
    seed: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`leaky_relu`, with each value's slope drawn from `lower` to `upper`, by a `seed` as in `dropout`.

    With no seed, as for inference, every slope is their mean.
    """
    if is_number(lower) and is_number(upper) and lower > upper:
        raise ValueError(f"rrelu's lower={lower} is over its upper={upper}: swap them")
    return _rrelu(x, lower, upper, as_seed(seed), out=out)


@operation("x", as_given=("seed",), floats=("lower", "upper"), name="rrelu")
def _rrelu(
    x: Array, lower: float, upper: float, seed: Array | None = None, *, out: Array | None = None
) -> Array:
    share = 0.5 if seed is None else uniform(x.shape, checked_seed(seed, "rrelu"), x)
    return np.where(x > 0, x, x * (lower + (upper - lower) * share))


@operation("x", floats=("threshold", "value"))
def threshold(x: Array, threshold: float, value: float, *, out: Array | None = None) -> Array:
    """`x` where it is over `threshold`, and `value` elsewhere."""
    return np.where(x <= threshold, value, x)


@operation("x", floats=("lambd",))
def hardshrink(x: Array, lambd: float = 0.5, *, out: Array | None = None) -> Array:
    """`x` where `|x|` is over `lambd`, and 0 elsewhere."""
    return np.where(abs(x) <= lambd, 0, x)


def _check_softshrink(x: Array = None, lambd: Any = 0.5, *_: Any, **__: Any) -> None:
    if is_number(lambd) and not lambd >= 0:
        raise ValueError(f"softshrink's lambd must be at least 0, not {lambd}")


@checked(_check_softshrink)
@operation("x", floats=("lambd",))
def softshrink(x: Array, lambd: float = 0.5, *, out: Array | None = None) -> Array:
    """`x` moved towards 0 by `lambd`, and no further than 0."""
    return np.where(abs(x) <= lambd, 0, np.where(x > 0, x - lambd, x + lambd))


@operation("x")
def tanhshrink(x: Array, *, out: Array | None = None) -> Array:
    """`x - tanh(x)`."""
    return x - np.tanh(x)


@operation("x", floats=("alpha",))
def elu(x: Array, alpha: float = 1.0, *, out: Array | None = None) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return np.where(x > 0, x, np.expm1(_negative_part(x)) * alpha)


@operation("x")
def selu(x: Array, *, out: Array | None = None) -> Array:
    """`elu`, with the slope and scale that keep a standard normal input's mean and variance."""
    return elu(x, 1.6732632423543772) * 1.0507009873554805


def _check_celu(x: Array = None, alpha: Any = 1.0, *_: Any, **__: Any) -> None:
    if is_number(alpha) and alpha == 0:
        raise ValueError("celu divides by `alpha`, so it must not be 0: relu is that limit")


@checked(_check_celu)
@operation("x", floats=("alpha",))
def celu(x: Array, alpha: float = 1.0, *, out: Array | None = None) -> Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    return np.where(x > 0, x, np.expm1(_negative_part(x) / alpha) * alpha)


@operation("x")
def gelu(x: Array, approximate: str = "none", *, out: Array | None = None) -> Array:
    """`x` times the normal distribution function of `x`, or its "tanh" approximation."""
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        near = np.clip(x, -_GELU_SATURATES, _GELU_SATURATES)
        return x * sigmoid(near * (near * near * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))
    if approximate != "none":
        raise ValueError(f"gelu's approximate={approximate!r} is unknown: use 'none' or 'tanh'")
    return x * x.apply(Elementwise("normal_cdf"))


@operation("x")
def silu(x: Array, *, out: Array | None = None) -> Array:
    """`x * sigmoid(x)`."""
    return x.apply(Elementwise("silu"))


@operation("x")
def mish(x: Array, *, out: Array | None = None) -> Array:
    """`x * tanh(softplus(x))`."""
    return x * np.tanh(softplus(x))


@operation("x")
def sigmoid(x: Array, *, out: Array | None = None) -> Array:
    """`1 / (1 + exp(-x))`."""
    return x.apply(Elementwise("sigmoid"))


@operation("x")
def hardsigmoid(x: Array, *, out: Array | None = None) -> Array:
    """`clip(x + 3, 0, 6) / 6`."""
    return relu6(x + 3) * (1 / 6)


@operation("x")
def hardswish(x: Array, *, out: Array | None = None) -> Array:
    """`x * hardsigmoid(x)`."""
    return x * hardsigmoid(x)


def _check_hardtanh(x: Array = None, min_val: Any = -1.0, max_val: Any = 1.0, *_: Any, **__: Any) -> None:
    if is_number(min_val) and is_number(max_val) and min_val > max_val:
        raise ValueError(f"hardtanh's min_val={min_val} is over its max_val={max_val}: swap them")


@checked(_check_hardtanh)
@operation("x", floats=("min_val", "max_val"))
def hardtanh(x: Array, min_val: float = -1.0, max_val: float = 1.0, *, out: Array | None = None) -> Array:
    """`clip(x, min_val, max_val)`."""
    return _bounded(_bounded(x, "maximum", min_val), "minimum", max_val)


@operation("x")
def tanh(x: Array, *, out: Array | None = None) -> Array:
    """The hyperbolic tangent."""
    return np.tanh(x)


@operation("x", floats=("beta", "threshold"))
def softplus(x: Array, beta: float = 1.0, threshold: float = 20.0, *, out: Array | None = None) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is over `threshold`."""
    is_linear = x * beta > threshold
    return np.where(is_linear, x, np.log1p(np.exp(np.where(is_linear, 0, x * beta))) / beta)


@operation("x")
def softsign(x: Array, *, out: Array | None = None) -> Array:
    """`x / (1 + |x|)`."""
    return x / (abs(x) + 1)


@operation("x")
def logsigmoid(x: Array, *, out: Array | None = None) -> Array:
    """`log(sigmoid(x))`, with no overflow."""
    # Each branch is smooth, so that every derivative is right at 0, as those of `abs` would not be.
    return _negative_part(x) - np.log1p(np.exp(np.where(x > 0, -x, x)))


@operation("x")
def glu(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """The first half of an axis, times the sigmoid of its second half."""
    (axis,) = axes_of(axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu halves axis {axis} of {x.shape}, so its length must be even")
    before = (slice(None),) * axis
    return x[(*before, slice(half))] * sigmoid(x[(*before, slice(half, None))])


def activate(x: Array, name: str | None) -> Array:
    """Applies the elementwise activation of that name, with its defaults."""
    if name is None:
        return x
    if not isinstance(name, str) or name not in _FUSIBLE:
        raise ValueError(f"activation={name!r} is unknown: use one of {', '.join(_FUSIBLE)}")
    return globals()[name](x)
