"""`scatter`, with each of its reductions."""

from functools import partial

import numpy as np
import pytest
import torch
from common import assert_close, assert_gives, laid_out, normal, pick
from oracle import assert_matches_pytorch

import stridewise as sw

pytestmark = pytest.mark.kernels

REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin", "prod": "prod"}


def scatter(values, indices, size, axis, reduce):
    """By `scatter_reduce`, which shares a gradient with a starting value that ties, so none may tie."""
    axis %= values.ndim - indices.ndim + 1
    values = values.reshape(*values.shape[:axis], indices.size, *values.shape[axis + indices.ndim :])
    values = values.movedim(axis, -1)
    places = torch.from_numpy(indices.astype(np.int64).reshape(-1) % size)
    start = values.new_full((*values.shape[:-1], size), float(reduce == "prod"))
    start[..., places] = 1234.5
    y = start.scatter_reduce(-1, places.expand(values.shape), values, REDUCTIONS[reduce], include_self=False)
    return y.movedim(-1, axis)


def assert_scatters_as_pytorch(rng, values, **options):
    assert_matches_pytorch(rng, partial(sw.scatter, **options), partial(scatter, **options), [values])


@pytest.mark.draws(2)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_and_gradients_match_pytorch(rng, reduce):
    before, after = (pick(rng, (), (3,), (19,), (2, 5)) for _ in "<>")
    size, shape = pick(rng, 1, 4, 30), pick(rng, (), (23,), (23,), (3, 4))
    indices = laid_out(rng, np.array(rng.integers(-size, size, shape), pick(rng, "i4", "i8")))
    values = normal(rng, before + shape + after, pick(rng, "f4", "f8"), layout=None)
    axis = pick(rng, len(before), -1 - len(after))
    assert_scatters_as_pytorch(rng, values, indices=indices, size=size, axis=axis, reduce=reduce)


@pytest.mark.parametrize("reduce", ["max", "min", "prod"])
def test_ties_share_the_gradient_and_a_zero_factor_keeps_its_own(rng, reduce):
    values = rng.integers(-2, 3, (24, 9)).astype(np.float32)
    assert_scatters_as_pytorch(rng, values, indices=rng.integers(6, size=24), size=7, axis=0, reduce=reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_and_inf_stay_in_their_elements_and_an_unnamed_element_is_neutral(reduce):
    values = np.array([1, np.nan, 1, np.inf, -np.inf, 2])
    unnamed = float(reduce == "prod")
    y = sw.scatter(values, [0, 0, 0, 1, 2, 4], 5, reduce=reduce)
    assert_close(y, [np.nan, np.inf, -np.inf, unnamed, 2])
    assert sw.scatter(values[:0], np.zeros(0, int), 2, reduce=reduce).tolist() == [unnamed] * 2


def test_it_is_the_adjoint_of_take(rng):
    x, indices = normal(rng, (3, 7, 5)), rng.integers(-7, 7, (4, 6))
    y, pullback = sw.vjp(lambda x: sw.take(x, indices, 1), x)
    dy = normal(rng, y.shape)
    assert_gives(pullback(dy)[0], lambda dy: sw.scatter(dy, indices, 7, axis=1), dy)


def test_no_update_of_a_crowded_element_is_lost():
    for _ in range(5):
        assert sw.scatter(np.ones(100_000), np.zeros(100_000, int), 4).tolist() == [100_000, 0, 0, 0]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_bad_index_is_an_index_error_and_nothing_is_written(rng, reduce):
    values, out = normal(rng, (2, 3)), normal(rng, (4, 3))
    before, scatter = out.copy(), partial(sw.scatter, size=4, reduce=reduce)
    for index in (4, -5, 2**40, -(2**63)):
        for call in (partial(scatter, out=out), sw.compile(scatter), sw.compile(scatter, reference=True)):
            with pytest.raises(IndexError, match=r"scatter.*out of range: use -4 to 3"):
                call(values, np.array([0, index]))
    np.testing.assert_array_equal(out, before)


@pytest.mark.parametrize(
    ("indices", "size", "options", "error", "message"),
    [
        ([0, 1], 4, {}, ValueError, r"\(2,\)"),
        ([0.0, 1, 2], 4, {}, TypeError, "must hold integers, not float64"),
        ([0, 1, 2], -1, {}, ValueError, "size.*-1"),
        ([0, 1, 2], 0, {}, IndexError, "scatter"),
        ([0, 1, 2], 4, {"axis": 2}, ValueError, "axis 2"),
        ([0, 1, 2], 4, {"axis": None}, TypeError, "axis must be an integer"),
        ([0, 1, 2], 4, {"reduce": "median"}, ValueError, "'median' is unknown.*prod"),
    ],
)
def test_bad_arguments_name_their_cause(indices, size, options, error, message):
    with pytest.raises(error, match=message):
        sw.scatter(np.ones((3, 5)), indices, size, **options)
