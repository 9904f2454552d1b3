"""Real arrays through the public interface, on each device that is present. `--device` covers the kernels."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from common import LAYOUTS, OPERATIONS, normal
from device_calls import (
    COLUMNS,
    GAINS,
    ROWS,
    W,
    X,
    assert_same,
    assert_same_as,
    block,
    check_operation,
    loss,
    reference,
    there,
    view_like,
)
from oracle import pulled_back

import stridewise as sw
from stridewise.graph.devices import place_of
from stridewise.interop.arrays import host_view

pytestmark = pytest.mark.usefixtures("each_device")


# Moving


def test_devices_lists_what_works(each_device):
    assert sw.devices()[0] == "cpu"
    assert each_device in sw.devices()
    with pytest.raises(sw.DeviceError, match="'gpu' is unknown: use one of cpu, opencl"):
        sw.to_device(X, "gpu")


def test_a_tree_moves_there_and_back(each_device):
    tree = {"x": X, "more": [COLUMNS, (np.array(2.0), X[:0], X > 0)], "rate": 0.1, "name": "a", "none": None}
    moved = there(tree)
    assert place_of(moved["more"][1][0]) == each_device
    assert [moved[key] for key in ("rate", "name", "none")] == [0.1, "a", None]
    assert there(moved)["x"] is moved["x"]
    assert sw.to_device(tree, "cpu")["x"] is sw.to_numpy(tree)["x"] is X
    np.testing.assert_equal(sw.to_numpy(moved), tree)
    np.testing.assert_equal(sw.to_device(moved, "cpu"), tree)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_keeps_the_memory_order_and_drops_the_gaps(rng, layout):
    x = normal(rng, X.shape, layout=layout)
    for moved in (there(x), sw.to_numpy(view_like(x))):
        assert host_view(moved, "x").strides == x.copy(order="K").strides
        np.testing.assert_array_equal(sw.to_numpy(moved), x)


def test_awkward_host_arrays_move():
    import torch

    tensor = torch.from_numpy(X).permute(0, 2, 3, 1)
    assert_same(there(tensor), X.transpose(0, 2, 3, 1))
    assert_same(there(tensor.bfloat16()), X.transpose(0, 2, 3, 1).astype(ml_dtypes.bfloat16))
    assert_same(there(X.astype(">f4")), X)
    assert_same(there(np.broadcast_to(GAINS, (3, 8))), np.tile(GAINS, (3, 1)))
    for refused, message in ((tensor.requires_grad_(), "requires a gradient"), (X * 1j, "complex")):
        with pytest.raises(sw.DTypeError, match=message):
            there(refused)


# Operations


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation(name):
    check_operation(name)


@pytest.mark.parametrize("algorithm", ["direct", "matmul", "reference", "fastest"])
def test_every_algorithm(algorithm):
    x, w = there((X, W))
    assert algorithm in (*sw.conv_algorithms(x, w), "fastest")
    assert_same_as(sw.conv(x, w, algorithm=algorithm), sw.conv, X, W)


@pytest.mark.parametrize(
    "cut", [np.s_[1:], np.s_[:, :, 1:, 2:], np.s_[..., ::3], np.s_[::-1, :, ::-1], np.s_[1:1]], ids=str
)
def test_views(cut):
    assert_same_as(sw.conv(there(X)[cut], there(W)), sw.conv, X[cut], W)


def test_the_result_has_the_memory_order_of_x():
    y = sw.conv(*there((X.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), W)))
    assert sw.to_numpy(y).transpose(0, 2, 3, 1).flags.c_contiguous
    assert_same_as(y, sw.conv, X, W)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_floats(half):
    x = X.astype(half)
    assert_same_as(sw.conv(there(x), there(W)), sw.conv, x, W)


def test_integers_wrap_as_numpys_do(monkeypatch):
    monkeypatch.undo()  # It is an optimiser that would take a signed overflow for impossible.
    x = np.int32([2**31 - 1, -(2**31), 5])
    function = sw.compile(lambda x: (x + 1 > x, x - 1 < x, (x * 2) // 2, -x < 0, abs(x) < 0))
    assert_same(function(there(x)), function(x))


def test_a_float_may_be_a_device_array_with_no_axes():
    assert_same(sw.leaky_relu(*there((X, np.array(0.5, np.float32)))), np.maximum(X, X / 2))


# out=


def test_out_may_overlap_x():
    conv = partial(sw.conv, padding=1)
    x = there(X)
    assert_same_as(conv(x, there(W), out=x), conv, X, W)
    memory = there(np.concatenate([X, X[:1]]))
    assert_same_as(conv(memory[:2], there(W), out=memory[1:]), conv, X, W)
    pooled = sw.relu(there(abs(X)))
    assert_same_as(conv(pooled, there(W), out=pooled), conv, abs(X), W)


# Gradients and compile


@pytest.mark.parametrize(
    "transform", [lambda fn: fn, sw.compile, reference], ids=["eager", "compiled", "reference"]
)
def test_gradients(transform):
    function = sw.value_and_grad(loss, argnums=(0, 1))
    assert_same_as(transform(function)(*there((W, X))), function, W, X)


def test_nested_gradients():
    function = sw.grad(lambda x: (sw.grad(lambda x: sw.tanh(x).sum())(x) ** 2).sum())
    assert_same_as(function(there(X)), function, X)


def test_an_eager_gradient_may_branch_and_close_over_arrays():
    gains = there(GAINS)
    function = sw.grad(lambda x: (x * gains).sum() * (2.0 if x.sum() > 0 else 3.0))
    assert_same([function(there(x)) for x in (GAINS, -GAINS)], [2 * GAINS, 3 * GAINS])


def test_a_pullback_is_called_later_and_inside_compile():
    y, pullback = sw.vjp(block, *there((X, W)))
    assert_same_as((y, *pullback(there(ROWS))), pulled_back(block), ROWS, X, W)
    assert_same_as((y, *sw.compile(pullback)(there(ROWS))), pulled_back(block), ROWS, X, W)


def test_a_compiled_function_closes_over_host_and_device_arrays():
    w = there(W)
    function = sw.compile(lambda x: block(x, w) * GAINS)
    assert_same_as(function(there(X)), lambda x: block(x, W) * GAINS, X)
    sw.relu(there(np.zeros_like(W)), out=w)
    assert_same_as(function(there(X[:1])), lambda x: block(x, W) * GAINS, X[:1])
    assert_same(sw.compile(lambda scale: w + scale)(2.0), np.full_like(W, 2))


def test_one_compiled_function_serves_the_cpu_and_the_device():
    function = sw.compile(lambda x: (x * GAINS, x, np.ones(3, np.float32)))
    assert_same(function(there(ROWS)), function(ROWS))


def test_floats_and_seeds_are_read_afresh():
    def noisy(x, p, seed):
        return sw.dropout(x, p, seed=seed) * p

    function, x = sw.compile(noisy), there(X)
    with sw.profile() as profile:
        results = [function(x, p, np.array(seed)) for p, seed in [(0.25, 1), (0.5, 2)]]
    assert profile.plans == 1
    results.append(function(x, 0.5, there(np.array(3))))
    assert_same_as(results, lambda x: [noisy(x, *rest) for rest in [(0.25, 1), (0.5, 2), (0.5, 3)]], X)


def test_warm_calls_follow_their_arrays_floats_and_sizes(rng):
    """Each is a step of some dozen launches, whose arguments the driver keeps from the last."""

    def update(w, x, rate):
        return w - rate * sw.grad(loss)(w, x), sw.softmax(x * rate)

    step, w, images = sw.compile(update), there(W / 8), normal(rng, (5, *X.shape[1:]))
    whole, kept = there(images), []
    for call, cut in enumerate([np.s_[:2]] * 4 + [np.s_[1:3], np.s_[2:5], np.s_[3:5], np.s_[:2]] * 2):
        x, rate = there(images[cut]) if call % 3 == 2 else whole[cut], 0.001 * (call + 1)
        kept.append((results := step(w, x, rate), w, images[cut], rate))
        w = results[0]
    for results, w, x, rate in kept:
        assert_same_as(results, update, sw.to_numpy(w), x, rate)


def test_tuning():
    assert_same_as(sw.compile(block, tune=True)(*there((X, W))), block, X, W)


def test_the_profile_has_the_devices_times():
    function, (x, w) = sw.compile(block), there((np.tile(X, (1, 1, 8, 8)), W))
    with sw.profile() as profile:
        y = function(x, w)
    assert_same_as(y, block, sw.to_numpy(x), W)
    assert all(step.seconds > 0 for step in profile.steps)
    assert any(step.name.startswith("conv") for step in profile.steps)


# Errors, each of which leaves the library usable


@pytest.fixture
def then_usable(each_device):
    yield
    check_operation("conv")


@pytest.mark.usefixtures("then_usable")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.conv(x, W), r"conv's `x` is on there \(.+\) and conv's `weight` on cpu.*sw.to_device"),
        (lambda x: sw.conv(X, there(W)), "`weight` is on there .* `x` on cpu"),
        (lambda x: sw.softmax(x, out=X.copy()), "`x` is on there .* `out` on cpu"),
        (lambda x: sw.softmax(X, out=x), "`out` is on there .* `x` on cpu"),
        (lambda x: sw.compile(block)(x, W), "`x` is on there .* `w` on cpu"),
        (lambda x: sw.compile(lambda w: block(x, w))(W), "on there .* on cpu"),
        (lambda x: sw.grad(loss)(W, x), "on there .* on cpu"),
        (lambda x: sw.vjp(sw.relu, x)[1](X), "on cpu .* on there"),
    ],
)
def test_mixed_devices(each_device, call, message):
    with pytest.raises(sw.DeviceError, match=message.replace("there", rf"{each_device}(:\d+)?")):
        call(there(X))


@pytest.mark.usefixtures("then_usable")
@pytest.mark.parametrize("index", [10, -11, 2**32 + 1])
def test_a_bad_index_is_named_and_nothing_is_written(index):
    x, out, indices = there((X, X, np.append(COLUMNS[1:], index)))
    for call in (partial(sw.take, x, indices, 3, out=out), partial(sw.scatter, x, indices, 10, axis=3)):
        with pytest.raises(IndexError, match=f"holds {index},"):
            call()
    assert_same(out, X)
    assert_same(sw.take(x, there(COLUMNS), 3, out=out), X[..., COLUMNS])
