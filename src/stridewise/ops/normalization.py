"""Normalisation, and the softmax family."""

from __future__ import annotations

import math

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.node import Array
from ..primitives.reduction import centred
from ..trace.indexing import axes_of
from .channels import per_channel
from .windows import Sizes, whole_number


@operation("x", "running_mean", "running_var", "weight", "bias", floats=("eps",))
def batch_norm(
    x: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """`(x - running_mean) / sqrt(running_var + eps) * weight + bias`, along axis 1."""
    gain = 1 if weight is None else per_channel(weight, x, "batch_norm's `weight`")
    gain = gain / np.sqrt(per_channel(running_var, x, "batch_norm's `running_var`") + eps)
    y = (x - per_channel(running_mean, x, "batch_norm's `running_mean`")) * gain
    return y if bias is None else y + per_channel(bias, x, "batch_norm's `bias`")


@operation("x", "running_mean", "running_var", "weight", "bias", floats=("momentum", "eps"))
def batch_norm_train(
    x: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises with the batch's own statistics. Returns (y, new running mean, new running variance)."""
    for name, values in (("running_mean", running_mean), ("running_var", running_var)):
        per_channel(values, x, f"batch_norm_train's `{name}`")
    if not x.size:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps), running_mean, running_var
    axes, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
    if count == 1:
        raise ShapeError(
            f"batch_norm_train needs more than one value for each channel, and x has shape {x.shape}"
        )
    centre, offset, variance = x.moments(axes)
    y = _standardized(x, centre, offset, variance + eps, *_per_channel("batch_norm_train", x, weight, bias))
    mean = running_mean * (1 - momentum) + (centre + offset).ravel() * momentum
    return (
        y,
        mean,
        running_var * (1 - momentum) + (variance * x.count(count) / x.count(count - 1)).ravel() * momentum,
    )


@operation("x", "weight", "bias", floats=("eps",))
def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Normalises each group of channels of each image. `weight` and `bias` have a value for each channel."""
    groups = whole_number(num_groups, "num_groups", 1)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(
            f"group_norm needs x of shape (batch, a multiple of num_groups={groups}, ...), not {x.shape}"
        )
    weight, bias = _per_channel("group_norm", x, weight, bias)
    if not x.size:
        return x
    grouped, spatial = (x.shape[0], groups, x.shape[1] // groups), tuple(range(2, x.ndim))
    channels = x.shape[:2] + (1,) * len(spatial)
    # Each channel's moments come first, since those are quick to sum in any layout.
    centres, offsets, variances = (np.broadcast_to(m, channels).reshape(grouped) for m in x.moments(spatial))
    centre = centres[..., :1] + (centres - centres[..., :1]).mean(2, keepdims=True)
    offsets = offsets + (centres - centre)
    offset = offsets.mean(2, keepdims=True)
    variance = (variances + np.square(offsets - offset)).mean(2, keepdims=True)
    moments = centre, offset, variance
    centre, offset, variance = (np.broadcast_to(m, grouped).reshape(channels) for m in moments)
    return _standardized(x, centre, offset, variance + eps, weight, bias)


@operation("x", "weight", "bias", floats=("eps",))
def instance_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Normalises each channel of each image."""
    if x.ndim < 3 or math.prod(x.shape[2:]) == 1:
        raise ShapeError(
            f"instance_norm needs more than one value in each channel of an image, and x has shape {x.shape}"
        )
    return _normalized(x, range(2, x.ndim), eps, *_per_channel("instance_norm", x, weight, bias))


@operation("x", "weight", "bias", floats=("eps",), sizes=("normalized_shape",))
def layer_norm(
    x: Array,
    normalized_shape: Sizes,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Normalises over the last axes, which have shape `normalized_shape`, as `weight` and `bias` do."""
    y = _normalized(x, _last_axes("layer_norm", x, normalized_shape, weight, bias), eps, None, None)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def rms_norm(
    x: Array,
    normalized_shape: Sizes,
    weight: Array | None = None,
    *,
    eps: float | None = None,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axes, which have shape `normalized_shape`.

    `eps` is by default the epsilon of the type that it is computed in: float32's, unless `x` is float64.
    """
    return _rms_norm(x, normalized_shape, weight, out=out, **({} if eps is None else {"eps": eps}))


@operation("x", "weight", floats=("eps",), sizes=("normalized_shape",), name="rms_norm")
def _rms_norm(
    x: Array,
    normalized_shape: Sizes,
    weight: Array | None = None,
    *,
    eps: float | None = None,
    out: Array | None = None,
) -> Array:
    squares = (x * x).mean(tuple(_last_axes("rms_norm", x, normalized_shape, weight)), keepdims=True)
    y = x * (1 / np.sqrt(squares + (float(np.finfo(x.dtype).eps) if eps is None else eps)))
    return y if weight is None else y * weight


def _last_axes(name: str, x: Array, normalized_shape: Sizes, weight: Array, bias: Array = None) -> range:
    lengths = normalized_shape if isinstance(normalized_shape, (tuple, list)) else [normalized_shape]
    shape = tuple(whole_number(length, "normalized_shape", 0) for length in lengths)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}'s normalized_shape={shape} must be the last lengths of x's shape {x.shape}")
    for key, values in (("weight", weight), ("bias", bias)):
        if values is not None and values.shape != shape:
            raise ShapeError(f"{name}'s `{key}` has shape {values.shape}: it needs normalized_shape, {shape}")
    return range(x.ndim - len(shape), x.ndim)


def _per_channel(name: str, x: Array, weight: Array | None, bias: Array | None) -> list[Array]:
    named = {"weight": weight, "bias": bias}
    return [None if v is None else per_channel(v, x, f"{name}'s `{key}`") for key, v in named.items()]


def _normalized(x: Array, axes: range, eps: float, weight: Array | None, bias: Array | None) -> Array:
    if not x.size:
        return x
    centre, offset, variance = x.moments(tuple(axes))
    return _standardized(x, centre, offset, variance + eps, weight, bias)


def _standardized(
    x: Array, centre: Array, offset: Array, variance: Array, weight: Array, bias: Array
) -> Array:
    """The mean is taken off in two parts, as their sum would round by more than a small deviation."""
    y = (centred(x, centre) - offset) * ((1 if weight is None else weight) / np.sqrt(variance))
    return y if bias is None else y + bias


def _below_maximum(x: Array, axis: int) -> Array:
    axes_of(axis, x.ndim)
    return x - x.max(axis, keepdims=True).detach() if x.size else x


@operation("x")
def softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along an axis, with no overflow."""
    weights = np.exp(_below_maximum(x, axis))
    return weights / weights.sum(axis, keepdims=True)


@operation("x")
def log_softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """`log(softmax(x))`, which stays accurate where softmax rounds to 0."""
    shifted = _below_maximum(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@operation("x")
def logsumexp(x: Array, axis: int = -1, *, keepdims: bool = False, out: Array | None = None) -> Array:
    """`log(sum(exp(x)))` along an axis, with no overflow."""
    peak = x.max(axis, keepdims=True) if x.size else x.sum(axis, keepdims=True)
    peak = np.where(abs(peak) == np.inf, 0, peak.detach())
    total = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes_of(axis, x.ndim))
