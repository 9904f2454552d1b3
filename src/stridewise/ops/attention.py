"""Attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import DTypeError, ShapeError
from ..graph.eager import operation
from ..ir.dtypes import BOOL, FLOAT32, is_float
from ..ir.layout import Shape, broadcast_shapes
from ..ir.node import Array
from ..ir.symbolic import is_number
from ..primitives.attention import MOST_CHANNELS, Attention, Matrices, Weighting

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, for arrays of shape (..., tokens, channels).

    A boolean mask is True where a query sees a key. A query that sees none gives zeros. `scale` is by default
    `1 / sqrt(channels)`. Dropout needs a `seed`, as `dropout` does.
    """
    options: dict[str, Any] = {} if scale is None else {"scale": scale}
    if is_number(dropout_p) and not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}'s dropout_p must be from 0 to 1, not {dropout_p}")
    if not is_number(dropout_p) or dropout_p:
        if seed is None:
            raise TypeError(f"{_NAME} needs a `seed` for dropout: pass one, or leave dropout_p at 0")
        is_integer = isinstance(seed, (int, np.integer)) and not isinstance(seed, bool)
        options["seed"] = np.array(int(seed) % 2**64, np.uint64) if is_integer else seed
        options["dropout_p"] = dropout_p
    return _attention(query, key, value, attn_mask, bool(is_causal), bool(enable_gqa), **options, out=out)


@operation("query", "key", "value", as_given=("attn_mask", "seed"), floats=("scale", "dropout_p"), name=_NAME)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    is_causal: bool = False,
    enable_gqa: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: Array | None = None,
    *,
    out: Array | None = None,
) -> Array:
    groups = _groups(query, key, value) if enable_gqa else 1
    *leading, queries, _ = scores = _scores_shape(query, key, value, groups)
    masks = [] if attn_mask is None else [_checked_mask(attn_mask, scores, query)]
    shape, channels = (*leading, queries, value.shape[-1]), query.shape[-1]
    if groups > 1:  # The heads become two axes, of which keys and values are broadcast along the second.
        query, *masks = (_in_groups(x, groups) for x in (query, *masks))
        if queries == 1 and not is_causal:  # A group's heads then pass for queries, and read each key once.
            query, *masks = (x.swapaxes(-3, -2) if x.ndim > 2 else x for x in (query, *masks))
        key, value = key[..., None, :, :], value[..., None, :, :]
        leading = [*leading[:-1], *query.shape[-4:-2]]
    q, k, v = (np.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (query, key, value))
    factor = max(channels, 1) ** -0.5 if scale is None else scale
    inputs: list[Array] = [q, k, v, query.with_node(query.trace.node(factor, query.dtype)), *masks]
    inputs += [] if seed is None else _dropout_inputs(query, dropout_p, seed)
    weighting = Weighting(fills=(-math.inf,) * len(masks), is_causal=is_causal, drops=seed is not None)
    if 0 < channels <= MOST_CHANNELS and value.shape[-1] <= MOST_CHANNELS:
        y = inputs[0].apply(Attention(weighting), *inputs[1:])
    else:
        y = Matrices(weighting, inputs).y()
    if seed is not None:
        gain = 1 / (1 - dropout_p + (dropout_p == 1))
        y = y * gain
        if not is_number(dropout_p):
            y = np.where((dropout_p >= 0) & (dropout_p <= 1), y, np.nan)
    return y.reshape(shape)


def _groups(query: Array, key: Array, value: Array) -> int:
    """How many heads of queries share one of keys and values."""
    heads, shared, others = (x.shape[-3] if x.ndim > 2 else 0 for x in (query, key, value))
    if not shared or shared != others or heads % shared or query.ndim < 3:
        raise ShapeError(
            f"with enable_gqa, {_NAME} needs arrays of shape (..., heads, tokens, channels), and for key and "
            f"value one number of heads that divides the query's: not {query.shape}, {key.shape} and "
            f"{value.shape}"
        )
    return int(heads // shared)


def _in_groups(x: Array, groups: int) -> Array:
    if x.ndim < 3 or x.shape[-3] == 1:
        return x if x.ndim < 3 else x[..., None, :, :]
    return x.reshape(*x.shape[:-3], x.shape[-3] // groups, groups, *x.shape[-2:])


def _scores_shape(query: Array, key: Array, value: Array, groups: int) -> Shape:
    def error(problem: str) -> ShapeError:
        shapes = f"{query.shape}, {key.shape} and {value.shape}"
        return ShapeError(f"{_NAME}'s query, key and value have shapes {shapes}: {problem}")

    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise error("each needs at least the axes (tokens, channels)")
    if query.shape[-1] != key.shape[-1]:
        raise error("query and key need the same number of channels, in their last axis")
    if key.shape[-2] != value.shape[-2]:
        raise error("key and value need the same number of tokens, in their last axis but one")
    others = ((*x.shape[:-3], 1) if groups > 1 else x.shape[:-2] for x in (key, value))
    try:
        return *broadcast_shapes(query.shape[:-2], *others), query.shape[-2], key.shape[-2]
    except ShapeError:
        raise error("their leading axes must broadcast, or enable_gqa must let heads share keys") from None


def _checked_mask(mask: Array, scores: Shape, query: Array) -> Array:
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise DTypeError(
            f"{_NAME}'s `attn_mask` holds {mask.dtype}: pass floats to add to the scores, or booleans "
            "such as `attn_mask != 0`"
        )
    if mask.ndim > len(scores) or any(m != 1 and m != n for m, n in zip(mask.shape[::-1], scores[::-1])):
        raise ShapeError(
            f"{_NAME}'s `attn_mask` has shape {mask.shape}, which must broadcast to the scores' {scores}"
        )
    return mask if mask.dtype == BOOL else mask.astype(query.dtype)


def _dropout_inputs(like: Array, p: float, seed: Array) -> list[Array]:
    if seed.dtype.kind not in "iu" or seed.shape:
        raise DTypeError(f"{_NAME}'s `seed` must be one integer, not {seed.dtype} in shape {seed.shape}")
    return [like.with_node(like.trace.node(p, FLOAT32)), seed.astype(np.uint64)]
