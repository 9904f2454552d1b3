"""Rewrites integer products, and those that may use bfloat16, as contractions of words (`ir/dots.py`).

A convolution's words hold neighbouring channels, and a matrix product's neighbouring steps of its depth.
For a weight gradient they hold neighbouring images. What narrows an array is elementwise, so it joins the
step that makes the array.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..ir.backend import Backend
from ..ir.dots import BFLOAT16, INT8, INT16, MIXED_INT8, Dot
from ..ir.dtypes import FLOAT32, INT32, name_of
from ..ir.layout import channels_last, dense_strides
from ..ir.node import Node, apply, rewrite, scalar
from ..primitives.contraction import (
    Contraction,
    Conv,
    ConvGradInput,
    ConvGradWeight,
    Matmul,
    terms_of,
)
from ..primitives.elementwise import Cast, Copy, cast, elementwise
from ..primitives.geometry import pads_cheaply
from ..primitives.pad import Pad, pad, pads
from ..primitives.quantization import LARGEST_FACTOR, Dequantize, IntegerProduct
from ..primitives.reduction import Reduce
from ..primitives.views import Words, as_bfloat16, before_widening, reapply, reshape, transpose
from .fold_constants import evaluate, folded_scalar, is_all_zero

# float32 holds every sum of this many products of 8-bit integers exactly.
_MOST_FLOAT32_TERMS = 2**24 // LARGEST_FACTOR**2
# Narrowing a value in a pass of its own takes about as long as bfloat16 saves on this many products.
_LEAST_REUSE = 32


def narrow_products(outputs: Sequence[Node], backend: Backend) -> list[Node]:
    in_floats: dict[Node, Node] = {}  # Integer products that are summed in float32.

    def rule(node: Node, inputs: list[Node]) -> Node:
        primitive = node.primitive
        if isinstance(primitive, IntegerProduct):
            sums, bias = _integer_sums(primitive.product, backend, *inputs)
            if sums.dtype == FLOAT32:
                in_floats[node] = _plus(sums, cast(bias, FLOAT32))
            return _plus(cast(sums, INT32), bias)
        if primitive == Cast(FLOAT32) and node.inputs[0] in in_floats:
            return in_floats[node.inputs[0]]
        rebuilt = node if tuple(inputs) == node.inputs else reapply(primitive, inputs)
        if isinstance(primitive, Contraction) and _gains_by_bfloat16(rebuilt, primitive, backend):
            return _in_words(primitive, BFLOAT16, *map(as_bfloat16, inputs))
        return rebuilt

    return rewrite(outputs, rule)


def _plus(y: Node, term: Node) -> Node:
    return y if is_all_zero(term) else elementwise("add", y, term)


# Integers


def _integer_sums(product: Conv | Matmul, backend: Backend, *inputs: Node) -> tuple[Node, Node]:
    """The sums, as int32 or as a float32 that is exact, and what is still to be added to them."""
    x, w, *zeros, bias = inputs
    steps = (apply(Dequantize(), q, folded_scalar(cast(zero, FLOAT32))) for q, zero in zip((x, w), zeros))
    # Winograd and the FFT would round.
    plain = apply(replace(product, algorithm="direct") if isinstance(product, Conv) else product, *steps)
    if not (x.size and w.size):
        return plain, bias
    weights = elementwise("subtract", cast(w, INT32), zeros[1])
    for dot in (MIXED_INT8, INT8):
        if backend.gains_by(plain, dot) and _suits_bytes(product, weights):
            sums, surplus = _byte_sums(product, dot, x, zeros[0], weights)
            return sums, elementwise("subtract", bias, surplus)
    if terms_of(plain) <= _MOST_FLOAT32_TERMS and not backend.gains_by(plain, INT16):
        return plain, bias
    short = np.dtype(np.int16)
    centred = (_plus(cast(q, short), elementwise("negative", cast(z, short))) for q, z in zip((x, w), zeros))
    return _in_words(product, INT16, *centred), bias


def _suits_bytes(product: Conv | Matmul, weights: Node) -> bool:
    """The weights, less their zero points, must be known to fit int8."""
    if not weights.is_constant or (isinstance(product, Conv) and not pads_cheaply(product.windows)):
        return False
    (values,) = evaluate([weights])
    return bool(values.min() >= -128 and values.max() <= 127)


def _byte_sums(product: Conv | Matmul, dot: Dot, x: Node, zero: Node, weights: Node) -> tuple[Node, Node]:
    """x keeps its zero point. So the sums have a surplus: that times the sum of the weights."""
    if name_of(x.dtype) != dot.x:
        x = cast(
            elementwise("bitwise_xor", x, scalar(-128 if dot.x == "uint8" else 128, x.dtype)), np.dtype(dot.x)
        )
        zero = elementwise("add", zero, scalar(128 if dot.x == "uint8" else -128, INT32))
    w = cast(weights, np.dtype(np.int8))
    if isinstance(product, Matmul):
        totals = apply(Reduce("sum", (w.ndim - 2,)), weights)
    else:
        totals = apply(Reduce("sum", tuple(range(1, w.ndim))), weights)
        totals = reshape(totals, (w.shape[0], *totals.shape[2:]))
        borders = [(window.before, window.after) for window in product.windows]
        if pads(borders) and not is_all_zero(zero):
            channels = 0, -x.shape[1] % dot.group * (product.groups == 1)  # This spares `_words` a step.
            x = apply(Pad(((0, 0), channels, *borders), "constant"), x, cast(zero, x.dtype))
            product = replace(product, windows=tuple(window.without_padding() for window in product.windows))
    return _in_words(product, dot, x, w), elementwise("multiply", totals, zero)


# bfloat16


def _gains_by_bfloat16(node: Node, product: Contraction, backend: Backend) -> bool:
    wide = [x for x in node.inputs if not before_widening(x, "bfloat16")]
    if wide and product.precision != "bfloat16":
        return False
    is_free = getattr(product, "algorithm", "auto") == "auto" and all(x.size for x in node.inputs)
    if not (is_free and node.dtype == FLOAT32 and backend.gains_by(node, BFLOAT16)):
        return False
    if isinstance(product, ConvGradWeight) and node.inputs[0].shape[0] % 2:
        return False
    narrowed = sum(x.size for x in wide if not x.is_constant)
    return product.flops(node) >= 2 * _LEAST_REUSE * narrowed


# Words


def _in_words(product: Contraction, dot: Dot, a: Node, b: Node) -> Node:
    match product:
        case Conv(groups=groups):
            words = _channel_words(a, dot, groups), _words(b, dot, 1)
        case ConvGradInput(groups=groups):
            words = _channel_words(a, dot, groups), _words(b, dot, 0, groups)
        case ConvGradWeight():
            words = _words(a, dot, 0), _words(b, dot, 0)
        case _:
            words = _words(a, dot, a.ndim - 1), _words(b, dot, b.ndim - 2)
    return apply(replace(product, dot=dot), *words)


def _channel_words(x: Node, dot: Dot, groups: int) -> Node:
    """Channels-last, unless a pixel is one word."""
    if x.shape[1] > dot.group:
        x = apply(Copy(dense_strides(x.shape, channels_last(x.ndim))), x)
    return _words(x, dot, 1, groups)


def _words(x: Node, dot: Dot, axis: int, groups: int = 1) -> Node:
    """Each of the axis's groups is filled up with zeros to whole words."""
    before, length, after = x.shape[:axis], x.shape[axis] // groups, x.shape[axis + 1 :]
    if length % dot.group:
        widths = [(0, -length % dot.group * (a == axis + 1)) for a in range(x.ndim + 1)]
        x = pad(reshape(x, (*before, groups, length, *after)), widths)
    x = reshape(x, (*before, groups * -(-length // dot.group), dot.group, *after))
    x = transpose(x, (*range(axis + 1), *range(axis + 2, x.ndim), axis + 1))
    # Any other array's layout is settled by lowering, which then copies it if need be.
    words = Words(np.dtype(dot.element))
    return reapply(words, [x]) if x.is_constant else apply(words, x)
