"""The passes: what they fuse and fold, and that any graph keeps its values through them."""

import re

import numpy as np
import pytest
from common import (
    assert_gives,
    assert_is_result,
    assert_matches_reference,
    normal,
    pick,
    steps,
)
from oracle import pulled_back

import stridewise as sw

pytestmark = pytest.mark.kernels


def norm(rng, channels):
    mean, weight, bias = normal(rng, (3, channels))
    variance = rng.uniform(0.5, 2, channels)
    return lambda x: sw.batch_norm(x, mean, variance, weight, bias)


@pytest.mark.cpu
def test_an_inverted_residual_block_is_five_steps(rng):
    shapes = (48, 16, 1, 1), (48, 1, 3, 3), (4, 48, 1, 1), (48, 4, 1, 1), (16, 48, 1, 1)
    expand, depthwise, squeeze, excite, project = (normal(rng, shape) / 3 for shape in shapes)
    norms = [norm(rng, channels) for channels in (48, 48, 16)]

    def block(x):
        h = sw.silu(norms[0](sw.conv(x, expand)))
        h = sw.silu(norms[1](sw.conv(h, depthwise, padding=1, groups=48)))
        h = h * sw.sigmoid(sw.conv(sw.relu(sw.conv(h.mean((2, 3), keepdims=True), squeeze)), excite))
        return norms[2](sw.conv(h, project)) + x

    x = normal(rng, (3, 16, 23, 19), layout="last")
    assert_matches_reference(block, x)
    assert steps(block, x) == [
        "conv 1×1 > add, silu > conv 3×3 groups 48 > add, silu > sum",
        "sum > divide",
        "conv 1×1 > maximum",
        "conv 1×1 > sigmoid",
        "multiply > conv 1×1 > add",
    ]


@pytest.mark.parametrize("side", [7, 300])
@pytest.mark.parametrize("finish", [lambda y: y, sw.silu, lambda y: y * 3])
def test_a_step_may_store_nothing_but_its_fused_reduction(rng, finish, side, on_cpu):
    w = normal(rng, (32, 1, 3, 3))

    def fn(x):
        return finish(sw.conv(x, w, padding=1, groups=32)).mean((2, 3))

    x = normal(rng, (1, 32, side, side), layout="last")
    x += 1
    assert_matches_reference(fn, x)
    assert steps(fn, x)[0].endswith("> sum") == on_cpu  # A GPU's convolutions fuse no reductions.


def test_a_chain_and_the_reduction_that_ends_it_are_one_pass(rng):
    def fn(x, y, scale):
        return np.sqrt((np.exp(x) * scale + abs(y) * y * y).sum(-1) + 99)

    args = normal(rng, (40, 50)), normal(rng, (40, 50)), 0.5
    assert_matches_reference(fn, *args)
    assert len(steps(fn, *args)) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_chain_of_broadcasts_and_all_its_gradients_are_one_pass(rng, layout):
    def chain(x, m, w, s, b):
        y = (x - m) * w / (s * s + 1e-3) ** 0.5 + b
        return y * sw.sigmoid(y)

    dy, x = (normal(rng, (4, 24, 50, 60), layout=layout) for _ in range(2))
    operands = normal(rng, (4, 1, 24, 1, 1)) / 4 + 1
    for fn, arrays, passes in ((chain, [x], 2), (pulled_back(chain), [dy, x], 4)):
        with sw.profile() as profile:
            got = sw.compile(fn)(*arrays, *operands)
        (step,) = [step for step in profile.steps if step.bytes > x.nbytes / 2]
        assert step.bytes == pytest.approx(passes * x.nbytes, rel=0.1)
        assert_is_result(got, fn, *arrays, *operands)


def test_light_work_is_done_as_a_depthwise_convolution_loads_but_not_on_its_padding(rng):
    w, shift = normal(rng, (20, 1, 3, 3)), normal(rng, (20, 1, 1)) + 5

    def fn(x):
        return sw.conv(sw.relu(x + shift), w, padding=1, groups=20)

    x = normal(rng, (2, 20, 9, 11), layout="last")
    assert_matches_reference(fn, x)
    assert steps(fn, x) == ["add, maximum > conv 3×3 groups 20"]


