"""Indexing, sampling and quantised operators: at many sizes, at their edges, and on bad input."""

import numpy as np
import onnx
import pytest
from onnx_support import assert_matches_oracle, floats, load, model, plans_over

import stridewise as sw
from stridewise.onnx import ModelError

i64, f32, u8 = np.int64, np.float32, np.uint8


def one_node(call, feed, result="float", opset=24, **weights):
    """Every length of its inputs is open."""
    ports = []
    for name, x in feed.items():
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
        ports.append(f"{kind}[{', '.join('?' * x.ndim)}] {name}")
    return model(f"({', '.join(ports)}) => ({result}[] y) {{ y = {call} }}", opset, **weights)


def indices(rng, end, *shape):
    return rng.integers(0, end, shape)


def octets(rng, *shape):
    return rng.integers(0, 256, shape, u8)


def scatters(*shape):
    return lambda r, n: {"x": floats(r, n, n + 1), "i": indices(r, n, n + 4, *shape), "u": floats(r, n + 4)}


def elements(r, n):
    return {"x": floats(r, n, n + 1), "i": indices(r, n, n + 4, n + 1), "u": floats(r, n + 4, n + 1)}


SIZED = {
    "GatherND(x, i)": lambda r, n: {"x": floats(r, n, n + 1, 3), "i": indices(r, n, n + 4, 2)},
    "ScatterND(x, i, u)": scatters(2),
    'ScatterND <reduction = "add"> (x, i, u)': scatters(2),
    "ScatterElements(x, i, u)": elements,
    'ScatterElements <reduction = "max"> (x, i, u)': elements,
    "TensorScatter(x, u, i)": lambda r, n: {
        "x": floats(r, 2, n, 3),
        "u": floats(r, 2, n - 9, 3),
        "i": i64([9, 2]),
    },
    "ReverseSequence(x, i)": lambda r, n: {"x": floats(r, n, n + 1), "i": indices(r, n, n + 1)},
    "OneHot(i, depth, values)": lambda r, n: {"i": indices(r, n, n + 1), "depth": i64([n])},
    "EyeLike(x)": lambda r, n: {"x": floats(r, n, n + 1)},
    "Atan(x)": lambda r, n: {"x": floats(r, n)},
    "MaxUnpool <kernel_shape = [2], strides = [2]> (x, i)": lambda r, n: {
        "x": floats(r, 1, 3, n),
        "i": indices(r, 6 * n, 1, 3, n),
    },
    "Col2Im(x, image, block)": lambda r, n: {"x": floats(r, 1, 4, (n - 1) * n), "image": i64([n, n + 1])},
    "DeformConv(x, w, o)": lambda r, n: {"x": floats(r, 1, 2, n, n + 1), "o": floats(r, 1, 8, n - 1, n)},
    "DequantizeLinear <block_size = 2> (q, s)": lambda r, n: {
        "q": octets(r, n, 2 * n - 1),
        "s": floats(r, n, n),
    },
    "MatMulInteger(q, matrix, zero, zero)": lambda r, n: {"q": octets(r, n, 5)},
    "ConvInteger(q, kernel, zero, zero)": lambda r, n: {"q": octets(r, 1, 2, n, n + 1)},
}


@pytest.mark.parametrize("call", SIZED)
def test_no_length_is_pinned(rng, call):
    """The sizes may straddle one of the thresholds at which a kernel changes its schedule."""
    feeds = [SIZED[call](rng, n) for n in range(20, 28)]
    weights = {"values": f32([0, 1]), "block": i64([2, 2]), "w": floats(rng, 3, 2, 2, 2), "zero": u8(7)}
    weights |= {"matrix": octets(rng, 5, 3), "kernel": octets(rng, 3, 2, 2, 2)}
    proto = one_node(call, feeds[0], "int32" if "Integer" in call else "float", **weights)
    assert sum(plans_over(proto, feeds)) <= 2


