"""Functions that a user spells out become our own operations, and windows absorb the borders before them."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from common import assert_close, assert_gives, normal, steps, tensor
from oracle import assert_matches_pytorch, pulled_back
from terms import term_sizes
from torch.nn import functional as F
from torch_support import assert_same_story, compiled, fresh  # noqa: F401

import stridewise as sw
from stridewise.primitives.elementwise import Elementwise

SHAPE = (4, 5, 19)


def library(x):
    return torch if isinstance(x, torch.Tensor) else np


def sigmoid(x):
    return x.sigmoid() if library(x) is torch else sw.sigmoid(x)


def erf(x):
    """NumPy has none, so a traced array takes it as the front ends give it."""
    return x.erf() if library(x) is torch else x.apply(Elementwise("erf"))


def mean(x):
    return x.mean(-1, keepdim=True) if library(x) is torch else x.mean(-1, keepdims=True)


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) * 0.5


def gelu_tanh(x):
    return 0.5 * x * (1 + library(x).tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def hardswish(x):
    return x * (x + 3).clip(0, 6) / 6


def layer_norm(x):
    deviation = x - mean(x)
    return deviation / library(x).sqrt(mean(deviation**2) + 1e-5)


OURS = {
    silu: sw.silu,
    gelu: sw.gelu,
    gelu_tanh: partial(sw.gelu, approximate="tanh"),
    hardswish: sw.hardswish,
    layer_norm: partial(sw.layer_norm, normalized_shape=SHAPE[-1]),
}
# An operation that our form has, and that neither the spelled-out form nor its gradient has.
ONLY_IN_OURS = {silu: "silu", gelu_tanh: "sigmoid", layer_norm: "maximum"}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spelled", OURS)
def test_a_spelled_out_function_becomes_ours(rng, spelled, dtype):
    x = 3 * normal(rng, SHAPE, dtype)
    assert steps(spelled, x) == steps(OURS[spelled], x)
    assert_close(sw.compile(spelled)(x), spelled(tensor(x)), term_sizes(spelled, x))


@pytest.mark.cpu
@pytest.mark.parametrize("spelled", OURS)
def test_a_spelled_out_function_becomes_ours_under_torch_compile(rng, spelled):
    x = 3 * normal(rng, SHAPE)
    with sw.profile() as profile:
        y = compiled(spelled)(torch.from_numpy(x))
    assert_close(y.numpy(), spelled(tensor(x)), term_sizes(spelled, x))
    assert [step.name for step in profile.steps] == steps(OURS[spelled], x)


@pytest.mark.parametrize("spelled", OURS)
def test_it_stays_as_written_where_a_gradient_reads_its_inner_values(rng, spelled):
    """Our form would compute those values a second time."""
    x, dy = 3 * normal(rng, SHAPE), normal(rng, SHAPE)
    if label := ONLY_IN_OURS.get(spelled):
        assert label in " ".join(steps(spelled, x))
        assert label not in " ".join(steps(pulled_back(spelled), dy, x))
    else:  # Ours multiplies by a reciprocal, and so rounds differently.
        y, _ = sw.compile(pulled_back(spelled))(dy, x)
        assert not np.array_equal(y, sw.compile(spelled)(x))
    assert_matches_pytorch(rng, spelled, spelled, [x])


@pytest.mark.cpu
@pytest.mark.parametrize("spelled", OURS)
def test_gradients_are_right_under_torch_compile(spelled):
    def story(run):
        x = (3 * torch.randn(SHAPE, dtype=torch.float64)).requires_grad_()
        y = run(x)
        return y, torch.autograd.grad(y, x, torch.randn_like(y))

    assert_same_story(story, spelled)


def pooled(x, widths, activation=sw.relu, fill=0):
    padded = sw.pad(activation(x), [(0, 0), (0, 0), widths, widths], constant_values=fill)
    return sw.max_pool(padded, 3, stride=2)


def pooled_by_pytorch(x, widths, activation=F.relu, fill=0):
    return F.max_pool2d(F.pad(activation(x), widths * 2, value=fill), 3, 2)


def has_pad(fn, *args):
    return any("pad" in name for name in steps(fn, *args))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("widths", [(1, 1), (0, 1), (2, 2)])
def test_max_pool_absorbs_a_zero_border_around_a_relu(rng, widths, layout):
    x = normal(rng, (2, 5, 9, 12), layout=layout) - 1  # So that many windows hold only zeros.
    ours, theirs = partial(pooled, widths=widths), partial(pooled_by_pytorch, widths=widths)
    assert not has_pad(ours, x)
    assert_matches_pytorch(rng, ours, theirs, [x], modes=("eager", "compiled", "reference"))


@pytest.mark.parametrize(
    "options",
    [{"widths": (3, 3)}, {"widths": (1, 1), "fill": 0.5}, {"widths": (1, 1), "activation": lambda x: 2 * x}],
    ids=["a window in the border alone", "another fill", "no ReLU"],
)
def test_max_pool_keeps_a_border_that_can_win(rng, options):
    x = normal(rng, (2, 5, 9, 12)) - 1
    assert has_pad(partial(pooled, **options), x)
    assert_matches_pytorch(rng, partial(pooled, **options), partial(pooled_by_pytorch, **options), [x])


@pytest.mark.parametrize("scale", [1, 1e6])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_of_traced_arrays_and_their_gradients(rng, name, dtype, scale):
    x = scale * normal(rng, SHAPE, dtype)
    modes = "eager", "compiled", "reference"
    assert_matches_pytorch(rng, getattr(np, name), getattr(torch, name), [x], modes)


@pytest.mark.parametrize("function", [np.sin, np.cos])
def test_the_second_derivative_of_a_sine_or_cosine_is_its_negative(rng, function):
    x, slope = normal(rng, SHAPE, "f8"), sw.grad(lambda x: function(x).sum())
    assert_gives(-function(x), sw.compile(sw.grad(lambda x: slope(x).sum())), x)


@pytest.mark.parametrize("axes", [(1, 0, 0), (1, 1, 0), (1, 0, 1), (0, 1, 1)])
def test_deviations_from_different_means_are_no_layer_norm(rng, axes):
    def fn(x):
        d, e, f = (x - x.mean(axis, keepdims=True) for axis in axes)
        return d / np.sqrt(np.mean(e * f, 1, keepdims=True) + 10)

    x = normal(rng, (6, 6))
    assert_gives(fn(x.astype(np.float64)), sw.compile(fn), x)
