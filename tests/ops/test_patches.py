"""Operations that move elements between space and channels: the pixel shuffles, `unfold` and `fold`."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import normal, pick, tensor
from oracle import assert_matches_pytorch, draw_image

import stridewise as sw

pytestmark = pytest.mark.kernels


def strided_slices(x, starts, steps, lengths):
    cuts = [slice(start, start + step * (n - 1) + 1, step) for start, step, n in zip(starts, steps, lengths)]
    return x[(..., *cuts)]


def pixel_unshuffle(x, factor):
    """PyTorch's for images, and the same definition for other ranks."""
    rank = x.ndim - 2
    if rank == 2:
        return F.pixel_unshuffle(x, factor)
    lengths, phases = [n // factor for n in x.shape[2:]], itertools.product(range(factor), repeat=rank)
    parts = [strided_slices(x, phase, [factor] * rank, lengths) for phase in phases]
    return torch.stack(parts, 2).flatten(1, 2)


def unfold(x, kernel_size, dilation, padding, stride):
    """Likewise."""
    if x.ndim == 4:
        return F.unfold(x, kernel_size, dilation, padding, stride)
    x = F.pad(x, [width for width in reversed(padding) for _ in "<>"])
    lengths = [
        (n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(x.shape[2:], kernel_size, dilation, stride)
    ]
    taps = itertools.product(*(range(0, k * d, d) for k, d in zip(kernel_size, dilation)))
    return torch.stack([strided_slices(x, tap, stride, lengths).flatten(2) for tap in taps], 2).flatten(1, 2)


def adjoint(function, x):
    """Of a linear function, for arrays like `x`."""
    x = tensor(x).requires_grad_()
    return lambda y: torch.autograd.grad(function(x), x, y, create_graph=True)[0]


def assert_both_directions_match(rng, forward, backward, theirs, x):
    assert_matches_pytorch(rng, forward, theirs, [x])
    y = normal(rng, tuple(theirs(tensor(x)).shape), x.dtype, layout=None)
    assert_matches_pytorch(rng, backward, adjoint(theirs, x), [y])


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_pixel_shuffles_match_pytorch(rng, rank):
    factor = pick(rng, 1, 2, 2, 3)
    lengths = factor * rng.integers(1, (30, 12, 4)[rank - 1], size=rank)
    x = normal(rng, (pick(rng, 1, 2), pick(rng, 1, 3, 17), *lengths), pick(rng, "f4", "f8"), layout=None)
    functions = sw.pixel_unshuffle, sw.pixel_shuffle, pixel_unshuffle
    assert_both_directions_match(rng, *(partial(function, factor=factor) for function in functions), x)


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_unfold_and_fold_match_pytorch(rng, rank):
    choices = {"kernel_size": (1, 2, 3), "dilation": (1, 1, 2), "padding": (0, 1, 3), "stride": (1, 2, 3)}
    options = {name: [pick(rng, *values) for _ in range(rank)] for name, values in choices.items()}
    x = draw_image(rng, rank, least=5)
    fold = partial(sw.fold, output_size=x.shape[2:], **options)
    assert_both_directions_match(rng, partial(sw.unfold, **options), fold, partial(unfold, **options), x)


def test_fold_makes_an_image_unless_a_tuple_tells_the_rank():
    counts = sw.fold(np.ones((1, 4, 4)), 3, 2)
    assert counts.tolist() == [[[[1, 2, 1], [2, 4, 2], [1, 2, 1]]]]
    assert sw.fold(np.ones((1, 2, 2)), 3, 2, stride=(1,)).tolist() == [[[1, 2, 1]]]


def test_a_nan_is_moved_and_never_spread(rng):
    x = normal(rng, (1, 4, 6, 6))
    x[0, 1, 2, 3] = np.nan
    patches = sw.unfold(x, 3, padding=1)
    assert np.isnan(patches).sum() == 9
    np.testing.assert_array_equal(np.isnan(sw.fold(patches, 6, 3, padding=1)), np.isnan(x))
    np.testing.assert_array_equal(sw.pixel_unshuffle(sw.pixel_shuffle(x, 2), 2), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.pixel_shuffle(np.ones((1, 6, 2, 2)), 2), "6.*4|4.*6"),
        (lambda: sw.pixel_shuffle(np.ones((1, 4, 2, 2)), 0), "factor.*0"),
        (lambda: sw.pixel_unshuffle(np.ones((1, 1, 4, 5)), 2), "5.*2|2.*5"),
        (lambda: sw.unfold(np.ones((1, 1, 4, 4)), 5), "5 elements.*length 4"),
        (lambda: sw.unfold(np.ones((1, 1, 4, 4)), (2, 2, 2)), r"kernel_size.*\(2, 2, 2\)"),
        (lambda: sw.fold(np.ones((1, 4, 5)), 3, 2), "5.*4|4.*5"),
        (lambda: sw.fold(np.ones((1, 5, 4)), 3, 2), "5.*4|4.*5"),
        (lambda: sw.fold(np.ones((1, 4, 2, 2)), 3, 2), r"\(1, 4, 2, 2\)"),
    ],
)
def test_impossible_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("lengths", "window"), [((12, 35), (4, 7)), ((6, 16), (1, 2)), ((3, 5), (1, 1))])
def test_windows_that_tile_the_image_fold_back_into_it(rng, lengths, window):
    x = rng.standard_normal((2, 3, *lengths))
    columns = sw.unfold(x, window, stride=window)
    y = sw.fold(columns, lengths, window, stride=window)
    np.testing.assert_array_equal(y, x)
    assert not np.shares_memory(y, columns)
