from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_gives, assert_matches_reference, normal, pick, run_python, tensor
from oracle import assert_matches_pytorch, draw_image
from terms import DRIFT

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
    assert_matches_reference(lambda x: sw.max_pool(x, window, dilation=dilation, **options), x, want=want)


@pytest.mark.draws(30)
def test_avg_pool_matches_pytorch_and_the_reference(rng):
    x, window, _, options = draw_case(rng, (1,))
    options["count_include_pad"] = bool(rng.integers(2))
    want = getattr(F, f"avg_pool{len(window)}d")(tensor(x), window, **options)
    assert_matches_reference(lambda x: sw.avg_pool(x, window, **options), x, want=want)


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
    with pytest.raises(sw.ShapeError, match=r"window of 9 elements.*length 8"):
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
    want = torch.autograd.grad(results, theirs, [*map(tensor, dy)])
    assert_gives(want, lambda x, dy: sw.vjp(both, x)[1](dy), x, dy)


def test_the_index_of_minus_infinity_is_the_first_element_and_never_padding():
    _, indices = sw.max_pool(np.full((1, 1, 4, 4), -np.inf), 3, padding=1, return_indices=True)
    assert indices.tolist() == [[[[0, 2], [8, 10]]]]


def test_ceil_mode_lets_a_window_be_longer_than_the_input():
    for pool in (sw.max_pool, sw.avg_pool):
        assert pool(np.ones((1, 1, 2)), 3, stride=2, ceil_mode=True).tolist() == [[[1]]]


def test_same_padding_may_be_given_for_each_axis():
    assert sw.avg_pool(np.ones((1, 1, 5)), 2, padding=("same",)).tolist() == [[[1, 1, 1]]]


@pytest.mark.draws(1)
@pytest.mark.parametrize("norm_type", [1, 2, 3, 1.5])
def test_lp_pool_matches_pytorch(rng, norm_type):
    x, window, _, options = draw_case(rng, (1,))
    if norm_type in (3, 1.5):  # A negative sum has no root.
        x[...] = abs(x) + 0.1
    options = {"norm_type": norm_type, "kernel_size": window, "stride": options["stride"]}
    options["ceil_mode"] = pick(rng, False, True)
    theirs = getattr(F, f"lp_pool{len(window)}d")
    if len(window) == 1:  # It takes no list.
        options |= {name: options[name][0] for name in ("kernel_size", "stride") if options[name]}
    assert_matches_pytorch(rng, partial(sw.lp_pool, **options), partial(theirs, **options), [x])


def test_lp_pool_pads_with_zeros_and_dilates(rng):
    def theirs(x):
        return F.conv2d(x * x, x.new_ones(3, 1, 3, 3), groups=3, **options).sqrt()

    options = {"stride": 2, "padding": 1, "dilation": (1, 2)}
    assert_matches_pytorch(rng, lambda x: sw.lp_pool(x, 2, 3, **options), theirs, [normal(rng, (2, 3, 7, 9))])


def test_lp_pool_has_a_zero_gradient_where_a_window_is_all_zeros():
    dx = sw.grad(lambda x: sw.lp_pool(x, 2, 2).sum())(np.array([[[0.0, 0, 3, 4]]]))
    assert_close(dx, [[[0, 0, 0.6, 0.8]]])


def draw_adaptive_case(rng, rank):
    """Sizes that divide the input's, sizes that do not, and larger ones."""
    x = draw_image(rng, rank)
    sizes = [
        pick(rng, 1, -(-n // 2), int(rng.integers(1, n + 4)), None if rank > 1 else 3) for n in x.shape[2:]
    ]
    return x, sizes


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_adaptive_pooling_matches_pytorch(rng, name, rank):
    x, sizes = draw_adaptive_case(rng, rank)
    x[...] = np.round(x * 2)  # Many windows hold a tie.
    ours, theirs = getattr(sw, name), getattr(F, f"{name}{rank}d")
    assert_matches_pytorch(rng, lambda x: ours(x, sizes), lambda x: theirs(x, sizes), [x])


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_adaptive_pooling_finds_pytorchs_indices_and_keeps_nan_in_its_windows(rng, rank):
    x, sizes = draw_adaptive_case(rng, rank)
    x[...] = np.round(x)
    x[0, 0] = -np.inf
    for value in (np.nan, np.inf):
        x[tuple(rng.integers(x.shape))] = value
    y, indices = sw.adaptive_max_pool(x, sizes, return_indices=True)
    want = getattr(F, f"adaptive_max_pool{rank}d")(tensor(x), sizes, return_indices=True)
    assert_close(y, want[0])
    np.testing.assert_array_equal(indices, want[1].numpy(), strict=True)
    assert_gives(getattr(F, f"adaptive_avg_pool{rank}d")(tensor(x), sizes), sw.adaptive_avg_pool, x, sizes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.lp_pool(x, 0, 2), "norm_type.*0"),
        (lambda x: sw.adaptive_avg_pool(x, -1), "output_size.*-1"),
        (lambda x: sw.adaptive_max_pool(x, (2, 2, 2)), r"output_size.*\(2, 2, 2\)"),
        (lambda x: sw.adaptive_max_pool(x[:, :, :0], 2), r"\(1, 1, 0, 8\)"),
    ],
)
def test_impossible_norms_and_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 1, 8, 8)))


def test_a_window_of_millions_of_elements_does_not_drift():
    y = sw.adaptive_avg_pool(np.full((1, 1, 2_000_001), 0.1, np.float32), 2)
    assert_close(y, [[[0.1, 0.1]]], sizes=DRIFT * 0.1)


def test_an_element_that_an_edge_repeats_gets_each_windows_gradient_once():
    x = np.random.default_rng(0).standard_normal((2, 8, 8, 16), np.float32).transpose(0, 3, 1, 2)
    widths = [(0, 0), (0, 0), (1, 1), (1, 1)]
    gradient = sw.grad(lambda x: sw.max_pool(sw.pad(x, widths, "edge"), 3, stride=2).sum())
    assert_close(sw.compile(gradient)(x), sw.compile(gradient, reference=True)(x))


@pytest.mark.cpu
def test_one_channel_in_vectors_of_two_lanes_has_its_gradient():
    code = "print(sw.grad(lambda x: sw.max_pool(x, 3).sum())(np.array([[[1.0, 5, 2]]])).tolist())"
    assert run_python(code, STRIDEWISE_ISA="generic").stdout.strip() == "[[[0.0, 1.0, 0.0]]]"
