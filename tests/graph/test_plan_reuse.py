"""Calls whose sizes keep changing: how often they are planned, and whom that holds up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from common import assert_is_result, normal
from onnx_support import load, model

import stridewise as sw
from stridewise.backends import forks
from stridewise.graph.eager import operation
from stridewise.passes import pipeline
from stridewise.runtime.size_classes import PlanCache

LENGTHS = range(100, 400)
assert len(LENGTHS) > PlanCache.CAPACITY


def session():
    loaded = load(model("(float[n] x) => (float[n] y) { y = Relu(x) }"))
    return lambda x: loaded.run(None, {"x": x})[0]


def eager():
    return operation("x")(lambda x: sw.relu(x))


def tracked():
    relu = eager()
    return lambda x: relu(torch.from_numpy(x).requires_grad_()).detach().numpy()


# Each makes a ReLU that no other test has planned.
RELUS = {
    "eager": eager,
    "tracked": tracked,
    "compiled": lambda: sw.compile(sw.relu),
    "reads its shape": lambda: sw.compile(lambda x: sw.relu(x).reshape(len(x))),
    "gradient": lambda: sw.grad(lambda x: (sw.relu(x) ** 2).sum() / 2),
    "session": session,
}


def plans(relu, lengths):
    with sw.profile() as profile:
        for length in lengths:
            x = np.arange(length, dtype=np.float32) - 50
            np.testing.assert_array_equal(relu(x), np.maximum(x, 0))
    return profile.plans


@pytest.mark.filterwarnings("ignore:.*has been traced for 32 shapes")
@pytest.mark.parametrize("name", RELUS)
def test_no_length_is_planned_twice(name):
    relu = RELUS[name]()
    first = plans(relu, [length for rare in LENGTHS for length in (64, rare)])
    assert first == len(LENGTHS) + 1 if name == "reads its shape" else first <= 8
    assert plans(relu, [64, *LENGTHS, *LENGTHS]) == 0


@pytest.mark.parametrize("name", RELUS)
def test_a_warm_call_does_not_wait_for_a_thread_that_plans(monkeypatch, name):
    relu, has_started, may_finish = RELUS[name](), threading.Event(), threading.Event()
    plans(relu, [64])

    def stall(*_):
        with forks.postponed:  # As while a kernel compiles.
            has_started.set()
            may_finish.wait()
        raise InterruptedError

    monkeypatch.setattr(pipeline, "_check_sizes", stall)
    with ThreadPoolExecutor(2) as pool:
        try:
            planning = pool.submit(relu, np.ones(1, np.float32))  # A length of 1 has a plan of its own.
            assert has_started.wait(60)
            assert pool.submit(plans, relu, [64]).result(60) == 0
        finally:
            may_finish.set()
    assert isinstance(planning.exception(), InterruptedError)


WEIGHT = np.arange(36, dtype=np.float32).reshape(4, 3, 3)

# The function, its array's shape, and its other arguments at a length n.
SIZED = {
    "conv_grad_input": (sw.conv_grad_input, lambda n: ((2, 4, n - 2), WEIGHT, torch.Size([2, 3, n]))),
    "upsample": (sw.upsample, lambda n: ((2, 3, 20), n)),
    "fold": (sw.fold, lambda n: ((2, 6, n - 2), [n], 3)),
    "scatter": (sw.scatter, lambda n: ((4, 3), np.array([0, 7, 7, n - 1]), np.int64(n))),
    "pad": (sw.pad, lambda n: ((3, n), ((0, 0), (2, 200 - n)))),
    "adaptive_avg_pool": (sw.adaptive_avg_pool, lambda n: ((2, 3, 5, 150), (None, n))),
    "adaptive_max_pool": (sw.adaptive_max_pool, lambda n: ((2, 3, 150), n)),
    "layer_norm": (sw.layer_norm, lambda n: ((3, n), n)),
}


@pytest.mark.parametrize("name", SIZED)
def test_an_argument_that_is_a_size_is_planned_as_one(rng, name):
    fn, arguments = SIZED[name]
    count = 0
    for length in range(80, 120):
        shape, *others = arguments(length)
        x = normal(rng, shape)
        with sw.profile() as profile:
            y = fn(x, *others)
        count += profile.plans
        assert_is_result(y, lambda x, others=others: fn(x, *others), x)
    assert count <= 6


def test_a_bad_size_gets_its_error_after_good_ones():
    def dx(length):
        return sw.conv_grad_input(np.ones((2, 4, length), np.float32), WEIGHT, (2, 3, 12))

    assert dx(10).shape == (2, 3, 12)
    with pytest.raises(sw.ShapeError, match=r"dy has shape \(2, 4, 11\)"):
        dx(11)
    assert sw.upsample(WEIGHT, 5).shape == (4, 3, 5)
    with pytest.raises(ValueError, match="at least 1, not -5"):
        sw.upsample(WEIGHT, -5)
    with pytest.raises(TypeError, match=r"must be an integer, not 5\.0"):
        sw.upsample(WEIGHT, 5.0)


def test_a_traced_array_that_was_kept_still_shows_its_shape():
    kept = []
    double = sw.compile(lambda x: kept.append(x) or x * 2)
    for rows in (3, 4):
        double(np.ones((rows, 2)))
    rows = 2 + len(kept)  # Of the last call that was traced.
    assert (kept[-1].shape, kept[-1].size, len(kept[-1])) == ((rows, 2), 2 * rows, rows)
    with sw.profile() as profile:
        assert double(np.ones((5, 2))).tolist() == [[2, 2]] * 5
    assert profile.plans == 0


def test_a_function_that_starts_to_log_shapes_has_not_changed():
    log, is_verbose = [], False

    @sw.compile
    def mean(x):
        log.extend([x.shape] if is_verbose else [])
        return x.mean(0)

    for rows in (3, 4):
        mean(np.ones((rows, 2)))
    is_verbose = True
    assert mean(np.ones((5, 3), "f4")).tolist() == [1, 1, 1]
    assert (5, 3) in log
