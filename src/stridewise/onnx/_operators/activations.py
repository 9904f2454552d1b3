"""Activations and the softmaxes."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

import stridewise as sw
from stridewise.frontend import Array, compute_dtype, constant, is_float
from stridewise.onnx._graph import Node
from stridewise.onnx._operators.table import operator, single_axis
from stridewise.onnx._values import along, as_scalar


def _enter_plain(name: str, function: Callable[[Array], Array]) -> None:
    operator(name)(lambda x: function(x))


for _name in ("Sigmoid", "Tanh", "HardSwish", "Mish", "Softsign"):
    _enter_plain(_name, getattr(sw, _name.lower()))


@operator("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, 0) if x.dtype.kind == "i" else sw.relu(x)


@operator("Softplus")
def softplus(x: Array) -> Array:
    return sw.softplus(x, threshold=40.0)  # From there on it rounds to `x` in float64 too.


@operator("Clip")
def clip(x: Array, min: Array = None, max: Array = None, *, node: Node) -> Array:
    """A bound that is left out is the type's largest finite number.

    It is float32's before opset 11, and in that opset for float16 too, which so keeps its infinities.
    """
    defaults: tuple[float | None, ...] = None, None
    if is_float(x.dtype):
        dtype = compute_dtype(x.dtype) if node.version == 11 else x.dtype
        real = np.float32 if node.version < 11 else dtype.type
        largest = float(np.nextafter(real(np.inf), real(0)))
        defaults = -largest, largest
    given = (b if b is None or isinstance(b, float) else as_scalar(b) for b in (min, max))
    return x.clip(*(default if bound is None else bound for bound, default in zip(given, defaults)))


@operator("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return sw.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Array, slope: Array) -> Array:
    np.broadcast_to(slope, x.shape)  # Raises unless it is the slope alone that broadcasts.
    return np.where(x > 0, x, x * slope)


@operator("ThresholdedRelu", widens=True)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@operator("Shrink", widens=True)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return sw.elu(x, alpha)


@operator("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return sw.celu(x, alpha)


@operator("Selu", widens=True)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return sw.elu(x, alpha) * gamma


@operator("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return sw.gelu(x, approximate)


@operator("Swish", widens=True)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return sw.silu(x) if alpha == 1 else x * sw.sigmoid(x * alpha)


@operator("HardSigmoid", widens=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return (x * alpha + beta).clip(0, 1)


def _log_softmax(x: Array, axis: int) -> Array:
    """ONNX wants a result near 0 to keep its digits, so a maximum's term of 1 stays out of the sum."""
    if not x.size:
        return x
    shifted = x - x.max(axis, keepdims=True)
    is_peak = shifted == 0
    others = np.where(is_peak, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (is_peak.sum(axis, x.dtype, keepdims=True) - 1))


def _hardmax(x: Array, axis: int) -> Array:
    if not x.size:
        return x
    first = np.expand_dims(np.argmax(x, axis), axis)
    return (first == along(constant(np.arange(x.shape[axis])), axis, x.ndim)).astype(x.dtype)


@operator("Softmax", "LogSoftmax", "Hardmax", widens=True)
def softmax(x: Array, *, axis: int | None = None, node: Node) -> Array:
    """Before opset 13 they work on `axis` and all later axes together."""
    functions: dict[str, Callable[[Array, int], Array]]
    functions = {"Softmax": sw.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}
    is_old = node.version < 13
    axis = single_axis((1 if is_old else -1) if axis is None else axis, x.ndim)
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])) if is_old else x
    return functions[node.operator](rows, axis).reshape(x.shape)
