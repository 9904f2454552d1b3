"""Finds the integer arithmetic in a graph that dequantises its arrays, works on floats, and quantises again.

That is how ONNX's QDQ form spells it. A convolution or a product of two dequantised arrays becomes an integer
product and a scale. Views, padding, concatenation and max pooling move to the integers. All else stays in
float32.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.dtypes import FLOAT32, INT32
from ..ir.layout import Range
from ..ir.node import Node, apply, rewrite, scalar, walk_variables
from ..primitives.assemble import Assemble
from ..primitives.contraction import Conv, Matmul, terms_of
from ..primitives.elementwise import Cast, cast, elementwise, operation_of
from ..primitives.pad import Pad
from ..primitives.quantization import LARGEST_FACTOR, Dequantize, IntegerProduct, Quantize
from ..primitives.resample import Resample
from ..primitives.views import View, base_of, broadcast, cut, reapply, reshape
from .fold_constants import evaluate, folded_scalar, is_all_zero
from .patterns import number_in

# A longer sum could overflow int32, which the floats that the graph spells out would not.
_MOST_TERMS = 2**30 // LARGEST_FACTOR**2
# Between this and its reciprocal, no product or quotient of two factors leaves float32's range.
_LARGEST_SCALE = 1e18
_ONE, _ZERO = scalar(1, FLOAT32), scalar(0, FLOAT32)


class _Quantized(NamedTuple):
    """`(q - zero) * scale`. The last two are float32, and broadcast to the shape of q."""

    q: Node
    zero: Node
    scale: Node

    @staticmethod
    def of(q: Node, zero: Node, scale: Node) -> _Quantized:
        return _Quantized(q, broadcast(zero, q.shape), broadcast(scale, q.shape))

    def across(self, axes: Collection[int]) -> tuple[Node, Node] | None:
        """The zero points and the scales, if they are the same along those axes, which they then lack."""
        zero, scale = _compact(self.zero), _compact(self.scale)
        varies = any(x.shape and x.shape[axis] != 1 for x in (zero, scale) for axis in axes)
        return None if varies else (zero, scale)

    @property
    def per_tensor(self) -> tuple[Node, Node] | None:
        return self.across(range(self.q.ndim))


def _compact(x: Node) -> Node:
    """Without what broadcasting repeats. One value has no axes."""
    if (base := base_of(x)).size == 1:
        return folded_scalar(reshape(base, ()))
    return cut(x, {axis: Range(1) for axis, stride in enumerate(x.strides) if not stride})


def find_integer_arithmetic(outputs: Sequence[Node]) -> list[Node]:
    has_integers = any(x.dtype.itemsize == 1 and x.dtype.kind in "iu" for x in walk_variables(outputs))
    is_readable = not any(y.reads_parameters for y in outputs)  # The rules look at constants' values.
    return rewrite(outputs, _Rewriter().rule) if has_integers and is_readable else list(outputs)


class _Rewriter:
    def __init__(self) -> None:
        self._forms: dict[Node, _Quantized | None] = {}
        self._scaled_sums: dict[Node, tuple[Node, Node]] = {}  # An integer product, and its scale.
        self._inexact: set[Node] = set()  # What has been through a quantiser.

    def rule(self, node: Node, inputs: list[Node]) -> Node:
        node = node if tuple(inputs) == node.inputs else reapply(node.primitive, inputs)
        is_inexact = isinstance(node.primitive, Dequantize) or not self._inexact.isdisjoint(inputs)
        node = self._replacement(node) or node
        self._form(node)  # Now, so that finding it later needs no deep recursion.
        self._inexact.update([node] * is_inexact)
        return node

    def _replacement(self, node: Node) -> Node | None:
        match node.primitive:
            case Conv() | Matmul() as product:
                x, w = map(self._form, node.inputs)
                return self._product(product, x, w) if x and w and terms_of(node) <= _MOST_TERMS else None
            case Quantize():
                return self._requantized(node, *node.inputs)
            case Cast() if (x := self._form(node.inputs[0])) and x.q.dtype == node.dtype:
                return x.q if x.per_tensor == (_ZERO, _ONE) else None
            case _ if operation_of(node) == "add" and node.inputs[0] in self._scaled_sums:
                return self._with_bias(*self._scaled_sums[node.inputs[0]], node.inputs[1])
        return None

    def _form(self, node: Node) -> _Quantized | None:
        """The 8-bit array that a float32 one stands for."""
        if node not in self._forms:
            may_have_one = node.dtype == FLOAT32 and node.inputs and node.size
            self._forms[node] = self._new_form(node) if may_have_one else None
        return self._forms[node]

    def _new_form(self, node: Node) -> _Quantized | None:
        primitive, (source, *others) = node.primitive, node.inputs
        if source.shape == node.shape and source.dtype.itemsize == 1 and source.dtype.kind in "iu":
            is_integer = isinstance(primitive, (Dequantize, Cast))
            return _Quantized.of(source, others[0] if others else _ZERO, _ONE) if is_integer else None
        is_moved = isinstance(primitive, (View, Pad, Resample)) or operation_of(node) == "multiply"
        if not (is_moved and (x := self._form(source))):
            return None
        if isinstance(primitive, View):
            return _Quantized(*(reapply(primitive, [part]) for part in x))
        if operation_of(node) == "multiply":
            is_scale = _compact(x.scale) is _ONE and source.shape == node.shape
            return _Quantized.of(x.q, x.zero, others[0]) if is_scale else None
        if not (both := x.per_tensor):
            return None
        if isinstance(primitive, Pad) and is_all_zero(others[0]):
            return _Quantized.of(apply(primitive, x.q, cast(both[0], x.q.dtype)), *both)
        if isinstance(primitive, Resample) and primitive.kind == "max" and number_in(both[1]) > 0:
            return _Quantized.of(apply(primitive, x.q), *both)
        return None

    def _product(self, product: Conv | Matmul, x: _Quantized, w: _Quantized) -> Node | None:
        if isinstance(product, Conv):
            left, right = x.per_tensor, w.across(range(1, w.q.ndim))
        else:
            left, right = x.across([x.q.ndim - 1]), w.across([w.q.ndim - 2])
        if not (left and right):
            return None
        (x_zero, x_scale), (w_zero, w_scale) = left, right
        if isinstance(product, Conv) and w_scale.shape:
            w_scale = reshape(w_scale, w_scale.shape[:-1])
        zeros = (folded_scalar(cast(zero, INT32)) for zero in (x_zero, w_zero))
        sums = apply(IntegerProduct(product), x.q, w.q, *zeros, scalar(0, INT32))
        return self._scaled(sums, elementwise("multiply", x_scale, w_scale))

    def _scaled(self, sums: Node, scale: Node) -> Node:
        y = elementwise("multiply", cast(sums, FLOAT32), scale)
        self._scaled_sums[y] = sums, scale
        return y

    def _with_bias(self, sums: Node, scale: Node, bias: Node) -> Node | None:
        """A quantiser stores a bias in the steps of the sums, to which it is then added exactly."""
        steps = elementwise("divide", bias, scale)
        if not (steps.is_constant and is_all_zero(sums.inputs[4])):
            return None
        (values,) = evaluate([steps])
        whole = np.isclose(values, np.rint(values), rtol=1e-6, atol=0) & (abs(values) < 2**30)
        if not whole.all() or elementwise("add", cast(sums, FLOAT32), steps).shape != sums.shape:
            return None
        integers = cast(elementwise("rint", steps), INT32)
        return self._scaled(apply(sums.primitive, *sums.inputs[:4], integers), scale)

    def _requantized(self, node: Node, steps: Node, zero: Node) -> Node | None:
        if operation_of(steps) != "divide" or steps.inputs[0].shape != node.shape:
            return None
        y, scale = steps.inputs
        if not 1 / _LARGEST_SCALE < number_in(scale) < _LARGEST_SCALE:
            return None
        if (x := self._form(y)) and x.q.dtype == node.dtype and x.per_tensor == (zero, scale):
            return x.q
        if isinstance(y.primitive, Assemble) and not zero.shape:
            parts = (apply(node.primitive, elementwise("divide", part, scale), zero) for part in y.inputs)
            return apply(y.primitive, *(self._replacement(part) or part for part in parts))
        return apply(node.primitive, _divided(y, scale, 3), zero) if y in self._inexact else None


def _divided(y: Node, scale: Node, levels: int) -> Node:
    """`y / scale` with no division at run time, as integer kernels have it. Constant factors take the scale.

    That moves a value by a rounding, which matters only where it lies halfway between two integers.
    """
    if quotient := _absorbed(y, scale, levels):
        return quotient
    return elementwise("multiply", y, folded_scalar(elementwise("divide", _ONE, scale)))


def _absorbed(y: Node, scale: Node, levels: int) -> Node | None:
    operation = operation_of(y)
    if y.is_constant:  # A mask's factor may be the lowest float. As an infinity it would turn 0 into NaN.
        is_tame = (abs(evaluate([y])[0]) < _LARGEST_SCALE).all()
        return folded_scalar(elementwise("divide", y, scale)) if is_tame else None
    if not levels or operation not in ("multiply", "add", "subtract", "maximum", "minimum"):
        return None
    (a, b), (new_a, new_b) = y.inputs, (_absorbed(x, scale, levels - 1) for x in y.inputs)
    if operation == "multiply":
        return apply(y.primitive, a, new_b) if new_b else new_a and apply(y.primitive, new_a, b)
    return apply(y.primitive, new_a, new_b) if new_a and new_b else None
