"""On NumPy arrays a pullback, and `vjp` of a lone operation, find their plans without tracing."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest

import stridewise as sw
from stridewise.autodiff.eager_trace import ConcreteTrace


def both(fn, dy, *args):
    y, pullback = sw.vjp(fn, *args)
    return y, *pullback(dy)


def traced(fn, dy, *args):
    return sw.compile(partial(both, fn))(dy, *args)


def test_a_repeated_call_traces_nothing_and_reads_its_own_arrays(rng, monkeypatch):
    conv = partial(sw.conv, padding=1, activation="relu")
    calls = [[rng.standard_normal(s) for s in [(1, 2, 5), (1, 3, 5), (2, 3, 3)]] for _ in range(3)]
    expected = [traced(conv, *arrays) for arrays in calls]
    both(conv, *calls[0])
    monkeypatch.setattr(ConcreteTrace, "__init__", lambda *_, **__: pytest.fail("traced again"))
    pairs = [sw.vjp(conv, x, w) for _, x, w in calls]
    for _, x, w in calls:
        x[...] = w[...] = np.nan  # Each pullback has copies.
    for (y, pullback), (dy, _, _), wanted in zip(pairs, calls, expected):
        for ours, theirs in zip((y, *pullback(dy)), wanted):
            np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_options_are_told_apart():
    x, slope = np.array([[-1.0, 2.0]]), np.array([0.5])
    for number in (0.25, 0.75, 0.25):
        np.testing.assert_equal(both(partial(sw.leaky_relu, negative_slope=number), x, x)[1], [[-number, 2]])
    for number in (0.5, 0.125):
        slope[0] = number
        np.testing.assert_equal(both(partial(sw.prelu, weight=slope), x, x)[1], [[-number, 2]])


def test_dy_may_come_in_any_layout_or_type_but_not_in_another_shape():
    x, dy = np.array([[1.0, -1.0], [2.0, 3.0]]), np.array([[1.0, 2.0], [3.0, 4.0]])
    for _ in range(2):
        _, pullback = sw.vjp(sw.relu, x)
        for given in (dy, dy.T, dy[::-1], np.broadcast_to(dy[0], (2, 2)), dy.astype(np.float32)):
            np.testing.assert_equal(pullback(given), (given * (x > 0),))
        with pytest.raises(sw.ShapeError, match="for a result of"):
            pullback(dy[:1])
        with pytest.raises(sw.ShapeError, match="nested as the result"):
            pullback([dy])


def test_a_pullback_that_was_found_has_a_gradient():
    x = np.array([1.0, 2.0])
    for _ in range(2):
        _, pullback = sw.vjp(sw.sigmoid, x)
        slope = sw.grad(lambda dy, pullback: pullback(dy)[0].sum())(np.ones(2), pullback)
        np.testing.assert_allclose(slope, sw.sigmoid(x) * sw.sigmoid(-x))


def test_the_plans_keep_no_arrays():
    x, dy = np.ones((1, 1, 7, 3)), np.ones((1, 1, 7, 3))
    references = [weakref.ref(array) for array in (x, dy, *both(sw.sigmoid, dy, x))]
    del x, dy
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_an_array_that_outlives_its_values_says_so():
    kept = []
    sw.vjp(lambda x: kept.append(x + 1) or kept[0], np.ones(2))
    with pytest.raises(sw.TracingError, match="has ended"):
        np.asarray(kept[0])
