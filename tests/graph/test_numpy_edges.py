"""NumPy's functions on traced arrays: at awkward values and indices, on long axes, and what they cost."""

import sys
import tracemalloc

import numpy as np
import pytest
from common import assert_close, assert_matches_reference, compile_with_symbols, laid_out, normal, pick, steps

import stridewise as sw


def assert_identical(got, want):
    """With the signs of zeros."""
    want = np.asarray(want)
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got)[want == want], np.signbit(want)[want == want])


def awkward(dtype):
    info = np.finfo(dtype)
    x = np.array([0, 0.1, 0.5, 1, 3, 7.5, 1e4, info.smallest_subnormal, info.max, np.inf, np.nan], dtype)
    return np.concatenate([x, -x])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_division_and_signs_of_every_awkward_pair(dtype):
    def fn(a, b):
        return a // b, a % b, np.fmod(a, b), np.copysign(a, b), np.signbit(a), np.nan_to_num(a), *np.modf(a)

    x = awkward(dtype)
    with np.errstate(all="ignore"):
        for got, want in zip(sw.compile(fn)(x[:, None], x), fn(x[:, None], x), strict=True):
            assert_identical(got, want)


@pytest.mark.kernels
@pytest.mark.parametrize("fn", [np.arctan2, np.hypot, np.logaddexp, np.logaddexp2, np.heaviside, np.isclose])
def test_other_functions_of_every_awkward_pair(fn):
    x = awkward(np.float32)
    with np.errstate(all="ignore"):
        assert_close(sw.compile(fn)(x[:, None], x), fn(x[:, None], x), sizes=1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    n = np.arange(11, dtype=dtype)
    fn = sw.compile(lambda n, two, ten: (np.exp2(n - 5), np.log2(two), np.log10(ten), np.cbrt(-(n**3))))
    for got, want in zip(fn(n, 2**n, (10 ** np.arange(11)).astype(dtype)), (2 ** (n - 5), n, n, -n)):
        assert_identical(got, want)


def test_slopes_where_a_formula_would_divide_by_zero():
    def loss(x):
        return np.linalg.norm(x) + np.hypot(x[0], x[1]) + np.linalg.norm(x, 3) + np.sinc(x).sum()

    gradient = sw.compile(sw.grad(loss), reference=True)
    assert gradient(np.zeros(2)).tolist() == [0, 0]
    assert sw.grad(lambda x: np.logaddexp(x, -np.inf).sum())(np.array([-np.inf, 3])).tolist() == [0.5, 1]


# Indices


def random_index(rng, shape):
    """Any mixture of items, most of which fit."""
    items, points = [], pick(rng, (), (3,), (2, 3), (0,))
    for length in shape[: rng.integers(len(shape) + 1)]:
        ends = (pick(rng, None, int(rng.integers(-length - 1, length + 2))) for _ in range(2))
        array = rng.integers(-length, length, [pick(rng, n, n, 1) for n in points], pick(rng, "i1", "i8"))
        basic = int(rng.integers(-length, length)), slice(*ends, pick(rng, 1, 1, -1, 2, -3))
        items.append(pick(rng, *basic, *basic, array, array, rng.random(length) < 0.5))
    for extra in (None, ...):
        if rng.integers(3) == 0:
            items.insert(rng.integers(len(items) + 1), extra)
    return tuple(items)


@pytest.mark.draws(150)
def test_any_index_reads_and_writes_what_it_does_in_numpy(rng):
    x = rng.standard_normal(rng.integers(1, 5, rng.integers(1, 5)))
    index = random_index(rng, x.shape)
    is_traced = [isinstance(item, np.ndarray) and item.dtype != bool and rng.integers(2) for item in index]

    def fn(x, value, given):
        at, y = tuple(g if flag else item for item, g, flag in zip(index, given, is_traced)), x.copy()
        y[at] = value
        return x[at], y

    given = [item if flag else None for item, flag in zip(index, is_traced)]
    compiled = sw.compile(fn, reference=True)
    try:
        shape = x[index].shape
    except IndexError:
        with pytest.raises(IndexError):
            compiled(x, 0.0, given)
        return
    value = rng.standard_normal([pick(rng, n, n, 1) for n in shape[rng.integers(len(shape) + 1) :]])
    for got, want in zip(compiled(x, value, given), fn(x, value, given)):
        assert_identical(got, want)


def random_program(rng, lines):
    """Takes views of an array, and assigns to them from each other."""
    seed = rng.integers(2**32)

    def program(x):
        rng, arrays = np.random.default_rng(seed), [x * 1]
        for _ in range(lines):
            a, other = pick(rng, *arrays), pick(rng, *arrays)
            at = tuple(
                pick(rng, slice(None), slice(n // 2), slice(1, None), slice(None, None, -2)) for n in a.shape
            )
            at = (int(rng.integers(len(a))),) if a.ndim > 1 and len(a) and rng.integers(2) else at
            if a.ndim > 1 and a.size and rng.integers(3) == 0:  # A traced integer gives a view too.
                k = np.zeros_like(x).argmax() + int(rng.integers(-min(a.shape), min(a.shape)))
                at = pick(rng, k, (..., k), (None, slice(1, None), k), (k, None, k))
            match rng.integers(6):
                case 0:
                    arrays.append(pick(rng, a[at], a.T, a.reshape(-1), a.copy() if a is arrays[0] else a))
                case 1 | 2:
                    a[at] = rng.standard_normal(a[at].shape)
                case 3:
                    a[at] *= 2
                case _:
                    a[at] += other[:1].sum() / 8
        return arrays

    return program


@pytest.mark.draws(60)
def test_views_and_assignments_in_any_order(rng, draw):
    """The program is affine, so its gradient can be checked exactly. A few also run as kernels."""
    program, (x, direction) = random_program(rng, 14), rng.standard_normal((2, 4, 3, 5))
    weights = [rng.standard_normal(y.shape) for y in program(x)]

    def loss(x):
        return sum((y * w).sum() for y, w in zip(program(x), weights))

    results, gradient = sw.compile(lambda x: (program(x), sw.grad(loss)(x)), reference=draw % 30 > 0)(x)
    for got, want in zip(results, program(x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12, strict=True)
    assert (gradient * direction).sum() == pytest.approx(loss(x + direction) - loss(x))


@pytest.mark.parametrize("mode", [sw.compile, lambda fn: fn], ids=["compiled", "eager"])
def test_a_traced_integer_gives_a_view_and_an_index_array_a_copy(mode):
    def loss(x, pairs, first):
        x = x.copy()
        for row, column in pairs:
            x[row][column] *= 2
        copy = x[first]
        copy += 1
        return (x * x).sum() + x[[pairs[0, 0], pairs[1, 0]]].sum()

    def traced(x, pairs, first):
        return loss(x, np.array(pairs, like=x), np.array(first, like=x))

    x, pairs, first = np.ones((2, 3)), np.array([[1, 2], [-1, 2], [0, 0]]), np.array(0)
    value, gradient = mode(sw.value_and_grad(traced))(x, pairs, first)
    assert (value, gradient.tolist()) == (loss(x, pairs, first), [[8, 2, 2], [4, 4, 40]])


def test_a_wrong_index_raises_though_its_view_is_only_written():
    def fn(x, k):
        x[k[0]][...] = 0
        return x

    with pytest.raises(IndexError, match="holds 2"):
        sw.compile(fn)(np.ones((2, 3)), np.array([2]))


def test_a_reshape_of_looked_up_columns_copies_as_in_numpy():
    def fn(x):
        rows, columns = x[[0, 1]], x[:, [0, 1]]
        rows.reshape(-1)[0] = columns.reshape(-1)[0] = 7
        return rows[0, 0], columns[0, 0]

    assert sw.compile(fn, reference=True)(x := np.ones((3, 3))) == fn(x) == (7, 1)


def test_selected_integers_refuse_floats_in_place():
    def fn(x):
        x[x > 0] *= 1.5

    with pytest.raises(TypeError, match="cannot store float64"):
        sw.compile(fn)(np.arange(3))


def test_outside_compile_a_mask_may_decide_a_shape():
    def loss(x):
        positive = x[x > 0]
        x = x.copy()
        x[x < 0] = positive[:2]
        return x[np.flatnonzero(x > 2)].sum() * len(positive) + x[np.where(x < 2)].sum()

    value, gradient = sw.value_and_grad(loss)(x := np.array([3.0, -1, 1, -2, 5]))
    assert (value, gradient.tolist()) == (loss(x), [6, 0, 2, 0, 3])


# Scans and sorts


@pytest.mark.kernels
@pytest.mark.draws(10)
def test_running_totals(rng):
    shape = rng.permutation([pick(rng, 2, 65, 1100), *(pick(rng, 1, 3, 19) for _ in range(rng.integers(3)))])
    dtype, ufunc = (
        pick(rng, "f4", "f4", "f8", "f2", "i1", "?"),
        pick(rng, np.add, np.add, np.maximum, np.minimum),
    )
    x, axis = laid_out(rng, (rng.standard_normal(shape) * 9).astype(dtype)), int(rng.integers(len(shape)))
    with np.errstate(all="ignore"):
        assert (
            assert_matches_reference(lambda x: ufunc.accumulate(x, axis), x).dtype
            == ufunc.accumulate(x).dtype
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_running_totals_of_zeros_infinities_and_nan(dtype):
    def fn(x):
        return x.cumsum(1), x.T.copy().cumsum(0), x.cumprod(1), np.maximum.accumulate(x + 1, 1)

    x = np.array([[-0.0, -0.0, 0.0, 2], [1, np.inf, 2, -np.inf], [2, np.nan, 3, 4]], dtype)
    with np.errstate(all="ignore"):
        for got, want in zip(sw.compile(fn)(x), fn(x)):
            assert_identical(got, want)


@pytest.mark.parametrize(("shape", "dtype"), [((3_000_000,), "f4"), ((500_000, 3), "f4"), ((500_000,), "f8")])
def test_long_running_sums_stay_accurate(shape, dtype):
    """NumPy's own float32 result is 4% too small."""
    x = np.full(shape, 0.1, dtype)
    exact = (x.T * np.arange(1.0, len(x) + 1)).T
    np.testing.assert_allclose(sw.compile(lambda x: x.cumsum(0))(x), exact, rtol=2 * np.finfo(dtype).eps)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [("f4", (3, 130), 1), ("f8", (17, 5), 0), ("u4", (2, 8, 3), 1), ("i4", (33,), 0), ("?", (9,), 0)],
)
def test_sorting_is_stable_with_nan_last(rng, dtype, shape, axis):
    values = awkward(dtype) if dtype[0] == "f" else np.array([0, 1, 5, -1, -(2**31), 2**31 - 1]).astype(dtype)
    x = laid_out(rng, rng.choice(values, shape))
    order, in_order = sw.compile(lambda x: (x.argsort(axis), np.sort(x, axis)))(x)
    np.testing.assert_array_equal(order, x.argsort(axis, kind="stable"), strict=True)
    np.testing.assert_array_equal(in_order, np.sort(x, axis), strict=True)


# Costs


def peak_bytes(fn, x):
    """Of a first call, with its planning. A smaller one has loaded the compiler."""
    sw.compile(fn)(x[:100_000])
    tracemalloc.start()
    y, (_, peak) = sw.compile(fn)(x), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return y, peak


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(9_000_011,), (3000, 1000, 3)])
def test_argmax_makes_no_table_as_large_as_its_input(shape):
    x = np.zeros(shape, np.uint8)
    x.flat[[-3, -1]] = 1
    y, peak = peak_bytes(np.argmax, x)
    assert y == x.size - 3
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("axis", [None, 1])
def test_argmax_along_a_long_axis(rng, axis):
    x = rng.integers(200, size=(3, 70_001), dtype=np.uint8)
    x[0, -1], x[1, [69_700, 69_999]], x[2, [4096, 5]] = 201, 202, 202
    assert_identical(sw.compile(lambda x: x.argmax(axis))(x), x.argmax(axis))


def rows(x):
    return sum((row * row).sum() for row in x)


def windows(x):
    return sum((x[i : i + 3, 1:] ** 2).sum() for i in range(len(x) - 2))


def lookups(x):
    return sum((x[[i, 0]] ** 2).sum() for i in range(len(x)))


def recurrence(x):
    h = np.zeros_like(x)
    for i in range(len(x)):
        h[i] += h[i - 1] / 2 + x[i]
    return (h * h).sum()


@pytest.mark.cpu
@pytest.mark.parametrize("loss", [rows, windows, lookups, recurrence])
def test_a_loop_over_rows_moves_memory_in_proportion_to_them(rng, loss):
    def moved(count):
        x = normal(rng, (count, 64))
        with sw.profile() as profile:
            assert_matches_reference(sw.value_and_grad(loss), x)
        # A profile counts the whole table for each lookup.
        return sum(step.bytes * step.calls for step in profile.steps if step.algorithm != "gather")

    assert moved(40) < 2.3 * moved(20)


@pytest.mark.parametrize(("keeps_rows", "growth"), [(False, 2.1), (True, 4)])
def test_tracing_a_loop_that_fills_rows_does_not_revisit_the_earlier_ones(keeps_rows, growth):
    """Python's calls stand for the time. Rows that are kept are only asked whether they overlap."""

    def calls(count):
        def fill(x):
            h, kept = np.zeros_like(x), []
            for i in range(count):
                h[i] = x[i] * 2
                kept += [h[i]] * keeps_rows
            return h

        events = []

        def fn(x):
            sys.setprofile(lambda *_: events.append(None))
            try:
                sw.grad(lambda x: (fill(x) ** 2).sum())(x)
            finally:
                sys.setprofile(None)

        sw.compile(fn, reference=True)(np.ones((count, 2)))
        return len(events)

    assert calls(120) < growth * calls(60)


@pytest.mark.cpu
def test_a_mask_and_a_triangle_join_the_step_that_reads_them(rng):
    x = normal(rng, (40, 40))
    assert len(steps(lambda x: np.tril(x) * 2, x)) == len(steps(lambda x: (x[x > 0] ** 2).sum(), x)) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: (x[i], x[i, i], np.take_along_axis(x, i[None], 1), np.diag(x), np.tril(x), np.diag(i)),
        lambda x, i: (
            x.cumsum(0),
            x.argsort(),
            np.roll(x, 2, 1),
            np.tile(x, 2),
            x.repeat(2, 0),
            np.pad(x, 2),
        ),
        lambda x, i: (np.einsum("ij,kj->ik", x, x), np.linalg.norm(x, axis=1), np.zeros_like(x), x.argmax()),
        lambda x, i: sw.grad(lambda x: (x.__setitem__(0, x[1] * x[-1]), x.__setitem__(i, 0), x.sum())[2])(x),
    ],
    ids=["indexing", "rearranging", "reducing", "assigning"],
)
def test_new_sizes_plan_nothing(rng, on_cpu, fn):
    compiled, plans = compile_with_symbols(fn, [(0, 1), (0,)]), 0
    for n in range(20, 25):
        given = normal(rng, (n, n + 2), "f8"), rng.integers(2, n, size=n - 3)
        with sw.profile() as profile:
            got = compiled(*given)
        plans += profile.plans
        sw.tree_map(np.testing.assert_allclose, got, sw.compile(fn, reference=True)(*given))
    assert plans == 1 or not on_cpu  # A GPU's vectors must divide a length, which makes more classes.


