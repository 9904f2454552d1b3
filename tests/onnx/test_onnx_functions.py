"""A model's own functions, and the operators that ONNX defines by a body."""

import numpy as np
import onnx
import pytest
from onnx_support import assert_matches_oracle, floats, load, model

from stridewise.onnx import ModelError, UnsupportedError, _inline

PORTS = "(float[N] x) => (float[N] y)"


def with_functions(graph, *functions, opset=18, own_opset=18, **weights):
    proto = model(graph, opset, **weights)
    proto.opset_import.add(domain="my", version=1)
    header = f'<domain: "my", opset_import: ["": {own_opset}, "my": 1]>'
    proto.functions.extend(onnx.parser.parse_function(f"{header} {text}") for text in functions)
    return proto


def test_attributes_and_their_defaults_pass_through_nested_calls(rng):
    proto = with_functions(
        PORTS + "{ t = my.outer <a = 0.5> (x)  u = my.outer(t)  y = my.inner(u) }",
        "outer <a> (x) => (y) { t = my.inner <slope: float = @a> (x)  y = Neg(t) }",
        "inner <slope: float = 3.0> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }",
    )
    x = floats(rng, 9)
    t = -np.where(x < 0, x * 0.5, x)
    u = -np.where(t < 0, t * 3, t)
    np.testing.assert_array_equal(load(proto).run(None, {"x": x})[0], np.where(u < 0, u * 3, u))


def test_calls_in_subgraphs_and_optional_inputs_and_outputs(rng):
    proto = with_functions(
        """(float[N] x, bool c) => (float[N] y) {
            y = If(c) <then_branch = a () => (float[N] t) { t, s = my.f(x, w) },
                       else_branch = b () => (float[N] e) { e = my.f(x) }>
        }""",
        "f (x, low) => (y, z) { t = Clip(x, low)  y = Exp(t)  z = Neg(t) }",
        w=np.float32(0.25),
    )
    x, session = floats(rng, 9), load(proto)
    for c, low in ((True, 0.25), (False, -np.inf)):
        np.testing.assert_allclose(session.run(None, {"x": x, "c": c})[0], np.exp(x.clip(low)), 1e-6)


def test_a_composite_in_a_function_gets_its_types_from_the_weights(rng):
    proto = with_functions(
        "(float[1, 2, T, 16] x) => (float[] y) { y = my.layer(x, w) }",
        "layer (x, w) => (y) { q = MatMul(x, w)  y = Attention <is_causal = 1> (q, x, x) }",
        opset=23,
        own_opset=23,
        w=floats(rng, 16, 16) / 4,
    )
    assert_matches_oracle(proto, terms=64, x=floats(rng, 1, 2, 5, 16))


def test_the_inliner_gets_no_large_weight(rng, monkeypatch):
    proto = with_functions(
        PORTS + "{ t = my.f(x, w)  y = my.f(t, v) }", "f (a, b) => (c) { c = Add(a, b) }", w=floats(rng, 9999)
    )
    proto.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["v"], value=onnx.numpy_helper.from_array(floats(rng, 9999)))
    )
    sizes, inline = [], _inline.inliner.inline_local_functions
    monkeypatch.setattr(
        _inline.inliner, "inline_local_functions", lambda m: sizes.append(m.ByteSize()) or inline(m)
    )
    assert_matches_oracle(proto, x=floats(rng, 9999))
    assert 0 < max(sizes) < 999


def test_all_that_is_missing_is_in_one_message():
    proto = with_functions(
        PORTS + "{ t = my.f(x)  u = my.undefined(t)  y = CenterCropPad(u, u) }",
        "f (x) => (y) { t = ReduceMean <axes = [0]> (x)  y = my.other(t) }",
        "unused (x) => (y) { y = my.unused(x) }",
        own_opset=13,
    )
    with pytest.raises(UnsupportedError) as caught:
        load(proto)
    for part in (
        "ReduceMean of opset 13, in function f",
        "my.other",
        "my.undefined",
        "types of CenterCropPad's inputs",
    ):
        assert part in str(caught.value)


def chain(length, body):
    calls = [f"f{i} (x) => (y) {{ {body.format(f'my.f{i + 1}')} }}" for i in range(length)]
    return [*calls, f"f{length} (x) => (y) {{ y = Neg(x) }}"]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["f0 (x) => (y) { y = my.f0(x) }"], "'f0' calls itself"),
        (["f0 (x) => (y) { y = my.f1(x) }", "f1 (x) => (y) { y = my.f0(x) }"], "calls itself"),
        (chain(60, "t = {0}(x)  y = {0}(t)"), "limit of 262,144 nodes"),
        (chain(12, "t" * 99999 + " = {0}(x)  y = {0}(" + "t" * 99999 + ")"), "limit of 262,144 nodes"),
        (chain(3000, "y = {0}(x)"), "deeper than the limit of 64"),
        (chain(1, "y = {0} <g = body () => (float z) {{ z = Neg(x) }}> (x)"), "passes a subgraph"),
        (chain(1, "y = {0}(x, x)"), "cannot be inlined"),
        (chain(0, "") * 2, "defines a function twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_functions_are_refused(functions, message):
    with pytest.raises(ModelError, match=message):
        load(with_functions(PORTS + "{ y = my.f0(x) }", *functions))


def test_a_composite_is_held_to_its_schema_before_its_body_is_built():
    with pytest.raises(ModelError, match="has 1 inputs, and takes at least 3"):
        load(model(PORTS + "{ y = Attention(x) }", 23))
