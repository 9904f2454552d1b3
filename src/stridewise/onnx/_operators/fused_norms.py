"""ONNX Runtime's norms, most of which first add up their input."""

from typing import Literal

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, arange, constant
from stridewise.onnx._operators.normalization import layer_norm, rms_norm
from stridewise.onnx._operators.table import AnyType, Flag, Integers, contrib, operator, single_axis
from stridewise.onnx._values import biased


@operator("SimplifiedLayerNormalization", contrib_outputs=2)
def simplified_layer_norm(
    x: Array, scale: AnyType, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Array:
    squares = np.square(x.astype(np.float32)).mean(
        tuple(range(single_axis(axis, x.ndim), x.ndim)), keepdims=True
    )
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), 1 / np.sqrt(squares + epsilon)


@contrib("SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    x: Array, skip: Array, gamma: Array, beta: Array = None, bias: Array = None, *, epsilon: float = 1e-12
) -> Array:
    """Also gives the mean, the inverse of the deviation, and the sum that it normalises."""
    total = biased(x, bias) + np.broadcast_to(skip, x.shape)
    return *layer_norm(total, gamma, beta, epsilon=epsilon), total


@contrib("SkipSimplifiedLayerNormalization", outputs=4)
def skip_simplified_layer_norm(
    x: Array, skip: Array, gamma: Array, bias: Array = None, *, epsilon: float = 1e-12
) -> Array:
    total = biased(x, bias) + np.broadcast_to(skip, x.shape)
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y, np.broadcast_to(constant(0, np.float32), inverse.shape), inverse, total


@contrib("EmbedLayerNormalization", outputs=3, widens=False)
def embed_layer_norm(
    input_ids: Integers,
    segment_ids: Integers = None,
    word_embedding: Array = None,
    position_embedding: Array = None,
    segment_embedding: Array = None,
    gamma: Array = None,
    beta: Array = None,
    mask: Integers = None,
    position_ids: Integers = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> Array:
    """Also gives the number of ones in each row of the mask, and the sum that it normalises."""
    if input_ids.ndim != 2 or any(x is None or x.ndim != 2 for x in (word_embedding, position_embedding)):
        raise ShapeError("its ids, word embedding and position embedding must have two axes")
    if gamma is None or (segment_ids is None) != (segment_embedding is None):
        raise ValueError("it needs a gamma, and segment ids if and only if it has their embedding")
    batch, tokens = input_ids.shape
    total = sw.take(word_embedding, input_ids, 0)
    total = total + sw.take(position_embedding, arange(tokens) if position_ids is None else position_ids, 0)
    if segment_ids is not None:
        total = total + sw.take(segment_embedding, segment_ids, 0)
    is_set = np.broadcast_to(constant(False) if mask is None else mask == 1, (batch, tokens))
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], is_set.sum(1, np.int32), total


@contrib("GroupNorm")
def group_norm(
    x: Array,
    gamma: AnyType,
    beta: AnyType,
    *,
    groups: int,
    activation: Flag,
    channels_last: Flag = 1,
    epsilon: float = 1e-5,
) -> Array:
    channels = -1 if channels_last else 1
    y = sw.group_norm(np.moveaxis(x, channels, 1), groups, gamma, beta, eps=epsilon)
    return np.moveaxis(sw.silu(y) if activation else y, 1, channels)
