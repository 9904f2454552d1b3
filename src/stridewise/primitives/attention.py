"""Attention, `softmax(q @ k.mT * scale) @ v`, and its gradients.

The *scores* are `q @ k.mT` after the scales and masks, and the *weights* are their softmax over the keys. No
kernel stores either matrix. The formulas here do: they are the reference, and give the rarer gradients.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..ir.dtypes import BOOL, is_float
from ..ir.layout import Shape
from ..ir.node import Array, Host, Node, Primitive, Spec
from .elementwise import REFERENCES, Elementwise, operation_of
from .sizes import counting

# Kernels sum over a head's channels in one run, which stays accurate for so many.
MOST_CHANNELS = 1024
_SCALE = 3  # Its position among the inputs, where there are gradients.


class Weighting(NamedTuple):
    """How `q @ k.mT` becomes the weights.

    Each scale in turn multiplies or divides the product. On q it could overflow or underflow where the scores
    do not. Then each mask is added or, if it is boolean, puts its fill where it is False. A row of scores
    that has a NaN or +inf, or nothing but -inf, has a softmax of NaN. `zeroes` says which of those rows get
    weights of 0 instead. Gradients are defined only for one scale that multiplies, fills of -inf, and
    "masked".
    """

    divides: tuple[bool, ...] = (False,)  # One for each scale.
    fills: tuple[float, ...] = ()  # One for each mask.
    is_causal: bool = False  # Query i sees the keys up to i.
    drops: bool = False  # Dropout zeroes some weights. It leaves the others as they are.
    zeroes: Literal["none", "masked", "all"] = "masked"

    def named(self, inputs: Sequence[Any]) -> Operands:
        q, k, v, *others = inputs
        rest, counts = iter(others), (len(self.divides), len(self.fills), 2 * self.drops)
        scales, masks, dropout = (tuple(itertools.islice(rest, count)) for count in counts)
        return Operands(q, k, v, scales, masks, dropout, *rest)

    def scaled(self, product: Any, scales: Sequence[Any]) -> Any:
        """Of arrays, or of a kernel's values."""
        for scale, divides in zip(scales, self.divides):
            product = product / scale if divides else product * scale
        return product


def gain(scales: Sequence[Any]) -> Any:
    """What `AttentionGradient` multiplies the scores' gradient by: the scale, or 1 for a scale of 0.

    The scale's own gradient follows from q's, by a division by this. Every rule takes it for a constant.
    """
    (scale,) = scales
    return scale + (scale == 0).astype(scale.dtype)


def multiplies_by_number(k: Node) -> bool:
    """Exporters give the keys half of the scale. A kernel can apply that as it reads them."""
    return (
        operation_of(k) == "multiply"
        and not k.is_constant
        and k.inputs[1].size == 1
        and k.inputs[0].shape == k.shape
    )


class Operands(NamedTuple):
    """The primitives' inputs, in order. All but the scales and masks have the same leading axes."""

    q: Any  # (..., queries, channels)
    k: Any  # (..., keys, channels)
    v: Any  # (..., keys, value channels)
    scales: tuple[Any, ...]  # They broadcast to (..., 1, 1).
    masks: tuple[Any, ...]  # They broadcast to (..., queries, keys).
    dropout: tuple[Any, ...]  # Nothing, or the probability as a float32 and the seed as a uint64.
    dy: Any = None  # Only for a gradient.
    delta: Any = None  # Likewise: the sum of y * dy for each query, as (..., queries, 1).


