"""ONNX Runtime's fused activations, convolutions and products, spelled out for our own passes to fuse."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, constant
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators import activations
from stridewise.onnx._operators.linear import gemm
from stridewise.onnx._operators.table import AnyType, Flag, Integers, Refused, contrib
from stridewise.onnx._operators.windows import conv, conv_options
from stridewise.onnx._values import biased

Activation: TypeAlias = Literal[
    "", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh",
    "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip

# Each with the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    **{
        name: (getattr(sw, name.lower()), ()) for name in ("HardSwish", "Relu", "Sigmoid", "Softsign", "Tanh")
    },
    "Clip": (lambda x, low, high: x.clip(low, high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (lambda x, alpha, beta: activations.softplus(x * beta) * alpha, ("alpha", "beta")),
    "ScaledTanh": (lambda x, alpha, beta: np.tanh(x * beta) * alpha, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Softplus": (activations.softplus, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def _activated(x: Array, activation: Activation, parameters: dict[str, float]) -> Array:
    function, names = _ACTIVATIONS[activation]
    if missing := [name for name in names if np.isnan(parameters.get(name, np.nan))]:
        raise ValueError(f"its activation {activation} lacks its {missing[0]}")
    return function(x, **{name: parameters[name] for name in names})


@contrib("Gelu")
def gelu(x: Array) -> Array:
    return sw.gelu(x)


@contrib("BiasGelu")
def bias_gelu(x: Array, bias: Array) -> Array:
    return sw.gelu(biased(x, bias))


@contrib("FastGelu")
def fast_gelu(x: Array, bias: Array = None) -> Array:
    return sw.gelu(biased(x, bias), "tanh")


@contrib("QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


@contrib("BiasSplitGelu")
def bias_split_gelu(x: Array, bias: Array) -> Array:
    values, gates = np.split(biased(x, bias), 2, -1)
    return values * sw.gelu(gates)


@contrib("BiasAdd")
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return biased(x, bias) + np.broadcast_to(skip, x.shape)


@contrib("FusedConv", passes_to=conv_options)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array = None,
    skip: Array = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    y, parameters = conv(x, w, bias, **window), dict(zip(_ACTIVATIONS[activation][1], activation_params))
    return _activated(y if skip is None else y + np.broadcast_to(skip, y.shape), activation, parameters)


@contrib("NhwcConv", passes_to=conv_options)
def channels_last_conv(x: Array, w: Array, bias: Array = None, **window: Any) -> Array:
    """The weight's input channels come last too."""
    return np.moveaxis(conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias, **window), 1, -1)


@contrib("FusedGemm", passes_to=gemm)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    activation: Activation = "",
    activation_alpha: float = np.nan,
    activation_beta: float = np.nan,
    activation_gamma: float = np.nan,
    **product: Any,
) -> Array:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(a, b, c, **product), activation, parameters)


@contrib("FusedMatMul")
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Array:
    def arranged(x: Array, is_transposed: int, has_rows_first: int) -> Array:
        x = np.moveaxis(x, 0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.ndim > 1 else x

    y = arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


@contrib("MatMulNBits")
def blockwise_quantized_matmul(
    x: Array,
    packed: Integers,
    scales: Array,
    zero_points: AnyType = None,
    g_idx: Refused = None,
    bias: Array = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    """The weight is expanded to floats, so the product is as exact as the best `accuracy_level`."""

    def unpacked(values: Array) -> Array:
        fields = values.reshape(N, -1, 1) >> constant(np.arange(0, 8, bits), np.uint8)
        return (fields & (2**bits - 1)).reshape(N, -1).astype(x.dtype)

    blocks = -(-K // block_size)
    if packed.dtype != np.uint8 or 8 * packed.size != N * blocks * block_size * bits:
        raise ShapeError(f"its weight must be uint8s that hold {N} rows of {blocks} blocks")
    check_size((N, blocks, block_size), x.dtype, "its expanded weight")
    zero: Array = 2 ** (bits - 1)
    if zero_points is not None:
        zero = unpacked(zero_points)[:, :blocks] if zero_points.dtype == np.uint8 else zero_points
        zero = zero.reshape(N, blocks, 1)
    w = (unpacked(packed).reshape(N, blocks, block_size) - zero) * scales.reshape(N, blocks, 1)
    return sw.linear(x, w.reshape(N, -1)[:, :K], bias)