def test_an_assignment_to_a_known_slice_leaves_no_scatter(rng, fixed_sizes):
    feed = {"x": floats(rng, 6, 5), "u": floats(rng, 3)}
    proto = model(
        "(float[6, 5] x, float[3] u) => (float[] y) { y = ScatterND(x, i, u) }", i=[[1, 2], [1, 3], [5, 0]]
    )
    assert not any("scatter" in step for step in assert_matches_oracle(proto, **feed))


X = np.zeros((3, 4), f32)


@pytest.mark.parametrize(
    ("call", "feed", "message"),
    [
        ("GatherND(x, i)", {"i": i64([[0, 4]])}, "GatherND's `indices` holds 4, .* use -4 to 3"),
        ("GatherND(x, i)", {"i": i64([[2**62, 0]])}, f"holds {2**62}, .* use -3 to 2"),
        ("ScatterND(x, i, u)", {"i": i64([[1, -5]]), "u": f32([1])}, "ScatterND's `indices` holds -5"),
        ('ScatterND <reduction = "mul"> (x, i, u)', {"i": i64([[3]]), "u": X[:1]}, "holds 3"),
        ("ScatterElements(x, i, u)", {"i": i64([[0, 9]]), "u": X[:1, :2]}, "holds 9"),
        ("ReverseSequence(x, i)", {"i": i64([0, 1, 4, 3])}, "`sequence_lens` holds 4, .* use 0 to 3"),
        ("ReverseSequence(x, i)", {"i": i64([0, 1, -1, 3])}, "holds -1"),
        (
            "TensorScatter <axis = 1> (x, u, i)",
            {"u": X[:, :2], "i": i64([0, 3, 1])},
            "holds 3, .* use 0 to 2",
        ),
    ],
)
def test_an_index_out_of_range_is_named(call, feed, message):
    feed = {"x": X} | feed
    with pytest.raises(IndexError, match=message):
        load(one_node(call, feed)).run(None, feed)


@pytest.mark.parametrize(
    ("call", "feed", "message"),
    [
        ("RoiAlign(x, r, i)", {"r": f32([[0, 0, 1, 1]]), "i": i64([1])}, "in image 1, and there are 1"),
        ("RoiAlign(x, r, i)", {"r": f32([[0, 0, np.nan, 1]]), "i": i64([0])}, "not finite"),
        ("RoiAlign(x, r, i)", {"r": f32([[0, 0, 1e9, 1e9]]), "i": i64([0])}, "samples of a region"),
        ("MaxRoiPool <pooled_shape = [0, 1]> (x, r)", {"r": np.zeros((1, 5), f32)}, "two positive numbers"),
        ("QuantizeLinear(x, s)", {"s": f32([1, 2])}, r"shape \(2,\), and needs one value or \(1,\)"),
        ("DeformConv(x, x, x)", {}, r"offsets must have shape \(1, 24, 1, 1\)"),
        ("BitCast <to = 7> (x)", {}, "another width"),
    ],
)
def test_inputs_that_do_not_fit(call, feed, message):
    feed = {"x": X[None, None]} | feed
    with pytest.raises((ModelError, sw.ShapeError), match=message):
        load(one_node(call, feed, opset=26)).run(None, feed)


@pytest.mark.parametrize("scale", [1.0, 0.7])
def test_max_roi_pool(rng, scale):
    regions = np.hstack([indices(rng, 2, 40, 1), indices(rng, 36, 40, 4) / 2 - 4]).astype(f32)
    feed = {"x": floats(rng, 2, 3, 9, 11), "r": regions}
    call = f"MaxRoiPool <pooled_shape = [2, 3], spatial_scale = {scale}> (x, r)"
    assert_matches_oracle(one_node(call, feed, opset=17), terms=0, **feed)


def test_integer_sums_are_exact_and_wrap_as_int32(rng):
    feed = {"a": octets(rng, 2, 70_000) | 224, "b": octets(rng, 70_000, 3) | 224, "zero": u8([1, 2])}
    (y,) = load(one_node("MatMulInteger(a, b, zero)", feed, "int32")).run(None, feed)
    exact = (feed["a"].astype(i64) - [[1], [2]]) @ feed["b"].astype(i64)
    assert exact.min() > 2**31
    np.testing.assert_array_equal(y, exact.astype(np.int32))
