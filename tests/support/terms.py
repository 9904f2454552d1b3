"""The size of each result's own terms, which is what its rounding error is measured against.

A size travels beside each value of a traced function. An input's is |x|, and a sum's is the sum of its terms'
|x w|. What a step inherits from earlier ones is joined as a root of a sum of squares, as independent errors
are: the worst case would grow with each layer until no check could fail.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

import stridewise as sw
from stridewise.graph.compiled import _Tracer
from stridewise.ir.dtypes import is_float
from stridewise.ir.node import Argument, Spec, walk
from stridewise.primitives.assemble import Assemble, Update
from stridewise.primitives.attention import Attention, AttentionGradient, Matrices, gain
from stridewise.primitives.contraction import ConvGradWeight, Convolution, Matmul
from stridewise.primitives.ctc import Ctc, Trellis
from stridewise.primitives.elementwise import Cast, Copy, Elementwise
from stridewise.primitives.fourier import Irfft, Rfft
from stridewise.primitives.gather import Gather, Sample, Scatter
from stridewise.primitives.pad import Pad
from stridewise.primitives.recurrence import Recurrence
from stridewise.primitives.reduction import Moment, Reduce
from stridewise.primitives.resample import Resample
from stridewise.primitives.scan import Scan
from stridewise.primitives.sort import Sort
from stridewise.primitives.views import View
from stridewise.trace import trees
from stridewise.trace.capture import Captures

EPSILONS = 8
HALF_EPSILONS = 2  # The 16-bit floats are computed in float32, and rounded only to be stored.
DRIFT = 8  # The most times that a long sum counts as a term of its own.
TRANSFORMED = 32  # Winograd's and the FFT's transforms round so many times the root of the terms' squares.


@functools.cache
def unit(dtype):
    """The error that is allowed for terms of size 1."""
    return (HALF_EPSILONS if dtype.itemsize == 2 else EPSILONS) * float(ml_dtypes.finfo(dtype).eps)


@functools.cache
def least_size(dtype):
    """Smaller terms may underflow. Kernels flush denormals, but store those of 16 bits."""
    return float(ml_dtypes.finfo(dtype).tiny) / (1 if dtype.itemsize == 2 else unit(dtype))


def allowed_error(sizes, dtype):
    """Nothing, where there are no terms."""
    return unit(dtype) * np.where(sizes > 0, np.maximum(sizes, least_size(dtype)), 0)


def term_sizes(fn, /, *args, **kwargs):
    """For each element of `fn(*args, **kwargs)`, nested as its results are."""
    call = sw.compile(fn)._read(args, kwargs)
    tracer = _Tracer(fn, call.structure, call.keys, tuple(map(Spec.of, call.arrays)), None, False)
    _, outputs, (structure, leaves) = tracer(Captures())
    known = {}
    with np.errstate(all="ignore"):
        for node in walk(outputs):
            known[node] = _evaluate(node, [known[source] for source in node.inputs], call.arrays)
    return trees.unflatten(structure, (known[outputs[i]].size if isinstance(i, int) else 0 for i in leaves))


class _Sized(NamedTuple):
    stored: np.ndarray  # In the node's own type, so that ties and overflows fall as in the reference.
    value: np.ndarray  # The same in float64, as the size is. Integers and truth values stay as they are.
    size: np.ndarray
    is_given: bool  # It has been moved or widened at most, so it has no error to hand on.


def _evaluate(node, inputs, arguments):
    primitive = node.primitive
    is_argument = isinstance(primitive, Argument)
    stored = (
        arguments[primitive.position] if is_argument else primitive.reference(*(x.stored for x in inputs))
    )
    if not is_float(node.dtype):
        return _Sized(stored, stored, np.zeros(node.shape), True)
    y = np.asarray(stored, np.float64)
    is_moved = isinstance(primitive, (View, Copy, Pad, Assemble, Update, Gather))
    is_widened = isinstance(primitive, Cast) and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    is_given = not inputs or ((is_moved or is_widened) and all(x.is_given for x in inputs))
    if is_given:
        size = abs(y)
    elif is_moved:
        size = primitive.reference(*(x.size if is_float(x.stored.dtype) else x.value for x in inputs))
    else:
        size = np.fmax(abs(y) * _drift(node), _computed(node, y, *inputs))
    return _Sized(stored, y, np.where(np.isfinite(y) & np.isfinite(size), size, 0), is_given)


def _drift(node):
    """A long sum that does not cancel rounds at its full size again and again, up to the end of a block."""
    if getattr(node.primitive, "kind", "sum") != "sum" or not node.size:
        return 1
    return np.clip(math.sqrt(node.primitive.flops(node) / node.size) / 4, 1, DRIFT)


def _computed(node, y, *inputs):
    match primitive := node.primitive:
        case Cast():
            (x,) = inputs
            return x.size * (unit(x.stored.dtype) / unit(node.dtype) if is_float(x.stored.dtype) else 0)
        case Elementwise():
            return _elementwise(primitive.operation, node.dtype, y, *inputs)
        case Convolution():
            return _products(primitive.reference, *inputs, _may_transform(node))
        case Matmul():
            return _products(primitive.reference, *inputs)
        case Sample():
            x, indices, weights = inputs
            return _products(lambda x, w: primitive.reference(x, indices.value, w), x, weights)
        case Recurrence():  # Gates are at most 1, and those of a stable layer forget their errors.
            x, r, *_ = inputs
            return np.full(y.shape, x.size.max() + abs(r.value).sum(-1).max())
        case Attention() | AttentionGradient():
            return _attention(primitive, inputs)
        case Rfft() | Irfft():  # Every sample is a term of every bin, and each bin at most two of a sample.
            axes, count = ((-1,), 1) if isinstance(primitive, Rfft) else ((-2, -1), 2)
            (x,) = inputs
            size = _joined(abs(x.value).sum(axes), np.sqrt((x.size**2).sum(axes))) * count / primitive.points
            return np.broadcast_to(np.expand_dims(size, tuple(range(size.ndim, y.ndim))), y.shape)
        case Ctc() | Trellis():  # Each step brings one emission, and logarithms of at most 1 in its type.
            emissions, _, lengths, _ = inputs
            is_read = np.arange(len(emissions.size))[:, None] < lengths.value
            size = np.sqrt(np.where(is_read, 1 + emissions.size.max(2) ** 2, 0).sum(0))
            size = size * unit(emissions.stored.dtype) / unit(node.dtype)
            return np.broadcast_to(size if y.ndim == 1 else size[:, None, None], y.shape)
        case Moment():
            return _moment(primitive, node.dtype, y, *inputs)
        case Sort():
            (x,) = inputs
            return np.take_along_axis(x.size, x.value.argsort(primitive.axis, kind="stable"), primitive.axis)
        case Reduce() | Scan() | Scatter() | Resample():
            return _reduced(primitive, node.dtype, y, *inputs)
    raise NotImplementedError(f"no rule gives the size of {primitive.label()}'s terms")


def _joined(*sizes):
    """One that is not finite comes of a slope or a square that is not, and is left out."""
    return functools.reduce(np.hypot, (np.where(np.isfinite(size), size, 0) for size in sizes))


# Each takes (y, *inputs), and gives the slope along each input. Those that are not here have none.
_SLOPES = {
    **dict.fromkeys(("add", "subtract"), lambda y, a, b: (1, 1)),
    **dict.fromkeys(("negative", "absolute"), lambda y, x: (1,)),
    **dict.fromkeys(("fmod", "remainder"), lambda y, a, b: (1, (a - y) / b)),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, y / b),
    "power": lambda y, a, b: (b * a ** (b - 1), y * np.log(abs(a))),
    "sqrt": lambda y, x: (0.5 / y,),
    **dict.fromkeys(("exp", "expm1"), lambda y, x: (np.exp(x),)),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "tanh": lambda y, x: (np.cosh(x) ** -2,),
    "erf": lambda y, x: (np.exp(-x * x) * 2 / math.sqrt(math.pi),),
    "sin": lambda y, x: (np.cos(x),),
    "cos": lambda y, x: (np.sin(x),),
    "copysign": lambda y, a, b: (1, 0),
    "exp2": lambda y, x: (y * math.log(2),),
    "log2": lambda y, x: (1 / (x * math.log(2)),),
    "log10": lambda y, x: (1 / (x * math.log(10)),),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "logaddexp": lambda y, a, b: (np.exp(a - y), np.exp(b - y)),
    **dict.fromkeys(("arcsin", "arccos"), lambda y, x: ((1 - x * x) ** -0.5,)),
    "arctan": lambda y, x: (1 / (1 + x * x),),
    "arctan2": lambda y, a, b: (b / (a * a + b * b), a / (a * a + b * b)),
    "hypot": lambda y, a, b: (a / y, b / y),
    "sinh": lambda y, x: (np.cosh(x),),
    "cosh": lambda y, x: (np.sinh(x),),
    "arcsinh": lambda y, x: (1 / np.cosh(y),),
    "arccosh": lambda y, x: (1 / np.sinh(y),),
    "arctanh": lambda y, x: (1 / (1 - x * x),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "silu": lambda y, x: ((1 + x - y) / (1 + np.exp(-x)),),
}


def _elementwise(operation, dtype, y, *inputs):
    if operation in ("maximum", "minimum", "where"):
        a, b = inputs[-2:]
        is_first = inputs[0].value if operation == "where" else y == a.value
        either = np.maximum(a.size, b.size)
        is_tied = abs(a.value - b.value) < unit(dtype) * either  # Rounding may have chosen the other.
        return np.where(is_tied, either, np.where(is_first, a.size, b.size))
    if operation == "normal_cdf":  # Its terms are those of (1 + erf) / 2.
        (x,) = inputs
        return _joined(y, y - 0.5, np.exp(-(x.value**2) / 2) / math.sqrt(2 * math.pi) * x.size)
    if operation not in _SLOPES:
        return 0
    slopes = _SLOPES[operation](y, *(x.value for x in inputs))
    size = _joined(y, *(slope * x.size for slope, x in zip(slopes, inputs)))
    if operation == "multiply":  # Both factors may have cancelled to 0.
        size = _joined(size, unit(dtype) * inputs[0].size * inputs[1].size)
    may_underflow = operation in ("exp", "sigmoid", "silu") and inputs[0].size > 0
    return np.where((size > 0) | may_underflow, np.maximum(size, least_size(dtype)), 0)


def _may_transform(node):
    """By default only wide 3 by 3 convolutions may, at the sizes of these tests."""
    conv, w = node.primitive, node.inputs[1]
    is_3_by_3 = [(a.size, a.stride, a.dilation) for a in conv.windows[-2:]] == [(3, 1, 1)] * 2
    is_wide = min(w.shape[1], w.shape[0] // conv.groups) >= 16 // node.dtype.itemsize
    is_named = conv.algorithm in ("winograd", "fft", "fastest")
    return (is_named or (conv.algorithm == "auto" and is_3_by_3 and is_wide)) and not isinstance(
        conv, ConvGradWeight
    )


def _products(contract, a, b, is_transformed=False):
    sizes = [contract(abs(a.value), abs(b.value))]
    if is_transformed:
        sizes.append(TRANSFORMED * np.sqrt(contract(a.value**2, b.value**2)))
    if not a.is_given:
        sizes.append(np.sqrt(contract(a.size**2, b.value**2)))
    if not b.is_given:
        sizes.append(np.sqrt(contract(a.value**2, b.size**2)))
    return _joined(*sizes)


def _attention(primitive, inputs):
    """As its plain formula's steps would have them. A score's error is a weight's relative error."""

    def computed(value, size):
        return _Sized(value, value, _joined(size), False)

    def product(a, b):
        return computed(a.value @ b.value, _products(np.matmul, a, b))

    def turned(x):
        return x._replace(value=x.value.mT, size=x.size.mT)

    matrices = Matrices(primitive.weighting, [x.value for x in inputs])
    (q, k, v, scales, masks, _, dy, delta), dropped = primitive.weighting.named(inputs), matrices.dropped
    factors = [scale.value for scale in scales]
    scaled = abs(primitive.weighting.scaled(product(q, turned(k)).size, factors))
    scores = _joined(scaled, *(mask.size for mask in masks), 1)
    size = matrices.weights * _joined(scores, (matrices.weights * scores).sum(-1, keepdims=True))
    size = np.maximum(size, least_size(q.stored.dtype) * (matrices.weights > 0))
    weights = computed(dropped(matrices.weights), dropped(size))
    if isinstance(primitive, Attention):
        return product(weights, v).size
    if primitive.position == 2:
        return product(turned(weights), dy).size
    slopes = _joined(dropped(product(dy, turned(v)).size), delta.size)
    size = _joined(matrices.weights * slopes, size * matrices.d_weights())
    d_scores = computed(matrices.d_scores() * gain(factors), size * abs(gain(factors)))
    return (product(turned(d_scores), q) if primitive.position else product(d_scores, k)).size


