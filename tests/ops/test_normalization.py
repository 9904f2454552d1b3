"""Group, instance and layer norm."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_gives, laid_out, normal, pick, tensor
from oracle import assert_matches_pytorch, draw_image, pulled_back
from terms import term_sizes

import stridewise as sw

pytestmark = pytest.mark.kernels

# Each takes the library, which spells these alike.
NORMS = {
    "group": lambda library, x: library.group_norm(x, 2),
    "instance": lambda library, x: library.instance_norm(x),
    "layer": lambda library, x: library.layer_norm(x, x.shape[2:]),
}


def assert_norm_matches_pytorch(rng, name, x, affine_shape, *args):
    """With a weight, a bias, both or neither."""
    names, eps = pick(rng, (), ("weight",), ("bias",), *[("weight", "bias")] * 2), pick(rng, 1e-5, 0.1)
    affine = [normal(rng, affine_shape, x.dtype, layout=None) for _ in names]

    def ours(x, *affine):
        return getattr(sw, name)(x, *args, **dict(zip(names, affine)), eps=eps)

    def theirs(x, *affine):  # Its group norm has no gradient for a bias without a weight.
        given = {"weight": tensor(np.ones(affine_shape))} | dict(zip(names, affine))
        y = getattr(F, name)(x.contiguous(), *args, **given, eps=eps)
        y.register_hook(lambda dy: dy.contiguous())  # Its instance norm may misread a channels-last dy.
        return y

    assert_matches_pytorch(rng, ours, theirs, [x, *affine])


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_group_norm_matches_pytorch(rng, rank):
    groups = pick(rng, 1, 2, 3, 8)
    x = draw_image(rng, rank, channels=groups * pick(rng, 1, 2, 5), least=4)
    assert_norm_matches_pytorch(rng, "group_norm", x, x.shape[1], groups)


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_instance_norm_matches_pytorch(rng, rank):
    x = draw_image(rng, rank, least=4)
    assert_norm_matches_pytorch(rng, "instance_norm", x, x.shape[1])


@pytest.mark.draws(1)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_layer_norm_matches_pytorch(rng, axes):
    x = draw_image(rng, pick(rng, 1, 2), least=4)
    assert_norm_matches_pytorch(rng, "layer_norm", x, x.shape[-axes:], x.shape[-axes:])


def test_rows_of_features_need_no_spatial_axis(rng):
    x = normal(rng, (3, 8))
    assert_gives(F.group_norm(tensor(x), 2), sw.group_norm, x, 2)
    assert_gives(F.layer_norm(tensor(x), [8]), sw.layer_norm, x, 8)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", NORMS)
def test_statistics_stay_accurate_far_from_zero_and_nan_stays_in_its_group(rng, name, layout):
    x = laid_out(rng, rng.standard_normal((3, 4, 70, 90), np.float32) + 1e4, layout)
    x[1] = 1e10
    x[2, 0, 0, 0], x[2, 3, 5, 7] = np.nan, pick(rng, 1e4, np.inf)
    y = NORMS[name](sw, x)
    assert not y[1].any()
    centred = x[::2] - 1e4
    assert_close(
        y[::2], NORMS[name](F, tensor(centred).contiguous()), term_sizes(partial(NORMS[name], sw), centred)
    )


@pytest.mark.parametrize("name", NORMS)
def test_an_outlier_in_the_first_element_costs_the_others_no_accuracy(rng, name):
    x = normal(rng, (3, 4, 70, 90))
    x[:, :, 0, 0] = 300
    moved = x[..., ::-1]  # Where the outlier is not first, and so cannot be taken for a term of the others.
    sizes = term_sizes(partial(NORMS[name], sw), moved)[..., ::-1]
    assert_close(NORMS[name](sw, x), NORMS[name](F, tensor(x)), sizes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.group_norm(x, 4), "6.*4|4.*6"),
        (lambda x: sw.group_norm(x, 0), "num_groups.*0"),
        (lambda x: sw.group_norm(x, 2, np.ones(2)), r"weight.*\(2,\).*6 channels"),
        (lambda x: sw.instance_norm(x, None, np.ones(5)), r"bias.*\(5,\).*6 channels"),
        (lambda x: sw.instance_norm(x[:, :, 0]), r"\(2, 6\)"),
        (lambda x: sw.layer_norm(x, (6,)), r"normalized_shape.*\(2, 6, 5\)"),
        (lambda x: sw.layer_norm(x, (6, 5), np.ones(5)), r"weight.*\(5,\).*\(6, 5\)"),
    ],
)
def test_impossible_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 6, 5)))


def test_rms_norm_follows_pytorch(rng):
    x, weight = normal(rng, (3, 4, 19), layout=None), normal(rng, (4, 19))
    theirs, dy = [tensor(a).requires_grad_() for a in (x, weight)], normal(rng, x.shape)
    y = F.rms_norm(theirs[0], (4, 19), theirs[1], eps=0.1)
    function = pulled_back(lambda x, weight: sw.rms_norm(x, (4, 19), weight, eps=0.1))
    want = y.detach(), *torch.autograd.grad(y, theirs, tensor(dy))
    assert_gives(want, function, dy, x, weight)
    for dtype, scale in ((np.float16, 1e-3), (np.float32, 1e-4), (np.float64, 1e-8)):  # Where `eps` shows.
        small = np.array(x * scale, dtype)
        assert_close(sw.rms_norm(small, 19), F.rms_norm(torch.from_numpy(small), (19,)))
