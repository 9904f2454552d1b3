"""The kernel language's own exp, log and the rest, and its 16-bit floats."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import stridewise as sw
from stridewise.primitives.elementwise import elementwise

pytestmark = pytest.mark.kernels


def erf(x):
    return x.with_node(elementwise("erf", x.node))


def every_magnitude(rng, dtype):
    info = np.finfo(dtype)
    anything = rng.integers(0, 256, 100_000 * info.bits // 8, np.uint8).view(dtype)
    edges = [
        0,
        1,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        np.log(info.max),
        np.log(info.tiny),
    ]
    ranges = [rng.uniform(-limit, limit, 50_000) for limit in (1, 8, 1.2 * np.log(info.max))]
    return np.concatenate([anything, *(np.array(x, dtype) for x in (edges, np.negative(edges), *ranges))])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sqrt, erf])
def test_within_4_ulp(rng, function, dtype):
    with np.errstate(all="ignore"):
        x = every_magnitude(rng, dtype)
        exact = (
            scipy.special.erf(x.astype(np.float64)) if function is erf else function(x.astype(np.longdouble))
        )
        want, got = exact.astype(dtype), sw.compile(function)(x)
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
        assert (abs(got - exact) / np.spacing(abs(want)))[finite].max() <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_power_and_its_special_cases(dtype):
    values = np.array([0, 0.3, 0.5, 1, 2, 3, 7.5, 2.0**60, np.inf, np.nan], dtype)
    x = np.concatenate([values, -values])
    with np.errstate(all="ignore"):
        want = x[:, None] ** x
    np.testing.assert_allclose(
        sw.compile(np.power)(x[:, None], x), want, rtol=2e-7 if dtype is np.float32 else 1e-13
    )


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_convert_exactly(rng, half):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(sw.compile(lambda x: x.astype(np.float32))(every), wide)
        x = np.concatenate([wide, wide[:-1] / 2 + wide[1:] / 2, every_magnitude(rng, np.float32)])
        got = sw.compile(lambda x: x.astype(half))(x)
        np.testing.assert_array_equal(got.astype(np.float32), x.astype(half).astype(np.float32))
