import numpy as np
import pytest
from common import assert_gives, assert_matches_reference, normal, pick

import stridewise as sw

pytestmark = pytest.mark.kernels


@pytest.mark.draws(40)
def test_matmul_matches_numpy(rng):
    rows, depth, columns = pick(rng, 1, 2, 6, 7, 50), pick(rng, 1, 5, 64), pick(rng, 1, 9, 16, 40, 100)
    stack, dtype = [pick(rng, 2, 3) for _ in range(pick(rng, 0, 0, 1, 2, 3))], pick(rng, "f4", "f8")
    left, right = ([pick(rng, 1, n, n) for n in stack[rng.integers(len(stack) + 1) :]] for _ in range(2))
    a = normal(rng, pick(rng, (depth,), *[(*left, rows, depth)] * 4), dtype, layout=None)
    b = normal(rng, pick(rng, (depth,), *[(*right, depth, columns)] * 4), dtype, layout=None)
    want = a.astype(np.float64) @ b
    assert_gives(want, sw.matmul, a, b)
    assert_matches_reference(lambda a: a @ b, a, want=want)


@pytest.mark.parametrize("shape", [(33,), (1, 33), (300, 33), (2, 5, 33), (0, 33)])
def test_linear(rng, shape):
    x, w, b = normal(rng, shape), normal(rng, (50, 33)), normal(rng, 50)
    assert_gives(x.astype(np.float64) @ w.T + b, sw.linear, x, w, b)


def test_a_product_of_no_terms_is_zero():
    assert sw.matmul(np.ones((2, 0)), np.ones((0, 2))).tolist() == [[0, 0], [0, 0]]


def test_bad_shapes_name_their_cause():
    with pytest.raises(sw.ShapeError, match="3 columns and the second 4 rows"):
        sw.matmul(np.ones((2, 3)), np.ones((4, 5)))
    with pytest.raises(sw.ShapeError, match="leading axes"):
        sw.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3)))
    with pytest.raises(sw.ShapeError, match=r"pass weight\.T"):
        sw.linear(np.ones((2, 3)), np.ones((3, 5)))
    with pytest.raises(sw.ShapeError, match="each of 5 outputs"):
        sw.linear(np.ones((2, 3)), np.ones((5, 3)), np.ones(3))