class Attention(Primitive):
    weighting: Weighting

    def infer(self, *inputs: Node) -> Spec:
        q, _, v, *_ = inputs
        return Spec.dense((*q.shape[:-1], v.shape[-1]), q.dtype, q.order)

    def reference(self, *arrays: Host) -> Host:
        return np.asarray(Matrices(self.weighting, _widened(arrays)).y(), arrays[0].dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        a, delta = self.weighting.named(inputs), (y * dy).sum(-1, keepdims=True)
        if position <= _SCALE:
            primitive = AttentionGradient(self.weighting, 0 if position == _SCALE else position)
            gained, factor = a.q.apply(primitive, *inputs[1:], dy, delta), gain(a.scales).detach()
            if position == _SCALE:
                return (a.q * gained).sum((-2, -1), keepdims=True) / factor
            return gained if position == 2 else gained * (a.scales[0] / factor)
        is_mask = position <= _SCALE + len(a.masks)
        return Matrices(self.weighting, (*inputs, dy, delta)).d_scores() if is_mask else None

    def flops(self, node: Node) -> int:
        return _product_flops(self.weighting, node, node.inputs[0].shape[-1] + node.shape[-1])


class AttentionGradient(Primitive):
    """That of q, k or v, with the `gain` in place of the scale where that is a factor.

    It computes the weights again, so the forward pass keeps nothing but its result.
    """

    weighting: Weighting
    position: int

    def infer(self, *inputs: Node) -> Spec:
        x = inputs[self.position]
        return Spec.dense(x.shape, x.dtype, x.order)

    def reference(self, *arrays: Host) -> Host:
        return np.asarray(Matrices(self.weighting, _widened(arrays)).gradient(self.position), arrays[0].dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array | None:
        """Each gradient is a matrix times an input. `slope` is the gradient of that matrix."""
        matrices = Matrices(self.weighting, inputs)
        a, weights, of_dy, of_delta = matrices.operands, matrices.weights, len(inputs) - 2, len(inputs) - 1
        if self.position == 2:
            d_weights = matrices.dropped(a.dy @ dy.mT)
            direct = {of_dy: matrices.dropped(weights) @ dy}
        else:
            dy = dy * gain(a.scales).detach()
            slope = a.q @ dy.mT if self.position else dy @ a.k.mT
            d_weights, weighted = slope * matrices.d_weights(), slope * weights
            direct = {
                1 - self.position: (matrices.d_scores() if self.position else matrices.d_scores().mT) @ dy,
                2: matrices.dropped(weighted).mT @ a.dy,
                of_dy: matrices.dropped(weighted) @ a.v,
                of_delta: -weighted.sum(-1, keepdims=True),
            }
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))
        if position < 2:
            d_product = self.weighting.scaled(d_scores, a.scales)
            through_scores = d_product.mT @ a.q if position else d_product @ a.k
            return through_scores + direct[position] if position in direct else through_scores
        if position == _SCALE:
            return d_scores * (a.q @ a.k.mT)
        return d_scores if _SCALE < position <= _SCALE + len(a.masks) else direct.get(position)

    def flops(self, node: Node) -> int:
        """Of all three together, which share the scores and the weights' gradient."""
        q, _, v, *_ = node.inputs
        return _product_flops(self.weighting, node, 3 * q.shape[-1] + 2 * v.shape[-1])

    def label(self) -> str:
        return "attention gradient"


def _product_flops(weighting: Weighting, node: Node, channels: int) -> int:
    q, k, *_ = node.inputs
    return (1 if weighting.is_causal else 2) * math.prod(q.shape[:-1]) * k.shape[-2] * channels


def _widened(arrays: Sequence[Host]) -> list[Host]:
    return [x.astype(np.float64) if is_float(x.dtype) else x for x in arrays]


class Matrices:
    """The plain formulas, on NumPy's arrays or on traced ones."""

    def __init__(self, weighting: Weighting, inputs: Sequence[Array]) -> None:
        self.operands = a = weighting.named(inputs)
        scores = weighting.scaled(a.q @ a.k.mT, a.scales)
        for mask, fill in zip(a.masks, weighting.fills):
            scores = np.where(mask, scores, fill) if mask.dtype == BOOL else scores + mask
        if weighting.is_causal:
            queries, keys = scores.shape[-2:]
            scores = np.where(self._numbered((keys,)) <= self._numbered((queries, 1)), scores, -np.inf)
        peak = scores.max(-1, keepdims=True) if scores.size else scores.sum(-1, keepdims=True)
        if weighting.zeroes == "masked":
            peak = np.where(peak == -np.inf, 0, peak)
        powers = np.exp(scores - (peak if isinstance(peak, np.ndarray) else peak.detach()))
        total = powers.sum(-1, keepdims=True)
        weights = powers / np.maximum(total, 1)  # The total is less only where it is 0.
        self.weights = np.where(np.isnan(total), 0, weights) if weighting.zeroes == "all" else weights

    def y(self) -> Array:
        return self.dropped(self.weights) @ self.operands.v

    def gradient(self, position: int) -> Array:
        a = self.operands
        if position == 2:
            return self.dropped(self.weights).mT @ a.dy
        gained = self.d_scores() * gain(a.scales)
        return gained.mT @ a.q if position else gained @ a.k

    def d_weights(self) -> Array:
        """The weights' gradient, less its weighted mean over the keys."""
        a = self.operands
        return self.dropped(a.dy @ a.v.mT) - a.delta

    def d_scores(self) -> Array:
        return self.weights * self.d_weights()

    def dropped(self, matrix: Array) -> Array:
        """The generator's counter is the number of the row, among those of all heads, and of the key."""
        if not self.operands.dropout:
            return matrix
        (probability, seed), (*rows, keys) = self.operands.dropout, matrix.shape
        key = (word.astype(np.uint32) for word in (seed, seed >> 32))
        first, *others = self._numbered((*rows, 1)), self._numbered((keys,)), *key, matrix
        if isinstance(matrix, np.ndarray):
            return matrix * (REFERENCES["uniform"](first, *others) >= probability)
        return matrix * (first.apply(Elementwise("uniform"), *others) >= probability)

    def _numbered(self, shape: Shape) -> Array:
        q, count = self.operands.q, math.prod(shape)
        if isinstance(q, np.ndarray):
            return np.arange(count).astype(np.uint32).reshape(shape)
        return q.table(counting, (count,), shape, np.uint32)