def test_the_turns_of_a_loop_that_reads_values_and_fills_rows_share_their_plans(rng):
    def loss(x):
        h = np.zeros_like(x)
        for i in range(len(x)):
            h[i] = x[i] * (2 if h[i - 1].sum() > 0 else 3)
        return (h * h).sum()

    def plans(count):
        x = np.abs(normal(rng, (count, 8), "f8"))
        with sw.profile() as profile:
            value, gradient = sw.value_and_grad(loss)(x)
        assert value == pytest.approx(loss(x))
        np.testing.assert_allclose(gradient[1:], 8 * x[1:])
        return profile.plans

    plans(10), plans(12)
    assert plans(40) == 0


@pytest.mark.parametrize("x", [[2.0, 3, 5, 7], [2.0, 0, 5, 7]])
def test_the_second_derivative_of_a_running_product(x):
    def hessian_sums(product):
        first = sw.grad(lambda x: product(x).sum())
        return sw.compile(sw.grad(lambda x: (first(x) ** 2).sum()), reference=True)(np.array(x))

    def spelled_out(x):
        x = x.copy()
        for i in range(1, len(x)):
            x[i] *= x[i - 1]
        return x

    np.testing.assert_allclose(hessian_sums(np.cumprod), hessian_sums(spelled_out))
