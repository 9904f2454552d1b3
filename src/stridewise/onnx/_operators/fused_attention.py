"""ONNX Runtime's attention operators, and the rotary embedding.

Inside, queries, keys and values have the axes (batch, head, token, channel). The *past* is the keys and
values of earlier calls, and the *present* is that with this call's after it.
"""

import math
from typing import Any, Literal

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, arange, constant, from_sizes, take_along_axis
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Flag, Integers, Ints, Refused, contrib
from stridewise.onnx._values import biased


def _by_head(x: Array, heads: int) -> Array:
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"it cannot divide an array of shape {x.shape} among {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _joined(x: Array) -> Array:
    batch, heads, tokens, channels = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * channels)


def _grouped_product(a: Array, b: Array) -> Array:
    """`a @ b`, where each head of `b` serves as many neighbouring heads of `a`."""
    (batch, heads, rows, depth), groups = a.shape, b.shape[1]
    check_size(shape := (batch, heads, rows, b.shape[3]), a.dtype, "a product")
    return (a.reshape(batch, groups, heads // groups * rows, depth) @ b).reshape(shape)


def _attention(
    q: Array, k: Array, v: Array, bias: Array, is_visible: Array, scale: float, is_causal: bool = False
) -> Array:
    """`bias` and `is_visible` may be None, and a scale of 0 stands for the default."""
    mask = bias if is_visible is None else is_visible if bias is None else np.where(is_visible, bias, -np.inf)
    return _joined(
        sw.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale or None, enable_gqa=True
        )
    )


def _is_visible(mask: Array, batch: int, keys: int) -> Array:
    """A mask has a flag for each key, or each query and key. Or it has the samples' ends, then starts."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise ShapeError(f"its mask of shape {mask.shape} fits none of the forms for a batch of {batch}")
    places, bounds = arange(keys), mask[:, None, None, None]
    is_before_end = places < bounds[:batch]
    return is_before_end & (places >= bounds[batch:]) if mask.size == 2 * batch else is_before_end


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    attention_bias: Array,
    earlier: int,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Array:
    """So many of the keys are `earlier` than the first query."""
    (batch, _, queries, _), keys, bias = q.shape, k.shape[2], attention_bias
    if mask is not None:
        penalty = np.where(_is_visible(mask, batch, keys), 0, constant(mask_filter_value, q.dtype))
        bias = penalty if bias is None else bias + penalty
    is_causal = bool(unidirectional) and queries > 1
    if is_causal and earlier:
        is_visible = arange(keys) <= arange(keys + queries)[earlier : earlier + queries, None]
        return _attention(q, k, v, bias, is_visible, scale)
    return _attention(q, k, v, bias, None, scale, is_causal)


@contrib("Attention", outputs=2, passes_to=_attend)
def attention(
    x: Array,
    weights: Array,
    bias: Array = None,
    mask_index: Integers = None,
    past: Array = None,
    attention_bias: Array = None,
    past_sequence_length: Refused = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
    node: Node,
    **options: Any,
) -> Array:
    widths = qkv_hidden_sizes or [weights.shape[-1] // 3] * 3
    if len(widths) != 3 or weights.shape[1:] != (sum(widths),):
        raise ShapeError(f"its weights must have columns for queries, keys and values of widths {widths}")
    projected = np.split(sw.linear(x, weights.T, bias), [widths[0], widths[0] + widths[1]], -1)
    q, k, v = (_by_head(part, num_heads) for part in projected)
    if past is not None:
        k, v = (np.concatenate([past[side], new], 2) for side, new in enumerate((k, v)))
    y = _attend(q, k, v, mask_index, attention_bias, k.shape[2] - q.shape[2], **options)
    return (y, np.stack([k, v])) if any(node.outputs[1:]) else y


@contrib("MultiHeadAttention", outputs=3, passes_to=_attend)
def multi_head_attention(
    q: Array,
    k: Array = None,
    v: Array = None,
    bias: Array = None,
    key_padding_mask: Integers = None,
    attention_bias: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    past_sequence_length: Refused = None,
    cache_indirection: Refused = None,
    *,
    num_heads: int,
    **options: Any,
) -> Array:
    """An input of five axes packs those after it. Keys and values of four are by head, and take no bias."""
    if q.ndim == 5:
        q, k, v = _unpacked(q, 3)
    elif k is not None and k.ndim == 5:
        k, v = _unpacked(k, 2)
    if k is None or v is None or (past_key is None) != (past_value is None):
        raise ValueError("it needs keys and values, and a past of both or of neither")
    biases = [None] * 3 if bias is None else np.split(bias, [q.shape[-1], 2 * q.shape[-1]])
    q, k, v = (x if x.ndim == 4 else _by_head(biased(x, own), num_heads) for x, own in zip((q, k, v), biases))
    if not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        raise ShapeError("its queries, keys and values must have the same batch and heads")
    if past_key is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    earlier = 0 if past_key is None else past_key.shape[2]
    return _attend(q, k, v, key_padding_mask, attention_bias, earlier, **options), k, v


def _unpacked(x: Array, count: int) -> list[Array]:
    if x.shape[3] != count:
        raise ShapeError(f"its packed input must have shape (batch, tokens, heads, {count}, channels)")
    return [_joined(x[:, :, :, part].swapaxes(1, 2)) for part in range(count)]


def _rotated(x: Array, positions: Array, cos_cache: Array, sin_cache: Array, is_interleaved: int) -> Array:
    """Turns a pair of channels for each column of the caches. `positions` has the axes (batch, token)."""
    if any(
        cache is None or cache.ndim != 2 or 2 * cache.shape[1] > x.shape[3]
        for cache in (cos_cache, sin_cache)
    ):
        raise ShapeError(f"it needs cosines and sines of two axes, for at most {x.shape[3] // 2} pairs")
    cos, sin = (sw.take(cache, positions, 0)[:, None] for cache in (cos_cache, sin_cache))
    half = cos.shape[3]
    pairs, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (pairs[..., ::2], pairs[..., 1::2]) if is_interleaved else np.split(pairs, 2, -1)
    turned = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if is_interleaved else -2).reshape(
        pairs.shape
    )
    return np.concatenate([turned, rest], -1) if rest.size else turned


@contrib("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    position_ids: Integers,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A single position is the first token's. As in ONNX Runtime, `scale` has no effect."""
    heads = x if x.ndim == 4 else _by_head(x, num_heads or x.shape[-1] // (2 * cos_cache.shape[-1]))
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + arange(heads.shape[2])
    used = slice(rotary_embedding_dim // 2 or None)
    y = _rotated(heads, position_ids, cos_cache[..., used], sin_cache[..., used], interleaved)
    return y if x.ndim == 4 else _joined(y)


@contrib("GroupQueryAttention", outputs=3)
def group_query_attention(
    q: Array,
    k: Array = None,
    v: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    seqlens_k: Integers = None,
    total_sequence_length: Ints = (),
    cos_cache: Array = None,
    sin_cache: Array = None,
    position_ids: Refused = None,
    attention_bias: Array = None,
    head_sink: Refused = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: Flag = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
) -> Array:
    """`seqlens_k` has the place of each sample's last token. The past may end in unused room."""
    if seqlens_k is None or not total_sequence_length or (k is None) != (v is None):
        raise ValueError("it needs seqlens_k and total_sequence_length, and both keys and values or neither")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ShapeError(f"its {num_heads} heads cannot share {kv_num_heads} heads of keys")
    if k is None:
        q, k, v = np.split(
            _by_head(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1
        )
    else:
        q, k, v = _by_head(q, num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    (batch, _, queries, _), (total,) = q.shape, total_sequence_length
    ends = seqlens_k.reshape(batch, 1).astype(np.int64) + 1
    positions = np.maximum(ends + from_sizes([-queries], (), np.int64), 0) + arange(queries)
    if do_rotary:
        q, k = (_rotated(x, positions, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    present = [
        _appended(past, new, positions[:, :1], total) for past, new in ((past_key, k), (past_value, v))
    ]
    k, v = (x[:, :, :total] for x in present)
    bias = None if attention_bias is None else attention_bias[..., :total]
    ages = positions[:, None, :, None] - arange(total)
    is_visible = (ages >= 0) & (ages < local_window_size) if local_window_size > 0 else ages >= 0
    if not softcap:
        return _attention(q, k, v, bias, is_visible, scale), *present
    scores = _grouped_product(q, k.mT) * (scale or 1 / math.sqrt(q.shape[3]))
    scores = np.tanh(scores / softcap) * softcap
    scores = scores if bias is None else scores + np.broadcast_to(bias, scores.shape)
    return _joined(_grouped_product(sw.softmax(np.where(is_visible, scores, -np.inf), -1), v)), *present


def _appended(past: Array, new: Array, starts: Array, total: int) -> Array:
    """Each sample's past up to its start, then the new tokens, and zeros up to at least `total`."""
    if past is None:
        past = new[:, :, :0]
    (batch, heads, tokens, channels), held = new.shape, past.shape[2]
    check_size(shape := (batch, heads, total if total > held else held, channels), new.dtype, "its present")
    places = arange(shape[2])
    offsets = (places - starts)[:, None, :, None]
    first_new, count = (from_sizes([n], (), np.int64) for n in (held, tokens))
    sources = np.where(offsets < 0, places[:, None], first_new + np.minimum(offsets, count - 1))
    both: Array = np.concatenate([past, new], 2)
    indices: Array = np.broadcast_to(sources, shape)
    picked = take_along_axis(both, indices, 2, "GroupQueryAttention's `seqlens_k`")
    return np.where(offsets < count, picked, 0)
