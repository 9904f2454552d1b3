"""What ONNX's own suite leaves out: older opsets, random attributes, and the forms that exporters write."""

import numpy as np
import pytest
from common import pick, steps
from onnx_support import assert_matches_oracle, floats, load, model

import stridewise as sw

f32 = np.float32


def of_x(nodes, opset=17, **weights):
    return model(f"(float[] x) => (float[] y) {{ {nodes} }}", opset, **weights)


def node(operator, inputs, **attributes):
    """The text of a node that makes `y`."""
    listed = ", ".join(f"{key} = {np.asarray(value).tolist()!r}" for key, value in attributes.items())
    return f"y = {operator}<{listed}>({inputs})".replace("'", '"')


def test_same_padding_counts_the_dilation():
    proto = of_x('y = Conv<auto_pad = "SAME_UPPER", dilations = [2]>(x, w)', w=np.ones((1, 1, 3), f32))
    (y,) = load(proto).run(None, {"x": np.ones((1, 1, 22), f32)})
    assert y.tolist() == [[[2, 2, *[3] * 18, 2, 2]]]


@pytest.mark.parametrize(("opset", "count"), [(11, 12), (13, 3)])
def test_softmax_follows_its_opset(rng, opset, count):
    (y,) = load(of_x("y = Softmax<axis = 1>(x)", opset)).run(None, {"x": np.zeros((2, 3, 4), f32)})
    np.testing.assert_allclose(y, np.full((2, 3, 4), 1 / count), 2**-23)
    for operator in ("Softmax", "LogSoftmax", "Hardmax"):
        assert_matches_oracle(of_x(f"y = {operator}(x)", opset), x=floats(rng, 2, 3, 4))


@pytest.mark.parametrize(("opset", "inputs"), [(13, "x, , , sizes"), (11, "x, empty, empty, sizes")])
def test_an_empty_name_or_tensor_of_scales_is_absent(opset, inputs):
    proto = of_x(f"y = Resize({inputs})", opset, empty=np.zeros(0, f32), sizes=[1, 1, 4])
    assert load(proto).run(None, {"x": f32([[[1, 2]]])})[0].tolist() == [[[1, 1, 2, 2]]]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Clip<min = -0.5, max = 0.25>(x)"),
        (9, "y = Pad<pads = [0, 0, 1, -1, 0, 1, 0, 2], value = 1.5>(x)"),
        (9, "y = Slice<starts = [1, -3], ends = [100, -1], axes = [1, 3]>(x)"),
        (9, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (9, "a = Unsqueeze<axes = [0, 5]>(x)  y = Squeeze<axes = [5]>(a)"),
        (9, "y = ReduceSum<axes = [-1, 1], keepdims = 0>(x)"),
        (9, "y = Dropout<ratio = 0.3>(x)"),
        (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 3.0], mode = "nearest">(x)'),
        (9, 'y = Upsample<mode = "linear">(x, growing)'),
        (10, "y = Resize(x, mixed)"),
        (10, 'y = Resize<mode = "linear">(x, mixed)'),
        (18, "y = GroupNormalization<num_groups = 2>(x, pair, pair)"),
        (17, "y = GlobalLpPool<p = 3>(x)"),
        (17, "y = LRN<size = 9, alpha = 0.5>(x)"),
        (17, "y = Gather<axis = 2>(x, indices)"),
        (17, 'y = Einsum<equation = "bhij,bhkj->bikh">(x, x)'),
        (17, "a = Mul(x, thousand)  b = Sin(a)  c = Cos(a)  y = Concat<axis = 0>(b, c)"),
    ],
)
def test_single_operators(rng, opset, nodes):
    weights = {"growing": f32([1, 1, 2, 1.5]), "mixed": f32([1, 1, 0.6, 2.5]), "pair": f32([0.5, 2])}
    proto = of_x(nodes, opset, indices=[[0, -3], [4, 1]], thousand=f32(1000), **weights)
    assert_matches_oracle(proto, x=floats(rng, 2, 4, 5, 6))


