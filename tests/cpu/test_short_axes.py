"""Elementwise work whose innermost axis fills no more than half a vector."""

import numpy as np
import pytest
from common import normal

import stridewise as sw

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(3, "float64"), (3, "uint8"), (4, "float32"), (5, "float16"), (7, "int32"), (8, "float32")],
)
def test_rows_are_read_and_written_whole_and_no_further(rng, length, dtype):
    x = rng.integers(0, 100, (37, 2 * length + 1)).astype(dtype)

    def joined(x):
        left, right = x[:, :length], x[:, -length:]
        return np.concatenate([left + right, x[:, :1], np.maximum(left, right[0])], axis=1)

    np.testing.assert_array_equal(sw.compile(joined)(x), joined(x), strict=True)


@pytest.mark.cpu
def test_a_narrow_vector_gives_the_bits_of_a_whole_one(rng):
    x, bias = normal(rng, (37, 32)), normal(rng, (32,))
    activate = sw.compile(lambda x, bias: sw.gelu(np.tanh(x + bias)))
    np.testing.assert_array_equal(activate(x[:, :6], bias[:6]), activate(x, bias)[:, :6])
