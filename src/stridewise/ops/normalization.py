"""Normalisation, and the softmax family."""

from __future__ import annotations

import numpy as np

from ..graph.eager import Array, operation
from ..graph.indexing import axes_of
from .channels import per_channel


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


def _below_maximum(x: Array, axis: int) -> Array:
    axes_of(axis, x.ndim)
    return x - x.max(axis, keepdims=True) if x.size else x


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
    peak = np.where(abs(peak) == np.inf, 0, peak)
    total = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes_of(axis, x.ndim))