def test_integers_divide_towards_zero_and_multiply_exactly():
    graph = """(int64[2, 2] a, int64[2, 2] b) => (int64[] quotient, int64[] rest, int64[] product) {
        quotient = Div(a, b)  rest = Mod<fmod = 1>(a, b)  product = MatMul(a, b)
    }"""
    a, b = np.array([[-7, 7], [2**55 + 1, -6]]), np.array([[2, -2], [2, 3]])
    outputs = load(model(graph)).run(None, {"a": a, "b": b})
    assert [y.tolist() for y in outputs] == [[[-3, -3], [2**54, -2]], [[-1, 1], [1, 0]], (a @ b).tolist()]


def window_attributes(rng, rank):
    size = rng.integers(1, 4, rank)
    attributes = {"kernel_shape": size, "strides": rng.integers(1, np.add(size, 1))}
    if (mode := pick(rng, "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) != "NOTSET":
        return attributes | {"auto_pad": mode}  # ONNX Runtime does not dilate these.
    return attributes | {"pads": rng.integers(np.tile(size, 2)), "dilations": rng.integers(1, 3, rank)}


@pytest.mark.draws(8)
def test_random_convolutions(rng):
    rank, groups, transposes = pick(rng, 1, 2, 2, 3), pick(rng, 1, 2, 4), pick(rng, False, True)
    attributes, x = window_attributes(rng, rank), floats(rng, 2, 4, *rng.integers(5, 9, rank))
    w = floats(rng, 4, 4 // groups, *attributes["kernel_shape"])
    if transposes and "auto_pad" not in attributes:
        attributes["output_padding"] = rng.integers(attributes["strides"])
    text = node("ConvTranspose" if transposes else "Conv", "x, w, b", group=groups, **attributes)
    assert_matches_oracle(of_x(text, w=w, b=floats(rng, 4)), w[0].size + 1, x=x)


@pytest.mark.draws(12)
def test_random_poolings(rng):
    rank, operator = pick(rng, 1, 2, 2, 3), pick(rng, "MaxPool", "AveragePool", "LpPool")
    attributes = window_attributes(rng, rank) | {"ceil_mode": rng.integers(2)}
    attributes |= {
        "AveragePool": {"count_include_pad": rng.integers(2)},
        "LpPool": {"p": pick(rng, 1, 2, 3)},
    }.get(operator, {})
    x = floats(rng, 2, 3, *rng.integers(5, 9, rank))
    assert_matches_oracle(of_x(node(operator, "x", **attributes), 19), x=x)


@pytest.mark.draws(12)
def test_random_resizes(rng):
    mode, by_size = pick(rng, "nearest", "nearest", "linear", "cubic"), pick(rng, False, True)
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinates += ["half_pixel_symmetric"] * (mode != "nearest")  # Its ties fall as each runtime rounds.
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": pick(rng, *coordinates),
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "exclude_outside": rng.integers(2) * (mode == "cubic"),
    }
    scales = f32([1, 1, *(pick(rng, 0.5, 0.6, 0.7, 1, 1.5, 2, 3) for _ in range(2))])
    text = node("Resize", "x, , , sizes" if by_size else "x, , scales", **attributes)
    proto = of_x(text, 19, scales=scales, sizes=[2, 3, *rng.integers(2, 20, 2)])
    # ONNX Runtime rounds a position of up to 12 to float32, and neighbours differ by up to 4.
    assert_matches_oracle(proto, 48, x=floats(rng, 2, 3, *rng.integers(4, 12, 2)))


@pytest.mark.draws(4)
def test_random_slices(rng):
    bounds = [-(2**63), -9, -5, -4, -1, 0, 1, 3, 5, 2**31]
    starts, ends = ([pick(rng, *bounds) for _ in range(2)] for _ in range(2))
    strides = [pick(rng, -2, -1, 1, 3) for _ in range(2)]
    proto = of_x("y = Slice(x, starts, ends, axes, by)", starts=starts, ends=ends, axes=[2, -3], by=strides)
    assert_matches_oracle(proto, x=floats(rng, 5, 2, 4))


@pytest.mark.parametrize(("operator", "gates", "state"), [("LSTM", 4, "h, c"), ("GRU", 3, "h")])
def test_recurrence_both_ways_over_sequences_of_different_lengths(rng, operator, gates, state):
    outputs = ", ".join(f"float[] {name}" for name in f"y, {state}".split(", "))
    graph = f"""(float[] x, int32[2] lengths) => ({outputs}) {{
        y, {state} = {operator}<direction = "bidirectional", hidden_size = 3>(x, w, r, b, lengths)
    }}"""
    weights = {"w": (2, gates * 3, 5), "r": (2, gates * 3, 3), "b": (2, gates * 6)}
    proto = model(graph, **{name: floats(rng, *shape) for name, shape in weights.items()})
    assert_matches_oracle(proto, x=floats(rng, 4, 2, 5), lengths=np.int32([4, 2]))


NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "root": 2**0.5, "eps": 1e-5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
RAMP = "a = Add(x, three)  ramp = Clip(a, zero, six)"
ERF = "a = Div(x, root)  b = Erf(a)  twice = Add(b, one)"
TANH = (
    "a = Pow(x, three)  b = Mul(cubic, a)  c = Add(x, b)  d = Mul(slope, c)  e = Tanh(d)  twice = Add(one, e)"
)
NORM = """mean = ReduceMean<axes = {}>(x)  d = Sub(x, mean)  squares = Pow(d, two)
    variance = ReduceMean<axes = {}>(squares)  a = Add(variance, eps)  b = Sqrt(a)  y = Div(d, b)"""


@pytest.mark.parametrize("shape", [(), (1,)], ids=["scalars", "vectors"])
@pytest.mark.parametrize(
    ("nodes", "function"),
    [
        ("s = Sigmoid(x)  y = Mul(s, x)", sw.silu),
        ("a = Mul(x, one)  s = Sigmoid(a)  y = Mul(x, s)", sw.silu),
        (f"{RAMP}  y = Div(ramp, six)", sw.hardsigmoid),
        (f"{RAMP}  b = Mul(x, ramp)  y = Div(b, six)", sw.hardswish),
        (f"{ERF}  c = Mul(x, twice)  y = Mul(c, half)", sw.gelu),
        (f"{ERF}  c = Mul(half, x)  y = Mul(c, twice)", sw.gelu),
        (f"{TANH}  f = Mul(half, twice)  y = Mul(x, f)", lambda x: sw.gelu(x, "tanh")),
        (NORM.format([-1], [-1]), lambda x: sw.layer_norm(x, 5)),
        ("a = Max(x, zero)  y = Min(a, six)", sw.relu6),
    ],
    ids=[
        "silu",
        "swish",
        "hardsigmoid",
        "hardswish",
        "gelu",
        "gelu-half-first",
        "gelu-tanh",
        "layer-norm",
        "relu6",
    ],
)
def test_spelled_out_functions_take_the_librarys_form(rng, nodes, function, shape):
    numbers, x = (
        {name: np.full(shape, value, f32) for name, value in NUMBERS.items()},
        3 * floats(rng, 5, 5, 5),
    )
    assert assert_matches_oracle(of_x(nodes, **numbers), x=x) == steps(function, x)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Neg(x)  s = Sigmoid(a)  y = Mul(s, x)",
        f"{RAMP}  y = Div(ramp, three)",
        f"{ERF}  c = Mul(a, twice)  y = Mul(c, half)",
        NORM.format([1], [1]),
        NORM.format([2], [1]),
        "s = Sigmoid(x)  a = Mul(s, x)  y = Add(a, s)",
    ],
)
def test_near_misses_keep_their_meaning(rng, nodes):
    numbers = {name: f32(value) for name, value in NUMBERS.items()}
    assert_matches_oracle(of_x(nodes, **numbers), x=floats(rng, 5, 5, 5))


