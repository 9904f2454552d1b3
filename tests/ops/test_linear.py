import re

import numpy as np
import pytest
from common import assert_gives, assert_matches_reference, normal, pick, steps, tensor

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


@pytest.mark.draws(12)
def test_stacks_that_repeat_a_matrix(rng):
    stack, dtype = (2, 3, 2)[: pick(rng, 1, 2, 3)], pick(rng, "f2", "f4", "f8")
    a, b = (normal(rng, (*(pick(rng, 1, n) for n in stack), *shape), dtype) for shape in [(4, 5), (5, 6)])
    whole_a, whole_b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    want = whole_a.astype(np.float64) @ whole_b
    assert_matches_reference(sw.matmul, whole_a, whole_b, want=want)
    assert_matches_reference(lambda a: np.broadcast_to(a, whole_a.shape) @ whole_b, a, want=want)


@pytest.mark.draws(24)
def test_each_matrix_gets_the_gradients_of_all_the_products_that_share_it(rng):
    left, right = ([pick(rng, 1, n) for n in (2, 3, 2)[rng.integers(3) :]] for _ in range(2))
    a = normal(rng, (*left, 4, 5), "f8", layout=None)
    b = normal(rng, (*right, 5, pick(rng, 1, 2, 6)), "f8", layout=None)
    dy, tensors = normal(rng, (a @ b).shape, "f8"), [tensor(x).requires_grad_() for x in (a, b)]
    (tensors[0] @ tensors[1]).backward(tensor(dy))
    gradients = sw.grad(lambda a, b: (a @ b * dy).sum(), argnums=(0, 1))
    assert_gives(tuple(x.grad.numpy() for x in tensors), gradients, a, b)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("how", ["argument", "constant", "traced", "gradient", "left gradient"])
def test_a_shared_matrix_is_not_copied_for_each_product(rng, how, dtype):
    x, w = normal(rng, (64, 2, 128), dtype), normal(rng, (1, 128, 128), dtype)
    repeated = np.broadcast_to(w, (64, 128, 128))
    fn, given = {
        "argument": (lambda x, w: x @ w, repeated),
        "constant": (lambda x, _: x @ repeated, w),
        "traced": (lambda x, w: x @ np.broadcast_to(w, repeated.shape), w),
        "gradient": (sw.grad(lambda x, w: (x @ w).sum(), argnums=1), w),
        "left gradient": (sw.grad(lambda x, w: (w @ x.mT).sum(), argnums=1), w),
    }[how]
    megabytes = re.findall(r"([\d.]+) MB", sw.compile(fn).explain(x, given))
    assert len(megabytes) >= 2
    assert sum(map(float, megabytes)) * 1e6 < repeated.nbytes / 4


@pytest.mark.cpu
def test_the_gradient_of_a_small_left_matrix_does_not_expand_a_broadcast_stack(rng):
    w, x = normal(rng, (4, 128)), np.broadcast_to(normal(rng, (128, 128)), (128, 128, 128))
    plan = sw.compile(sw.grad(lambda w, x: np.tanh(w @ x).sum())).explain(w, x)
    assert float(re.search(r"([\d.]+) MB of buffers", plan)[1]) * 1e6 < x.nbytes / 4


@pytest.mark.draws(12)
def test_a_matrix_times_a_vector(rng):
    rows, depth = pick(rng, (3, 70_000), (70_000, 3), (300, 500), (1, 5000), (40, 0))
    stack, dtype = pick(rng, (), (), (2,)), pick(rng, "f2", "f4", "f8")
    matrix, vector = (normal(rng, (*stack, n, depth), dtype, layout=None) for n in (rows, 1))
    want = matrix.astype(np.float64) @ vector.swapaxes(-1, -2)
    assert_matches_reference(lambda m, v: m @ v.mT, matrix, vector, want=want)
    assert_matches_reference(lambda m, v: v @ m.mT, matrix, vector, want=want.swapaxes(-1, -2))


@pytest.mark.draws(12)
def test_a_shared_matrix_times_a_stack_of_few_columns(rng):
    stack, dtype = pick(rng, (2,), (20,), (3, 5)), pick(rng, "f2", "f4", "f8")
    a = normal(rng, (*pick(rng, (), (1,), stack[-1:]), pick(rng, 3, 40), 33), dtype, layout=None)
    b = normal(rng, (*stack, 33, pick(rng, 1, 2, 4)), dtype, layout=None)
    want = a.astype(np.float64) @ b
    assert_matches_reference(sw.matmul, a, b, want=want)
    assert_matches_reference(lambda b: a @ b, b, want=want)


@pytest.mark.cpu
def test_a_matrix_is_not_packed_for_one_vector(rng):
    matrix, vector = normal(rng, (300, 300)), normal(rng, 300)
    for operands in (matrix, vector), (vector, matrix), (vector, matrix.T):
        assert steps(sw.matmul, *operands)[0] == "multiply > sum"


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
