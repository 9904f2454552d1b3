"""One-node models of each operator, in each version and type that ONNX allows, on awkward values.

A *form* is one use of an operator: its inputs and attributes. An input is a shape, which is filled with
values of the type under test, or an array or a function of (rng, dtype), or None if it is left out. A named
input becomes an attribute in the versions where it was one.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_support import load, oracle

from stridewise.onnx._operators import OPERATORS

f32, i64 = np.float32, np.int64
TYPES = {"bool": bool, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": f32, "double": float}
TYPES |= {f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
TYPES = {f"tensor({name})": np.dtype(dtype) for name, dtype in TYPES.items()}


def is_float(dtype):
    return dtype.kind not in "biu"


def any_type(dtype):
    return True


def extremes(dtype):
    """Values at which a type ends, overflows, or has more digits than a float type."""
    if dtype.kind == "b":
        return np.array([False, True])
    if not is_float(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = [0, 1, 2, 3, 7, 64, 100, 2**11 + 1, 2**24 + 1, 2**53 + 1, high // 2, high - 1, high]
        return np.array([n for n in {*numbers, *(-n for n in numbers), low} if low <= n <= high], dtype)
    limits = ml_dtypes.finfo(dtype)
    numbers = [0, 1e-5, 0.1, 0.5, 1, 1.5, 2, 2.5, math.pi, 7, 21, 80, 400, 6e4, 1e10, 1e22, math.inf]
    numbers += [float(limits.smallest_normal), float(limits.max)]
    with np.errstate(over="ignore"):
        return np.array([*numbers, *(-n for n in numbers), math.nan]).astype(dtype)


def row(rng, dtype):
    return extremes(dtype)


def column(rng, dtype):
    return extremes(dtype)[:, None]


def divisors(rng, dtype):
    """Dividing an integer by 0, or the lowest by -1, may end ONNX Runtime's process."""
    values = extremes(dtype)
    return values if is_float(dtype) else values[[n not in (0, -1) for n in values.tolist()]]


def ordinary(rng, dtype, shape):
    return np.asarray(
        rng.uniform(-4 * (dtype.kind != "u"), 4, shape) if dtype.kind != "b" else rng.integers(2, size=shape)
    ).astype(dtype)


def awkward(*shape):
    return lambda rng, dtype: np.asarray(rng.choice(extremes(dtype), shape), dtype)


def sprinkled(*shape, among=(np.inf, -np.inf, np.nan)):
    """Floats with a few that are not finite among them, or extreme integers."""

    def values(rng, dtype):
        if not is_float(dtype):
            return awkward(*shape)(rng, dtype)
        x = ordinary(rng, dtype, shape)
        x.reshape(-1)[rng.choice(x.size, len(among), replace=False)] = among
        return x

    return values


def castable(to):
    """Leaves out the floats whose conversion to an integer type differs from one CPU to the next."""

    def values(rng, dtype):
        x = extremes(dtype)
        if not (is_float(dtype) and to.kind in "iu"):
            return x
        return x[(abs(x.astype(float)) < 2**31) & ((x >= 0) | (to.kind == "i") | (to.itemsize < 4))]

    return values


def positive(*shape):
    return lambda rng, dtype: rng.uniform(1, 4, shape).astype(dtype)


def wide(*shape):
    """Over all of an 8-bit type, and beyond."""
    return lambda rng, dtype: (
        (rng.integers(-4000, 4000, shape) / 8).astype(dtype if is_float(dtype) else i64).astype(dtype)
    )


def typed(*values):
    return lambda rng, dtype: np.array(values[0] if len(values) == 1 else values).astype(dtype)


class Form(NamedTuple):
    inputs: dict
    attributes: dict
    outputs: int
    since: int
    only: Callable  # Says whether the form is for a type. An integer's overflow is mostly left undefined.
    terms: float  # The size of the terms that an output is summed from, which bounds what cancelling loses.


FORMS = {name: [] for name in OPERATORS}


def form(operators, *inputs, named=None, outputs=1, since=1, only=any_type, terms=0, **attributes):
    for operator in operators.split():
        FORMS[operator].append(
            Form(dict(enumerate(inputs)) | (named or {}), attributes, outputs, since, only, terms)
        )


