"""The comparisons themselves: they notice an error in a small result, however large its neighbours are."""

import graphs
import numpy as np
import pytest
from common import assert_close, normal
from terms import allowed_error, term_sizes

import stridewise as sw

reference = sw.compile(reference=True)


def assert_a_planted_error_is_noticed(want, sizes):
    """It is in the result with the smallest terms, and far under a millionth of the largest result."""
    place = np.unravel_index(np.where(sizes > 0, sizes, np.inf).argmin(), want.shape)
    got = want.copy()
    assert_close(got, want, sizes)
    got[place] += 1e-7 * abs(want).max()
    with pytest.raises(AssertionError, match=r"^1 of \d+ float32 values differ"):
        assert_close(got, want, sizes)


def test_an_error_beside_an_outlier_of_a_convolution(rng):
    x, w = normal(rng, (1, 8, 12, 12)), normal(rng, (8, 8, 3, 3))
    x[0, 0, 5, 5] = 1e6
    assert_a_planted_error_is_noticed(reference(sw.conv)(x, w), term_sizes(sw.conv, x, w))


def test_an_error_in_the_gradient_of_a_quiet_channel(rng):
    x, w = normal(rng, (2, 4, 30)), normal(rng, (3, 4, 5)) / 4
    x[:, 0] *= 1e-5
    gradient = sw.grad(lambda w, x: sw.conv(x, w, activation="silu").sum())
    assert_a_planted_error_is_noticed(reference(gradient)(w, x), term_sizes(gradient, w, x))


@pytest.mark.draws(4)
def test_an_error_in_a_small_result_of_a_random_graph(rng):
    graph = graphs.Graph(rng, np.float32, size=6)

    def loud_and_quiet(*arguments):
        y = graph(*arguments)[0] + 1
        return np.stack([y, y * 1e-6])

    want = reference(loud_and_quiet)(*graph.arguments)
    assert_a_planted_error_is_noticed(want, term_sizes(loud_and_quiet, *graph.arguments))


def test_a_sums_size_is_that_of_the_terms_in_its_own_window():
    x, w = np.float32([[[1, -2, 0, 0, 1000]]]), np.float32([[[4, 2]]])
    assert term_sizes(sw.conv, x, w).ravel().tolist() == [8, 8, 0, 2000]
    assert term_sizes(sw.scatter, x.ravel(), np.array([0, 0, 1, 1, 3]), 4).tolist() == [3, 0, 0, 1000]


def test_a_choice_has_the_size_of_what_is_chosen():
    x = np.float32([[[-1000, 1, 0, -5]]])
    assert term_sizes(sw.relu, x).ravel().tolist() == [0, 1, 0, 0]
    assert term_sizes(sw.max_pool, x, 2).ravel().tolist() == pytest.approx([1, 0])


def test_widening_an_input_adds_no_error():
    assert term_sizes(lambda x: x.astype(np.float64), np.float16([-3])).tolist() == [3]


def test_a_result_with_no_terms_must_be_exactly_zero():
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_close(np.float32([1, 1e-44]), [1, 0])


@pytest.mark.parametrize(("got", "want"), [(np.nan, 1), (1, np.nan), (np.inf, -np.inf), (np.inf, 1)])
def test_values_that_are_not_finite_must_match(got, want):
    with pytest.raises(AssertionError):
        assert_close(np.float32([got]), [want], sizes=1e30)


def test_the_bound_stays_tight_through_many_layers(rng):
    def network(x, weights):
        for w in weights:
            x = sw.relu(x @ w)
        return x

    x, weights = normal(rng, (50, 64)), list(normal(rng, (12, 64, 64)) / 32**0.5)
    allowed = allowed_error(term_sizes(network, x, weights), x.dtype)
    assert np.median(allowed[allowed > 0]) < 1e-5 * reference(network)(x, weights).max()
