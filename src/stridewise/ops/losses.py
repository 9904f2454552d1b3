"""Losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..ir.dtypes import is_float
from ..ir.node import Array
from ..ir.symbolic import is_number
from ..primitives.gather import Gather
from ..trace.gathering import as_indices
from .channels import per_channel
from .checks import checked
from .normalization import log_softmax

_LABELS = "cross_entropy's `labels`"


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction={reduction!r} is unknown: use mean, sum or none")


def _check_smoothing(*_: Any, label_smoothing: Any = 0.0, **__: Any) -> None:
    if is_number(label_smoothing) and not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy's label_smoothing must be from 0 to 1, not {label_smoothing}")


@checked(_check_smoothing)
@operation("logits", "weight", as_given=("labels",), floats=("label_smoothing",))
def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    out: Array | None = None,
) -> Array:
    """The loss of `logits`, of shape (classes,) or (batch, classes, ...).

    `labels` holds class numbers, in that shape without the classes, or probabilities in that very shape.
    """
    check_reduction(reduction)
    if not isinstance(ignore_index, (int, np.integer)):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    if not logits.ndim or not logits.shape[min(1, logits.ndim - 1)]:
        raise ShapeError(
            f"cross_entropy's logits need an axis with one or more classes, and have {logits.shape}"
        )
    axis = min(1, logits.ndim - 1)
    rest, is_soft = logits.shape[:axis] + logits.shape[axis + 1 :], is_float(labels.dtype)
    if labels.shape != (logits.shape if is_soft else rest):
        raise ShapeError(
            f"{_LABELS} holds {labels.dtype} in shape {labels.shape}, and logits of shape {logits.shape} "
            f"need integers in shape {rest} or probabilities in their own"
        )
    if not axis:
        logits, labels = logits[None], labels[None]
    classes, surprise = logits.shape[1], -log_softmax(logits, 1)
    if weight is not None:
        weight = per_channel(weight, logits, "cross_entropy's `weight`")
        surprise = surprise * weight

    if is_soft:
        losses, counted = (surprise * labels.astype(logits.dtype)).sum(1, keepdims=True), None
    else:
        labels = as_indices(labels, _LABELS)[:, None]
        counted = labels != ignore_index
        pick, labels = Gather(1, classes, _LABELS, wraps=False), np.where(counted, labels, 0)
        losses = surprise.apply(pick, labels)
    if type(label_smoothing) is not float or label_smoothing:
        uniform = np.where(label_smoothing == 0, 0, surprise.mean(1, keepdims=True))  # 0 * inf would be NaN.
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    if counted is not None:
        losses = np.where(counted, losses, 0)

    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses.reshape(rest)
    if counted is None:
        return losses.mean()
    if weight is None:
        return losses.sum() / counted.sum(dtype=logits.dtype)
    weights: Array = np.broadcast_to(weight, logits.shape)
    return losses.sum() / np.where(counted, weights.apply(pick, labels), 0).sum()
