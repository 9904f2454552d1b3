"""The arithmetic on one score or one row, which every back end's attention kernels share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir.dtypes import compute_dtype
from ...ir.layout import Strides, broadcast_strides
from ...ir.node import Node
from ...ir.plan import MemRef
from ...lang.builder import Value, select
from ...lang.scalars import BODIES
from ...primitives.attention import Operands, Weighting
from ...primitives.elementwise import Cast
from .access import Tensor


def as_stored(x: Node) -> Node:
    """Kernels widen 16-bit floats as they read them."""
    is_widened = isinstance(x.primitive, Cast) and compute_dtype(x.inputs[0].dtype) == x.dtype
    return x.inputs[0] if is_widened else x


def tensors(
    weighting: Weighting, arrays: Sequence[MemRef], tensor: Callable[[MemRef, Strides], Tensor]
) -> Operands:
    """The inputs as a kernel's arguments. The scales and masks get all the axes of the scores."""
    x = weighting.named(arrays)
    scores = *x.q.shape[:-1], x.k.shape[-2]
    scales, masks = (
        tuple(tensor(array, broadcast_strides(array.shape, array.strides, scores)) for array in group)
        for group in (x.scales, x.masks)
    )
    return _with_arrays(x, lambda array: tensor(array, array.strides))._replace(scales=scales, masks=masks)


def of_head(x: Operands, head: Sequence[Value]) -> Operands:
    """In a kernel: without the leading axes, and with the scales and dropout's scalars loaded."""
    masks, dropout = tuple(mask.at(*head) for mask in x.masks), tuple(place.load() for place in x.dropout)
    loaded = x._replace(scales=tuple(scale.at(*head).load() for scale in x.scales), dropout=dropout)
    return _with_arrays(loaded, lambda tensor: tensor.at(*head))._replace(masks=masks)


def _with_arrays(x: Operands, change: Callable[[Any], Any]) -> Operands:
    arrays = {name: getattr(x, name) for name in ("q", "k", "v", "dy", "delta")}
    return x._replace(**{name: change(array) for name, array in arrays.items() if array is not None})


def lowest(element: str) -> float:
    """Where a running maximum starts. From -inf, a masked score would lie NaN below it."""
    return float(np.finfo(element).min)


def masked(scores: Value, mask: Value, fill: float) -> Value:
    return select(mask, scores, fill) if mask.type.element == "bool" else scores + mask


def gain(scales: Sequence[Value]) -> Value:
    """As in `primitives/attention.py`."""
    (scale,) = scales
    return select(scale == 0, 1.0, scale)


def is_kept(dropout: Sequence[Value], rows: Value, key: Value) -> Value:
    """Whether dropout keeps the weights of those rows, counted through all heads, for that key."""
    probability, seed = dropout
    words = (word.cast("uint32").splat(rows.type.lanes) for word in (rows, key, seed, seed >> 32))
    return BODIES["uniform"](*words, probability) >= probability


def reciprocal(total: Value, weighting: Weighting) -> Value:
    """What makes a row's weights add up to 1. Only a wholly masked row has a total of 0."""
    return select(total == 0, math.nan if weighting.zeroes == "none" else 0.0, 1 / total)
