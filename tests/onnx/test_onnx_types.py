"""Values on which a type's limits or an opset's defaults decide the result."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest
from common import run_python
from onnx_support import load, model
from onnx_sweep import model_of

import stridewise as sw
from stridewise.onnx import ModelError

f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
inf = math.inf


@pytest.fixture(params=["fed", "weights"])
def run(request):
    """Gives the last output of some nodes. Kernels compute it, or NumPy if the inputs are weights."""

    def last_output(*nodes, opset=19, **inputs):
        inputs = {name: np.asarray(x) for name, x in inputs.items()}
        fed, weights = (inputs, {}) if request.param == "fed" else ({}, inputs)
        proto = model_of(list(map(onnx.parser.parse_node, nodes)), opset, fed, weights)
        (y,) = load(proto).run([proto.graph.output[-1].name], fed)
        return y

    return last_output


def any_bits(rng, dtype, count):
    """Floats of every exponent, with denormals among them."""
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).copy()


def test_a_float16_overflow_is_seen_by_the_next_node(run):
    nodes = "square = Mul(x, x)", "overflows = IsInf(square)", "y = Where(overflows, zero, square)"
    assert run(*nodes, opset=20, x=f16([400, 2]), zero=f16(0)).tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_each_16_bit_result_is_rounded(run, dtype):
    x, large = np.array([[0.25, 1]], dtype), np.array(4096, dtype)
    assert not run("a = Add(x, large)", "b = Transpose(a)", "y = Sub(b, large)", x=x, large=large).any()


@pytest.mark.parametrize(("a", "b"), [(1.0, 0.1), (1e300, 3e-320)])
def test_a_float64_remainder_is_exact(run, a, b):
    assert run("y = Mod<fmod = 1>(a, b)", a=[a], b=[b]).item() == Fraction(a) % Fraction(b)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [f16, bf16, f32, f64])
def test_remainders_of_any_floats(rng, run, dtype):
    a, b = any_bits(rng, dtype, 3001), any_bits(rng, dtype, 3001)
    with np.errstate(all="ignore"):
        expected = np.fmod(a.astype(f64), b.astype(f64))
        y = run("y = Mod<fmod = 1>(a, b)", a=a, b=b).astype(f64)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("operator", ["Sin", "Cos"])
def test_sines_of_any_floats(rng, run, operator, dtype):
    near_zeros = (rng.integers(2**21, size=1000) * (np.pi / 2)).astype(dtype)
    x = np.concatenate([any_bits(rng, dtype, 2001), near_zeros, rng.uniform(-9, 9, 1000).astype(dtype)])
    with np.errstate(all="ignore"):
        expected = getattr(np, operator.lower())(x.astype(f64))
    np.testing.assert_allclose(run(f"y = {operator}(x)", x=x), expected, 3 * np.finfo(dtype).eps)


def test_the_float64_that_is_nearest_to_a_zero_of_the_cosine():
    session = load(model("(double[1] x) => (double[1] y) { y = Cos(x) }"))
    (y,) = session.run(None, {"x": [6381956970095103 * 2.0**797]})
    np.testing.assert_allclose(y, -4.687165924254627611e-19, 2 * np.finfo(f64).eps)


@pytest.mark.parametrize("dtype", [f16, f32, f64])
@pytest.mark.parametrize("exponent", [np.int64(2**24 + 1), np.int32(-(2**31) + 1), f64(2**40 + 1)])
def test_an_exponent_is_not_rounded_to_the_type_of_the_base(run, dtype, exponent):
    assert run("y = Pow(x, n)", x=dtype([-1]), n=[exponent]) == -1


def test_integer_powers_are_exact(run):
    x, n = [3, -7, -1, -1, 0, 2, 1], [39, 21, 2**62 + 1, -3, 64, -1, -(2**63)]
    assert run("y = Pow(x, n)", x=x, n=n).tolist() == [3**39, (-7) ** 21, -1, -1, 0, 0, 1]
    assert run("y = Pow(x, n)", x=[9, 10, 2**40, 5], n=[1.5, 15, 0.25, 0.5]).tolist() == [27, 10**15, 1024, 2]


@pytest.mark.parametrize(
    ("opset", "dtype", "largest"),
    [
        (9, f32, np.finfo(f32).max),
        (9, f64, np.finfo(f32).max),
        (9, f16, inf),
        (13, f32, np.finfo(f32).max),
        (13, f64, np.finfo(f64).max),
        (13, f16, 65504),
    ],
)
def test_clips_default_bounds_are_finite(run, opset, dtype, largest):
    assert run("y = Clip(x)", opset=opset, x=dtype([inf, -inf])).tolist() == [largest, -largest]


def test_clip_with_only_a_minimum(run):
    assert run("y = Clip<min = 0.0>(x)", opset=9, x=f32([inf, -inf])).tolist() == [np.finfo(f32).max, 0]


@pytest.mark.parametrize("dtype", [f32, np.int64])
@pytest.mark.parametrize("shapes", [((2, 1), (3, 4)), ((2, 3), (1, 4))])
def test_einsum_broadcasts_a_summed_axis(rng, run, shapes, dtype):
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in shapes)
    y = run('y = Einsum<equation = "ij,jk->ik">(a, b)', a=a, b=b)
    np.testing.assert_array_equal(y, (a[:, :, None] * b).sum(1))


def test_a_default_attribute_is_a_float32(run):
    assert run("y = LeakyRelu(x)", x=[-1.0]) == -float(f32(0.01))


def test_softplus_keeps_float64s_digits(run):
    np.testing.assert_allclose(run("y = Softplus(x)", x=[21.0]), 21 + math.exp(-21), 1e-15)


def test_a_float64_constant_near_a_known_one_keeps_its_value():
    nodes = "a = Mul(x, nearly_one)  s = Sigmoid(a)  y = Mul(x, s)"
    session = load(model(f"(double[1] x) => (double[1] y) {{ {nodes} }}", nearly_one=1 + 5e-7))
    np.testing.assert_allclose(session.run(None, {"x": [1]})[0], 1 / (1 + math.exp(-1 - 5e-7)), 1e-15)


def test_a_float_wraps_into_a_narrow_integer(run):
    assert run("y = Cast<to = 2>(x)", x=f32([300, -1, 255.9])).tolist() == [44, 255, 255]


def test_an_integer_result_that_is_out_of_range_saturates(run):
    assert run("y = ReduceL2(x)", x=np.int32([2**31 - 1] * 2)) == 2**31 - 1
    assert run("y = ReduceMean(x)", x=np.int32([])) == 0


def test_statistics_in_float64_are_honoured(run):
    y = run("y = RMSNormalization<stash_type = 11>(x, scale)", opset=23, x=f32([3e30]), scale=f32([2]))
    assert y == 2


def test_an_empty_sequence_ends_in_zeros(run):
    inputs = {"x": np.ones((1, 1, 1), f32), "w": np.ones((1, 3, 1), f32), "lengths": np.int32([0])}
    assert run("y, h = GRU<hidden_size = 1>(x, w, w, , lengths, x)", **inputs) == 0


def test_a_long_cumulative_sum_stays_accurate(run):
    y = run("y = CumSum(x, zero)", x=np.full(2**20 - 1, 0.1, f32), zero=0)
    np.testing.assert_allclose(y, np.arange(1, 2**20) * float(f32(0.1)), 20 * 2**-24)  # 20 levels of pairs.


@pytest.mark.parametrize("is_raw", [False, True])
def test_bfloat16_weights(is_raw):
    proto = model("(float[2] x) => (float[2] y) { wide = Cast<to = 1>(w)  y = Mul(x, wide) }")
    bits = [0x3FC0, 0xC000]
    data = {"raw_data": np.array(bits, "<u2").tobytes()} if is_raw else {"int32_data": bits}
    proto.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.BFLOAT16, **data)
    assert load(proto).run(None, {"x": [1, 1]})[0].tolist() == [1.5, -2]


@pytest.mark.parametrize("version", ["1.17.0", "1.18.0", "1.9.0"])
def test_an_onnx_that_misreads_bfloat16_is_refused(monkeypatch, version):
    proto = model("(float[1] x) => (float[1] y) { y = Relu(x) }")
    monkeypatch.setattr(onnx, "__version__", version)
    with pytest.raises(ImportError, match=f"needs onnx 1.19 or later, and {version} is installed"):
        load(proto)


def identity(type_name):
    return load(model(f"({type_name}[N] x) => ({type_name}[N] y) {{ y = Identity(x) }}"))


@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("uint8", [0, 255]),
        ("uint8", [True, 2.0]),
        ("bool", [1, 0]),
        ("uint64", [2**64 - 1, 1]),
        ("bfloat16", [1.5, -2]),
        *((name, []) for name in ("bool", "uint8", "int64", "float16")),
    ],
)
def test_a_list_takes_the_declared_type(type_name, values):
    (y,) = identity(type_name).run(None, {"x": values})
    assert (y.dtype.name, y.tolist()) == (type_name, values)


@pytest.mark.parametrize("values", [[256], [-1], [2.5], [math.nan], [np.int64(256)], [np.array(-1)]])
def test_a_list_whose_numbers_do_not_fit_is_refused(values):
    with pytest.raises(sw.DTypeError, match="'x' holds numbers that do not fit uint8"):
        identity("uint8").run(None, {"x": values})


def test_an_output_may_have_no_type_and_an_input_may_not():
    proto = model("(float[2] x) => (y) { y = Shape(x) }")
    session = load(proto)
    assert session.get_outputs() == [("y", None, None, ())]
    assert session.run(None, {"x": [0, 0]})[0].tolist() == [2]
    proto.graph.input[0].ClearField("type")
    with pytest.raises(ModelError, match="input 'x' has no type"):
        load(proto)


@pytest.mark.cpu
def test_threads_make_the_first_calls_at_once():
    code = """
    import threading
    from concurrent.futures import ThreadPoolExecutor
    import onnx.parser, stridewise.onnx
    data = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["": 17]>
        graph (float[4] x) => (float[3] y) <int64[3] indices = {3, 0, 1}> { y = Gather(x, indices) }
    ''').SerializeToString()
    barrier = threading.Barrier(8)
    def first_call(_):
        barrier.wait()
        return sw.onnx.load(data).run(None, {"x": [1, 2, 3, 4]})[0].tolist()
    print(list(ThreadPoolExecutor(8).map(first_call, range(8))))
    """
    assert run_python(code).stdout.strip() == str([[4.0, 1.0, 2.0]] * 8)
