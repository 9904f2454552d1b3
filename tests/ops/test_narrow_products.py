"""Products of 8-bit integers and of bfloat16s, with each widening dot product. NumPy is the only oracle."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from common import assert_close, laid_out, normal, pick, steps

import stridewise as sw
from stridewise import frontend

pytestmark = pytest.mark.kernels
with_bfloat16 = pytest.mark.parametrize("dots", ["vnni"], indirect=True)


def extremes(rng, shape, dtype):
    """All at one end, where an instruction that saturates would show, or at either, or anywhere."""
    limits = np.iinfo(dtype)
    ends = [[limits.min], [limits.max], [limits.min, limits.max], range(limits.min, limits.max + 1)]
    return np.asarray(rng.choice(pick(rng, *ends), shape), dtype)


def integer_sums(rng, product, x_shape, w_shape, w_zeros, biases):
    """Its result, and in int64 the bias and the two factors less their zero points.

    Most weights are constant and symmetric, as quantisers make them.
    """
    x_type, w_type = pick(rng, np.uint8, np.int8), pick(rng, np.int8, np.int8, np.uint8)
    x, w = laid_out(rng, extremes(rng, x_shape, x_type)), extremes(rng, w_shape, w_type)
    middle = np.asarray(np.iinfo(w_type).max - 127, w_type)
    w_zero = pick(rng, middle, middle, middle, extremes(rng, w_zeros, w_type))
    x_zero, bias = extremes(rng, (), x_type), rng.integers(-(2**20), 2**20, biases, np.int32)
    arrays = {"x": x, "w": w, "x_zero": x_zero, "w_zero": w_zero, "bias": bias}
    given = {name: arrays[name] for name in pick(rng, ["x"], ["x"], ["x", "x_zero"], list(arrays))}

    def fn(given):
        x, w, *others = (given[n] if n in given else frontend.constant(a) for n, a in arrays.items())
        return product(x, w, others)

    return sw.compile(fn)(given), bias, x.astype(np.int64) - x_zero, w.astype(np.int64) - w_zero


@pytest.mark.draws(5)
def test_integer_matrix_products_are_exact(rng, dots):
    rows, depth, columns = rng.integers(1, (20, pick(rng, 9, 3000), 70)).tolist()
    shapes = (*pick(rng, (), (3,), (2, 1)), rows, depth), (depth, columns), (columns,), (columns,)
    y, bias, x, w = integer_sums(rng, frontend.integer_matmul, *shapes)
    np.testing.assert_array_equal(y, x @ w + bias)


def convolved(x, w, groups, stride, padding):
    padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    by_group = windows.reshape(len(x), groups, -1, *windows.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    return np.einsum("ngchwij,gocij->ngohw", *by_group).reshape(len(x), len(w), *windows.shape[2:4])


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"),
    [(1, 3, 16), (1, 64, 40), (1, 33, 9), (1, 64, 2), (24, 1, 1), (9, 4, 4), (3, 14, 8), (2, 32, 32)],
)
@pytest.mark.draws(1)
def test_integer_convolutions_are_exact(rng, dots, groups, inputs, outputs):
    size, options = (
        pick(rng, 1, 3, 3, 5),
        {"groups": groups, "stride": pick(rng, 1, 2), "padding": pick(rng, 0, 1, 2)},
    )
    w_shape = groups * outputs, inputs, size, size
    shapes = (2, groups * inputs, 9, 7), w_shape, (w_shape[0], 1, 1, 1), (w_shape[0], 1, 1)
    y, bias, x, w = integer_sums(rng, lambda *arrays: frontend.integer_conv(*arrays, **options), *shapes)
    np.testing.assert_array_equal(y, convolved(x, w, **options) + bias)


@pytest.mark.parametrize(
    ("x", "w", "groups", "stride"),
    [((7, 64, 2, 2), (20, 64, 3, 3), 1, 1), ((2, 21, 7, 30), (21, 1, 3, 3), 21, 3)],
)
def test_tiny_images_and_long_strides_are_exact(rng, dots, x, w, groups, stride):
    options, shapes = {"groups": groups, "stride": stride, "padding": 1}, (x, w, (), (w[0], 1, 1))
    y, bias, x, w = integer_sums(rng, lambda *arrays: frontend.integer_conv(*arrays, **options), *shapes)
    np.testing.assert_array_equal(y, convolved(x, w, **options) + bias)


@pytest.mark.parametrize("depth", [258, 259, 70_001])
def test_the_largest_sums_are_exact_and_wrap_as_int32_does(dots, depth):
    x, w = np.full((1, depth, 1), 255, np.uint8), np.full((8, depth, 1), -128, np.int8)

    def sums(x):
        weights, zeros = frontend.constant(w), [frontend.constant(0)] * 3
        return frontend.integer_conv(x, weights, zeros), frontend.integer_matmul(x.mT, x, zeros)

    wanted = np.int64([depth * 255 * -128, depth * 255**2]).astype(np.int32)
    assert [set(y.flat) for y in sw.compile(sums)(x)] == [{total} for total in wanted]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantising_rounds_ties_to_even_and_saturates(rng, dtype):
    limits, zero = np.iinfo(dtype), np.asarray(7, dtype)
    x = np.float32(
        [np.nan, -np.inf, np.inf, -1e30, 1e30, 2**23, *np.arange(-300, 300, 0.25), 65528.5, -32775.5]
    )

    def both(x):
        q = frontend.quantize(x, frontend.constant(zero), dtype)
        return q, frontend.dequantize(q, frontend.constant(zero))

    wanted = np.nan_to_num(np.rint(x) + 7, nan=limits.min).clip(limits.min, limits.max)
    q, centred = sw.compile(both)(x)
    np.testing.assert_array_equal(q, wanted.astype(dtype), strict=True)
    np.testing.assert_array_equal(centred, wanted - 7, strict=True)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def with_gradients(fn):
    def all_three(x, w, dy):
        y, pullback = sw.vjp(fn, x, w)
        return y, *pullback(dy)

    return all_three


LAYERS = {
    "product": (sw.matmul, (3, 75, 141), (141, 130), (3, 75, 130)),
    "linear": (sw.linear, (97, 130), (141, 130), (97, 141)),
    "pointwise": (sw.conv, (2, 130, 9, 9), (140, 130, 1, 1), (2, 140, 9, 9)),
    "strided": (
        lambda x, w: sw.conv(x, w, stride=2, padding=1),
        (4, 33, 17, 17),
        (40, 33, 3, 3),
        (4, 40, 9, 9),
    ),
    "grouped": (
        lambda x, w: sw.conv(x, w, stride=2, groups=2),
        (4, 68, 19, 19),
        (68, 34, 3, 3),
        (4, 68, 9, 9),
    ),
}


@pytest.mark.cpu
@with_bfloat16
@pytest.mark.parametrize("name", LAYERS)
def test_bfloat16_products_round_their_factors_and_nothing_else(rng, dots, name):
    fn, *shapes = LAYERS[name]
    arrays = [laid_out(rng, normal(rng, shape)) for shape in shapes]
    with sw.profile() as profile:
        results = sw.compile(with_gradients(fn), precision="bfloat16")(*arrays)
    products = [step.name for step in profile.steps if "conv" in step.name or "matmul" in step.name]
    assert all("bfloat16 " in name for name in products)
    reference = sw.compile(with_gradients(fn), reference=True)
    sizes = reference(*(abs(rounded(x)) for x in arrays))
    for got, want, size in zip(results, reference(*map(rounded, arrays)), sizes):
        assert_close(got, want.astype(np.float32), size)


@pytest.mark.cpu
@with_bfloat16
def test_narrow_groups_take_bfloat16_arrays_as_they_are(rng, dots):
    x, w = (normal(rng, shape).astype(ml_dtypes.bfloat16) for shape in ((1, 36, 9, 9), (36, 4, 3, 3)))
    conv = sw.compile(lambda x, w: sw.conv(x.astype(np.float32), w, padding=1, groups=9))
    assert "bfloat16 conv" in conv.steps_text(x, w)
    assert "bfloat16_bits" not in conv.steps_text(x, w)
    want, sizes = (convolved(f(rounded(x)), f(rounded(w)), 9, 1, 1) for f in (np.positive, abs))
    assert_close(conv(x, w), want.astype(np.float32), sizes)


@pytest.mark.cpu
@with_bfloat16
def test_a_precision_covers_its_own_function_and_no_more(rng, dots):
    x, w = normal(rng, (96, 128)), normal(rng, (128, 128))
    inner = pickle.loads(pickle.dumps(sw.compile(sw.matmul, precision="bfloat16")))
    names = steps(lambda x, w: inner(x @ w, w) @ w, x, w)
    assert ["bfloat16 matmul" in name for name in names if "matmul" in name] == [False, True, False]
    with sw.profile() as profile:
        sw.grad(lambda x: (inner(x, w) ** 2).sum())(x)
    assert ["bfloat16 matmul" in step.name for step in profile.steps if "matmul" in step.name] == [True, True]


@pytest.mark.cpu
@pytest.mark.parametrize("dots", ["none"], indirect=True)
def test_without_the_instructions_bfloat16_runs_the_float32_steps(rng, dots):
    x, w = normal(rng, (96, 128)), normal(rng, (128, 128))
    np.testing.assert_array_equal(
        sw.compile(sw.matmul, precision="bfloat16")(x, w), sw.compile(sw.matmul)(x, w)
    )


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match='"float32" or "bfloat16", not \'int8\''):
        sw.compile(precision="int8")
