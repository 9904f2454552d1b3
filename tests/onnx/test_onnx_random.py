"""The random operators: their distributions, and what repeats."""

import math

import numpy as np
import pytest
from onnx_support import assert_matches_oracle, floats, load, model

import stridewise as sw
from stridewise.onnx import ModelError
from stridewise.onnx._partition import partition

COUNT = 40_000
# The Kolmogorov-Smirnov distance that so many sound draws exceed once in a billion times.
DISTANCE = math.sqrt(math.log(2e9) / (2 * COUNT))


def distance_from_uniform(y):
    return abs(np.sort(y, None) - np.linspace(0, 1, y.size)).max()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("call", "dtype", "to_uniform"),
    [
        ("RandomUniform <shape = [200, 200], low = 2.0, high = 6.0> ()", "float32", lambda y: (y - 2) / 4),
        ("RandomUniformLike <dtype = 10> (x)", "float16", lambda y: y),
        (
            "RandomNormal <shape = [200, 200], dtype = 11> ()",
            "float64",
            lambda y: (1 + math.erf(y / 2**0.5)) / 2,
        ),
        (
            "RandomNormalLike <mean = 1.0, scale = 3.0> (x)",
            "float32",
            lambda y: (1 + math.erf((y - 1) / 18**0.5)) / 2,
        ),
    ],
)
def test_distributions(rng, call, dtype, to_uniform):
    session = load(model(f"(float[a, b] x) => (y) {{ y = {call} }}"))
    (y,) = session.run(None, {"x": floats(rng, 200, 200)})
    assert (y.shape, y.dtype) == ((200, 200), dtype)
    u = np.vectorize(to_uniform)(y.astype(float))
    assert distance_from_uniform(u) < DISTANCE
    for a, b in ((u[1:], u[:-1]), (u[:, 1:], u[:, :-1])):  # Neighbours are independent.
        assert distance_from_uniform((a + b) % 1) < DISTANCE


@pytest.mark.parametrize("operator", ["RandomNormalLike", "RandomUniformLike"])
def test_only_a_seed_makes_sessions_repeat(operator):
    graph = f"""(float[n] x) => (float[] a, float[] b, float[] c, float[] d) {{
        a = {operator} <seed = 1.0> (x)
        b = {operator} <seed = 2.0> (x)
        c = {operator}(x)
        d = {operator}(x)
    }}"""
    sessions, feed = [load(model(graph)) for _ in range(2)], {"x": np.zeros(8, np.float32)}
    drawn = np.array([[session.run(None, feed) for _ in range(3)] for session in sessions])
    np.testing.assert_array_equal(drawn[0, :, :2], drawn[1, :, :2])
    assert len(np.unique(drawn.reshape(-1, 8), axis=0)) == 3 * (2 + 2 * 2)


def test_each_turn_of_a_loop_draws_anew():
    graph = """(int64 n) => (float[] y) {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[4] r) {
            on = Identity(go)
            r = RandomUniform <shape = [4], seed = 0.0> ()
        }>
    }"""
    (y,) = load(model(graph)).run(None, {"n": np.array(5)})
    assert len(np.unique(y, axis=0)) == 5


def test_a_new_length_plans_nothing():
    session = load(model("(float[1, 6, n] x) => (float[] y) { y = RandomNormalLike(x) }"))
    session.run(None, {"x": np.zeros((1, 6, 50), np.float32)})
    with sw.profile() as profile:
        assert session.run(None, {"x": np.zeros((1, 6, 77), np.float32)})[0].shape == (1, 6, 77)
    assert not profile.plans


def test_multinomial():
    odds = np.float32([[0.1, 0.6, 0.3, 0], [0.5, 0, 0.25, 0.25]])
    graph = f"""(float[2, 4] p) => (int64[] y) {{
        logits = Log(p)
        y = Multinomial <dtype = 7, sample_size = {COUNT}> (logits)
    }}"""
    (y,) = load(model(graph)).run(None, {"p": odds})
    shares = np.array([np.bincount(row, minlength=4) for row in y]) / COUNT
    assert abs(shares - odds).max() < DISTANCE
    assert not shares[odds == 0].any()


DROPOUT = "(float[n] x{}) => (float[] y, bool[] mask) {{ y, mask = Dropout <seed = 3> (x, ratio, training) }}"


def test_dropout_follows_its_mode(rng):
    proto, x = model(DROPOUT.format(", bool training"), ratio=np.float32(0.75)), floats(rng, COUNT)
    assert_matches_oracle(proto, x=x, training=np.array(False))
    y, mask = load(proto).run(None, {"x": x, "training": np.array(True)})
    np.testing.assert_array_equal(y, 4 * x * mask)
    assert abs(mask.mean() - 0.25) < DISTANCE


@pytest.mark.parametrize("training", [False, True])
def test_dropout_needs_random_state_only_in_training(training):
    graph = load(model(DROPOUT.format(""), ratio=np.float32(0.5), training=training))._model.graph
    assert [part.draws for part, _ in partition(graph, ["y"]).steps] == [training]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("RandomNormal <shape = [100000, 100000, 100]> ()", "and the limit is"),
        ("RandomUniform <shape = [2], dtype = 7> ()", "draws floats, and not int64"),
        ("Dropout(x, ratio, training)", "ratio must be at least 0 and below 1"),
    ],
)
def test_errors_name_their_cause(rng, call, message):
    proto = model(f"(float[2] x) => (y) {{ y = {call} }}", ratio=np.float32(1), training=True)
    with pytest.raises(ModelError, match=message):
        load(proto).run(None, {"x": floats(rng, 2)})
