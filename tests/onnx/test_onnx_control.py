"""Graphs that are cut into parts: shapes that depend on values, branches and loops."""

import pickle
import tracemalloc

import numpy as np
import pytest
from onnx_programs import random_program
from onnx_support import assert_matches_oracle, assert_same_outputs, floats, load, model, oracle, plans_over

from stridewise.onnx import ModelError, UnsupportedError

PREDICTED = """(float[1, 4, n] x, float[n] durations) => (float[] y, int64 frames) {
    rounded = Ceil(durations)
    total = ReduceSum <keepdims = 0> (rounded)
    frames = Cast <to = 7> (total)
    places = Range(zero, frames, one)
    ramp = Cast <to = 1> (places)
    mean = ReduceMean <axes = [2]> (x)
    wave = Mul(mean, ramp)
    flat = Unsqueeze(frames, first)
    dims = Shape <end = 2> (x)
    shape = Concat <axis = 0> (dims, flat)
    again = Reshape(wave, shape)
    y = Conv <pads = [1, 1]> (again, w)
}"""


def test_a_length_that_the_model_predicts_is_not_traced_again(rng):
    proto = model(PREDICTED, zero=0, one=1, first=[0], w=floats(rng, 8, 4, 3) / 64)
    feeds = [{"x": floats(rng, 1, 4, n), "durations": 2 + abs(floats(rng, n))} for n in range(20, 26)]
    assert plans_over(proto, feeds) == [2, 0, 0, 0, 0, 0]


def test_integer_inputs_that_decide_shapes_and_branches_need_no_part_of_their_own(rng):
    graph = """(float[n] x, int64[1] end, int64 rate) => (float[] y) {
        fast = Equal(rate, usual)
        twice = Add(end, end)
        head = Slice(x, start, twice)
        y = If(fast) <then_branch = a () => (float[] t) { t = Relu(head) },
                      else_branch = b () => (float[] e) { e = Neg(head) }>
    }"""
    calls = [(4, 16000), (5, 16000), (6, 8000), (7, 8001), (8, 16000)]
    feeds = [{"x": floats(rng, 40), "end": np.array([end]), "rate": np.array(rate)} for end, rate in calls]
    assert plans_over(model(graph, usual=16000, start=[0]), feeds) == [1, 0, 1, 0, 0]


@pytest.mark.parametrize("to", [1, 6], ids=["float32", "int32"])
def test_a_product_of_lengths_in_another_type_is_not_traced_again(rng, to):
    """That is how TensorFlow flattens a dense layer's input."""
    graph = f"""(float[a, b] x) => (float[] y) {{
        lengths = Shape(x)
        narrow = Cast <to = {to}> (lengths)
        count = ReduceProd(narrow)
        shape = Cast <to = 7> (count)
        y = Reshape(x, shape)
    }}"""
    assert plans_over(model(graph), [{"x": floats(rng, n, n + 3)} for n in (5, 6, 7)]) == [1, 0, 0]


def test_a_zero_that_decides_a_shape_keeps_its_sign():
    graph = "(float start) => (float[] y, float z) { y = Range(start, one, one)  z = Div(one, start) }"
    assert_matches_oracle(model(graph, one=np.float32(1)), start=np.array(-0.0, "f4"))


def test_floats_that_decide_a_shape_are_followed(rng):
    proto = model('(float[1, 1, 4] x, float[3] scales) => (float[] y) { y = Resize(x, "", scales) }')
    plans_over(
        proto, [{"x": floats(rng, 1, 1, 4), "scales": np.float32([1, 1, n])} for n in (1.5, 2, 3, 2.25)]
    )


def test_only_a_few_values_may_decide_a_shape():
    graph = "(float[100] x, int64[100] parts) => (float[] y) { y = Squeeze(x, parts) }"
    with pytest.raises(UnsupportedError, match="the values in 'parts', which has 100"):
        load(model(graph)).run(None, {"x": np.zeros(100, "f4"), "parts": np.arange(100)})


BRANCHES = """(float[n] x) => (float[] y, float[] z) {
    total = ReduceSum <keepdims = 0> (x)
    up = Greater(total, zero)
    doubled = Add(w, w)
    y, z = If(up) <
        then_branch = a () => (float[] t, float[] u) {
            most = ReduceMax(x)
            count = Cast <to = 7> (most)
            t = Expand(total, count)
            u = Mul(doubled, total)
        },
        else_branch = b () => (float[] e, float[] f) { e = Identity(x)  f = Identity(doubled) }
    >
}"""


