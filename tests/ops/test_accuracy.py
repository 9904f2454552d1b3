"""An output's error depends only on its own terms, not on its neighbours or the length of its sum."""

import ml_dtypes
import numpy as np
import pytest
from common import assert_is_result, normal, run_python

import stridewise as sw

pytestmark = pytest.mark.kernels

WINOGRAD_BOUND = 2**14  # In epsilons, as the manual states it.
TENTH = np.float32(0.1)


def assert_within_own_window(operation, x, w, epsilons, **options):
    """Each output is within so many epsilons of the sum of |x * w| over its window."""
    wide = x.astype(np.float64), w.astype(np.float64)
    want, sizes = (
        operation(*arrays, **options | {"algorithm": "direct"}) for arrays in (wide, map(abs, wide))
    )
    bound = epsilons * np.finfo(x.dtype).eps * sizes
    for y in (operation(x, w, **options), sw.compile(lambda x: operation(x, w, **options))(x)):
        assert (abs(y - want) <= bound).all()


def marked(x, value):
    x[..., 5::9, 6::11] = value


def marked_in_one_channel(x, value):
    marked(x[:, 3], value)


def quiet_half(x, value):
    x[..., 11:] /= value


@pytest.mark.parametrize("value", [30, -9999, 1e6, 1e30])
@pytest.mark.parametrize("spoil", [marked, marked_in_one_channel, quiet_half])
def test_an_outlier_stays_in_its_own_windows(rng, spoil, value):
    x, w = normal(rng, (1, 64, 56, 56)), normal(rng, (64, 64, 3, 3))
    spoil(x, value)
    assert_within_own_window(sw.conv, x, w, 256, padding=1)


def test_the_neighbours_of_a_no_data_marker_are_right(rng):
    x, w = normal(rng, (1, 64, 56, 56)), normal(rng, (64, 64, 3, 3)) / 24
    clean = sw.conv(x, w, algorithm="reference")
    x[:, :, 20, 21] = -9999
    error = abs(sw.conv(x, w) - clean)
    error[:, :, 18:21, 19:22] = 0
    assert error.max() < 1e-4


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("weights", ["dense", "causal", "identity", "pruned", "outlier"])
@pytest.mark.parametrize(
    ("operation", "shape", "options"),
    [
        (sw.conv, (2, 19, 30, 29), {"padding": 2}),
        (sw.conv, (1, 40, 5, 14), {}),
        (sw.conv, (1, 18, 3, 13, 22), {"padding": 1}),
        (sw.conv_transpose, (1, 24, 17, 20), {}),
    ],
)
def test_winograd_with_masks_and_any_weights(rng, dtype, weights, operation, shape, options):
    x, w = normal(rng, shape, dtype), normal(rng, (shape[1], shape[1], *[3] * (len(shape) - 2)), dtype)
    x[..., 11:] = 0
    x[:, 2, ..., 3, 3] = 1e6
    w *= {
        "dense": 1,
        "causal": np.arange(9).reshape(3, 3) < 4,
        "identity": np.multiply.outer(np.eye(len(w)), np.arange(w[0, 0].size).reshape(w.shape[2:]) == 4),
        "pruned": rng.random(w.shape) < 0.05,
        "outlier": np.where(np.arange(9).reshape(3, 3) == 8, 1e6, 1),
    }[weights]
    assert_within_own_window(operation, x, w, WINOGRAD_BOUND, algorithm="winograd", **options)


@pytest.mark.cpu
@pytest.mark.parametrize(("inputs", "dtype"), [(1, "f8"), (2, "f4"), (4, "f4")])
def test_winograd_where_a_windows_few_terms_are_small_by_chance(rng, inputs, dtype):
    x, w = normal(rng, (200, inputs, 6, 6), dtype), normal(rng, (64, inputs, 3, 3), dtype)
    options = {"padding": 2, "algorithm": "winograd"}
    assert_is_result(sw.conv(x, w, **options), sw.conv, x, w, **options)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("value", [1e6, 1e30])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 1, 3000), (2, 1, 513), {"padding": "full"}),
        ((1, 4, 900), (6, 2, 70), {"groups": 2, "stride": 3, "dilation": 2}),
        ((1, 2, 40, 90), (1, 2, 9, 17), {"padding": 5, "stride": (1, 2)}),
    ],
)
def test_the_fft_with_silence_outliers_and_a_fading_filter(rng, dtype, value, x_shape, w_shape, options):
    x, w = normal(rng, x_shape, dtype), normal(rng, w_shape, dtype)
    x[..., x_shape[-1] // 2 :] = 0
    x[..., 7] = value
    w *= np.logspace(0, -20, w_shape[-1])
    assert_within_own_window(sw.conv, x, w, 256, algorithm="fft", **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((1, 64, 56, 56), (64, 64, 3, 3)), ((1, 1, 40_000), (1, 1, 8193))]
)
def test_a_window_of_zeros_gives_zero(rng, x_shape, w_shape):
    x, w, half = normal(rng, x_shape), normal(rng, w_shape), x_shape[-1] // 2
    x[..., half:] = 0
    y = np.sqrt(sw.conv(x * x, abs(w)))
    assert (y[..., :half] > 0).all()
    assert not y[..., half:].any()