def _weights(taps, power, doubt):
    table = taps.table
    return (
        table.targets,
        table.sources,
        (abs(table.weights) + doubt * max(taps.length, taps.outputs)) ** power,
    )


def _with_weights_sizes(resample, power, dtype):
    """A weight that interpolates is a difference of positions along the axis, which are float64."""
    doubt = np.finfo(np.float64).eps / unit(dtype) if resample.title.startswith("upsample") else 0
    taps = (t and t._replace(rule=_weights, arguments=(t, power, doubt)) for t in resample.taps)
    return replace(resample, taps=tuple(taps))


def _reduced(primitive, dtype, y, x, *indices):
    def join(terms, kind="sum", power=1):
        changed = replace(primitive, kind=kind)
        if isinstance(primitive, Resample) and kind == "sum":
            changed = _with_weights_sizes(primitive, power, dtype)
        return changed.reference(np.asarray(terms), *(index.value for index in indices))

    if primitive.kind == "sum":
        return _joined(join(abs(x.value)), 0 if x.is_given else np.sqrt(join(x.size**2, power=2)))
    if primitive.kind == "prod":
        return abs(y) * np.sqrt(join((x.size / x.value) ** 2))
    # How far an extreme moves with its terms: the chosen one's size, or that of one which nearly ties.
    step = max(unit(dtype), 1e-9) * (1 if primitive.kind == "max" else -1)
    return (join(x.value + step * x.size, primitive.kind) - y) / step


def _moment(moment, dtype, y, x, origin, centre):
    def mean(terms):
        return terms.mean(moment.axes, keepdims=True)

    count = moment.count(x.value)
    if not count:
        return 0
    if not moment.is_variance:
        return _joined(mean(abs(x.value - centre.value)), np.sqrt(mean(x.size**2) / count))
    slopes = 2 * (x.value - mean(x.value))
    return _joined(y, np.sqrt(mean((slopes * x.size) ** 2) / count), unit(dtype) * mean(x.size**2))
