"""Elementwise work whose operands lie in another order than its result."""

import numpy as np
import pytest
from common import normal

import stridewise as sw

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("rows", "columns"), [(5, 131), (131, 7), (6, 5), (9, 16)])
@pytest.mark.parametrize("step", [1, -1])
def test_short_and_reversed_axes(rng, rows, columns, step):
    x = normal(rng, (3, columns, rows)).transpose(0, 2, 1)[::step, ::step]
    bias, out = normal(rng, (rows, 1)), np.empty(x.shape, x.dtype)
    sw.prelu(x, bias[:, 0], out=out)
    np.testing.assert_array_equal(out, np.where(x > 0, x, x * bias))
