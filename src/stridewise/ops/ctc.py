"""The loss of connectionist temporal classification."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ShapeError
from ..graph.eager import operation
from ..interop.arrays import host_view
from ..interop.tracked import outside_dynamo
from ..ir.dtypes import FLOAT64
from ..ir.layout import round_up
from ..ir.node import Array
from ..ir.symbolic import minimum
from ..primitives.ctc import PAIR_MULTIPLE, Ctc
from ..primitives.gather import Gather
from ..runtime.program import backend_of
from ..trace.gathering import as_indices
from ..trace.table import positions
from ..trace.tracing import Traced
from .checks import unless
from .losses import check_reduction
from .windows import whole_number

_TARGETS = "ctc_loss's `targets`"


def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    out: Array | None = None,
) -> Array:
    """Minus the log of the probability of each target, summed over all its alignments with the steps.

    `log_probs` has shape (steps, batch, classes). `targets` has a padded row for each sequence, or all their
    labels end to end. "mean" first divides each loss by its target's length.
    """
    longest = outside_dynamo(_longest)(target_lengths) if getattr(targets, "ndim", 1) == 1 else None
    arrays = log_probs, targets, input_lengths, target_lengths
    return _ctc_loss(*arrays, longest, blank, reduction, zero_infinity, out=out)


def _longest(lengths: Any) -> int | None:
    """Of lengths that can be read now. It spares targets that lie end to end a far larger trellis."""
    if any(isinstance(x, Traced) for x in (lengths if isinstance(lengths, (list, tuple)) else [lengths])):
        return None
    values = host_view(lengths, "ctc_loss's `target_lengths`")
    is_readable = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
    return round_up(int(values.max(initial=1)) + 1, PAIR_MULTIPLE) - 1 if is_readable else None


@operation(
    "log_probs", as_given=("targets", "input_lengths", "target_lengths"), sizes=("longest",), name="ctc_loss"
)
def _ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    longest: int | None,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    *,
    out: Array | None = None,
) -> Array:
    check_reduction(reduction)
    if log_probs.ndim not in (2, 3) or not log_probs.shape[0]:
        raise ShapeError(
            f"ctc_loss's log_probs has shape {log_probs.shape}: it needs (steps, batch, classes) or "
            "(steps, classes), with at least one step"
        )
    shape = log_probs.shape[1:-1]
    if not shape:
        log_probs, targets = log_probs[:, None], targets[None] if targets.ndim == 1 else targets
    steps, batch, classes = log_probs.shape
    if whole_number(blank, "blank", 0) >= classes:
        raise ValueError(f"blank={blank} is not among the {classes} classes of log_probs")
    if targets.ndim != 1 and targets.shape[:-1] != (batch,):
        raise ShapeError(f"{_TARGETS} has shape {targets.shape}: it needs ({batch}, labels), or one axis")
    input_lengths = _lengths(input_lengths, "input_lengths", batch, steps)
    target_lengths = _lengths(target_lengths, "target_lengths", batch, targets.shape[-1])

    most = targets.shape[-1]
    if targets.ndim == 2:
        starts = positions(targets, batch) * most
    else:  # One label more than there are steps is as impossible as any number.
        most = minimum(most, steps + 1, most if longest is None else longest)
        starts = target_lengths.cumsum() - target_lengths
        message = "ctc_loss's targets lie end to end, so their number must be the sum of target_lengths"
        starts = starts * unless(target_lengths.sum(dtype=np.int64) != targets.size, message)
    counts, pairs = np.minimum(target_lengths, most), round_up(most + 1, PAIR_MULTIPLE)
    labels = _by_pair(as_indices(targets, _TARGETS).ravel(), starts, counts, pairs + 1, blank)

    emissions = log_probs.apply(Gather(2, classes, _TARGETS, wraps=False), labels[None, :, :-1])
    ctc = Ctc(FLOAT64 if backend_of(log_probs.trace.device).has_float64 else log_probs.dtype)
    losses = 0 - emissions.apply(ctc, labels[:, 1:] != labels[:, :-1], input_lengths, counts)
    if zero_infinity:
        losses = np.where(losses == np.inf, 0, losses)
    if reduction == "mean":
        return (losses / np.maximum(target_lengths, 1).astype(losses.dtype)).mean()
    return losses.sum() if reduction == "sum" else losses.reshape(shape)


def _lengths(lengths: Array, name: str, batch: int, most: int) -> Array:
    """As int32. One that is not from 0 to `most` raises IndexError."""
    what = f"ctc_loss's `{name}`"
    if lengths.size != batch:
        raise ShapeError(f"{what} has shape {lengths.shape}: it needs a length for each of {batch} sequences")
    valid = positions(lengths, most + 1, dtype=np.int32)
    return valid.apply(Gather(0, most + 1, what, wraps=False), as_indices(lengths, what).reshape(batch))


def _by_pair(labels: Array, starts: Array, counts: Array, pairs: int, blank: int) -> Array:
    """A row for each target: a blank, its `counts` labels from `starts` on, and more blanks."""
    numbers = positions(labels, pairs) - 1
    is_label = (numbers >= 0) & (numbers < counts[:, None])
    if not labels.size:
        return np.where(is_label, 0, blank)
    places: Array = np.where(is_label, starts[:, None] + numbers, 0)
    taken = labels.apply(Gather(0, labels.size, "a label's place"), places.ravel())
    return np.where(is_label, taken.reshape(places.shape), blank)