UNARY = """Abs Neg Sign Reciprocal Sqrt Exp Expm1 Log Log1p Floor Ceil Round IsNaN IsInf Not BitwiseNot Erf
    Sin Cos Relu LeakyRelu ThresholdedRelu Elu Celu Selu Tanh Softsign Softplus Mish Identity Clip Dropout"""
BINARY = """Add Sub Mul Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor
    BitwiseAnd BitwiseOr BitwiseXor"""
EXACT_REDUCTIONS = "ReduceSum ReduceProd ReduceL1 ReduceMax ReduceMin"
REAL_REDUCTIONS = "ReduceMean ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
IMAGE = 2, 4, 5, 6

TRIGONOMETRY = "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"

form(TRIGONOMETRY, row)
form(
    TRIGONOMETRY, lambda rng, dtype: rng.uniform(-1, 1, (2, 999)).astype(dtype) * typed([1], [9])(rng, dtype)
)
form("Sinh Cosh", typed(-710.2, -89.2, 89.2, 710.2), only=lambda dtype: dtype.itemsize == 8)
form(UNARY, row)
form(UNARY, (0, 3))
form("Gelu HardSigmoid HardSwish Sigmoid Swish", row, terms=1)
form("Gelu", row, approximate="tanh", terms=1)
form("LeakyRelu ThresholdedRelu Elu Celu Selu", row, alpha=0.1)
form("Swish", row, alpha=0.1, terms=1)
form("Shrink", row, only=lambda dtype: is_float(dtype) or dtype.itemsize < 8)
form("Shrink", row, only=is_float, bias=1.5, lambd=0.1)
form("Shrink", (20,), bias=1.5, lambd=1.5)
form("IsInf", row, detect_negative=0)
form("Clip", row, named={"min": typed(1)})
form("Clip", row, named={"min": None, "max": typed(2)})
form("Clip", row, named={"min": typed(3), "max": typed(2)})
form(BINARY, column, row)
form(f"{BINARY} Div", (0, 1), (3,))
form("Pow", (0, 1), f32([1, 2]), since=12)
form("Max Min Sum Mean", column, row, since=8)
form("Max Min Sum Mean", (3, 4), (3, 4), (3, 4), terms=12)
form("Div Mod", column, divisors)
form("Mod", column, divisors, fmod=1)
form("BitShift", column, row, direction="LEFT")
form("BitShift", column, row, direction="RIGHT")
form("PRelu", awkward(20, 30), awkward(30))
for exponent in (0.5, 2, 3, -1, 0):
    form("Pow", row, f32(exponent), since=12, only=is_float)
form("Pow", column, row, only=lambda dtype: is_float(dtype) and dtype.name != "bfloat16")
for dtype in TYPES.values():
    if dtype.kind != "b":
        form("Pow", column, extremes(dtype), since=15, only=is_float)
        form("Pow", typed([-3], [-1], [0], [1], [7]), np.array([0, 1, 2, 11], dtype), since=15)
    form("Cast", castable(dtype), to=helper.np_dtype_to_tensor_dtype(dtype), since=13)
    form("CastLike", castable(dtype), np.zeros(1, dtype))
form("Pow", typed([-3], [-1], [1], [2]), i64([-1, -2, -(2**24) - 1]), since=12)
form("Where", np.array([[True], [False]]), row, awkward())

for x in ((3, 4, 5), sprinkled(6, 2, 5), (3, 0, 5)):
    form(EXACT_REDUCTIONS, x, named={"axes": i64([1])}, terms=16)
    form(REAL_REDUCTIONS, x, named={"axes": i64([1])}, only=is_float, terms=16)
    form("Softmax", x, terms=1)
    form("CumSum CumProd", x, i64(1), terms=16)
    form("CumSum CumProd", x, np.int32(-1), exclusive=1, reverse=1, terms=20)
    form("LpNormalization", x, axis=1, p=1)
    form("LpNormalization", x)
for x in ((3, 4, 5), sprinkled(6, 2, 5, among=[-np.inf]), (3, 0, 5)):
    form("LogSoftmax Hardmax", x, terms=1)
