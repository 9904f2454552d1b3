import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_matches_reference, normal, pick, tensor

import stridewise as sw

pytestmark = pytest.mark.kernels


def draw_case(rng, dilations):
    rank = pick(rng, 1, 2, 2, 3)
    window = [pick(rng, 1, 2, 3, 4, *([9, 20] if rank == 1 else [])) for _ in range(rank)]
    dilation = [pick(rng, *dilations) for _ in window]
    lengths = [(k - 1) * d + 1 + int(rng.integers((50, 20, 6)[rank - 1])) for k, d in zip(window, dilation)]
    x = normal(
        rng, (pick(rng, 1, 2), pick(rng, 1, 3, 8, 19, 32), *lengths), pick(rng, "f4", "f8"), layout=None
    )
    options = {
        "stride": pick(rng, None, [pick(rng, 1, 2, 3) for _ in window]),
        "padding": [int(rng.integers(size // 2 + 1)) for size in window],
        "ceil_mode": bool(rng.integers(2)),
    }
    return x, window, dilation, options


@pytest.mark.draws(30)
def test_max_pool_matches_pytorch_and_the_reference(rng):
    x, window, dilation, options = draw_case(rng, (1, 1, 2))
    for value in (np.nan, np.inf, -np.inf):
        x[tuple(rng.integers(x.shape))] = value
    want = getattr(F, f"max_pool{len(window)}d")(tensor(x), window, dilation=dilation, **options)
    assert_close(
        assert_matches_reference(lambda x: sw.max_pool(x, window, dilation=dilation, **options), x), want
    )


@pytest.mark.draws(30)
def test_avg_pool_matches_pytorch_and_the_reference(rng):
    x, window, _, options = draw_case(rng, (1,))
    options["count_include_pad"] = bool(rng.integers(2))
    want = getattr(F, f"avg_pool{len(window)}d")(tensor(x), window, **options)
    assert_close(assert_matches_reference(lambda x: sw.avg_pool(x, window, **options), x), want)


def test_no_window_starts_past_the_input():
    assert sw.max_pool(np.ones((1, 1, 6, 7)), 1, stride=2, ceil_mode=True).shape == (1, 1, 3, 4)


def test_an_average_counts_padding_and_not_overhang():
    y = sw.avg_pool(np.ones((1, 2, 9)), 7, stride=3, padding=3, ceil_mode=True)
    assert_close(y[0, 1], [4 / 7, 1, 6 / 7, 1 / 2])


def test_an_average_leaves_same_padding_out():
    x = np.arange(5.0).reshape(1, 1, 5)
    assert sw.avg_pool(x, 2, stride=2, padding="same").ravel().tolist() == [0.5, 2.5, 4]
    assert sw.avg_pool(x, 2, stride=1, dilation=2, padding="same").ravel().tolist() == [1, 1, 2, 3, 3]


def test_the_maximum_of_minus_infinity_is_minus_infinity():
    assert (sw.max_pool(np.full((1, 9, 4, 4), -np.inf), 3, padding=1) == -np.inf).all()


def test_pooling_keeps_denormals():
    x = np.full((1, 16, 64, 64), 1e-42, np.float32)
    assert (sw.max_pool(x, 2) == x.flat[0]).all()


def test_bad_arguments_name_their_cause():
    x = np.ones((1, 1, 8, 8))
    with pytest.raises(sw.ShapeError, match="nothing but padding: use at most 1"):
        sw.max_pool(x, 2, padding=2)
    with pytest.raises(ValueError, match="kernel_size must be at least 1, not 0"):
        sw.avg_pool(x, 0)
    with pytest.raises(sw.ShapeError, match=r"window of 9 cells.*length 8"):
        sw.avg_pool(x, 9)


@pytest.mark.draws(12)
def test_max_pools_indices_and_both_gradients_match_pytorch(rng):
    x, window, dilation, options = draw_case(rng, (1, 1, 2))
    x[...] = np.round(x)  # Most windows hold a tie.
    theirs = tensor(x).requires_grad_()
    y, indices = getattr(F, f"max_pool{len(window)}d")(
        theirs, window, dilation=dilation, return_indices=True, **options
    )
    got = sw.max_pool(x, window, dilation=dilation, return_indices=True, **options)
    assert_close(got[0], y.detach())
    np.testing.assert_array_equal(got[1], indices.numpy(), strict=True)

    def both(x):
        return sw.max_pool(x, window, dilation=dilation, **options), sw.avg_pool(x, window, **options)

    results = y, getattr(F, f"avg_pool{len(window)}d")(theirs, window, **options)
    dy = [normal(rng, tuple(result.shape), x.dtype, layout=None) for result in results]
    assert_close(sw.vjp(both, x)[1](dy)[0], *torch.autograd.grad(results, theirs, [*map(tensor, dy)]))


def test_the_index_of_minus_infinity_is_the_first_cell_and_never_padding():
    _, indices = sw.max_pool(np.full((1, 1, 4, 4), -np.inf), 3, padding=1, return_indices=True)
    assert indices.tolist() == [[[[0, 2], [8, 10]]]]


def test_ceil_mode_lets_a_window_be_longer_than_the_input():
    for pool in (sw.max_pool, sw.avg_pool):
        assert pool(np.ones((1, 1, 2)), 3, stride=2, ceil_mode=True).tolist() == [[[1]]]


def test_same_padding_may_be_given_for_each_axis():
    assert sw.avg_pool(np.ones((1, 1, 5)), 2, padding=("same",)).tolist() == [[[1, 1, 1]]]