def test_a_computed_branch_with_a_cut_inside(rng):
    proto = model(BRANCHES, zero=np.float32(0), w=floats(rng, 3))
    feeds = [{"x": np.float32(x)} for x in ([3, 1], [-3, 1], [5, 1, 2], [-1, -1, 0], [0.5], [])]
    assert plans_over(proto, feeds[:5])[2:4] == [0, 0]


LOOP = """(int64 count, bool go, float[n] x) => (float[] y, float[] trail) {
    scale = Mul(w, w)
    offset = ReduceMean(x)
    y, trail = Loop(COUNT, GO, x)
    <body = turn (int64 i, bool more, float[n] h) => (bool on, float[n] g, float[1] seen) {
        scaled = Mul(h, scale)
        g = Add(scaled, offset)
        seen = ReduceMax(g)
        most = Squeeze(seen)
        on = Less(most, bound)
    }>
}"""


def looping(count="count", go="go"):
    return model(LOOP.replace("COUNT", count).replace("GO", go), w=np.float32([1.5]), bound=np.float32(100))


@pytest.mark.parametrize(("count", "go"), [("count", "go"), ("count", '""'), ('""', "go")])
def test_a_loop_ends_by_its_count_or_its_condition(count, go):
    calls = [(3, True), (50, True), (0, True), (-1, True), (5, False), (1, True)]
    feeds = [{"count": np.array(n), "go": np.array(on), "x": np.float32([1, 2, 3])} for n, on in calls]
    assert sum(plans_over(looping(count, go), feeds)) == 2


def test_a_loop_may_carry_a_growing_value_and_slice_by_its_turn(rng):
    graph = """(float[n, 2] x) => (float[] y) {
        shape = Shape(x)
        count = Gather(shape, zero)
        y = Loop(count, "", none) <body = turn (int64 i, bool more, float[] h) => (bool on, float[] g) {
            on = Identity(more)
            end = Unsqueeze(i, first)
            head = Slice(x, first, end)
            g = Concat <axis = 0> (h, head)
        }>
    }"""
    proto = model(graph, zero=0, first=[0], none=np.zeros((0, 2), "f4"))
    assert plans_over(proto, [{"x": floats(rng, n, 2)} for n in (9, 8, 7)])[1:] == [0, 0]


def test_nested_loops_read_what_lies_around_them(rng):
    graph = """(float[3, 4, 2] x, float[2] start) => (float[] y, float[] rows) {
        turned = Transpose(w)
        y, rows = Scan(start, x) <num_scan_inputs = 1, scan_output_axes = [-1], scan_input_directions = [1],
            body = outer (float[2] a, float[4, 2] row) => (float[2] b, float[] all) {
                b, all = Scan(a, row) <num_scan_inputs = 1,
                body = inner (float[2] c, float[2] w) => (float[2] d, float[2] e) {
                    mixed = MatMul(c, turned)
                    d = Add(mixed, w)
                    e = Sub(d, start)
                }>
            }>
    }"""
    proto = model(
        graph.replace("float[2] w", "float[2] v").replace("mixed, w", "mixed, v"), w=floats(rng, 2, 2) / 2
    )
    feed = {"x": floats(rng, 3, 4, 2), "start": floats(rng, 2)}
    assert_matches_oracle(proto, terms=64, **feed)
    shadowing = pickle.loads(pickle.dumps(load(model(graph, w=np.eye(2, dtype="f4")))))
    np.testing.assert_allclose(shadowing.run(["y"], feed)[0], feed["start"] + feed["x"].sum((0, 1)), 1e-5)


@pytest.mark.parametrize("seeds", [range(8, 16), pytest.param(range(16, 400), marks=pytest.mark.slow)])
def test_random_programs_give_onnx_runtimes_results(seeds):
    for seed in seeds:
        proto, calls = random_program(seed)
        ours, theirs = load(proto), oracle(proto)
        for call in calls:
            np.testing.assert_equal(ours.run(*call), theirs.run(*call), err_msg=f"seed {seed}")