for x, attributes in (((2, 3), {"keepdims": 0}), ((), {}), ((2, 3), {"noop_with_empty_axes": 1})):
    form(f"{EXACT_REDUCTIONS} ReduceMean ReduceL2 ReduceSumSquare", x, terms=24, **attributes)
    form("ReduceLogSum ReduceLogSumExp", x, only=is_float, terms=24, **attributes)
form("ReduceMax ReduceMin", awkward(9, 3), named={"axes": i64([1])})
form("ArgMax ArgMin", awkward(9, 8), axis=1)
form("ArgMax ArgMin", awkward(9, 8), select_last_index=1, keepdims=0)

for a, only in (((3, 4), any_type), (sprinkled(3, 4), is_float)):
    form("MatMul", a, (2, 4, 5), terms=64)
    form("Gemm", a, (5, 4), (5,), transB=1, only=only, terms=64)
    form("Gemm", a, (3, 5), (4, 1), transA=1, alpha=2.0, beta=3.0, only=only, terms=128)
    form("Einsum", a, (4, 5), equation="ij,jk", terms=64)
    form("Einsum", a, (1, 5), (3, 1), equation="ij,jk,ik->k", terms=768)
form("MatMul", (3, 0), (0, 2))
form("MatMul", (4,), (4,), terms=64)
form("Gemm", (3, 0), (0, 2), (2,))
form("Einsum", (2, 1, 3), (4, 3), equation="...i,...i->...", terms=48)
form("Einsum", (3, 3), equation="ii", terms=12)
form("Einsum", (3, 1), (0, 2), equation="ij,jk->ik")

for x in (IMAGE, sprinkled(*IMAGE), (0, *IMAGE[1:])):
    form("Conv", x, (6, 2, 3, 2), (6,), group=2, pads=[1, 0, 1, 1], strides=[1, 2], terms=192)
    form("ConvTranspose", x, (4, 3, 2, 3), (3,), strides=[2, 2], output_padding=[1, 0], terms=128)
    form("GlobalAveragePool GlobalMaxPool", x, terms=4)
    form("BatchNormalization", x, (4,), (4,), (4,), positive(4), terms=32)
    form("InstanceNormalization", x, (4,), (4,), terms=16)
    form("GroupNormalization", x, (4,), (4,), num_groups=2, since=21, terms=16)
    form("GroupNormalization", x, (4,), (4,), num_groups=4, terms=16)
    form("LayerNormalization", x, (6,), (6,), terms=16)
    form("LayerNormalization", x, (6,), (5, 1), axis=2, terms=16)
    form("RMSNormalization", x, (6,))
    form("MeanVarianceNormalization", x, terms=4)
    form("LRN", x, size=3)
for x in (IMAGE, sprinkled(*IMAGE)):  # An empty batch ends ONNX Runtime's process.
    form("GlobalLpPool", x, terms=20)
# The reference pads with NaN and then drops it, and ONNX Runtime keeps a NaN only in some places of a window.
for x in (IMAGE, sprinkled(*IMAGE, among=[np.inf]), (0, *IMAGE[1:])):
    form("MaxPool AveragePool LpPool", x, kernel_shape=[2, 3], pads=[1, 0, 0, 1], terms=4)
    form("MaxPool AveragePool LpPool", x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, terms=4)
# The reference resizes in float64, with weights of 0, so only ONNX Runtime's types get awkward values.
for x, only in ((IMAGE, any_type), (awkward(*IMAGE), lambda dtype: dtype in (f32, np.int32, np.uint8))):
    form("Upsample", x, named={"scales": f32([1, 1, 2, 3])}, only=only)
    form("Resize", x, f32([]), f32([1, 1, 2, 0.6]), since=11, only=only)
