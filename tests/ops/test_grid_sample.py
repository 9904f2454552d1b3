"""`grid_sample` in every mode, border and rank."""

from functools import partial

import numpy as np
import pytest
import torch.nn.functional as F
from common import assert_close, assert_gives, laid_out, normal, pick
from oracle import assert_matches_pytorch, draw_image

import stridewise as sw

pytestmark = pytest.mark.kernels

MODES, BORDERS = ["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"]


def grid_sample(x, grid, **options):
    """PyTorch's, which takes a line as an image of one row."""
    if x.ndim == 3:
        return F.grid_sample(x[:, :, None], F.pad(grid[:, None], (0, 1)), **options)[:, :, 0]
    return F.grid_sample(x, grid, **options)


def draw_grid(rng, x):
    """Some points lie outside, and some of those are reflected twice."""
    rank = x.ndim - 2
    shape = len(x), *rng.integers(1, (40, 12, 6)[rank - 1], size=rank), rank
    return laid_out(rng, (rng.uniform(-1.2, 1.2, shape) * rng.choice([1, 1, 4], shape)).astype(x.dtype))


@pytest.mark.draws(1)
@pytest.mark.parametrize("padding_mode", BORDERS)
@pytest.mark.parametrize("mode", MODES)
def test_values_and_gradients_match_pytorch(rng, mode, padding_mode):
    x = draw_image(rng, pick(rng, 1, 2, 2) if mode == "bicubic" else pick(rng, 1, 2, 3), least=2)
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": pick(rng, False, True)}
    ours, theirs = partial(sw.grid_sample, **options), partial(grid_sample, **options)
    assert_matches_pytorch(rng, ours, theirs, [x, draw_grid(rng, x)])


def test_a_cubic_volume_is_the_product_of_its_axes(rng):
    """PyTorch has no cubic mode for volumes."""
    line, image = normal(rng, (1, 2, 4), "f8"), normal(rng, (1, 2, 5, 6), "f8")
    grid = rng.uniform(-1.2, 1.2, (1, 1, 1, 9, 3))
    sample = partial(sw.compile(sw.grid_sample, reference=True), mode="cubic")
    want = sample(line, grid[:, 0, 0, :, 2:])[:, :, None] * sample(image, grid[:, 0, ..., :2])
    assert_gives(want[:, :, None], sample, line[..., None, None] * image[:, :, None], grid)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", BORDERS)
def test_pixel_centres_edges_and_a_single_pixel_go_as_in_pytorch(rng, padding_mode, align_corners):
    """Ties in rounding, and the kinks of the gradient."""
    points = np.arange(-3, 3.1, 0.125)
    grid = np.stack([points, points[::-1]], -1)[None, None]
    x = normal(rng, (1, 2, 1, 5 if align_corners else 4), "f8")
    for mode in MODES:
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        ours, theirs = partial(sw.grid_sample, **options), partial(grid_sample, **options)
        assert_matches_pytorch(rng, ours, theirs, [x, grid], ["reference"])


@pytest.mark.parametrize("padding_mode", BORDERS)
def test_a_wild_grid_reads_nothing_outside_x(rng, padding_mode):
    x = laid_out(rng, np.full((1, 1, 5), 2, np.float32), "first")
    grid = np.float32([0, 1e30, -1e30, 3e9, np.inf, -np.inf, np.nan])[None, :, None]
    y = sw.grid_sample(x, grid, padding_mode=padding_mode)
    assert y[0, 0, :4].tolist() == ([2, 0, 0, 0] if padding_mode == "zeros" else [2] * 4)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_point_that_is_not_finite_is_not_taken_for_one_outside(mode):
    grid = np.array([[[np.nan], [np.inf], [1e30], [0]]])
    assert_close(sw.grid_sample(np.ones((1, 1, 5)), grid, mode=mode), [[[np.nan, np.nan, 0, 1]]])


def test_a_nan_at_the_edge_does_not_leak_into_the_zeros_beyond():
    x, grid = np.array([[[np.nan, 1, 1, np.inf]]]), np.array([[[-2], [-0.9], [0], [0.9], [2]]])
    assert_close(sw.grid_sample(x, grid), [[[0, np.nan, 1, np.inf, 0]]])


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ((2, 4, 4, 3), {}, r"grid.*\(2, 4, 4, 3\)"),
        ((3, 4, 4, 2), {}, r"grid.*\(3, 4, 4, 2\)"),
        ((2, 4, 2), {}, r"grid.*\(2, 4, 2\)"),
        ((2, 4, 4, 2), {"mode": "area"}, "'area' is unknown.*nearest"),
        ((2, 4, 4, 2), {"padding_mode": "wrap"}, "'wrap' is unknown.*reflection"),
    ],
)
def test_bad_arguments_name_their_cause(grid, options, message):
    with pytest.raises(ValueError, match=message):
        sw.grid_sample(np.ones((2, 1, 5, 5)), np.zeros(grid), **options)
