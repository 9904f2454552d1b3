"""affine_grid and rotate."""

import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F
from common import assert_gives, normal, tensor
from oracle import pulled_back
from PIL import Image

import stridewise as sw

pytestmark = pytest.mark.kernels


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize(
    ("size", "aligns"), [((2, 3, 5, 9), False), ((2, 1, 1, 4), True), ((1, 1, 2, 3, 4), True)]
)
def test_affine_grid_follows_pytorch(rng, size, aligns):
    theta = normal(rng, (size[0], len(size) - 2, len(size) - 1), layout=None)
    grid = F.affine_grid(theirs := tensor(theta).requires_grad_(), size, aligns)
    dy = normal(rng, grid.shape)
    function = pulled_back(lambda theta: sw.affine_grid(theta, size, align_corners=aligns))
    got = function(dy, theta)
    assert got[0].flags.c_contiguous
    assert_gives((grid.detach(), *torch.autograd.grad(grid, theirs, tensor(dy))), function, dy, theta)


@pytest.mark.parametrize(
    ("angle", "options"), [(33, {}), (-100.5, {"center": (2, 5.5)}), (25, {"expand": True})]
)
def test_rotate_picks_the_pixels_that_pillow_does(rng, angle, options):
    x = normal(rng, (1, 2, 7, 10), layout=None)
    planes = [Image.fromarray(x[0, c].copy()).rotate(angle, fillcolor=c + 5, **options) for c in range(2)]
    assert np.array_equal(sw.rotate(x, angle, fill=[5, 6], **options)[0], planes)


def test_rotate_blends_as_scipy_does(rng):
    x = normal(rng, (2, 3, 7, 10), layout=None)
    want = scipy.ndimage.rotate(x.astype(float), 200, (2, 3), reshape=False, order=1, mode="grid-constant")
    assert_gives(want, sw.rotate, x, 200, interpolation="bilinear")


def test_each_image_has_its_own_angle_and_quarter_turns_move_pixels(rng):
    x = normal(rng, (4, 2, 6, 6))
    want = np.stack([np.rot90(image, turns, (1, 2)) for turns, image in enumerate(x)])
    assert (sw.rotate(x, [0, 90, 180, -90]) == want).all()
    assert (sw.rotate(x[..., :4], 90, expand=True) == np.rot90(x[..., :4], 1, (2, 3))).all()


def test_the_angle_has_a_gradient(rng):
    x, dy = normal(rng, (2, 1, 2, 8, 9), np.float64)

    def loss(angle):
        return (sw.rotate(x, angle, interpolation="bicubic") * dy).sum()

    assert np.isclose(sw.grad(loss)(20.0), (loss(20 + 1e-5) - loss(20 - 1e-5)) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.affine_grid(x[:, 0], x.shape), r"needs \(2, 2, 3\)"),
        (lambda x: sw.affine_grid(x[:, 0], (2, 3)), "must be .batch, channels"),
        (lambda x: sw.rotate(x[0], 5), "height, width"),
        (lambda x: sw.rotate(x, [1, 2, 3]), "`angle` has shape"),
        (lambda x: sw.rotate(x, [1, 2], expand=True), "decides a shape"),
        (lambda x: sw.rotate(x, 5, expand=True, center=(1, 1)), "takes no center"),
        (lambda x: sw.rotate(x, 5, interpolation="area"), "is unknown"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((2, 3, 4, 4), np.float32))