def test_pytorchs_group_norm_is_one(rng):
    nodes = """rows = Reshape(x, grouped)  a = InstanceNormalization(rows, scale, bias)
        shape = Shape(x)  y = Reshape(a, shape)"""
    proto = of_x(nodes, grouped=[0, 2, -1], scale=floats(rng, 2), bias=floats(rng, 2))
    x, values = floats(rng, 2, 6, 5, 5), floats(rng, 6)
    assert assert_matches_oracle(proto, x=x) == steps(lambda x: sw.group_norm(x, 2, values, -values), x)
    assert_matches_oracle(proto, x=floats(rng, 2, 3, 4, 5))  # The groups cut through channels.


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("source", "fill", "window", "is_absorbed"),
    [
        ("x", 0, "Conv<pads = [1, 0, 0, 1], group = 16>(padded, w)", True),
        ("x", 1, "Conv<group = 16>(padded, w)", False),
        ("x", 0, "AveragePool<kernel_shape = [3, 3]>(padded)", True),
        ("x", 0, "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(padded)", False),
        ("x", 0, "MaxPool<kernel_shape = [3, 3]>(padded)", False),
        ("x", -np.inf, "MaxPool<kernel_shape = [3, 3]>(padded)", True),
        ("rectified", 0, "MaxPool<kernel_shape = [3, 3]>(padded)", True),
        ("rectified", 0, "MaxPool<kernel_shape = [2, 2]>(padded)", False),
    ],
)
def test_a_border_becomes_padding_where_that_is_the_same(rng, source, fill, window, is_absorbed):
    nodes = f"rectified = Relu(x)  padded = Pad({source}, pads, fill)  y = {window}"
    proto = of_x(nodes, pads=[0, 0, 1, 0, 0, 0, 2, 1], fill=f32(fill), w=floats(rng, 16, 1, 3, 3))
    names = assert_matches_oracle(proto, 9, x=floats(rng, 1, 16, 6, 7) - 1)
    assert not (is_absorbed and any("pad" in name for name in names))


