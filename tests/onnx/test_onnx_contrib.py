"""ONNX Runtime's fused operators, against ONNX Runtime."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import assert_same_outputs, floats, load, model, onnxruntime, oracle, plans_over

import stridewise as sw
from stridewise.onnx import ModelError, UnsupportedError

i32 = np.int32
TERMS = 32  # An output sums up to 16 terms of size 1, after a product or a norm of as many.


def node_of(rng, operator, inputs, outputs=("y",), opset=17, is_open=False, **attributes):
    """A model and its feed. An input is an array, a shape to fill with floats, or None if it is left out."""
    given = {f"x{n}": floats(rng, *x) if isinstance(x, tuple) else x for n, x in enumerate(inputs)}
    feed = {name: np.asarray(x) for name, x in given.items() if x is not None}
    domain = "" if operator in ("SimplifiedLayerNormalization", "LayerNormalization") else "com.microsoft"
    attributes = {name.rstrip("_"): value for name, value in attributes.items()}
    names = [name if name in feed else "" for name in given]
    ports = [
        helper.make_tensor_value_info(
            n, helper.np_dtype_to_tensor_dtype(x.dtype), None if is_open else x.shape
        )
        for n, x in feed.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain=domain, **attributes)], "g", ports, results
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets), feed


def check(rng, operator, inputs, *rest, terms=TERMS, **attributes):
    proto, feed = node_of(rng, operator, inputs, *rest, **attributes)
    assert_same_outputs(load(proto).run(None, feed), oracle(proto).run(None, feed), terms)


X, ROW, IMAGE = (2, 3, 8), (8,), (1, 2, 5, 5)
IDS = i32([[1, 4, 2], [0, 3, 3]])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("FusedConv", [IMAGE, (4, 2, 3, 3), (4,), (1, 4, 5, 5)], {"activation": "Relu", "pads": [1] * 4}),
        (
            "FusedConv",
            [IMAGE, (4, 1, 2, 2)],
            {"activation": "Clip", "activation_params": [-1.0, 0.5], "group": 2},
        ),
        ("FusedConv", [IMAGE, (4, 2, 1, 1)], {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
        (
            "FusedGemm",
            [(3, 8), (5, 8), (5,)],
            {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1},
        ),
        (
            "FusedGemm",
            [(3, 8), (8, 5)],
            {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 0.5},
        ),
        ("FusedGemm", [(3, 8), (8, 5)], {"activation": "Tanh", "alpha": 0.5}),
        ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.25}),
        (
            "FusedMatMul",
            [(3, 2, 4, 8), (5, 2, 4, 3)],
            {"transA": 1, "transB": 1, "transBatchA": 1, "transBatchB": 1},
        ),
        ("SkipLayerNormalization", [X, (3, 8), ROW], {}),
        ("SkipLayerNormalization", [X, X, ROW, ROW, ROW], {"outputs": ["y", "", "", "sum"], "epsilon": 0.1}),
        ("SkipLayerNormalization", [X, X, ROW], {"outputs": ["y", "mean", "inverse"]}),
        ("SkipSimplifiedLayerNormalization", [X, X, ROW, ROW], {"outputs": ["y", "mean", "inverse", "sum"]}),
        ("SimplifiedLayerNormalization", [X, ROW], {"outputs": ["y", "inverse"], "epsilon": 0.1}),
        ("LayerNormalization", [X, ROW, ROW], {"opset": 11}),
        ("EmbedLayerNormalization", [IDS, None, (5, 8), (4, 8), None, ROW, ROW], {"outputs": "ym"}),
        (
            "EmbedLayerNormalization",
            [IDS, IDS % 2, (5, 8), (9, 8), (2, 8), ROW, ROW, IDS % 2, 2 * IDS],
            {"outputs": "yms"},
        ),
        ("RotaryEmbedding", [X, [2], (9, 2), (9, 2)], {}),
        (
            "RotaryEmbedding",
            [(2, 2, 3, 4), IDS.astype(int), (9, 2), (9, 2)],
            {"interleaved": 1, "scale": 2.0},
        ),
        (
            "RotaryEmbedding",
            [X, IDS.astype(int), (9, 2), (9, 2)],
            {"num_heads": 1, "rotary_embedding_dim": 4},
        ),
    ],
)
def test_fused_operators(rng, operator, inputs, attributes):
    check(rng, operator, inputs, **attributes)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed"), (2, None)]
)
def test_blockwise_quantized_weights(rng, bits, zeros):
    def packed(*shape):
        return rng.integers(256, size=shape, dtype=np.uint8)

    zeros = {None: None, "packed": packed(5, -(-3 * bits // 8)), "floats": (5, 3)}[zeros]
    inputs = [(2, 3, 40), packed(5, 3, 2 * bits), floats(rng, 5, 3) / 2**bits, zeros, None, (5,)]
    check(rng, "MatMulNBits", inputs, K=40, N=5, bits=bits, block_size=16)


def test_operators_that_onnx_runtime_has_only_on_gpus(rng):
    def result(operator, *inputs, **attributes):
        proto, feed = node_of(rng, operator, inputs, **attributes)
        return load(proto).run(None, feed)

    x, w, bias, scale = floats(rng, 2, 5, 5, 4), floats(rng, 3, 2, 2, 4), floats(rng, 4), floats(rng, 4)
    first, last, total = (0, 3, 1, 2), (0, 2, 3, 1), x + bias
    normed = sw.silu(sw.group_norm(x.transpose(first), 2, scale, bias)).transpose(last)
    assert_same_outputs(result("GroupNorm", x, scale, bias, groups=2, activation=1), [normed], TERMS)
    assert_same_outputs(
        result("NhwcConv", x, w), [sw.conv(x.transpose(first), w.transpose(first)).transpose(last)], TERMS
    )
    assert_same_outputs(result("BiasAdd", x, bias, -x), [total - x])
    assert_same_outputs(result("BiasSplitGelu", x, bias), [total[..., :2] * sw.gelu(total[..., 2:])])
    packed = floats(rng, 2, 3, 2, 3, 4)
    apart = [packed[:, :, :, part].reshape(X) for part in range(3)]
    for inputs in ([packed], [apart[0], packed[:, :, :, 1:]]):
        attended = (result("MultiHeadAttention", *given, num_heads=2) for given in (inputs, apart))
        assert_same_outputs(*attended, TERMS)


MASKS = {
    "none": None,
    "ends": i32([5, 2]),
    "ends and starts": i32([5, 4, 1, 2]),
    "keys": i32([[1, 0, 1, 1, 0], [1, 1, 0, 1, 1]]),
    "queries and keys": np.broadcast_to(np.tri(3, 5, 1, i32), (2, 3, 5)),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_a_past(rng, mask, unidirectional):
    inputs = [X, floats(rng, 8, 24) / 4, (24,), MASKS[mask], (2, 2, 2, 2, 4)]
    check(rng, "Attention", inputs, "yp", num_heads=2, unidirectional=unidirectional)


def test_attention_with_a_bias_and_narrow_values(rng):
    inputs = [X, floats(rng, 8, 20) / 4, (20,), i32([3, 2]), None, (1, 2, 3, 3)]
    check(
        rng, "Attention", inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.3, mask_filter_value=-2.0
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ([X, (2, 5, 8), (2, 5, 4), (20,), MASKS["keys"], (2, 1, 3, 5)], "y", {"scale": 0.3}),
        ([X, (2, 5, 8), (2, 5, 8), None, MASKS["ends"]], "ykv", {}),
        ([X, (2, 2, 5, 4), (2, 2, 5, 4), (24,)], "y", {}),
        ([X, X, X, (24,), MASKS["keys"], None, (2, 2, 2, 4), (2, 2, 2, 4)], "ykv", {"unidirectional": 1}),
        ([X, X, X, None, None, None, (2, 2, 0, 4), (2, 2, 0, 4)], "ykv", {"unidirectional": 1}),
    ],
)
def test_multi_head_attention(rng, inputs, outputs, attributes):
    check(rng, "MultiHeadAttention", inputs, outputs, num_heads=2, **attributes)


def grouped(tokens, held, lasts, is_packed=False):
    """The inputs for 4 heads of 16 channels, which share 2 heads of keys."""
    batch, past = len(lasts), (len(lasts), 2, held, 16) if held else None
    new = [(batch, tokens, 128), None, None] if is_packed else [(batch, tokens, n) for n in (64, 32, 32)]
    return [*new, past, past, i32(lasts), i32(max(lasts) + 1)]


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(3, 0, [2, 2]), {}),
        (grouped(1, 4, [4, 2]), {"softcap": 2.0}),
        (grouped(1, 9, [4, 2], is_packed=True), {"local_window_size": 2}),
        ([*grouped(3, 2, [4]), None, None, None, (1, 1, 3, 5)], {"scale": 0.1}),
        ([*grouped(1, 4, [4, 3]), (9, 8), (9, 8)], {"do_rotary": 1, "scale": 0.1}),
        ([*grouped(3, 0, [2]), (9, 8), (9, 8)], {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1}),
    ],
)
def test_group_query_attention(rng, inputs, attributes):
    check(rng, "GroupQueryAttention", inputs, "ykv", num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("GroupQueryAttention", lambda n: grouped(1, n, [n]), {"kv_num_heads": 2}),
        (
            "MultiHeadAttention",
            lambda n: [X, X, X, None, i32([n, n]), None, *[(2, 4, n, 2)] * 2],
            {"unidirectional": 1},
        ),
    ],
)
def test_a_longer_past_plans_nothing(rng, operator, inputs, attributes):
    protos, feeds = zip(
        *(
            node_of(rng, operator, inputs(n), "ykv", is_open=True, num_heads=4, **attributes)
            for n in (20, 21, 22)
        )
    )
    assert plans_over(protos[0], feeds)[1:] == [0, 0]


def test_a_file_from_onnx_runtimes_optimiser(rng, tmp_path):
    graph = """(float[1, 3, 4, 4] x) => (float[1, 8, 8] y) {
        convolved = Conv(x, w)
        features = LeakyRelu <alpha = 0.1> (convolved)
        tokens = Reshape(features, shape)
        gate = Sigmoid(tokens)
        gated = Mul(tokens, gate)
        keys = Transpose <perm = [0, 2, 1]> (gated)
        scores = MatMul(tokens, keys)
        y = Div(scores, four)
    }"""
    proto = model(graph, w=floats(rng, 8, 3, 1, 1) / 2, shape=[1, 8, 16], four=np.float32(4))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    theirs = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    fused, feed = onnx.load(options.optimized_model_filepath), {"x": floats(rng, 1, 3, 4, 4)}
    assert {node.op_type for node in fused.graph.node} >= {"FusedConv", "QuickGelu", "FusedMatMul"}
    assert_same_outputs(load(fused).run(None, feed), theirs.run(None, feed), TERMS)


def test_what_cannot_be_honoured_is_named_at_load(rng):
    inputs = [X, (8, 24), None, None, None, None, i32(0), None, X]
    proto, _ = node_of(rng, "Attention", inputs, "ypq", num_heads=2, do_rotary=1, novel=1)
    with pytest.raises(UnsupportedError) as caught:
        load(proto)
    lacking = (
        "attribute novel",
        "do_rotary=1",
        "input number 9",
        "input past_sequence_length",
        "output number 3",
    )
    assert str(caught.value).partition(": ")[2].split("; ") == [
        f"com.microsoft.Attention with {x}" for x in lacking
    ]


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([X], {"num_heads": 2}, "has 1 inputs, and takes at least 2"),
        ([None, X], {"num_heads": 2}, "has no name for its input x"),
        ([X, (8, 24)], {}, "lacks its attribute num_heads"),
        ([X, (8, 24)], {"num_heads": 2.0}, "num_heads, which must hold int"),
        ([X, (8, 24)], {"num_heads": 2, "node": 1}, "node, which its opset does not define"),
        ([X, np.ones((8, 24))], {"num_heads": 2}, r"must be a tensor\(float\)"),
        ([X, (8, 24), None, (2,)], {"num_heads": 2}, r"'x3' is a tensor\(float\)"),
        ([X, (8, 24)], {"num_heads": 3}, "among 3 heads"),
        ([X, (8, 24), None, i32([1, 2, 3])], {"num_heads": 2}, "fits none of the forms"),
    ],
)
def test_a_node_is_held_against_its_rules_signature(rng, inputs, attributes, message):
    proto, feed = node_of(rng, "Attention", inputs, **attributes)
    with pytest.raises((ModelError, sw.ShapeError), match=message):
        load(proto).run(None, feed)


def quantized(rng, shape, scale=0.02, dtype=np.uint8, zero=None):
    """Integers that are too small for any kernel to saturate, with their scale and their zero point."""
    zero = rng.integers(20, 40) if zero is None else zero
    return [rng.integers(0, 64, shape).astype(dtype), np.float32(scale), dtype(zero)]


RESULT = [np.float32(0.0173), np.uint8(100)]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("QLinearAdd", lambda q: [*q(X), *q(ROW, 0.031), *RESULT], {}),
        ("QLinearMul", lambda q: [*q(X, dtype=np.int8), *q(X, dtype=np.int8), RESULT[0], np.int8(-9)], {}),
        ("QLinearSigmoid", lambda q: [*q(X, 0.1), *RESULT], {}),
        ("QLinearLeakyRelu", lambda q: [*q(X), *RESULT], {"alpha": 0.3}),
        ("QLinearSoftmax", lambda q: [*q(X), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset_": 13}),
        ("QLinearSoftmax", lambda q: [*q(X), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset_": 11}),
        ("QLinearGlobalAveragePool", lambda q: [*q(IMAGE), *RESULT], {"channels_last": 1}),
        ("QLinearAveragePool", lambda q: [*q(IMAGE), *RESULT], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("QLinearConcat", lambda q: [*RESULT, *q(X), *q(X, 0.031)], {"axis": 1}),
        ("QLinearWhere", lambda q: [q(X)[0] > 30, *q(X), *q(X, 0.031), *RESULT], {}),
        ("QGemm", lambda q: [*q((3, 8)), *q((5, 8)), i32(range(5)), *RESULT], {"transB": 1, "alpha": 0.5}),
        ("QuantizeLinear", lambda q: [X, np.float32(1e-4), np.int16(3)], {}),
    ],
)
def test_quantised_operators_differ_only_at_near_ties(rng, operator, inputs, attributes):
    proto, feed = node_of(rng, operator, inputs(functools.partial(quantized, rng)), **attributes)
    (ours,), (theirs,) = load(proto).run(None, feed), oracle(proto).run(None, feed)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.1


def test_quantised_operators_that_give_floats(rng):
    (x, x_scale, x_zero), (w, w_scale, w_zero) = quantized(rng, X), quantized(rng, (8, 24))
    check(rng, "DequantizeLinear", [x.astype(np.uint16), x_scale])
    check(rng, "QGemm", [x[0], x_scale, x_zero, w, w_scale, w_zero])
    check(rng, "MatMulIntegerToFloat", [x, w, x_scale, w_scale, x_zero, w_zero, (24,)])
    check(rng, "DynamicQuantizeMatMul", [X, w, w_scale, w_zero, (24,)])
    check(rng, "QAttention", [x, w, (24,), x_scale, w_scale, i32([3, 2]), x_zero, w_zero], num_heads=2)
    tables = [quantized(rng, shape) for shape in ((5, 8), (3, 8), (2, 8), ROW, ROW)]
    values, scales, zeros = zip(*tables)
    check(rng, "QEmbedLayerNormalization", [IDS, IDS % 2, *values, IDS % 2, *scales, *zeros], ("y", "ends"))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (6, np.ones((2, 3, 1), i32), "a bias of shape .* does not fit"),
        (6, np.ones(500, i32), "a bias of shape .* does not fit"),
        (0, np.ones((3, 8), np.int16), "must be int8 or uint8, not int16"),
        (2, i32(70_000), "a zero point of int32"),
    ],
)
def test_an_integer_gemm_refuses_what_does_not_fit(rng, position, value, message):
    inputs = [*quantized(rng, (3, 8)), *quantized(rng, (8, 1)), i32(0)]
    inputs[position] = value
    proto, feed = node_of(rng, "QGemm", inputs)
    with pytest.raises(ValueError, match=message):
        load(proto).run(None, feed)


def test_two_float16_scales_do_not_underflow(rng):
    x, scale = np.full((64, 64), 128, np.uint8), np.float16(2**-14)
    proto, feed = node_of(rng, "MatMulIntegerToFloat", [x, x, scale, scale])
    np.testing.assert_array_equal(load(proto).run(None, feed)[0], np.full(x.shape, 2**-8, "f2"), strict=True)


def test_a_dynamically_quantised_lstm_is_within_the_rounding_that_it_leaves_out(rng):
    (w, scale, zero), (r, *_) = quantized(rng, (1, 8, 16)), quantized(rng, (1, 4, 16))
    inputs = [X, w, r, (1, 32), *[None] * 4, *[scale[None], zero[None]] * 2]
    proto, feed = node_of(rng, "DynamicQuantizeLSTM", inputs, hidden_size=4)
    np.testing.assert_allclose(load(proto).run(None, feed), oracle(proto).run(None, feed), 0, 0.02)
