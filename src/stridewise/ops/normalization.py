"""Normalisation, and the softmax family."""

from __future__ import annotations

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..graph.indexing import axes_of
from ..ir.node import Array
from ..primitives.views import Detach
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
    # Measured from one of its own values, a channel far from zero loses nothing to cancellation.
    origin = x[(slice(1), slice(None)) + (slice(1),) * (x.ndim - 2)].apply(Detach())
    offset = (x - origin).mean(axes, keepdims=True)
    centred = (x - origin) - offset
    variance = (centred * centred).mean(axes, keepdims=True)
    gain = 1 if weight is None else per_channel(weight, x, "batch_norm_train's `weight`")
    y = centred * (gain / np.sqrt(variance + eps))
    y = y if bias is None else y + per_channel(bias, x, "batch_norm_train's `bias`")
    new = (origin + offset, variance * count / (count - 1))
    return y, *(
        old * (1 - momentum) + now.ravel() * momentum for old, now in zip((running_mean, running_var), new)
    )


def _below_maximum(x: Array, axis: int) -> Array:
    axes_of(axis, x.ndim)
    return x - x.max(axis, keepdims=True).apply(Detach()) if x.size else x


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
    peak = np.where(abs(peak) == np.inf, 0, peak.apply(Detach()))
    total = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes_of(axis, x.ndim))