def tenths(*shape):
    return np.full(shape, TENTH)


def ones(*shape):
    return np.ones(shape, np.float32)


def last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def pulled(fn, x):
    y, pullback = sw.vjp(fn, x)
    return pullback(tenths(*y.shape))[0]


def direct(x, w, **options):
    return sw.conv(x, w, algorithm="direct", **options)


def weight_gradient(x, outputs, window, groups=1):
    dy = np.full_like(x, TENTH, shape=(len(x), outputs, *(n - window + 1 for n in x.shape[2:])))
    return sw.conv_grad_weight(
        dy, x, (outputs, x.shape[1] // groups, *[window] * (x.ndim - 2)), groups=groups
    )


# The number of terms, each a tenth, and the call that sums them.
LONG_SUMS = {
    "scatter": (10**6, lambda: sw.scatter(tenths(10**6), np.zeros(10**6, int), 1)),
    "scatter of rows": (10**5, lambda: sw.scatter(tenths(10**5, 70), np.full(10**5, 2), 3)[2]),
    "take's gradient": (10**6, lambda: pulled(lambda x: sw.take(x, np.zeros(10**6, int)), ones(1))),
    "grid's gradient": (
        10**5,
        lambda: pulled(lambda x: sw.grid_sample(x, ones(1, 10**5, 1) * 0), ones(1, 1, 1)),
    ),
    "dot product": (3 * 10**6, lambda: sw.matmul(tenths(3 * 10**6), ones(3 * 10**6))),
    "stacked products": (300_001, lambda: sw.matmul(tenths(2, 3, 300_001), ones(300_001, 2))),
    "linear": (6000, lambda: sw.linear(tenths(9, 6000), ones(40, 6000))),
    "dense": (9 * 640, lambda: direct(tenths(1, 640, 4, 9), ones(32, 640, 3, 3))),
    "few channels": (3 * 41**2, lambda: direct(tenths(1, 3, 42, 44), ones(16, 3, 41, 41))),
    "few outputs": (9 * 640, lambda: direct(tenths(1, 640, 4, 40), ones(1, 640, 3, 3))),
    "depthwise": (6000, lambda: direct(tenths(1, 16, 6020), ones(16, 1, 6000), groups=16)),
    "long window": (300_000, lambda: direct(tenths(1, 1, 300_002), ones(1, 1, 300_000))),
    "deep 3x3": (9 * 2048, lambda: sw.conv(tenths(1, 2048, 10, 10), ones(16, 2048, 3, 3))),
    "pooling": (10**6, lambda: sw.avg_pool(tenths(1, 1, 1000, 1000), 1000) * 10**6),
    "few weights": (4 * 500**2, lambda: weight_gradient(ones(4, 1, 502, 502), 1, 3)),
    "depthwise weights": (300**2, lambda: weight_gradient(ones(1, 16, 302, 302), 16, 3, 16)),
    "channels-last weights": (300**2, lambda: weight_gradient(last(ones(1, 16, 302, 302)), 16, 3, 16)),
    "dense weights": (300**2, lambda: weight_gradient(ones(1, 16, 302, 302), 16, 3)),
    "pointwise weights": (300**2, lambda: weight_gradient(last(ones(1, 16, 300, 300)), 16, 1)),
    "fused sum": (
        500**2,
        lambda: sw.compile(lambda x: sw.conv(x, ones(16, 1, 1, 1)).sum((2, 3)))(last(tenths(1, 1, 500, 500))),
    ),
    "folded constant": (10**6, lambda: sw.compile(lambda: sw.scatter(tenths(10**6), [0] * 10**6, 1))()),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_of_equal_terms_does_not_drift(name):
    terms, call = LONG_SUMS[name]
    np.testing.assert_allclose(call(), terms * float(TENTH), rtol=1e-5)


def test_a_mean_of_more_ones_than_float32_counts():
    count = 30_000_000
    values, indices = np.broadcast_to(np.float32(1), count), np.broadcast_to(0, count)
    assert sw.scatter(values, indices, 1, reduce="mean").tolist() == [1]


def test_the_gradients_of_a_bfloat16_array_that_is_used_often_add_up():
    ones = np.ones((300, 2), ml_dtypes.bfloat16)
    gradient = sw.grad(lambda w: sum((w * x).astype(np.float32).sum() for x in ones))(ones[0])
    assert gradient.tolist() == [300, 300]


def test_the_gradient_of_a_wide_sliding_maximum():
    gradient = sw.grad(lambda x: sw.max_pool(x, 1001, stride=1).sum())(ones(1, 1, 2001))
    assert gradient.ravel().tolist() == [1] * 1001 + [0] * 1000


def test_a_compensated_scatter_keeps_infinities_and_the_digits_of_float64():
    values = np.full((3, 100_000), 0.1)
    values[1:, 500], values[2, 900] = np.inf, -np.inf
    y = sw.scatter(values, np.zeros(100_000, int), 1, axis=1)
    np.testing.assert_allclose(y[:, 0], [10_000, np.inf, np.nan], rtol=100 * np.finfo(float).eps)


@pytest.mark.parametrize(
    "call",
    [
        lambda i: sw.take(np.ones((3, 0)), i, 0),
        lambda i: sw.scatter(np.ones((1, 0)), i, 3),
        lambda i: sw.compile(lambda x, i: sw.take(x, i, 0).sum() + 1)(np.ones((3, 0)), i),
        lambda i: sw.compile(lambda x: sw.take(x, i, 0))(np.ones((3, 0))),
    ],
)
def test_a_bad_index_is_found_though_the_result_is_empty(call):
    assert call(np.array([-3])).size <= 1
    with pytest.raises(IndexError, match="holds 7"):
        call(np.array([7]))


@pytest.mark.parametrize("power", [lambda x: x**0, lambda x: x**0.0, lambda x: x ** np.zeros(6, x.dtype)])
def test_a_zeroth_power_is_flat_everywhere(power):
    x = np.array([np.inf, -np.inf, np.nan, 0, 1e-44, 2], np.float32)
    assert sw.grad(lambda x: power(x).sum())(x).tolist() == [0] * 6


def test_the_mixed_derivative_of_a_zeroth_power():
    assert sw.grad(lambda p: sw.grad(lambda x: x**p)(4.0))(0.0) == pytest.approx(1 / 4)


@pytest.mark.parametrize(("dtype", "x"), [(np.float16, 400), (ml_dtypes.bfloat16, 257)])
def test_fusing_keeps_the_rounding_of_16_bit_floats(dtype, x):
    def fn(x):
        return np.where(np.isinf(x * x), x, (x * x + 1) - x * x)

    x = np.array([x, 2], dtype)
    with np.errstate(all="ignore"):
        assert sw.compile(fn)(x).tolist() == fn(x).tolist()


def test_a_border_keeps_every_digit_of_an_integer():
    for fill in (2**53 + 1, np.int64(2**63 - 2), np.array(-(2**62) - 1)):
        assert sw.pad(np.zeros(1, np.int64), [(1, 0)], constant_values=fill).tolist() == [fill, 0]


def test_a_dropout_rate_that_is_out_of_range_at_run_time_gives_nan():
    drop = sw.compile(lambda x, p: sw.dropout(x, p, seed=0))
    assert [np.isnan(drop(np.ones(9), p)).all() for p in (-0.5, 0.0, 1.0, 1.5)] == [True, False, False, True]


@pytest.mark.cpu
def test_a_module_that_is_half_imported_is_not_asked_for_its_classes():
    code = """
    import sys, types
    for name in ("numpy.ma", "pyopencl.array", "cupy", "torch"):
        sys.modules[name] = types.ModuleType(name)
    print(sw.take([1, 2], [1]))
    """
    assert run_python(code).stdout.strip() == "[2]"