def test_a_value_that_is_needed_twice_is_stored_by_the_step_that_makes_it(rng):
    w, scale = normal(rng, (16, 16, 1, 1)), normal(rng, (16, 1, 1))

    def fn(x):
        y = sw.conv(x, w)
        return y, sw.relu(y * scale)

    x = normal(rng, (1, 16, 5, 5), layout="last")
    assert_matches_reference(fn, x)
    assert steps(fn, x) == ["conv 1×1 > multiply, maximum"]


def test_statistics_that_are_arguments_still_fuse(rng):
    w = normal(rng, (16, 16, 1, 1))

    def fn(x, mean, variance):
        return sw.relu(sw.batch_norm(sw.conv(x, w), mean, variance))

    args = normal(rng, (1, 16, 5, 5), layout="last"), normal(rng, 16), np.ones(16, np.float32)
    assert_matches_reference(fn, *args)
    assert steps(fn, *args)[1:] == ["conv 1×1 > subtract, multiply, maximum"]


def test_a_norm_folds_into_a_linear_layer(rng):
    w, b, normalise = normal(rng, (9, 20)), normal(rng, 9), norm(rng, 9)
    x = normal(rng, (4, 20))
    assert_matches_reference(lambda x: normalise(sw.linear(x, w, b)) / 3, x)
    assert steps(lambda x: normalise(sw.linear(x, w, b)) / 3, x) == ["matmul > add"]


@pytest.mark.parametrize("axis", [1, 2])
def test_a_norm_and_an_activation_move_into_the_parts_of_a_concatenation(rng, axis, on_cpu):
    small, large = normal(rng, (16, 1, 3, 3)), normal(rng, (16, 1, 5, 5))
    normalise = norm(rng, 32 if axis == 1 else 16)

    def mixed(x):
        parts = [sw.conv(x, w, padding="same", groups=16) for w in (small, large)]
        return sw.silu(normalise(np.concatenate(parts, axis)))

    def also_read(x):
        y = sw.conv(x, small, padding=1, groups=16)
        joined = np.concatenate([y, sw.conv(x, large, padding=2, groups=16)], axis)
        return normalise(joined), y, joined

    x = normal(rng, (2, 16, 9, 11), layout="last")
    assert_matches_reference(mixed, x)
    assert_matches_reference(also_read, x)
    if on_cpu:
        assert steps(mixed, x) == [f"conv {n}×{n} groups 16 > add, silu, copy" for n in (3, 5)]


def test_an_infinite_scale_is_not_folded():
    w = np.float32([[2, -1]])
    assert sw.compile(lambda x: sw.linear(x, w) * np.inf)(np.ones(2, np.float32)).tolist() == [np.inf]
    assert sw.compile(lambda x: sw.linear(x, w) / 0)(np.ones(2, np.float32)).tolist() == [np.inf]


def test_buffers_are_reused(rng, capsys):
    def fn(x):
        for _ in range(20):
            x = sw.avg_pool(x, 3, stride=1, padding=1)
        return x

    text = sw.compile(fn).explain(normal(rng, (1, 25, 100, 100), layout="last"))
    assert "20 steps, 2.00 MB of buffers" in text
    assert capsys.readouterr().out == text + "\n"


def test_a_deep_graph_needs_no_deep_stack():
    def fn(x):
        for i in range(2500):
            x = np.maximum(x + 1, 0) if i % 2 else x * 1
        return x

    assert sw.compile(fn)(np.zeros(3)).tolist() == [1250] * 3