form(
    "MaxPool",
    sprinkled(*IMAGE, among=[np.inf, -np.inf]),
    kernel_shape=[2, 2],
    pads=[1, 1, 1, 1],
    outputs=2,
    since=8,
)
form("BatchNormalization", IMAGE, (4,), (4,), (4,), positive(4), training_mode=1, outputs=3, terms=16)
form("Resize", IMAGE, f32([]), f32([1, 1, 2, 0.5]), mode="linear", since=11, terms=4)
form("Resize", IMAGE, f32([]), f32([1, 1, 2, 2]), mode="cubic", since=11, terms=8)
form("GridSample", awkward(*IMAGE), np.linspace(-1.2, 1.1, 24, dtype=f32).reshape(2, 2, 3, 2), mode="nearest")
form(
    "GridSample", IMAGE, np.linspace(-1.25, 1.625, 24, dtype=f32).reshape(2, 2, 3, 2), only=is_float, terms=8
)
form("NonZero", awkward(4, 5))
form("Compress", awkward(4, 5), np.array([True, False, True]), axis=1)
form("TopK", (4, 9), named={"k": i64([3])}, since=10, outputs=2)
form("Unique", typed(3, 1, 0, 3, 1, 2), outputs=4)
form("Det", (2, 2, 2), terms=32)
form("DFT", (2, 8, 2), terms=64)
form("STFT", (2, 9, 1), i64(2), (4,), terms=64)
form("AffineGrid", (2, 2, 3), i64([2, 1, 3, 5]), terms=12)
for operator, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
    weights = (1, gates * 2, 3), (1, gates * 2, 2), (1, gates * 4)
    form(operator, (2, 3, 3), *weights, hidden_size=2, outputs=2, terms=64)
    form(operator, (2, 3, 3), *weights, np.int32([2, 0, 1]), (1, 3, 2), hidden_size=2, outputs=2, terms=64)

for x in (awkward(*IMAGE), (0, *IMAGE[1:])):
    form("Shape Size Flatten Transpose Trilu Squeeze", x)
    form("Reshape", x, i64([0, 6, 20]))
    form("Unsqueeze", x, named={"axes": i64([1, 5])})
    form("Concat", x, x, axis=2)
    form("Split", x, named={"split": i64([1, 0, 3])}, axis=1, outputs=3)
    form("Expand", x, i64([2, 1, 1, 1, 1]))
    form("Tile", x, i64([1, 2, 1, 3]))
    form("DepthToSpace", x, blocksize=2)
    form("Slice", x, named={"starts": i64([1, -4]), "ends": i64([2**63 - 1, -1]), "axes": i64([1, 3])})
    form("Gather", x, i64([[3, 0], [-1, 1]]), axis=2)
    form("Gather", x, np.int32([]), axis=1)
    form("Trilu", x, i64(-1), upper=0)
    form("Pad", x, named={"pads": i64([0, 0, 1, -1, 0, 1, 0, 2]), "value": awkward()})
    for mode in ("reflect", "edge"):
        form("Pad", x, named={"pads": i64([0, 0, 1, 2, 0, 0, 3, 1])}, mode=mode)
form("SpaceToDepth", awkward(1, 2, 4, 6), blocksize=2)
form("GatherElements", awkward(4, 5), i64([[3, 0, -1], [1, 1, 2]]))
form("GatherND", awkward(4, 5, 2), i64([[[3, -1]], [[-4, 2]]]))
form("GatherND", awkward(2, 5, 3), i64([[[4], [0]], [[-2], [2]]]), batch_dims=1)
form("GatherND", (4, 5), np.zeros((0, 2), i64))
form("ScatterND", awkward(4, 5), i64([[3], [-4]]), awkward(2, 5))
form("ScatterND", awkward(4, 5), i64([[3, 1], [0, -2], [-1, 1]]), awkward(3))
form("ScatterND", (4, 5), np.zeros((0, 2), i64), (0,))
form("Scatter ScatterElements", awkward(4, 5), i64([[3, 0, -1], [1, 1, 3]]), awkward(2, 3))
form("Scatter ScatterElements", awkward(4, 5), np.int32([[4, 0, 4], [1, 3, 2]]), awkward(2, 3), axis=-1)
for reduction, since in (("add", 16), ("mul", 16), ("max", 18), ("min", 18), ("mean", 29)):
    options = {"reduction": reduction, "since": since, "terms": 12}
    form("ScatterND", (4, 5, 2), i64([[3, 1], [0, -2], [-1, 1]]), (3, 2), **options)
    form("ScatterElements", (4, 5), i64([[3, 0, -1], [1, 0, 3]]), (2, 3), **options)
