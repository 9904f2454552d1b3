"""The norms."""

import math
from typing import Literal

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, before_reshape, compute_dtype, constant, specialised
from stridewise.onnx._graph import Node
from stridewise.onnx._operators.table import Flag, Ints, operator, single_axis

_DOUBLE = 11  # ONNX's number for float64.


@operator("BatchNormalization")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Flag = 0,
) -> Array:
    channels = x[:, None] if x.ndim == 1 else x
    if not training_mode:
        return sw.batch_norm(channels, mean, variance, scale, bias, eps=epsilon).reshape(x.shape)
    # Unlike PyTorch's, ONNX's running variance is the biased one.
    axes = (0, *range(2, channels.ndim))
    batch = channels.mean(axes, np.result_type(x.dtype, np.float32)), channels.astype(np.float64).var(axes)
    running = (
        (old.astype(compute_dtype(old.dtype)) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), batch)
    )
    return sw.batch_norm(channels, *batch, scale, bias, eps=epsilon).reshape(x.shape), *running


@operator("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    if x.ndim < 3:
        raise ShapeError("it takes an array of shape (batch, channels, *spatial)")
    groups = x.shape[1]
    # PyTorch exports a group norm as this norm of a reshaped array, which channels-last would have to copy.
    whole = before_reshape(x) if x.size else None
    if whole is not None and whole.ndim > 2 and whole.shape[0] == x.shape[0] and whole.shape[1] % groups == 0:
        scale, bias = _by_group(whole, groups, scale, bias)
        return sw.group_norm(whole, groups, scale, bias, eps=epsilon).reshape(x.shape)
    if math.prod(x.shape[2:]) == 1:  # sw.instance_norm refuses that, as PyTorch does.
        return sw.group_norm(x, groups, scale, bias, eps=epsilon)
    return sw.instance_norm(x, scale, bias, eps=epsilon)


def _by_group(x: Array, groups: int, *parameters: Array) -> list[Array]:
    """From one value for each group to one for each channel."""
    if any(values.shape != (groups,) for values in parameters):
        raise ShapeError(f"its scale and bias must have {groups} values")
    shape = specialised((groups, x.shape[1] // groups))  # So that they stay constants.
    return [np.broadcast_to(v[:, None], shape).ravel() for v in parameters]


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` in a type for its statistics: at least float32, and float64 if the node asks for that."""
    return x.astype(np.float64 if stash_type == _DOUBLE else compute_dtype(x.dtype))


@operator("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Array:
    if node.version < 21 and x.ndim > 1 and num_groups > 0:
        scale, bias = _by_group(x, num_groups, scale, bias)
    return sw.group_norm(_stashed(x, stash_type), num_groups, scale, bias, eps=epsilon).astype(x.dtype)


def _scaled(y: Array, scale: Array, bias: Array = None) -> Array:
    for values in (scale, scale if bias is None else bias):
        np.broadcast_to(values, y.shape)  # Raises unless it is the parameter alone that broadcasts.
    return y * scale if bias is None else y * scale + bias


@operator("LayerNormalization", contrib_outputs=3)
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Array:
    axis = single_axis(axis, x.ndim)
    shape, axes = x.shape[axis:], tuple(range(axis, x.ndim))
    wide = _stashed(x, stash_type)
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = sw.layer_norm(wide, shape, scale, bias, eps=epsilon)
    else:
        y = _scaled(sw.layer_norm(wide, shape, eps=epsilon), scale, bias)
    mean, inverse = wide.mean(axes, keepdims=True), 1 / np.sqrt(wide.var(axes, keepdims=True) + epsilon)
    return y.astype(x.dtype), mean.astype(np.float32), inverse.astype(np.float32)


@operator("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    y = sw.rms_norm(_stashed(x, stash_type), x.shape[single_axis(axis, x.ndim) :], eps=epsilon)
    return _scaled(y.astype(scale.dtype), scale)


@operator("MeanVarianceNormalization", widens=True)
def mean_variance_norm(x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    chosen = tuple(axes) or None
    return (x - x.mean(chosen, keepdims=True)) / (x.std(chosen, keepdims=True) + epsilon)


@operator("LpNormalization", widens=True)
def lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    norm = abs(x).sum(axis, keepdims=True) if p == 1 else np.sqrt((x * x).sum(axis, keepdims=True))
    return np.where(norm == 0, constant(0, x.dtype), x / norm)


@operator("LRN", widens=True)
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    """The sum over neighbouring channels is a pooling, on an array whose one spatial axis they are."""
    if x.ndim < 2 or size < 1:
        raise ShapeError(f"it takes at least two axes and a positive size, not {x.ndim} and {size}")
    if not x.size:
        return x
    before, after = (min(n, x.shape[1] - 1) for n in ((size - 1) // 2, size // 2))
    squares, window = (x * x).reshape(*x.shape[:2], -1).swapaxes(1, 2), before + 1 + after
    means = sw.avg_pool(squares, window, stride=1, padding=[(before, after)]).swapaxes(1, 2)
    return x * (means.reshape(x.shape) * (alpha * window / size) + bias) ** -beta
