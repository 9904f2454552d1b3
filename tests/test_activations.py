import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_matches_reference, normal, tensor

import stridewise as sw

pytestmark = pytest.mark.kernels

NAMES = [
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"),
    *("hardsigmoid", "hardswish", "hardtanh", "tanh", "softplus", "softsign", "logsigmoid"),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_pytorch_at_every_magnitude(rng, name, dtype):
    special = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, 88, -88, 200, -200, 1e30, -1e30]
    x = np.concatenate([special, rng.standard_normal(999) * 4, special]).astype(dtype)
    eps, want = np.finfo(dtype).eps, getattr(F, name)(tensor(x)).numpy()
    for got in (getattr(sw, name)(x), sw.compile(getattr(sw, name), reference=True)(x)):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, want, rtol=8 * eps, atol=4 * eps)


@pytest.mark.parametrize("name", NAMES)
def test_conv_takes_an_activation_by_name(rng, name):
    x, w = normal(rng, (1, 16, 9)), normal(rng, (16, 16, 1))
    assert_close(sw.conv(x, w, activation=name), getattr(F, name)(F.conv1d(tensor(x), tensor(w))))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("leaky_relu", {"negative_slope": 0.3}),
        ("elu", {"alpha": 2.0}),
        ("celu", {"alpha": 0.5}),
        ("gelu", {"approximate": "tanh"}),
        ("hardtanh", {"min_val": -0.5, "max_val": 2}),
        ("softplus", {"beta": 3.0, "threshold": 2.0}),
    ],
)
def test_arguments_mean_what_pytorchs_do(rng, name, options):
    x = normal(rng, (7, 11))
    want = getattr(F, name)(tensor(x), **options)
    assert_close(getattr(sw, name)(x, **options), want)
    assert_close(sw.compile(getattr(sw, name))(x, **options), want)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_has_a_gradient_far_from_zero(approximate, dtype):
    x = np.array([40, 1e30, np.finfo(dtype).max], dtype)
    slopes = sw.grad(lambda x: sw.gelu(x, approximate).sum())
    assert_close(slopes(x), [1, 1, 1])
    np.testing.assert_allclose(slopes(-x), 0, atol=1e-30)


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
    assert_close(assert_matches_reference(getattr(sw, name), x, axis), getattr(torch, name)(tensor(x), axis))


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
        assert_close(sw.batch_norm(x, mean, variance, *affine, eps=0.01), want)
    with pytest.raises(sw.ShapeError, match=r"running_var.*\(18,\).*19 channels"):
        sw.batch_norm(x, mean, variance[1:])
