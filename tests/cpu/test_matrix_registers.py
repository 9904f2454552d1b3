"""GEMMs on AMX's matrix registers. A host without them runs the same kernels with the registers in memory."""

import ml_dtypes
import numpy as np
import pytest
from common import assert_close, laid_out, normal, pick

import stridewise as sw
from stridewise import frontend
from stridewise.backends.cpu.gemm.schedule import Gemm

pytestmark = [pytest.mark.cpu, pytest.mark.kernels, pytest.mark.parametrize("dots", ["amx"], indirect=True)]


@pytest.fixture(autouse=True)
def narrow_tiles(monkeypatch, dots):
    """Each test must launch a product of words, and all of them on matrix registers."""
    tiles, launch = [], Gemm.launch
    monkeypatch.setattr(Gemm, "launch", lambda self, *rest: tiles.append(self) or launch(self, *rest))
    yield
    assert {gemm.tile.is_matrix for gemm in tiles if gemm.dot} == {True}


def halves(rng, shape):
    return normal(rng, shape).astype(ml_dtypes.bfloat16)


def check(fn, *arrays):
    """`fn` is a sum of products. It gets bfloat16s that are widened, so its result is not rounded."""

    def widened(*arrays):
        return fn(*(x.astype(np.float32) for x in arrays))

    exact, wide = sw.compile(fn, reference=True), [x.astype(np.float64) for x in arrays]
    assert_close(sw.compile(widened)(*arrays), exact(*wide).astype(np.float32), exact(*map(abs, wide)))


@pytest.mark.draws(6)
def test_matrix_products_of_any_shape(rng):
    rows, depth, columns = rng.integers((1, 32, 1), (pick(rng, 17, 100), pick(rng, 100, 700), 80)).tolist()
    x = laid_out(rng, halves(rng, (*pick(rng, (), (3,)), rows, depth)))
    check(sw.matmul, x, laid_out(rng, halves(rng, (depth, columns))))


@pytest.mark.draws(6)
def test_convolutions_of_any_shape(rng):
    groups, inputs, outputs = pick(rng, 1, 1, 2), *rng.integers((34, 17), (80, 70)).tolist()
    options = {"stride": pick(rng, 1, 2), "padding": pick(rng, 0, 1), "dilation": pick(rng, 1, 2)}
    x = halves(rng, (pick(rng, 1, 2), groups * inputs, *rng.integers(7, 12, 2)))
    w = halves(rng, (groups * outputs, inputs, *pick(rng, (1, 1), (3, 3), (1, 2))))
    check(lambda x, w: sw.conv(x, w, groups=groups, **options), laid_out(rng, x), w)


@pytest.mark.parametrize(
    ("fn", "x", "w"),
    [
        (sw.matmul, (40, 1, 64), (64, 48)),
        (sw.conv, (40, 64, 1, 1), (48, 64, 1, 1)),
        (sw.conv, (5, 64, 3, 3), (48, 64, 3, 3)),
        (sw.conv_transpose, (5, 64, 1, 1), (64, 32, 4, 4)),
        (lambda x, w: sw.conv(x, w, padding=1), (7, 64, 2, 2), (48, 64, 3, 3)),
    ],
)
def test_batches_of_single_rows_and_tiny_images(rng, fn, x, w):
    check(fn, halves(rng, x), halves(rng, w))


def test_a_window_that_is_mostly_padding_stays_in_float32(rng):
    def both(x, short, long):
        return sw.conv(x, short, padding=1) + sw.conv(x, long, padding=50)

    with sw.profile() as profile:
        check(both, *(halves(rng, shape) for shape in ((2, 32, 12), (32, 32, 3), (32, 32, 101))))
    assert sum("bfloat16 conv" in step.name for step in profile.steps) == 1


def test_a_row_that_is_broadcast_along_the_depth(rng):
    check(lambda x, w: np.broadcast_to(x, (40, 64)) @ w, halves(rng, (40, 1)), halves(rng, (64, 48)))


def test_a_fused_sum(rng):
    check(lambda x, w: sw.conv(x, w).sum((2, 3)), halves(rng, (2, 48, 23, 19)), halves(rng, (40, 48, 1, 1)))


def test_the_producer_of_a_depthwise_convolution(rng):
    x, w = laid_out(rng, halves(rng, (1, 40, 53, 21)), "last"), halves(rng, (112, 40, 1, 1))

    def block(x, w, depthwise):
        return sw.conv(sw.conv(x, w), depthwise, padding=1, groups=112)

    with sw.profile() as profile:
        check(block, x, w, halves(rng, (112, 1, 3, 3)))
    assert any("bfloat16 conv 1×1 > conv 3×3" in step.name for step in profile.steps)


def test_long_sums_of_equal_terms_do_not_drift():
    """The first is the deepest that the registers take."""
    product = sw.compile(lambda x: x.astype(np.float32) @ x.T.astype(np.float32))
    for depth in (1 << 14, 1 << 17):
        x = np.full((2, depth), 0.1, ml_dtypes.bfloat16)
        np.testing.assert_allclose(product(x), depth * float(x[0, 0]) ** 2, rtol=1e-5)


def test_an_infinity_meets_none_of_the_zeros_that_fill_up_a_matrix():
    x, w = np.ones((20, 38), np.float32), np.ones((38, 20), np.float32)
    x[3, -1] = x[4, 0] = w[-1, 5] = np.inf
    y = sw.compile(sw.matmul)(x.astype(ml_dtypes.bfloat16), w.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(y.astype(np.float32), x @ w)


def test_a_rows_bits_do_not_depend_on_the_rows_around_it(rng):
    x, w = halves(rng, (70, 100)), halves(rng, (100, 40))
    product = sw.compile(lambda x, w: x.astype(np.float32) @ w.astype(np.float32))
    whole = product(x, w)
    for rows in (1, 2, 15, 16, 17, 32, 33, 65):
        np.testing.assert_array_equal(product(x[:rows], w), whole[:rows])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 70, 40), (2, 64, 1), (33, 100, 47), (16, 1001, 32)]
)
@pytest.mark.parametrize("extreme", [False, True])
def test_sums_of_bytes_are_exact(rng, rows, depth, columns, extreme):
    x = rng.integers(255 * extreme, 256, (rows, depth), np.uint8)
    w = rng.integers(-128, -127 if extreme else 128, (depth, columns), np.int8)
    y = sw.compile(lambda x: frontend.integer_matmul(x, frontend.constant(w), [frontend.constant(0)] * 3))(x)
    np.testing.assert_array_equal(y, x.astype(np.int64) @ w)
