import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_gives, assert_matches_reference, normal, tensor

import stridewise as sw

pytestmark = pytest.mark.kernels

NAMES = [
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"),
    *("hardsigmoid", "hardswish", "hardtanh", "tanh", "softplus", "softsign", "logsigmoid"),
    *("hardshrink", "softshrink", "rrelu"),
]


def slope_of(y, x):
    return torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_pytorch_at_every_magnitude(rng, name, dtype):
    special = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, 88, -88, 200, -200, 1e30, -1e30]
    x = np.concatenate([special, rng.standard_normal(999) * 4, special]).astype(dtype)
    theirs = tensor(x).requires_grad_()
    want = getattr(F, name)(theirs)
    # No tail may lose more digits than x's last bit moves. Only gelu's does, as PyTorch's: it is 1 + erf.
    sizes = (tensor(x) * (1 if name == "gelu" else slope_of(want, theirs))).abs().nan_to_num(posinf=0).numpy()
    for got in (getattr(sw, name)(x), sw.compile(getattr(sw, name), reference=True)(x)):
        assert got.dtype == dtype
        assert_close(got, want.detach(), sizes)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["elu", "selu", "celu", "silu", "mish", "sigmoid", "softplus", "logsigmoid"])
def test_a_slope_keeps_its_digits_in_the_tail(name, dtype):
    x = np.linspace(3, 60, 40, dtype=dtype) * (1 if name == "logsigmoid" else -1)
    theirs = tensor(x).requires_grad_()
    want = slope_of(getattr(F, name)(theirs), theirs).numpy()
    assert_close(sw.grad(lambda x: getattr(sw, name)(x).sum())(x), want, sizes=abs(x * want))


@pytest.mark.parametrize("name", NAMES)
def test_conv_takes_an_activation_by_name(rng, name):
    x, w = normal(rng, (1, 16, 9)), normal(rng, (16, 16, 1))
    assert_gives(getattr(F, name)(F.conv1d(tensor(x), tensor(w))), sw.conv, x, w, activation=name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("leaky_relu", {"negative_slope": 0.3}),
        ("elu", {"alpha": 2.0}),
        ("celu", {"alpha": 0.5}),
        ("gelu", {"approximate": "tanh"}),
        ("hardtanh", {"min_val": -0.5, "max_val": 2}),
        ("softplus", {"beta": 3.0, "threshold": 2.0}),
        ("hardshrink", {"lambd": 0.25}),
        ("softshrink", {"lambd": 0.25}),
        ("tanhshrink", {}),
        ("threshold", {"threshold": 0.25, "value": -3.0}),
        ("rrelu", {"lower": 0.25, "upper": 0.75}),
    ],
)
def test_arguments_mean_what_pytorchs_do(rng, name, options):
    x = normal(rng, (7, 11))
    want = getattr(F, name)(tensor(x), **options)
    assert_gives(want, getattr(sw, name), x, **options)
    assert_gives(want, sw.compile(getattr(sw, name)), x, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_has_a_gradient_far_from_zero(approximate, dtype):
    x = np.array([40, 1e30, np.finfo(dtype).max], dtype)
    slopes = sw.grad(lambda x: sw.gelu(x, approximate).sum())
    assert_close(slopes(x), [1, 1, 1])
    assert_close(slopes(-x), [0, 0, 0])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("hardshrink", ()), ("softshrink", ()), ("tanhshrink", ()), ("threshold", (0.5, 3.0))],
)
def test_kinks_and_special_values_are_pytorchs(name, arguments):
    x = np.array([-np.inf, -2, -0.5, 0, 0.5, 2, np.inf, np.nan], np.float32)
    theirs = tensor(x).requires_grad_()
    want = getattr(F, name)(theirs, *arguments)
    y, pullback = sw.vjp(lambda x: getattr(sw, name)(x, *arguments), x)
    assert_close(y, want.detach(), abs(x))
    assert_close(pullback(np.ones_like(x))[0][:-1], slope_of(want, theirs)[:-1], 1)


def test_rrelu_draws_a_slope_for_each_value_from_its_seed():
    x = np.tile(np.float32([-1, 1]), 5000)
    y, pullback = sw.vjp(lambda x: sw.rrelu(x, 0.1, 0.5, seed=3), x)
    assert (y[1::2] == 1).all()
    assert np.allclose(np.sort(-y[::2]), np.linspace(0.1, 0.5, 5000), atol=0.01)
    assert (pullback(x)[0] == y).all()
    drawn = sw.compile(lambda seed: sw.rrelu(x, 0.1, 0.5, seed=seed))
    assert_close(drawn(np.array(3)), y)
    assert (drawn(np.array(4)) != y).mean() > 0.49
    with pytest.raises(ValueError, match="swap them"):
        sw.rrelu(x, 0.5, 0.1)
    with pytest.raises(ValueError, match="at least 0"):
        sw.softshrink(x, -1)


def test_prelu_and_glu(rng):
    x = normal(rng, (2, 6, 4, 10), layout="last")
    for slopes in (normal(rng, 6), normal(rng, 1)):
        assert_close(sw.prelu(x, slopes), F.prelu(tensor(x), tensor(slopes)))
    for axis in (1, -1):
        assert_close(sw.glu(x, axis), F.glu(tensor(x), axis))
    with pytest.raises(sw.ShapeError, match="must be even"):
        sw.glu(np.ones(3))


@pytest.mark.parametrize("layout", ["first", "last", "sliced"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_the_softmax_family(rng, name, axis, layout):
    x = normal(rng, (3, 37, 5, 70), layout=layout)
    x *= 30
    assert_matches_reference(getattr(sw, name), x, axis, want=getattr(torch, name)(tensor(x), axis))


def test_the_softmax_family_at_infinity():
    assert np.isnan(sw.softmax([np.inf, 1])).all()
    assert sw.softmax([1e4, -np.inf]).tolist() == [1, 0]
    assert sw.logsumexp([[np.inf, 1], [-np.inf, -np.inf]]).tolist() == [np.inf, -np.inf]
    assert sw.softmax(np.ones((2, 0))).shape == (2, 0)


@pytest.mark.parametrize("shape", [(4, 19), (2, 19, 33), (2, 19, 5, 6), (0, 19, 3)])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_batch_norm(rng, shape, layout):
    x, (mean, weight, bias) = normal(rng, shape, layout=layout), normal(rng, (3, 19))
    variance = rng.uniform(0.1, 2, 19)
    for affine in ((), (weight,), (weight, bias), (None, bias)):
        want = F.batch_norm(*map(tensor, (x, mean, variance, *affine)), eps=0.01)
        assert_gives(want, sw.batch_norm, x, mean, variance, *affine, eps=0.01)
    with pytest.raises(sw.ShapeError, match=r"running_var.*\(18,\).*19 channels"):
        sw.batch_norm(x, mean, variance[1:])