form("TensorScatter", awkward(2, 3, 5, 2), awkward(2, 3, 2, 2), i64([3, 0]))
form("TensorScatter", awkward(2, 5), awkward(2, 3), i64([4, 12]), axis=1, mode="circular")
form("TensorScatter", awkward(2, 5, 2), awkward(2, 3, 2))
form("ReverseSequence", awkward(4, 3, 2), i64([4, 1, 3]))
form("ReverseSequence", awkward(3, 4), i64([2, 4, 1]), batch_axis=0, time_axis=1)
form("EyeLike", (3, 5), k=1)
form("EyeLike", (4, 2), k=-2, dtype=onnx.TensorProto.INT64)
form("OneHot", typed([0, 3], [5, 1]), i64(4), f32([-1, 2]), axis=1)
form("OneHot", typed(-4, -1, -5), f32([4]), i64([0, 1]), since=11, only=lambda dtype: dtype.kind != "u")
for dtype in TYPES.values():
    if dtype.kind != "b":
        same_width = functools.partial(lambda size, other: other.itemsize == size, dtype.itemsize)
        form("BitCast", row, to=helper.np_dtype_to_tensor_dtype(dtype), only=same_width)
form(
    "Col2Im",
    (2, 12, 12),
    i64([5, 7]),
    i64([2, 3]),
    pads=[1, 0, 0, 1],
    dilations=[2, 1],
    strides=[1, 2],
    terms=24,
)
form("MaxUnpool", awkward(1, 2, 2), i64([[[1, 2], [7, 7]]]), kernel_shape=[2], strides=[2])
form(
    "MaxUnpool",
    awkward(1, 1, 1, 2),
    i64([[[[1, 13]]]]),
    i64([1, 1, 3, 5]),
    kernel_shape=[2, 2],
    strides=[2, 2],
)
options = {"group": 2, "offset_group": 2, "pads": [1, 0, 1, 0], "strides": [1, 2], "dilations": [2, 1]}
form("DeformConv", IMAGE, (6, 2, 2, 3), (2, 24, 5, 2), (6,), (2, 12, 5, 2), **options, terms=1536)
form("DeformConv", IMAGE, (3, 4, 2, 2), (2, 8, 4, 5), terms=512)
REGIONS = [0.5, 1, 4.25, 3.5], [-3, -2.5, 12, 9], [2, 2, 2, 2], [4, 3, 1, 0], [20, 20, 24, 25]
for options in ({}, {"mode": "max"}, {"sampling_ratio": 2, "spatial_scale": 0.5}):
    options |= {"output_height": 2, "output_width": 3, "terms": 16}
    form("RoiAlign", IMAGE, typed(*REGIONS), i64([1, 0, 1, 0, 1]), **options)
form(
    "RoiAlign",
    IMAGE,
    typed(*REGIONS),
    i64([1] * 5),
    coordinate_transformation_mode="output_half_pixel",
    terms=16,
)
POOL = {
    "pool_int64s": [1, 2, 3, 0, 1, 2, 2, 1, 0, 1],
    "ngram_counts": [0, 3, 7],
    "ngram_indexes": [5, 0, 1, 2, 3, 4],
}
for x, mode in (((3, 90), "TF"), ((90,), "IDF"), ((1, 90), "TFIDF")):
    options = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "mode": mode}
    form("TfIdfVectorizer", x, weights=[0.5, 1.0, 2.0, 3.0, 4.0, 5.0], **POOL, **options)
for bands, length, edges in ((8, 16, (0, 4000)), (40, 400, (20, 7600))):
    form("MelWeightMatrix", typed(bands), typed(length), typed(16000), *map(f32, edges), terms=1)

for scale, options in (
    ((), {}),
    ((4,), {}),
    ((6,), {"axis": -1}),
    ((2, 4, 3, 6), {"axis": 2, "block_size": 2}),
):
    options |= {"since": 13 if scale else 1}
    for dtype in (np.uint8, np.int8):
        zero = np.arange(1, 1 + math.prod(scale)).reshape(scale).astype(dtype)
        form("QuantizeLinear", wide(*IMAGE), positive(*scale), zero, only=is_float, **options)
    scales = np.linspace(0.1, 3, math.prod(scale), dtype=f32).reshape(scale)
    form(
        "DequantizeLinear",
        awkward(*IMAGE),
        scales,
        awkward(*scale),
        only=lambda dtype: dtype.itemsize < 4,
        **options,
    )
    form("DequantizeLinear", awkward(*IMAGE), scales, **options)