def random_graph(rng, channels):
    """Every value has that many channels, and either the input's pixels or one."""

    def weights(inputs, size):
        return rng.standard_normal((channels, inputs, size, size)) / (inputs**0.5 * size)

    def operation():
        pointwise, dense, depthwise = weights(channels, 1), weights(channels, 3), weights(1, 3)
        normalise = norm(rng, channels)
        return pick(
            rng,
            lambda a, b: sw.conv(a, pointwise),
            lambda a, b: sw.conv(a, dense, padding=1),
            lambda a, b: sw.conv(a, depthwise, padding=1, groups=channels),
            lambda a, b: sw.max_pool(a, 3, stride=1, padding=1),
            lambda a, b: sw.avg_pool(a, 2, stride=1, padding="same"),
            lambda a, b: normalise(a),
            lambda a, b: a + b,
            lambda a, b: a * np.tanh(b),
            lambda a, b: np.maximum(a, b) - a,
            lambda a, b: sw.relu(a) * 0.5,
            lambda a, b: a.mean((2, 3), keepdims=True),
            lambda a, b: a - b.max(pick_axis, keepdims=True),
            lambda a, b: a.transpose(0, 1, 3, 2),
            lambda a, b: a[:, ::-1],
            lambda a, b: a.reshape(len(a), -1).reshape(a.shape),
            lambda a, b: a @ np.tanh(a) / 4,
        )

    pick_axis = int(rng.integers(4))
    nodes = [(operation(), max(0, i - pick(rng, 0, 0, 0, 1)), rng.integers(i + 1)) for i in range(14)]
    results = [-1, *rng.integers(15, size=rng.integers(3))]

    def fn(x):
        values = [x]
        for apply, a, b in nodes:
            values.append(apply(values[a], values[b]))
        return [values[i] for i in results] + [x + values[-2]]

    return fn


@pytest.mark.draws(40)
def test_random_graphs_match_the_reference(rng):
    channels, side = pick(rng, 1, 3, 8, 21), pick(rng, 1, 5, 19)
    x = normal(rng, (pick(rng, 1, 2), channels, side, side), np.float64, layout=None)
    fn = random_graph(rng, channels)
    assert_matches_reference(fn, x)


@pytest.mark.draws(12)
def test_gradients_of_random_graphs_match_the_reference(rng):
    channels, side = pick(rng, 1, 3, 8, 21), pick(rng, 1, 5, 11)
    x = normal(rng, (pick(rng, 1, 2), channels, side, side), np.float64, layout=None)
    fn = random_graph(rng, channels)
    dy = [normal(rng, y.shape, np.float64, layout=None) for y in sw.compile(fn, reference=True)(x)]

    def gradient(x, dy):
        return sw.vjp(fn, x)[1](dy)[0]

    assert_is_result(gradient(x, dy), gradient, x, dy)
    assert_matches_reference(gradient, x, dy)


def normalised_blocks(weights, x):
    for w, gain in weights:
        zeros = np.zeros(len(w), np.float32)
        x = sw.silu(sw.batch_norm_train(sw.conv(x, w), zeros, zeros, gain)[0])
    return (x * x).mean()


def blocks(rng, depth):
    weights = [(normal(rng, (32, 32, 1, 1)), normal(rng, (32,))) for _ in range(depth)]
    return weights, normal(rng, (2, 32, 40, 40), layout="last")


def test_a_training_step_stores_one_array_for_each_layer(rng):
    def buffers(depth):
        text = sw.compile(sw.grad(normalised_blocks)).explain(*blocks(rng, depth))
        return float(re.search(r"([\d.]+) MB of buffers", text)[1]) * 1e6

    assert buffers(8) - buffers(4) < 1.2 * 4 * blocks(rng, 0)[1].nbytes
    assert_matches_reference(sw.grad(normalised_blocks), *blocks(rng, 3))


@pytest.mark.cpu
def test_batch_statistics_and_their_gradients_are_fused_reductions(rng):
    names = steps(sw.grad(normalised_blocks), *blocks(rng, 3))
    assert sum("conv" in name and name.endswith("sum") for name in names) == 3 + 2


def test_results_that_differ_only_in_their_gradients_are_both_written(rng):
    assert_matches_reference(lambda x: (sw.relu(x), np.maximum(x, 0), x.clip(0)), normal(rng, (64, 64)))


def test_recomputing_changes_no_layout():
    def formula(x, y, z):
        return (x * 2 + 1) * 3 + y * z * z

    x, y, z = np.random.default_rng(0).standard_normal((3, 64, 64))
    assert_gives(formula(x.T, y, z), sw.compile(formula), x.T, y, z)


@pytest.mark.cpu
@pytest.mark.parametrize(("each", "loops"), [(7, 1), (9, 2)])
def test_loops_stay_apart_if_their_small_operands_would_outgrow_a_kernels_arguments(rng, each, loops):
    def fn(x, *rows):
        return [sum(x * row for row in half) for half in (rows[:each], rows[each:])]

    arrays = normal(rng, (8, 16)), *normal(rng, (2 * each, 16))
    assert len(steps(fn, *arrays)) == loops
    assert_matches_reference(fn, *arrays)
