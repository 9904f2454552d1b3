"""Operators on quantised tensors, whose integer q stands for the real number (q - zero point) * scale."""

from typing import Any

import numpy as np

from stridewise import ShapeError, frontend
from stridewise.frontend import Array, compute_dtype, constant, is_float
from stridewise.onnx._operators.table import operator, single_axis
from stridewise.onnx._operators.windows import conv_options
from stridewise.onnx._values import along, as_scalar, cut


def _spread(values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Scales or zero points, shaped to broadcast over `x`. They are per tensor, per axis or per block."""
    if values is None or values.size == 1:
        return constant(0, np.int32) if values is None else as_scalar(values)
    axis = single_axis(axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wanted = (*before, -(-length // block_size), *after) if block_size > 0 else (length,)
    if values.shape != wanted or block_size < 0:
        raise ShapeError(f"a scale or zero point has shape {values.shape}, and needs one value or {wanted}")
    if not block_size:
        return along(values, axis, x.ndim)
    blocks, repeats = wanted[axis], min(block_size, length)
    repeated = np.broadcast_to(np.expand_dims(values, axis + 1), (*before, blocks, repeats, *after))
    return cut(repeated.reshape(*before, blocks * repeats, *after), axis, slice(length))


@operator("QuantizeLinear", ignores=["saturate"])
def quantize(
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    precision: np.dtype | None = None,
) -> Array:
    dtype = np.dtype(output_dtype or np.uint8) if zero_point is None else zero_point.dtype
    if dtype.kind not in "iu" or dtype.itemsize > 2 or dtype != (output_dtype or dtype):
        raise TypeError(
            "its output_dtype must be an integer type of 8 or 16 bits, and that of its zero point"
        )
    real = precision or (compute_dtype(scale.dtype) if is_float(scale.dtype) else np.float32)
    steps = x.astype(real) / _spread(scale, x, axis, block_size).astype(real)
    return frontend.quantize(steps, _spread(zero_point, x, axis, block_size), dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
) -> Array:
    zero, step = (_spread(values, x, axis, block_size) for values in (zero_point, scale))
    steps = frontend.dequantize(x, zero) if x.dtype.itemsize <= 2 else (x - zero).astype(np.float32)
    return (steps * step.astype(np.float32)).astype(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    values = x if x.size else constant(0, x.dtype)
    low, high = np.minimum(values.min(), 0), np.maximum(values.max(), 0)
    scale = np.where(low == high, 1, (high - low) / 255)
    zero_point = frontend.quantize(-low / scale, constant(0), np.uint8)
    return quantize(x, scale, zero_point), scale, zero_point


def per_line(values: Array, matrices: Array, axis: int) -> Array:
    """Scales or zero points for each row (axis -2) or column (axis -1), which may differ between matrices."""
    if values is None or values.ndim < 2 or values.size == 1:
        return _spread(values, matrices, axis)
    if values.shape[-3 - axis] != 1:
        raise ShapeError(
            f"a scale or zero point of shape {values.shape} varies along the axis that is summed"
        )
    np.broadcast_to(values, matrices.shape)  # Raises unless it is the values alone that broadcast.
    return values


def _as_matrices(a: Array, b: Array) -> tuple[Array, Array, tuple[int, ...]]:
    """Also gives the axes that their product has gained."""
    gained = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, gained


def _check_factor(q: Array, zero: Array) -> None:
    """The schemas of ONNX Runtime's own operators let any integers pass."""
    if q.dtype not in (np.int8, np.uint8):
        raise TypeError(f"its factors must be int8 or uint8, not {q.dtype}")
    if zero is not None and zero.dtype != q.dtype:
        raise TypeError(f"a factor of {q.dtype} has a zero point of {zero.dtype}")


def matrix_sums(a: Array, b: Array, a_zero: Array, b_zero: Array, bias: Array = None) -> Array:
    _check_factor(a, a_zero)
    _check_factor(b, b_zero)
    others = per_line(a_zero, a, -2), per_line(b_zero, b, -1), _spread(None, b, 0) if bias is None else bias
    return frontend.integer_matmul(a, b, others)


@operator("MatMulInteger")
def integer_matmul(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    a, b, gained = _as_matrices(a, b)
    return matrix_sums(a, b, a_zero, b_zero).squeeze(gained)


def requantized(sums: Array, x_scale: Array, w_scale: Array, y_scale: Array, y_zero: Array) -> Array:
    """The three scales become one factor in float32, as in ONNX Runtime. That decides near ties."""
    factor = x_scale.astype(np.float32) * w_scale.astype(np.float32) / as_scalar(y_scale).astype(np.float32)
    return frontend.quantize(sums.astype(np.float32) * factor, as_scalar(y_zero), y_zero.dtype)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    a, b, gained = _as_matrices(a, b)
    scales = per_line(a_scale, a, -2), per_line(b_scale, b, -1)
    return requantized(matrix_sums(a, b, a_zero, b_zero), *scales, y_scale, y_zero).squeeze(gained)


def _conv_sums(
    x: Array, w: Array, x_zero: Array, w_zero: Array, bias: Array, window: dict[str, Any]
) -> Array:
    options = conv_options(x, w, **window)
    x_zero = _spread(None, x, 0) if x_zero is None else as_scalar(x_zero)
    others = x_zero, _spread(w_zero, w, 0), _spread(bias, w[..., 0], 0)
    return frontend.integer_conv(x, w, others, **options)


@operator("ConvInteger", passes_to=conv_options)
def integer_conv(x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **window: Any) -> Array:
    return _conv_sums(x, w, x_zero, w_zero, None, window)


@operator("QLinearConv", passes_to=conv_options)
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array = None,
    **window: Any,
) -> Array:
    sums = _conv_sums(x, w, x_zero, w_zero, bias, window)
    return requantized(sums, as_scalar(x_scale), _spread(w_scale, sums, 1), y_scale, y_zero)