form("QuantizeLinear", typed(0.5, 1.5, 2.5, -7, 300, 6e4), typed(1), only=is_float)
form("QuantizeLinear", wide(9), typed(2**-8), output_dtype=onnx.TensorProto.INT16, only=is_float)
for x in (IMAGE, positive(9), typed(0, 0)):
    form("DynamicQuantizeLinear", x, outputs=3)
# Without VNNI, ONNX Runtime's sums of uint8 times int8 saturate, so both sides have one type.
form("MatMulInteger", awkward(2, 3, 700), awkward(700, 5))
form("MatMulInteger", awkward(3, 70), awkward(70, 5), awkward(), awkward(5))
form("ConvInteger", awkward(1, 32, 12, 12), awkward(32, 32, 3, 3), awkward(), awkward(), pads=[1, 0, 1, 2])
x, y = (f32(0.02), typed(3)), (f32(0.7), typed(60))
form("QLinearMatMul", wide(2, 3, 9), *x, wide(9, 2), f32([0.01, 0.03]), typed(1, 7), *y)
form(
    "QLinearConv",
    wide(*IMAGE),
    *x,
    wide(2, 2, 3, 2),
    f32([0.01, 0.03]),
    typed(5, 5),
    *y,
    np.int32([900, -50]),
    group=2,
)
for bounds in ((1, 9, 2), (9, -3, -4), (3, 1, 1), (0.125, 5.125, 1.25)):
    form("Range", *map(typed, bounds), terms=9)

# These have no input whose type varies.
FORMS = {name: forms for name, forms in FORMS.items() if name not in ("Constant", "ConstantOfShape", "If")}
# No oracle has the newest version of the first, and the others need subgraphs. They have tests of their own.
FORMS = {name: forms for name, forms in FORMS.items() if name not in ("MaxRoiPool", "Loop", "Scan")}

# These draw random numbers, hold containers or have no schema in ONNX. They have tests of their own.
APART = "Random|Multinomial|^Sequence|(To|From)Sequence|Optional|NonMaxSuppression|Simplified|com.microsoft"
FORMS = {name: forms for name, forms in FORMS.items() if not re.search(APART, name)}


class Case(NamedTuple):
    schema: defs.OpSchema
    dtype: np.dtype
    form: Form

    def __str__(self):
        number = [form is self.form for form in FORMS[self.schema.name]].index(True)
        return f"{self.schema.name}-{self.schema.since_version} on {self.dtype}, form {number}"


def cases(operator):
    opsets = [opset for opset in range(7, defs.onnx_opset_version() + 1) if defs.has(operator, opset)]
    schemas = {(schema := defs.get_schema(operator, opset)).since_version: schema for opset in opsets}
    if operator == "Scatter":  # No oracle runs the version that only deprecates it.
        del schemas[11]
    return [
        Case(schema, TYPES[name], form)
        for schema in schemas.values()
        for name in sorted(TYPES.keys() & schema.inputs[operator == "Where"].types)
        for form in FORMS[operator]
        if form.since <= schema.since_version
        and form.only(TYPES[name])
        and form.attributes.keys() <= schema.attributes.keys()
    ]


def drawn(rng, case):
    """The case's node and its inputs."""
    schema, dtype, form = case
    names, feed, attributes = [], {}, dict(form.attributes)
    for key, source in form.inputs.items():
        x = ordinary(rng, dtype, source) if isinstance(source, tuple) else source
        x = x(rng, dtype) if callable(x) else x
        if key in schema.attributes:
            attributes |= {} if x is None else {key: (x.astype(f32) if is_float(x.dtype) else x).tolist()}
        else:
            names.append("" if x is None else f"x{key}")
            feed |= {} if x is None else {names[-1]: np.asarray(x)}
    return helper.make_node(schema.name, names, [f"y{i}" for i in range(form.outputs)], **attributes), feed


