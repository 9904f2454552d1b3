"""Rules for attention, and for the functions behind `MultiheadAttention` and `TransformerEncoderLayer`."""

from __future__ import annotations

from typing import Any

import numpy as np

import stridewise as sw
from stridewise.frontend import Array, Traced
from stridewise.torch._examples import DeclinedError
from stridewise.torch._rules import translates


def _check_no_dropout(p: Any) -> None:
    if isinstance(p, Traced) or p:
        raise DeclinedError("it draws from PyTorch's generator")


@translates("scaled_dot_product_attention")
def _scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    _check_no_dropout(dropout_p)
    return sw.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _projected(inputs: tuple[Array, ...], weight: Array, bias: Array, heads: int) -> list[Array]:
    """Queries, keys and values, from (batch, token, feature) to (batch, head, token, channel)."""
    parts = map(sw.linear, inputs, np.split(weight, 3), [None] * 3 if bias is None else np.split(bias, 3))
    return [x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2) for x in parts]


def _joined(x: Array) -> Array:
    batch, heads, tokens, channels = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * channels)


def _additive(mask: Array, like: Array) -> Array:
    """In these layers, True hides a key."""
    return np.where(mask, -np.inf, like.dtype.type(0)) if mask.dtype == bool else mask


@translates("multi_head_attention_forward")
def _multi_head_attention_forward(
    query: Array,
    key: Array,
    value: Array,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Array,
    in_proj_bias: Array,
    bias_k: Array,
    bias_v: Array,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Array,
    out_proj_bias: Array,
    training: bool = True,
    key_padding_mask: Array = None,
    need_weights: bool = True,
    attn_mask: Array = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Array = None,
    k_proj_weight: Array = None,
    v_proj_weight: Array = None,
    static_k: Array = None,
    static_v: Array = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Array]:
    """Its arrays have the axes (token, batch, feature). `is_causal` is a promise about `attn_mask`."""
    _check_no_dropout(dropout_p if training else 0)
    if need_weights:
        raise DeclinedError("it returns its weights: pass need_weights=False")
    extras = bias_k, bias_v, static_k, static_v
    if query.ndim != 3 or add_zero_attn or use_separate_proj_weight or any(x is not None for x in extras):
        raise DeclinedError("it has no batch, extra keys, or keys and values of another width")
    inputs = tuple(x.swapaxes(0, 1) for x in (query, key, value))
    q, k, v = _projected(inputs, in_proj_weight, in_proj_bias, num_heads)
    is_causal, masks = is_causal and key_padding_mask is None, []
    if attn_mask is not None and not is_causal:
        masks.append(attn_mask.reshape(*q.shape[:3], -1) if attn_mask.ndim == 3 else attn_mask)
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, None, None])
    masks = [_additive(mask, q) for mask in masks]
    y = sw.scaled_dot_product_attention(
        q, k, v, sum(masks[1:], masks[0]) if masks else None, is_causal=is_causal
    )
    return (sw.linear(_joined(y), out_proj_weight, out_proj_bias).swapaxes(0, 1),)


@translates("_native_multi_head_attention")
def _native_multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    embed_dim: int,
    num_head: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    mask: Array = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Array, ...]:
    """The layer's form for inference. Any value but 0 hides a key, and a query that sees none gives NaN.

    That is the meaning of the spelled-out formula, which is planned as attention unless its weights are used.
    """
    q, k, v = _projected((query, key, value), qkv_weight, qkv_bias, num_head)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:  # Type 1 has the axes (batch, key).
        scores = np.where((mask[:, None, None] if mask_type == 1 else mask) == 0, scores, -np.inf)
    weights = sw.softmax(scores, -1)
    y = sw.linear(_joined(weights @ v), proj_weight, proj_bias)
    return (y, weights.mean(1) if average_attn_weights else weights) if need_weights else (y,)


@translates("_transformer_encoder_layer_fwd")
def _transformer_encoder_layer(
    src: Array,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Array,
    norm_bias_1: Array,
    norm_weight_2: Array,
    norm_bias_2: Array,
    ffn_weight_1: Array,
    ffn_bias_1: Array,
    ffn_weight_2: Array,
    ffn_bias_2: Array,
    mask: Array = None,
    mask_type: int | None = None,
) -> Array:
    def attend(x: Array) -> Array:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _native_multi_head_attention(
            x, x, x, embed_dim, num_heads, *weights, mask, mask_type=mask_type
        )[0]

    def feed_forward(x: Array) -> Array:
        hidden = sw.linear(x, ffn_weight_1, ffn_bias_1)
        return sw.linear(sw.gelu(hidden) if use_gelu else sw.relu(hidden), ffn_weight_2, ffn_bias_2)

    for block, *affine in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            src = src + block(sw.layer_norm(src, embed_dim, *affine, eps=eps))
        else:
            src = sw.layer_norm(src + block(src), embed_dim, *affine, eps=eps)
    return src
