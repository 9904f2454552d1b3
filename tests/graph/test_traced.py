"""A traced array follows NumPy: each function here runs on real arrays too, and that is the answer."""

from dataclasses import replace

import numpy as np
import pytest
from common import assert_close, assert_matches_reference, laid_out, normal, pick
from terms import DRIFT

import stridewise as sw
from stridewise.backends.cpu import isa

pytestmark = pytest.mark.kernels

DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]


def assert_follows_numpy(fn, *args):
    with np.errstate(all="ignore"):
        want = np.asarray(fn(*args))
    assert assert_matches_reference(fn, *args, want=want).dtype == want.dtype


def draw(rng, shape, dtype):
    return laid_out(
        rng, np.asarray(rng.uniform(0 if dtype[0] in "ub" else -9, 9, shape) // 1.3).astype(dtype)
    )


BINARY = [
    np.add,
    np.multiply,
    np.divide,
    np.maximum,
    np.minimum,
    np.less,
    np.greater_equal,
    np.equal,
    np.logical_xor,
]


@pytest.mark.draws(50)
def test_broadcasting_and_promotion(rng):
    shape = [pick(rng, 1, 2, 3, 9, 37) for _ in range(rng.integers(5))]
    shapes = ([pick(rng, 1, n, n) for n in shape[rng.integers(len(shape) + 1) * i :]] for i in range(2))
    assert_follows_numpy(pick(rng, *BINARY), *(draw(rng, s, pick(rng, *DTYPES)) for s in shapes))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 + 1,
        lambda x: 1.5 - x / 4,
        lambda x: x * np.float32(3),
        lambda x: np.where(x > 2, x, 0.5),
        lambda x: np.where(x, 1, x),
        lambda x: np.clip(x, 1, 3),
        lambda x: abs(x) ** 3,
        lambda x: ~(x > 1) & (x != 0) | np.isnan(x),
        lambda x: x.astype(np.int8),
        lambda x: x.astype(bool),
        lambda x: x.sum(0),
        lambda x: x.max(1),
        lambda x: np.min(x),
        lambda x: x.mean(),
    ],
)
def test_each_type(rng, fn, dtype):
    assert_follows_numpy(fn, draw(rng, (5, 43), dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_rounding_and_classifying(dtype):
    def fn(x):
        return [function(x) for function in (np.floor, np.ceil, np.rint, np.trunc, np.isinf, np.isfinite)]

    values = [0, 0.3, 0.5, 1.5, 2.5, 2.7, 2**23 - 0.5, 2**23 + 1]
    if dtype != "int32":
        values += [2**52 - 0.5, 2**52 + 1, 1e30, 1e-40, np.inf, np.nan]
    x = np.array(values).astype(dtype)
    x = np.concatenate([x, -x])
    for got, want in zip(sw.compile(fn)(x), fn(x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        np.testing.assert_array_equal(np.signbit(got)[x == x], np.signbit(want)[x == x])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_integer_division_and_shifts_with_every_awkward_operand(dtype):
    """Among them zero divisors, the least integer over -1, and shifts by the whole width."""

    def fn(a, b):
        return a // b, a % b, a << b, a >> b

    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, 100, info.max, *([-1, -7, info.min] if info.min else [])]
    x = np.array(values, dtype)
    with np.errstate(all="ignore"):
        wanted = fn(x[:, None], x)
    for got, want in zip(sw.compile(fn)(x[:, None], x), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.draws(8)
def test_argmax_and_argmin_find_the_first_extreme_or_nan(rng):
    x = draw(rng, [pick(rng, 1, 5, 33) for _ in range(rng.integers(1, 4))], pick(rng, *DTYPES))
    if x.dtype.kind == "f":
        x[tuple(rng.integers(x.shape, size=(2, x.ndim)).T)] = np.nan
    axis, keepdims = pick(rng, None, -1, *range(x.ndim)), pick(rng, False, True)
    assert_follows_numpy(
        pick(rng, lambda x: x.argmax(axis), lambda x: np.argmin(x, axis, keepdims=keepdims)), x
    )


@pytest.mark.draws(50)
def test_reductions(rng):
    shape = [pick(rng, 1, 2, 5, 33, 70) for _ in range(rng.integers(1, 4))] + [pick(rng, 1, 3, 20)]
    x = normal(rng, shape, "float64", layout=None)
    axis = pick(
        rng, None, int(rng.integers(-len(shape), 0)), tuple(np.flatnonzero(rng.integers(2, size=len(shape))))
    )
    function, keepdims = pick(rng, np.sum, np.mean, np.max, np.min, np.var, np.std), bool(rng.integers(2))
    if rng.integers(4) == 0:
        x[tuple(rng.integers(x.shape))] = np.nan
    assert_follows_numpy(lambda x: function(x + 1, axis=axis, keepdims=keepdims) * 2, x)


@pytest.mark.parametrize(
    ("shape", "axis"), [((20_000_000,), 0), ((2_000_000, 3), 0), ((3, 70_000, 30), (0, 2))]
)
def test_long_float32_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    total = x.sum(axis, np.float64)
    assert_close(sw.compile(lambda x: x.sum(axis))(x), total, sizes=DRIFT / 2 * total)


@pytest.mark.cpu
def test_a_long_sum_stays_accurate_with_narrow_vectors(monkeypatch):
    target = replace(isa.current(), vector_bytes=16)
    monkeypatch.setattr(isa, "current", lambda: target)
    test_long_float32_sums_stay_accurate((20_000_000,), 0)


@pytest.mark.parametrize("layout", ["first", "last", "sliced"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: (x + 1).transpose(0, 2, 3, 1).reshape(2, -1),
        lambda x: x.reshape(-1, 70).T * 2,
        lambda x: np.reshape(x * 2, (2, 4, 5, -1)).sum(2),
        lambda x: (x * 2)[1, ::-3, None, ..., 5:60:7],
        lambda x: x[:, 3:3],
        lambda x: x[-1, 0, 2, 3],
        lambda x: np.flip(-x, (1, 3)) - x,
        lambda x: (y := np.exp(x[0, :, 0, :20])) + y.T,
        lambda x: np.broadcast_to(np.expand_dims(x.sum((0, 1)), 0), (3, 9, 70)),
        lambda x: sum(image for image in x).squeeze(),
        lambda x: x[:, :0].sum(1),
    ],
)
def test_views(rng, fn, layout):
    assert_follows_numpy(fn, normal(rng, (2, 20, 9, 70), layout=layout))


@pytest.mark.parametrize("shape", [(16, 16), (17, 31), (200, 333), (3, 70, 129)])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_operands_in_opposite_orders(rng, shape, dtype):
    a, b = (
        laid_out(rng, draw(rng, shape, dtype), "first"),
        laid_out(rng, draw(rng, shape[::-1], dtype), "first"),
    )
    assert_follows_numpy(lambda a, b: a * 3 + b.T, a, b)


@pytest.mark.parametrize("captured", [True, False])
def test_a_broadcast_operand_leaves_the_order_to_the_other(rng, captured):
    x, bias = normal(rng, (2, 8, 5, 6), layout="last"), normal(rng, (8, 1, 1))
    repeated = np.broadcast_to(bias, x.shape)
    got = sw.compile(lambda x, b: x + (repeated if captured else np.broadcast_to(b, x.shape)))(x, bias)
    np.testing.assert_array_equal(got, x + bias)
    assert got.strides == x.strides


def test_in_place_operators_bind_a_new_array_of_the_same_type():
    def fn(x):
        x += np.ones(3)
        return x

    x = np.ones(3, np.float32)
    y = sw.compile(fn)(x)
    assert (y.tolist(), y.dtype, x.tolist()) == ([2, 2, 2], np.float32, [1, 1, 1])


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, sw.TracingError, "cannot decide a branch.*np.where"),
        (np.asarray, sw.TracingError, "no values yet"),
        (np.spacing, sw.TracingError, "numpy.spacing is not available.*outside the function"),
        (np.unique, sw.TracingError, "numpy.unique is not available.*depends on values"),
        (np.linalg.inv, sw.TracingError, "numpy.linalg.inv is not available.*no factorisations"),
        (np.logaddexp.accumulate, sw.TracingError, "logaddexp.accumulate is not available.*np.cumsum"),
        (lambda x: x.flat, AttributeError, "`flat` is not available.*assign to an index"),
        (lambda x: x.trace(), sw.TracingError, r"use np.trace\(x\)"),
        (lambda x: np.sort(x, order="a"), sw.TracingError, r"numpy.sort .* takes \(a, axis.*'order'"),
        (lambda x: np.pad(x, 1, "mean"), sw.TracingError, "no mode 'mean'.*reflect"),
        (lambda x: np.linalg.norm(x, 2), sw.TracingError, "norm of order 2.*'fro'"),
        (lambda x: np.exp(x, where=x > 0), sw.TracingError, "pass `out`"),
        (lambda x: x[x > 0], sw.TracingError, "depends on values.*np.where"),
        (lambda x: len(x[x > 0]), sw.TracingError, r"count with mask.sum\(\)"),
        (lambda x: (x[x > 0] + x[x > 1]).sum(), sw.TracingError, "two masks"),
        (lambda x: x[:, x[0] > 0], sw.TracingError, "depends on values"),
        (lambda x: np.where(x > 0), sw.TracingError, "one argument.*depends on values"),
        (lambda x: x[x > 5].max(), ValueError, "selects nothing"),
        (lambda x: np.eye(3)[x.argmax(1)], sw.TracingError, "sw.take"),
        (lambda x: np.zeros((2, 3)).__setitem__(..., x), sw.TracingError, "np.zeros_like"),
        (lambda x: np.add.at(np.zeros(3), [0], x[0, 0]), sw.TracingError, "np.zeros_like"),
        (lambda x: x[[0, 2]], IndexError, "index 2 is out of range for an axis of length 2"),
        (lambda x: x[0, x[0].astype(int) * 3], IndexError, "holds 3.*-3 to 2"),
        (lambda x: x[[0], x[0].astype(int) * 3], IndexError, "holds 3.*-3 to 2"),
        (lambda x: x.__setitem__(x[0].astype(int) * -3, 1) or x, IndexError, "holds -3.*-2 to 1"),
        (lambda x: x[:0, x[0].astype(int) * 3], IndexError, "holds 3"),
        (lambda x: x[:0][x[0].astype(int)], IndexError, "empty"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "do not fit together"),
        (lambda x: x[np.ones(3, bool)], IndexError, r"mask of shape \(3,\)"),
        (lambda x: x[x], IndexError, "not float64"),
        (lambda x: x.__setitem__(0, np.ones(2)), sw.ShapeError, r"shape \(2,\) to elements of shape \(3,\)"),
        (lambda x: np.broadcast_to(x, (2, 2, 3)).__setitem__(0, 1), ValueError, "read-only"),
        (lambda x: np.einsum("ij,ij,jk", x, x, x), sw.ShapeError, "'j' have lengths 3 and 2"),
        (lambda x: np.tensordot(x, x, 1), sw.ShapeError, "cannot sum axes"),
        (lambda x: np.add(x, 1, out=np.ones((2, 3))), sw.TracingError, "no `out`"),
        (lambda x: x[2], IndexError, "index 2 is out of range for axis 0, of length 2"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x + np.ones(2), sw.ShapeError, r"\(2, 3\) and \(2,\)"),
        (lambda x: x.reshape(4, -1), sw.ShapeError, "6 elements"),
        (lambda x: x.transpose(0, 0), sw.ShapeError, "twice"),
        (lambda x: x.sum(2), ValueError, "axis 2 is out of bounds"),
        (lambda x: x[:0].max(), sw.ShapeError, "empty axis"),
        (lambda x: x.astype(complex), sw.DTypeError, "complex"),
        (lambda x: x & x, TypeError, "bitwise_and"),
    ],
)
def test_what_is_missing_or_wrong_is_named(fn, error, message):
    with pytest.raises(error, match=message):
        sw.compile(fn)(np.ones((2, 3)))


def test_no_assignment_reaches_the_callers_array():
    def fn(y):
        y[0] = 5
        return np.add(y, 1, out=y)

    x = np.ones(3)
    assert (sw.compile(fn)(x).tolist(), x.tolist()) == ([6, 2, 2], [1, 1, 1])


@pytest.mark.parametrize(
    "fn",
    [lambda x: x < 300, lambda x: x == -1, lambda x: x > -1, lambda x: x != 256, lambda x: x.clip(-5, 300)],
)
def test_an_integer_may_lie_outside_the_arrays_range(fn):
    assert_follows_numpy(fn, np.array([0, 44, 255], np.uint8))
