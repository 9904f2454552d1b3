"""The kernel language's own exp, log and the rest, and its 16-bit floats."""

import ml_dtypes
import numpy as np
import pytest
from measure_error import DTYPES, FUNCTIONS, arguments, every_magnitude, ulp_errors

import stridewise as sw
from stridewise.lang import functions
from stridewise.lang.builder import Builder
from stridewise.lang.memory import Pointer

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_within_4_ulp(rng, function, dtype):
    if np.finfo(np.longdouble).eps == np.finfo(dtype).eps:
        pytest.skip("this platform has no wider type to hold the exact values")
    assert ulp_errors(function, *arguments(function, rng, dtype, 100_000)).max() <= 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_special_cases_of_power(dtype):
    info = np.finfo(dtype)
    near_1, last_odd = [1 - info.epsneg, 1 + info.eps], 2 / info.eps - 1
    extremes = [info.smallest_subnormal, info.tiny, last_odd, 2.0**60, info.max, np.inf, np.nan]
    values = np.array([0, 0.3, 0.5, 1, 2, 3, 7.5, *near_1, *extremes], dtype)
    x = np.concatenate([values, -values])
    assert ulp_errors(np.power, x[:, None], x).max() <= 4


def test_a_float32_power_needs_no_float64():
    k = Builder()
    x = Pointer(k.parameter(), "float32")
    x.store(functions.power(x.load(), (x + 1).load()))
    assert "float32" in repr(k.program)
    assert "float64" not in repr(k.program)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_convert_exactly(rng, half):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(sw.compile(lambda x: x.astype(np.float32))(every), wide)
        x = np.concatenate([wide, wide[:-1] / 2 + wide[1:] / 2, every_magnitude(rng, np.float32, 250_000)])
        got = sw.compile(lambda x: x.astype(half))(x)
        np.testing.assert_array_equal(got.astype(np.float32), x.astype(half).astype(np.float32))