def test_shape_arithmetic_and_branches_on_it_leave_no_step(rng):
    nodes = """shape = Shape(x)  height = Gather(shape, two)  is_flat = Equal(height, one)
        rows = If(is_flat) <
            then_branch = flat () => (float[] a) { axes = Unsqueeze(two, zeros)  a = Squeeze(x, axes) },
            else_branch = tall () => (float[] b) {
                real = Cast<to = 1>(shape)  root = Sqrt(real)  least = Floor(root)
                sizes = Cast<to = 7>(least)  start = Sub(sizes, sizes)  b = Slice(x, start, sizes)
            }>
        y = Relu(rows)"""
    proto = of_x(nodes, one=1, two=2, zeros=[0])
    for height in (1, 9):
        assert assert_matches_oracle(proto, x=floats(rng, 1, 4, height, 5)) == ["maximum"]


def test_a_channels_last_graph_as_tensorflow_exports_it(rng):
    nodes = """first = Transpose<perm = [0, 3, 1, 2]>(x)
        a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(first, w)
        b = BatchNormalization<epsilon = 0.001>(a, scale, bias, bias, scale)
        last = Transpose<perm = [0, 2, 3, 1]>(b)
        y = Clip<min = 0.0, max = 6.0>(last)"""
    proto = of_x(nodes, 9, w=floats(rng, 16, 3, 3, 3), scale=abs(floats(rng, 16)), bias=floats(rng, 16))
    names = assert_matches_oracle(proto, 27, x=floats(rng, 2, 12, 10, 3))
    assert sum("conv" in name for name in names) == 1
    assert not any("multiply" in name for name in names)  # The norm is in the weights.
