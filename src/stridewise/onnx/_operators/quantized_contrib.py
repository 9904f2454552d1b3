"""ONNX Runtime's own quantised operators, which its quantiser writes in the QOperator form.

Most are spelled out as the QDQ form has them, in which the passes then find the integer arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, constant
from stridewise.onnx._graph import Node
from stridewise.onnx._operators import activations, fused_attention, fused_norms, recurrent, windows
from stridewise.onnx._operators import quantized as q
from stridewise.onnx._operators.quantized import dequantize
from stridewise.onnx._operators.table import AnyType, Flag, Integers, Ints, contrib, single_axis

_rule = functools.partial(contrib, widens=False)


def _like(x: Array, y: Array, scale: Array, zero: Array) -> Array:
    """The floats `y`, quantised. With no zero point they take the type of `x`."""
    return q.quantize(y, scale, constant(0, x.dtype) if zero is None else zero)


@_rule("QuantizeLinear")
def quantize_linear(x: Array, scale: Array, zero: Integers = None, *, axis: int = 1) -> Array:
    return q.quantize(x, scale, zero, axis=axis)


@_rule("DequantizeLinear")
def dequantize_linear(x: Integers, scale: Array, zero: Integers = None, *, axis: int = 1) -> Array:
    return dequantize(x, scale, zero, axis=axis)


# Elementwise work


def _enter_binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    @_rule(name)
    def rule(
        a: Integers,
        a_scale: Array,
        a_zero: Integers = None,
        b: Integers = None,
        b_scale: Array = None,
        b_zero: Integers = None,
        y_scale: Array = None,
        y_zero: Integers = None,
    ) -> Array:
        _require(b=b, b_scale=b_scale, y_scale=y_scale)
        return _like(
            a, function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), y_scale, y_zero
        )


def _require(**inputs: Array) -> None:
    """For those that follow an optional input, and so have a default in the signature."""
    if missing := [name for name, x in inputs.items() if x is None]:
        raise ValueError(f"it lacks its input {missing[0]}")


def _enter_unary(name: str, function: Callable[..., Array]) -> None:
    @_rule(name, passes_to=function)
    def rule(
        x: Integers,
        x_scale: Array,
        x_zero: Integers = None,
        y_scale: Array = None,
        y_zero: Integers = None,
        **attributes: Any,
    ) -> Array:
        _require(y_scale=y_scale)
        return _like(x, function(dequantize(x, x_scale, x_zero), **attributes), y_scale, y_zero)


def _sigmoid(x: Array) -> Array:
    return sw.sigmoid(x)


def _softmax(x: Array, *, axis: int = -1, opset: int) -> Array:
    """Before opset 13 it runs over the axis and all that follow it."""
    axis = single_axis(axis, x.ndim)
    if opset >= 13:
        return sw.softmax(x, axis)
    return sw.softmax(x.reshape(*x.shape[:axis], -1), -1).reshape(x.shape)


def _mean(x: Array, *, axes: Ints, keepdims: Flag) -> Array:
    return x.mean(tuple(axes), keepdims=bool(keepdims))


def _global_average_pool(x: Array, *, channels_last: Flag = 0) -> Array:
    return _channels_first(windows.global_average_pool, x, channels_last)


def _average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: windows.AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    options: dict[str, Any] = window | {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _channels_first(lambda x: windows.average_pool(x, **options), x, channels_last)


def _channels_first(function: Callable[[Array], Array], x: Array, is_last: int) -> Array:
    return np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1) if is_last else function(x)


_enter_binary("QLinearAdd", np.add)
_enter_binary("QLinearMul", np.multiply)
_enter_unary("QLinearSigmoid", _sigmoid)
_enter_unary("QLinearLeakyRelu", activations.leaky_relu)
_enter_unary("QLinearSoftmax", _softmax)
_enter_unary("QLinearReduceMean", _mean)
_enter_unary("QLinearGlobalAveragePool", _global_average_pool)
_enter_unary("QLinearAveragePool", _average_pool)


@_rule("QLinearWhere")
def where(
    condition: AnyType,
    a: Integers,
    a_scale: Array,
    a_zero: Integers,
    b: Integers,
    b_scale: Array,
    b_zero: Integers,
    y_scale: Array,
    y_zero: Integers,
) -> Array:
    chosen = np.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return q.quantize(chosen, y_scale, y_zero)


@_rule("QLinearConcat")
def concatenate(y_scale: Array, y_zero: Integers, *inputs: AnyType, axis: int) -> Array:
    if len(inputs) % 3:
        raise ValueError("each of its arrays needs a scale and a zero point")
    parts = (dequantize(*inputs[first : first + 3]) for first in range(0, len(inputs), 3))
    return np.concatenate([q.quantize(part, y_scale, y_zero) for part in parts], axis)


# Products


@_rule("QGemm")
def gemm(
    a: Integers,
    a_scale: Array,
    a_zero: Integers,
    b: Integers,
    b_scale: Array,
    b_zero: Integers,
    bias: Integers = None,
    y_scale: Array = None,
    y_zero: Integers = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Array:
    """Without `y_scale` it gives floats."""
    if a.ndim != 2 or b.ndim != 2:
        raise ShapeError("its two matrices must have two axes")
    a, b = a.T if transA else a, b.T if transB else b
    sums = q.matrix_sums(a, b, a_zero, b_zero, bias)
    scales = q.per_line(a_scale, a, -2) * alpha, q.per_line(b_scale, b, -1)
    if y_scale is None:
        return sums.astype(np.float32) * (scales[0] * scales[1])
    return q.requantized(sums, *scales, y_scale, constant(0, a.dtype) if y_zero is None else y_zero)


@_rule("MatMulIntegerToFloat")
def scaled_matmul(
    a: Integers,
    b: Integers,
    a_scale: Array,
    b_scale: Array,
    a_zero: Integers = None,
    b_zero: Integers = None,
    bias: Array = None,
) -> Array:
    scale = a_scale.astype(np.float32) * b_scale  # Two small scales would underflow float16.
    y = q.integer_matmul(a, b, a_zero, b_zero).astype(np.float32) * scale
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@_rule("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Array, b: Integers, b_scale: Array, b_zero: Integers = None, bias: Array = None
) -> Array:
    a, a_scale, a_zero = q.quantize_dynamically(a)
    return scaled_matmul(a, b, a_scale, b_scale, a_zero, b_zero, bias)


# Whole layers


@_rule("QAttention", outputs=2)
def attention(
    x: Integers,
    weights: Integers,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask_index: Integers = None,
    x_zero: Integers = None,
    weight_zero: Integers = None,
    past: Array = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    node: Node,
) -> Array:
    factors = dequantize(x, x_scale, x_zero), dequantize(weights, weight_scale, weight_zero)
    options: dict[str, Any] = {"mask_filter_value": mask_filter_value, "unidirectional": unidirectional}
    return fused_attention.attention(
        *factors, bias, mask_index, past, num_heads=num_heads, scale=scale, node=node, **options
    )


@_rule("QEmbedLayerNormalization", outputs=2)
def embed_layer_norm(
    ids: Integers,
    segment_ids: Integers = None,
    words: Integers = None,
    positions: Integers = None,
    segments: Integers = None,
    gamma: Integers = None,
    beta: Integers = None,
    mask: Integers = None,
    word_scale: Array = None,
    position_scale: Array = None,
    segment_scale: Array = None,
    gamma_scale: Array = None,
    beta_scale: Array = None,
    word_zero: Integers = None,
    position_zero: Integers = None,
    segment_zero: Integers = None,
    gamma_zero: Integers = None,
    beta_zero: Integers = None,
    *,
    epsilon: float = 1e-12,
) -> Array:
    def table(values: Array, scale: Array, zero: Array) -> Array:
        if values is not None:
            _require(scale=scale)
        return None if values is None else dequantize(values, scale, zero)

    scales = word_scale, position_scale, segment_scale, gamma_scale, beta_scale
    zeros = word_zero, position_zero, segment_zero, gamma_zero, beta_zero
    arrays = ids, segment_ids, *map(table, (words, positions, segments, gamma, beta), scales, zeros), mask
    return fused_norms.embed_layer_norm(*arrays, epsilon=epsilon)[:2]


@_rule("DynamicQuantizeLSTM", outputs=3, passes_to=recurrent.layer)
def lstm(
    x: Array,
    w: Integers,
    r: Integers,
    bias: Array = None,
    lengths: Integers = None,
    initial_h: Array = None,
    initial_c: Array = None,
    peepholes: Array = None,
    w_scale: Array = None,
    w_zero: Integers = None,
    r_scale: Array = None,
    r_zero: Integers = None,
    *,
    hidden_size: int = 0,
    input_forget: Flag = 0,
    **options: Any,
) -> Array:
    """Only the weights are quantised here. ONNX Runtime also rounds x, and the state at each step."""
    _require(w_scale=w_scale, w_zero=w_zero, r_scale=r_scale, r_zero=r_zero)

    def weights(values: Array, *scale_and_zero: Array) -> Array:
        scale, zero = (x.reshape(len(values), 1, -1).astype(np.float32) for x in scale_and_zero)
        return ((values.astype(np.float32) - zero) * scale).mT

    matrices = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    inputs = x, *matrices, bias, lengths, initial_h, initial_c, peepholes
    return recurrent.lstm(*inputs, input_forget=input_forget, **options)