def model_of(nodes, opset, feed, constants):
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for n, x in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "sweep", ports, outputs, weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


def _opinions(node, opset, feed):
    """What ONNX Runtime and the reference give, where they have the operator in that type."""
    proto, found = model_of([node], opset, feed, {}), {}
    for name, runtime in (("ONNX Runtime", oracle), ("reference", ReferenceEvaluator)):
        try:
            found[name] = list(map(np.asarray, runtime(proto).run(None, feed)))
        except Exception:
            continue
    return found


# In float64 these have only oracles that round to float32 on the way, or misread an old opset or an input.
JUDGED_IN_FLOAT32 = {"Erf", "Gelu", "HardSwish", "LRN", "GroupNormalization", "Hardmax", "LSTM", "GRU", "RNN"}


def opinions(node, opset, feed):
    """For 16-bit floats also their float32 results, since the reference rounds after each of its steps."""
    found = _opinions(node, opset, feed)
    sizes = (2, 8) if node.op_type in JUDGED_IN_FLOAT32 else (2,)
    if singles := {
        name: x.astype(f32) for name, x in feed.items() if is_float(x.dtype) and x.itemsize in sizes
    }:
        found |= {f"{name} in float32": ys for name, ys in _opinions(node, opset, feed | singles).items()}
    if node.op_type == "Clip" and opset > 10 and is_float(dtype := feed["x0"].dtype) and "reference" in found:
        # The reference leaves out the default bounds, and ONNX Runtime lacks some types.
        largest = ml_dtypes.finfo(dtype).max
        found["specification"] = [found["reference"][0].clip(-largest, largest)]
    return found


def agrees(y, expected, case):
    """For each element. A float may be off by a few roundings of itself and of its terms."""
    if not is_float(y.dtype):
        return y == expected
    operator, terms = case.schema.name, case.form.terms
    limits = ml_dtypes.finfo(f32 if y.itemsize == 8 and operator in JUDGED_IN_FLOAT32 else y.dtype)
    y, expected = y.astype(float), expected.astype(y.dtype).astype(float)
    eps = min(float(limits.eps), 2.0**-23)  # 16-bit results are computed in float32, and rounded once more.
    rtol, atol = max(4 * eps, float(limits.eps)), 2 * eps * terms + float(limits.smallest_subnormal)
    is_close = np.isclose(y, expected, rtol, atol, equal_nan=True)
    # Where no terms cancel, a zero has a definite sign.
    return is_close if terms else is_close & ((y != 0) | (np.signbit(y) == np.signbit(expected)))


def _check_outputs(case, outputs, expected):
    for i, y in enumerate(outputs):
        wanted = {name: ys[i] for name, ys in expected.items() if ys[i].shape == y.shape}
        assert wanted, f"{case}: output {i} has shape {y.shape}"
        if "ONNX Runtime" in wanted:
            assert y.dtype == wanted["ONNX Runtime"].dtype, f"{case}: output {i} has type {y.dtype}"
        wrong = ~functools.reduce(np.logical_or, (agrees(y, w, case) for w in wanted.values()))
        shown = {name: values[wrong][:4].tolist() for name, values in {"ours": y, **wanted}.items()}
        assert not wrong.any(), f"{case}: output {i} at {np.argwhere(wrong)[:4].tolist()} is {shown}"


def check(rng, case):
    """Each output element must be ONNX Runtime's or the reference's. Returns False if neither runs the case.

    Weights are folded by other code than the kernels, so all, one and none of the inputs are fed.
    """
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        node, feed = drawn(rng, case)
        opset = max(case.schema.since_version, 7)
        if not (expected := opinions(node, opset, feed)):
            return False
        nodes = [node, helper.make_node("Cast", ["y0"], ["read"], to=onnx.TensorProto.DOUBLE)]
        for count in sorted({len(feed), 1, 0}):
            fed, weights = dict([*feed.items()][:count]), dict([*feed.items()][count:])
            *outputs, read = load(model_of(nodes, opset, fed, weights)).run(None, fed)
            _check_outputs(case, outputs, expected)
            message = f"{case}: a node in the same step reads other values than are stored"
            np.testing.assert_array_equal(read, outputs[0].astype(float), message)
    return True