def test_a_subgraph_may_list_its_initializers_as_inputs():
    graph = """(int64 n, bool c, int64[2] x) => (int64[] y) {
        y = Loop(n, "", x)
        <body = turn (int64 i, bool more, int64[] h, int64[2] k = {1, 2}) => (bool on, int64[] g) {
            on = Identity(more)
            g = If(c) <
                then_branch = a (int64[1] m = {3}) => (int64[] t) { t = Mul(h, m) },
                else_branch = b () => (int64[] e) { e = Add(h, k) }
            >
        }>
    }"""
    proto = model(graph, opset=9)
    proto.ir_version = 3
    plans_over(proto, [{"n": np.array(2), "c": np.array(c), "x": np.array([5, 7])} for c in (True, False)])


def test_a_branch_takes_no_inputs():
    graph = """(bool c, float[2] x) => (float[] y) {
        y = If(c) <then_branch = a (int64[1] k) => (float[] t) { t = Reshape(x, k) },
                   else_branch = b () => (float[] x) {}>
    }"""
    with pytest.raises(ModelError, match="takes 1 inputs, and must take 0"):
        load(model(graph)).run(None, {"c": True, "x": [1, 2]})


def test_outputs_are_new_arrays_wherever_they_come_from():
    graph = """(float[2] x) => (float[2] x, float[2] w, float[2] y) {
        y = Loop(zero, "", x) <body = turn (int64 i, bool more, float[2] h) => (bool more, float[2] h) {}>
    }"""
    session, x = load(model(graph, zero=0, w=np.float32([3, 4]))), np.float32([2, 0, 1])[::-2]
    for _ in range(2):
        outputs = session.run(["x", "w", "y", "y"], {"x": x})
        assert [y.tolist() for y in outputs] == [[1, 2], [3, 4], [1, 2], [1, 2]]
        for number, y in enumerate(outputs):
            assert y.flags.c_contiguous
            y[:] = number
        assert [y[0] for y in outputs] == [0, 1, 2, 3]


def test_explain_shows_each_part_and_what_runs_between(capsys):
    text = load(looping()).explain({"count": 2, "go": True, "x": [1, 2]})
    assert capsys.readouterr().out == f"{text}\n"
    assert (text.count("MB of buffers"), text.count("Loop node 'y', on the host")) == (2, 1)


def nested(depth):
    body = "y0 = Neg(x)"
    for n in range(depth):
        branches = (
            f"then_branch = a () => (float[] y{n}) {{ {body} }}, else_branch = b () => (float[] x) {{}}"
        )
        body = f"m{n} = ReduceMax(x)  c{n} = Cast <to = 9> (m{n})  y{n + 1} = If(c{n}) <{branches}>"
    return model(f"(float[1] x) => (float[] y{depth}) {{ {body} }}")


def test_nesting_has_a_limit():
    assert load(nested(16)).run(None, {"x": [2]}) == [-2]
    with pytest.raises(UnsupportedError, match="deeper than the limit of 16"):
        load(nested(17))


def endless(body, carried="float[] h", results=""):
    outputs = "y, z" if results else "y"
    return f"""(float[n] x) => (float[] y) {{
        {outputs} = Loop("", "", x)
        <body = turn (int64 i, bool more, {carried}) => (bool more, float[] g{results}) {{
            {body}
        }}>
    }}"""


CONSTANTS = "  ".join(f"c{n} = Add(big, k{n})  s{n + 1} = Mul(s{n}, c{n})" for n in range(8))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (endless("g = Concat <axis = 0> (h, h)"), "its buffers and results|its result"),
        (endless("", carried="float[] g", results=", float[] x"), "a loop's results"),
        (f"(float[n] s0) => (float[] s8) {{ big = Expand(k0, size)  {CONSTANTS} }}", "its constants"),
        (
            "(float[n] x) => (float[] a, float[] b, float[] c, float[] d) "
            "{ a = Expand(x, size)  b = Neg(a)  c = Abs(a)  d = Exp(a) }",
            "its buffers and results",
        ),
    ],
    ids=["doubling", "gathering", "constants", "results"],
)
def test_the_size_limit_bounds_all_that_a_model_holds(graph, cause):
    weights = {f"k{n}": np.float32([n, 1])[:, None] for n in range(8)}
    session = load(model(graph, size=[2, 40_000], **weights), size_limit=1_000_000)
    with pytest.raises(ModelError, match=f"({cause}).* the limit is 1,000,000: pass a larger size_limit"):
        session.run(None, {session.get_inputs()[0].name: np.ones(40_000, "f4")})


