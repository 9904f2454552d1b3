"""Quantised graphs: as ONNX Runtime's quantiser writes them, and the forms that must stay in float32."""

import pickle

import numpy as np
import onnx
import pytest
from common import pick
from onnx_support import floats, load, model, onnxruntime, oracle
from onnxruntime import quantization

import stridewise as sw
from stridewise.ir.symbolic import is_static
from stridewise.passes import pipeline

pytestmark = pytest.mark.kernels
f32, u8, i8 = np.float32, np.uint8, np.int8


def run(proto, feed):
    """The outputs, and the steps."""
    with sw.profile() as profile:
        outputs = load(proto).run(None, feed)
    return outputs, profile.steps


def exact_oracle(proto):
    """On AVX2 its default kernels saturate."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


NETWORK = """(float[n, 3, h, w] x) => (float[n, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, stem, bias)  b = Relu(a)
    c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
    d = Conv(c, expand)  e = Sigmoid(d)  f = Mul(d, e)
    g = Conv <group = 48, pads = [1, 1, 1, 1]> (f, depthwise)  h = LeakyRelu(g)
    i = Conv <group = 4, pads = [1, 1, 1, 1]> (h, grouped, bias)  j = Add(i, c)
    k = Concat <axis = 1> (j, c)  l = AveragePool <kernel_shape = [3, 3]> (k)
    m = GlobalAveragePool(l)  o = Flatten(m)  y = Gemm <transB = 1> (o, head, classes)
}"""


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def network(rng):
    shapes = {"stem": (16, 3, 3, 3), "expand": (48, 16, 1, 1), "depthwise": (48, 1, 3, 3)}
    shapes |= {"grouped": (16, 12, 3, 3), "head": (10, 32), "bias": (16,), "classes": (10,)}
    return model(NETWORK, **{n: floats(rng, *s) / f32(np.prod(s[1:]) ** 0.5) for n, s in shapes.items()})


def quantized(rng, folder, form, **options):
    onnx.save(original := network(rng), folder / "float.onnx")
    feeds = Calibration({"x": floats(rng, 2, 3, 16, 16)} for _ in range(4))
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", feeds, form, **options)
    return original, onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize("form", quantization.QuantFormat, ids=str)
def test_a_network_is_as_near_to_float32_as_in_onnx_runtime(rng, tmp_path, dots, form):
    signed, unsigned = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
    activations, weights = pick(rng, (signed, signed), (unsigned, signed), (unsigned, unsigned))
    options = {"activation_type": activations, "weight_type": weights, "per_channel": pick(rng, True, False)}
    original, proto = quantized(rng, tmp_path, form, **options)
    feed = {"x": floats(rng, 8, 3, 16, 16)}
    ((y,), _), (theirs,), (exact,) = (
        run(proto, feed),
        oracle_for(proto, form).run(None, feed),
        oracle(original).run(None, feed),
    )
    # Only near ties may round the other way, which moves an output by a step at most.
    step = np.diff(np.unique(theirs)).min()
    assert abs(y - theirs).max() <= 1.01 * step
    assert np.linalg.norm(y - theirs) < np.linalg.norm(theirs - exact)


def oracle_for(proto, form):
    return oracle(proto) if form == quantization.QuantFormat.QDQ else exact_oracle(proto)


@pytest.mark.cpu
@pytest.mark.parametrize("dots", ["vnni"], indirect=True)
@pytest.mark.parametrize("form", quantization.QuantFormat, ids=str)
def test_activations_stay_bytes_and_any_size_has_one_plan(rng, tmp_path, monkeypatch, dots, form):
    plans, make_plan = [], pipeline.make_plan
    _, proto = quantized(rng, tmp_path, form, activation_type=quantization.QuantType.QUInt8)
    monkeypatch.setattr(pipeline, "make_plan", lambda *a: plans.append(make_plan(*a)) or plans[-1])
    session = pickle.loads(pickle.dumps(load(proto)))
    for side in (40, 44, 46):
        session.run(None, {"x": floats(rng, 1, 3, side, side)})
    ((plan, _),) = plans
    names = " | ".join(step.name for step in plan.steps)
    assert names.count("int8 conv") == 3
    assert "int8 matmul" in names
    assert any(step.producers for step in plan.steps)
    images = [y for step in plan.steps for y in step.epilogue.results if not is_static(y.shape)]
    assert {y.dtype.itemsize for y in images if y.shape[1] != 32} == {1}  # The average takes floats.


def test_dynamic_quantisation(rng, tmp_path, dots):
    graph = (
        "(float[n, t, 40] x) => (float[n, t, 24] y) { a = MatMul(x, u)  b = Add(a, bias)  y = MatMul(b, v) }"
    )
    weights = {"u": floats(rng, 40, 70), "bias": floats(rng, 70), "v": floats(rng, 70, 24)}
    onnx.save(model(graph, **weights), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", per_channel=True)
    proto, feed = onnx.load(tmp_path / "int8.onnx"), {"x": floats(rng, 2, 9, 40)}
    ((y,), _), (wanted,) = run(proto, feed), exact_oracle(proto).run(None, feed)
    np.testing.assert_allclose(y, wanted, 1e-6, 1e-4)


def dequantized_product(rng, x_axis=None, w_axis=None, operator="MatMul", between="Identity(a)", bias=0):
    """The steps of `operator(x, w) + bias` on dequantised arrays, after checking its result."""
    shapes = {"MatMul": ((12, 20), (20, 12))}.get(operator, ((1, 20, 6, 6), (20, 20, 3, 3)))
    arrays = {"w": rng.integers(-128, 128, shapes[1], i8), "bias": f32(bias)}
    for name, shape, axis, dtype in zip("xw", shapes, (x_axis, w_axis), (u8, i8)):
        length = () if axis is None else shape[axis]
        arrays[f"{name}_scale"] = f32(rng.uniform(0.5, 1, length) * pick(rng, 1, 1, -1) / 64)
        arrays[f"{name}_zero"] = dtype(rng.integers(0, 99, length))
    graph = f"""(uint8{list(shapes[0])} x) => (float[] y) {{
        a = DequantizeLinear <axis = {x_axis or 0}> (x, x_scale, x_zero)  b = {between}
        c = DequantizeLinear <axis = {w_axis or 0}> (w, w_scale, w_zero)
        d = {operator}(b, c)  y = Add(d, bias)
    }}"""
    proto, feed = (
        model(graph, **arrays, pads=np.int64([0, 0, 1, 2] * 2)),
        {"x": rng.integers(0, 256, shapes[0], u8)},
    )
    ((y,), steps), (wanted,) = run(proto, feed), oracle(proto).run(None, feed)
    np.testing.assert_allclose(y, wanted, 0, 1e-5 * abs(wanted).max())
    return " | ".join(step.name for step in steps)


@pytest.mark.parametrize("dots", ["vnni"], indirect=True)
@pytest.mark.parametrize(
    ("options", "is_integer"),
    [
        ({"x_axis": 0, "w_axis": 1}, True),
        ({"x_axis": 1}, False),
        ({"w_axis": 0}, False),
        ({"bias": f32(0.123)}, True),
        ({"bias": np.ones((2, 1, 12), f32)}, True),
        ({"between": "Relu(a)"}, False),
        ({"operator": "Conv", "w_axis": 0}, True),
        ({"operator": "Conv", "w_axis": 1}, False),
        ({"operator": "Conv", "x_axis": 1}, False),
        ({"operator": "Conv", "between": "Pad(a, pads)"}, True),
        ({"operator": "Conv", "between": "Transpose <perm = [0, 1, 3, 2]> (a)"}, True),
        ({"operator": "ConvTranspose"}, False),
    ],
)
def test_a_product_is_of_integers_only_where_its_scales_factor_out(rng, dots, on_cpu, options, is_integer):
    assert ("int8" in dequantized_product(rng, **options)) == is_integer or not on_cpu


@pytest.mark.parametrize("scale", [0.5, -0.5])
def test_a_max_pool_moves_to_the_integers_only_if_they_are_in_order(rng, scale):
    graph = """(int8[1, 40, 7, 7] x) => (int8[] y) {
        a = DequantizeLinear(x, scale, zero)  b = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)
        y = QuantizeLinear(b, scale, zero)
    }"""
    proto, feed = (
        model(graph, scale=f32(scale), zero=i8(5)),
        {"x": rng.integers(-128, -99, (1, 40, 7, 7), i8)},
    )
    (y,), steps = run(proto, feed)
    np.testing.assert_array_equal(y, oracle(proto).run(None, feed)[0])
    assert any("quantize" in step.name for step in steps) == (scale < 0)


@pytest.mark.cpu
def test_a_quantised_layer_is_one_product_with_its_requantising(rng, dots):
    graph = "(uint8[8, 32] x) => (uint8[] y) { y = QLinearMatMul(x, s, zero, w, s, w_zero, s, zero) }"
    proto = model(graph, s=f32(0.01), zero=u8(9), w_zero=i8(0), w=rng.integers(-64, 64, (32, 48), i8))
    (y,), steps = run(proto, feed := {"x": rng.integers(0, 256, (8, 32), u8)})
    np.testing.assert_array_equal(y, oracle(proto).run(None, feed)[0])
    assert steps[-1].algorithm == "matmul"
    assert len(steps) <= 1 + (dots != "vnni")  # The others first make x the type that they multiply.


def test_a_mask_times_the_lowest_float_quantises_only_what_it_hides(rng):
    graph = """(uint8[4, 8] x, float[4, 8] hidden) => (uint8[] y) {
        a = DequantizeLinear(x, s, zero)  b = Mul(hidden, lowest)  c = Add(a, b)
        y = QuantizeLinear(c, s, zero)
    }"""
    x, hidden = rng.integers(1, 256, (4, 8), u8), rng.random((4, 8)) < 0.5
    proto = model(graph, s=f32(0.1), zero=u8(9), lowest=np.finfo(f32).min)
    (y,), _ = run(proto, {"x": x, "hidden": f32(hidden)})
    np.testing.assert_array_equal(y, np.where(hidden, 0, x))


def test_a_product_of_no_terms_is_its_bias():
    graph = """(uint8[2, 0] x) => (float[] y) {
        a = DequantizeLinear <axis = 0> (x, rows)  b = DequantizeLinear(w, columns)  y = Gemm(a, b, bias)
    }"""
    proto = model(
        graph, rows=f32([1, 2]), w=np.zeros((0, 3), i8), columns=f32([1, 2, 3]), bias=f32([4, 5, 6])
    )
    (y,), _ = run(proto, {"x": np.zeros((2, 0), u8)})
    assert y.tolist() == [[4, 5, 6]] * 2