def test_the_size_limit_bounds_what_nodes_on_the_host_make():
    copies = "  ".join(f"c{n} = Compress(x, all)" for n in range(8))
    graph = f"""(float[n] x, bool[n] all) => (int64 y) {{
        {copies}  s = SequenceConstruct(c0, c1, c2, c3, c4, c5, c6, c7)  y = SequenceLength(s)
    }}"""
    session = load(model(graph), size_limit=1_000_000)
    with pytest.raises(ModelError, match="its nodes' results"):
        session.run(None, {"x": np.ones(40_000, "f4"), "all": np.ones(40_000, bool)})


def test_the_size_limit_bounds_tables_while_they_are_traced():
    ranges = "  ".join(f"r{n} = Range(k{n}, end, k1)  s{n + 1} = ReduceMax(r{n})" for n in range(8))
    graph = f"(int64 x) => (int64[] y) {{ {ranges}  y = Max(x, s1, s2, s3, s4, s5, s6, s7, s8) }}"
    with pytest.raises(ModelError, match=r"its (tables|constants)"):
        load(model(graph, end=40_000, **{f"k{n}": n for n in range(8)}), size_limit=1_000_000).run(
            None, {"x": 0}
        )


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(large, pieces)  t = SequenceAt(s, zero)",
        "n = Add(i, size)  r = Range(zero, n, one)  f = Cast <to = 1> (r)  p = Mul(f, x)  t = ReduceMax(p)",
    ],
    ids=["views", "tables"],
)
def test_a_loop_holds_no_more_than_the_size_limit_of_its_earlier_turns(body):
    graph = f"""(float[1] x, int64 count) => (float[] y) {{
        y = Loop(count, "") <body = turn (int64 i, bool more) => (bool more, float[] t) {{
            shape = Unsqueeze(size, first)  large = Expand(x, shape)  {body}
        }}>
    }}"""
    proto = model(graph, size=50_000, pieces=[1, 49_999], first=[0], zero=0, one=1)
    session = load(proto, size_limit=8_000_000)
    session.run(None, {"x": [1], "count": 4})
    tracemalloc.start()
    try:
        (y,) = session.run(None, {"x": [1], "count": 100})
        assert y.shape == (100, 1)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("kind", "empty"), [("seq", []), ("optional", None)])
def test_what_is_empty_is_no_tensor(kind, empty):
    with pytest.raises(ModelError, match="its input 'x' is an empty"):
        load(model(f"({kind}(float[]) x) => (y) {{ y = NonZero(x) }}")).run(None, {"x": empty})


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (endless("g = Neg(h)", carried="float[] h, float[] other"), "takes 4 inputs, and must take 3"),
        (endless("g = Concat <axis = 0> (h, x)  k = Neg(g)", results=", float[] k"), "one shape and type"),
        (endless("g = MatMul(h, h)"), "Loop node 'y'.*MatMul node 'g'"),
    ],
)
def test_a_loop_that_does_not_fit_its_body_is_named(graph, cause):
    with pytest.raises(ValueError, match=cause):
        load(model(graph)).run(None, {"x": [1, 2]})


def test_the_tables_of_a_resize_count_against_the_size_limit():
    graph = '(float[1, 1, 7] x, int64[3] n) => (float[] y) { y = Resize <mode = "linear"> (x, "", "", n) }'
    with pytest.raises(ModelError, match="with its tables"):
        load(model(graph), size_limit=10**7).run(None, {"x": np.ones((1, 1, 7), "f4"), "n": [1, 1, 200_000]})


@pytest.mark.parametrize("declared", ["", "int64[]"])
def test_a_loop_of_no_turns_gathers_an_array_of_the_bodys_type_and_shape(declared):
    body = f"turn (int64 i, bool more) => (bool on, {declared} row) {{ on = Identity(more)  row = Neg(x) }}"
    proto = model(f'(int64 n, int64[2] x) => (int64[] y) {{ y = Loop(n, "") <body = {body}> }}')
    feed = {"n": np.array(0), "x": np.array([1, 2])}
    assert_same_outputs(load(proto).run(None, feed), [np.empty((0, 2), np.int64)])
    assert_matches_oracle(proto, **feed)
