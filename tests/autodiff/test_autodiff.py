"""What `vjp`, `grad` and `value_and_grad` promise, whatever the function."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from common import LAYOUTS, assert_close, assert_is_result, normal, steps
from terms import term_sizes

import stridewise as sw


@pytest.fixture(params=["eager", "compiled", "reference"])
def run(request):
    """Wraps a function in one of the three ways to run it."""
    return (lambda fn: fn) if request.param == "eager" else sw.compile(reference=request.param == "reference")


@pytest.fixture
def no_collector():
    """Memory that waits for the cycle collector counts as held."""
    gc.disable()
    yield
    gc.enable()


def squares(x):
    return (x * x).sum()


def dot(a, b):
    return (a * b).sum()


def listed(tree):
    return sw.tree_map(lambda x: x.tolist(), tree)


X, Y = np.array([1.0, 2, 3]), np.array([4.0, -5, 6])


# Arguments and results


def test_argnums_choose_the_gradients_and_their_order(run):
    assert listed(run(sw.grad(dot))(X, Y)) == Y.tolist()
    assert listed(run(sw.grad(dot, -1))(X, Y)) == X.tolist()
    assert listed(run(sw.grad(dot, [1]))(X, Y)) == (X.tolist(),)
    assert listed(run(sw.value_and_grad(dot, (1, 0)))(X, Y)) == (12, listed((X, Y)))


def test_aux_and_keywords_pass_through(run):
    def fn(x, *, scale):
        return squares(x) * scale, {"twice": x * 2, "name": "a", "nothing": None}

    gradient, aux = run(sw.grad(fn, has_aux=True))(X, scale=0.5)
    assert (gradient.tolist(), aux["twice"].tolist()) == ([1, 2, 3], [2, 4, 6])
    assert (aux["name"], aux["nothing"]) == ("a", None)
    (value, aux), gradient = run(sw.value_and_grad(fn, has_aux=True))(X, scale=2)
    assert (value, aux["name"], gradient.tolist()) == (28, "a", [4, 8, 12])


def test_a_gradient_is_nested_as_its_argument(run):
    params = {"layers": [(X, None), (Y, 2.0)], "unused": np.ones((2, 1))}
    gradient = run(sw.grad(lambda p: dot(p["layers"][0][0], p["layers"][1][0]) * p["layers"][1][1]))(params)
    assert listed(gradient) == {"layers": [([8, -10, 12], None), ([2, 4, 6], 12)], "unused": [[0], [0]]}


def test_one_array_in_two_places_is_two_variables(run):
    gradients = run(lambda x: sw.grad(lambda a, b: dot(a * a, b) + x.sum(), (0, 1))(x, x))(X)
    assert listed(gradients) == ([2, 8, 18], [1, 4, 9])


def test_results_share_no_memory(run):
    def fn(x, dy):
        y, pullback = sw.vjp(lambda a, b: a + b, x, x)
        return x + 0, y, *pullback(dy)

    assert not any(np.shares_memory(result, given) for result in run(fn)(X, Y) for given in (X, Y))
    assert not np.shares_memory(*fn(X, Y)[2:])


def test_a_python_float_does_not_widen_an_array(run):
    value, gradient = run(sw.value_and_grad(lambda s, x: (x * s).sum()))(2.0, X.astype(np.float32))
    assert (value.dtype, value, gradient.dtype, gradient) == (np.float32, 12, np.float64, 6)


def test_a_constant_value_has_a_zero_gradient(run):
    assert listed(run(sw.value_and_grad(lambda x: 2.5))(X)) == (2.5, [0, 0, 0])
    assert listed(run(sw.grad(lambda x: x.astype(int).sum() * 1.0))(X)) == [0, 0, 0]


def test_a_pullback_takes_the_results_tree_with_none_for_zero(run):
    def fn(x, dy):
        _, pullback = sw.vjp(lambda x: {"a": x * x, "b": [x * 3, None], "signs": x > 2}, x)
        first = pullback({"signs": None, "b": [None, None], "a": dy})
        return first, pullback({"a": None, "b": [dy, None], "signs": None})

    assert listed(run(fn)(X, Y)) == (([8, -20, 36],), ([12, -15, 18],))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_has_its_arguments_order_and_type(rng, layout, dtype):
    args = normal(rng, (2, 4, 5, 6), dtype, layout), normal(rng, (3, 4, 2, 2), np.float32, layout)
    gradient = sw.grad(lambda x, w: squares(sw.avg_pool(sw.conv(x, w, activation="tanh"), 2)), (0, 1))
    wanted = sw.compile(gradient, reference=True)(*(x.astype(np.float64) for x in args))
    for gradients in (gradient(*args), sw.compile(gradient)(*args)):
        for got, want, sizes, x in zip(gradients, wanted, term_sizes(gradient, *args), args, strict=True):
            assert (got.dtype, got.strides) == (x.dtype, np.empty_like(x).strides)
            assert_close(got, want, sizes)


def test_tensors_give_tensors(run):
    x = torch.tensor([1.0, 2.0])
    value, gradient = run(sw.value_and_grad(squares))(x)
    assert torch.equal(value, torch.tensor(5.0))
    assert torch.equal(gradient, 2 * x)
    y, pullback = sw.vjp(sw.relu, x)
    assert torch.equal(y + pullback(x)[0], 2 * x)
    with pytest.raises(sw.DTypeError, match="requires a gradient"):
        sw.grad(squares)(x.requires_grad_())


# Nesting


def test_gradients_nest(run):
    assert run(sw.grad(sw.grad(sw.grad(lambda x: x**4))))(2.0) == 48
    hessian_product = sw.grad(lambda x, v: dot(sw.grad(lambda x: (x**3).sum())(x), v))
    assert listed(run(hessian_product)(X, Y)) == (6 * X * Y).tolist()


def test_an_inner_gradient_does_not_confuse_its_variable_with_an_outer_one(run):
    assert run(sw.grad(lambda x: x * sw.grad(lambda y: x + y)(1.0)))(1.0) == 1
    assert run(sw.grad(lambda x: x * sw.grad(lambda y: x * y)(x)))(3.0) == 6
    assert run(sw.grad(lambda x: sw.value_and_grad(lambda y: x * y * y)(x)[0]))(2.0) == 12


def test_compiled_functions_have_gradients(run):
    compiled = sw.compile(lambda x, scale: squares(x * Y) * scale)
    assert listed(run(sw.grad(lambda x: compiled(x, 0.5) + compiled(X, 1.0)))(X)) == (X * Y * Y).tolist()


def test_a_pullback_may_be_called_many_times_and_inside_another_trace(rng, run):
    x, w = normal(rng, (2, 3, 20, 20), "f8", "last"), normal(rng, (3, 3, 1, 1), "f8")

    def fn(x):
        return np.tanh(sw.conv(x, w)) + x

    def slope(x):
        return 1 - np.tanh(sw.conv(x, w)) ** 2

    y, pullback = sw.vjp(fn, x)
    y[...] = np.nan  # The result is the caller's own.
    for layout in ("first", "last", "first"):
        dy = normal(rng, y.shape, "f8", layout)
        (dx,) = run(pullback)(dy)
        assert dx.strides == x.strides
        assert_is_result(dx, lambda x, dy: sw.conv_transpose(dy * slope(x), w) + dy, x, dy)
    along = run(sw.grad(lambda dy: dot(pullback(dy)[0], x)))(dy)
    assert_is_result(along, lambda x: sw.conv(x, w) * slope(x) + x, x)


# Outside compile


def test_the_function_may_branch_on_values():
    def fn(x):
        while squares(x) < 100:
            x = x * 2
        return x[int(x[0] > 5)] + x.sum() * float(x[0] > 0)

    assert sw.grad(fn)(X).tolist() == [8, 4, 4]
    assert sw.grad(fn)(-2 * X).tolist() == [2, 0, 0]
    assert sw.grad(sw.grad(lambda x: x**3 if x > 0 else x * x))(-1.0) == 2
    with pytest.raises(sw.TracingError, match="cannot decide a branch"):
        sw.compile(sw.grad(fn))(X)


def test_a_value_can_be_printed_or_read_and_then_has_no_gradient():
    def fn(x):
        return dot(x, np.array(x.tolist())) * np.asarray(x > 0).all(), f"{x.sum():.1f}"

    gradient, text = sw.grad(fn, has_aux=True)(X)
    assert (gradient.tolist(), text) == ([1, 2, 3], "6.0")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.mean([x[0], x[1]]),
        lambda x: np.asarray(x).sum(),
        lambda x: sw.softmax([x[0], x[1]])[0],
        lambda x: dot(x, list(x)),
        lambda x: Y.dot(x),
        lambda x: np.zeros(3).__setitem__(..., x),
    ],
)
def test_numpy_cannot_drop_a_gradient_unseen(fn):
    with pytest.raises(sw.TracingError, match="would lose its gradient"):
        sw.grad(fn)(X)


def test_a_small_array_may_be_refilled_while_the_function_runs():
    def fn(x):
        mask, total = np.zeros(3), 0
        for i in range(3):
            mask[:] = np.arange(3) == i
            total = total + dot(x, mask) * i
        return total

    assert sw.grad(fn)(X).tolist() == [0, 1, 2]


def test_new_floats_and_closed_over_arrays_plan_nothing_anew(rng):
    def plans(scale):
        x, w = normal(rng, (2, 40, 30))

        def fn(x):
            return (sw.leaky_relu(x * w, scale) * scale + (x * x + 1) ** scale).mean()

        def slope(x):
            return (np.where(x * w > 0, w, scale * w) + 2 * x * (x * x + 1) ** (scale - 1)) * scale / x.size

        with sw.profile() as profile:
            gradient, (pulled,) = sw.grad(fn)(x), sw.vjp(fn, x)[1](scale)
        assert_is_result(gradient, slope, x)
        assert_is_result(pulled, lambda x: slope(x) * scale, x)
        return profile.plans

    assert [plans(scale) for scale in (0.1, 0.2, 0.3, 1.7)] == [3, 0, 0, 0]


def recurrent(w, h, turns, reads=True):
    total = 0
    for turn in range(turns):
        if not reads or h.sum() < np.inf:
            h = np.tanh(h @ w)
        total += h[turn % 2 :].mean() * turn
    return total


GRADIENTS = {
    "grad": lambda fn, x: sw.grad(fn)(x),
    "vjp": lambda fn, x: sw.vjp(fn, x)[1](1.0)[0],
    "second": lambda fn, x: sw.grad(lambda x: squares(sw.grad(fn)(x)))(x),
}


@pytest.mark.parametrize("how", GRADIENTS)
@pytest.mark.parametrize("turns", [3, 12])
def test_reading_values_in_a_loop_leaves_its_gradient_as_it_is(rng, how, turns):
    w, h = normal(rng, (2, 4, 4), "f8") / 2
    got, want = (GRADIENTS[how](partial(recurrent, h=h, turns=turns, reads=r), w) for r in (True, False))
    np.testing.assert_allclose(got, want, rtol=1e-11)


@pytest.mark.parametrize("how", ["grad", "vjp"])
def test_a_longer_loop_plans_nothing_and_its_work_grows_with_its_turns(rng, how):
    w, h = normal(rng, (2, 4, 4), "f8")
    profiles = {turns: sw.profile() for turns in (20, 100, 300)}
    for turns, profile in profiles.items():
        with profile:
            GRADIENTS[how](partial(recurrent, h=h, turns=turns), w)
    assert profiles[100].plans == profiles[300].plans == 0
    short, long = (sum(step.calls for step in profiles[turns].steps) for turns in (100, 300))
    assert long < 3.1 * short


def test_a_loop_sums_its_gradient_in_a_wide_type():
    def fn(x):
        total = np.float32(0)
        for turn in range(300):
            total = total + (x * (1.0 + 0 * turn)).sum()
            assert total > 0
        return total

    assert sw.grad(fn)(np.ones(2, ml_dtypes.bfloat16)).tolist() == [300, 300]


def test_a_loop_does_not_keep_each_turns_gradient():
    w, h = np.eye(300), np.full((2, 300), 0.5)
    gradient = sw.grad(partial(recurrent, h=h, turns=60))
    gradient(w)
    tracemalloc.start()
    gradient(w)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15 * w.nbytes


@pytest.mark.parametrize("how", ["grad", "vjp"])
def test_few_new_sizes_are_planned(rng, how):
    def fn(w):
        y = sw.avg_pool(sw.conv(x, w, padding=1, activation="tanh"), 3, stride=2, padding=1)
        return squares(y[..., 1:].reshape(2, -1)) / x.shape[-1]

    w, plans = normal(rng, (4, 3, 3), "f8"), []
    for length in range(70, 120):
        x = normal(rng, (2, 3, length), "f8")
        with sw.profile() as profile:
            got = GRADIENTS[how](fn, w)
        assert_is_result(got, sw.grad(fn), w)
        plans.append(profile.plans)
    assert sum(map(bool, plans)) <= 8


def test_sizes_that_were_equal_may_differ():
    def fn(x, start, stop):
        return squares(x[start:stop].sum(0)) + x[:start].sum()

    gradient = sw.grad(fn)
    for shape, *part in [((4, 4), 2, 4), ((6, 6), 3, 6), ((8, 8), 4, 8), ((8, 5), 4, 8), ((9, 9), 2, 7)]:
        x = np.arange(np.prod(shape), dtype=float).reshape(shape)
        assert_is_result(gradient(x, *part), gradient, x, *part)


def test_only_the_gradients_asked_for_are_computed(rng):
    x, w = normal(rng, (2, 16, 8, 8)), normal(rng, (16, 16, 3, 3))

    def fn(x, w):
        return squares(sw.conv(x, w, algorithm="direct"))

    for argnums, wanted in ((0, [False, False]), (1, [False, True]), ((0, 1), [False, False, True])):
        with sw.profile() as profile:
            sw.grad(fn, argnums)(x, w)
        for names in (steps(sw.grad(fn, argnums), x, w), [step.name for step in profile.steps]):
            assert sorted("weight gradient" in name for name in names if "conv" in name) == wanted


def test_a_pullback_does_not_repeat_a_product(rng):
    x, w = normal(rng, (2, 40, 40))
    _, pullback = sw.vjp(lambda x: sw.silu(x @ w), x)
    with sw.profile() as profile:
        pullback(x)
    assert sum(step.calls for step in profile.steps if "matmul" in step.name) == 1


def test_the_gradient_of_a_mean_is_never_broadcast_in_memory(rng):
    x = normal(rng, (2, 16, 50, 50), layout="last")
    assert "0.00 MB of constants" in sw.compile(sw.grad(lambda x: (1 - np.tanh(x) * 2).mean())).explain(x)
    names = steps(sw.grad(lambda x: squares(sw.relu(x).mean((2, 3)))), x)
    assert not any("copy" in name for name in names)


def test_each_array_is_copied_at_most_once():
    x, scale = np.ones((2, 10**6), np.float32)
    gradient = sw.grad(lambda s, x: (s * x * scale).sum())
    gradient(1.0, x)
    tracemalloc.start()
    result = gradient(2.0, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == 10**6
    assert peak < 1.1 * (x.nbytes + scale.nbytes)


@pytest.mark.usefixtures("no_collector")
def test_no_array_is_held_after_a_call():
    def use(x, w, dy):
        sw.value_and_grad(lambda x: squares(x @ w) if x.sum() > 0 else 0.0)(x)
        y, pullback = sw.vjp(lambda x: np.tanh(x @ w), x)
        return y, *pullback(dy)

    arrays = [np.ones((40, 40)) for _ in range(3)]
    references = [weakref.ref(array) for array in (*arrays, *use(*arrays))]
    del arrays
    assert [reference() for reference in references] == [None] * 5


def test_a_compiled_gradient_takes_its_constants_with_it():
    def use():
        w = np.ones(10**6)
        sw.compile(sw.grad(lambda s: (np.tanh(s) * w).sum()), reference=True)(1.0)

    tracemalloc.start()
    use()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1e6


def test_threads_take_gradients_at_once(rng):
    x, w = normal(rng, (2, 50, 50), "f8")
    _, pullback = sw.vjp(lambda x: x @ w, x)

    def work(scale):
        return sw.grad(lambda x: squares(x @ w) * scale)(x), *pullback(x * scale)

    scales = [float(scale) for scale in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        for scale, (gradient, pulled) in zip(scales, pool.map(work, scales), strict=True):
            assert_is_result(gradient, lambda x: x @ w @ w.T, 2 * scale * x)
            assert_is_result(pulled, sw.matmul, scale * x, w.T)


# Errors


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sw.grad(X), TypeError, "of a function, not ndarray"),
        (lambda: sw.grad(sw.relu)(X), sw.ShapeError, r"shape \(3,\), not one number"),
        (lambda: sw.grad(lambda x: (x.sum(), x))(X), TypeError, "pass has_aux=True"),
        (lambda: sw.grad(lambda x: None)(X), TypeError, "the function's value"),
        (lambda: sw.grad(squares, has_aux=True)(X), TypeError, r"must return \(value, anything\)"),
        (lambda: sw.grad(lambda x: (x > 0).sum())(X), sw.DTypeError, "returns int64"),
        (lambda: sw.grad(squares)({"n": np.arange(3)}), sw.DTypeError, r"argument 0\['n'\] holds int64"),
        (lambda: sw.grad(squares, 1)(X), ValueError, "argnums=1.*the call has 1"),
        (lambda: sw.grad(squares)(x=X), ValueError, "positional"),
        (lambda: sw.grad(dot, (0, -2))(X, Y), ValueError, "different"),
        (lambda: sw.vjp(sw.relu, X)[1](X[:2]), sw.ShapeError, r"shape \(2,\) for a result of \(3,\)"),
        (lambda: sw.vjp(sw.relu, X)[1]((X, X)), sw.ShapeError, "nested as the result is"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert sw.grad(squares)(X).tolist() == [2, 4, 6]  # No trace is left running.


def test_what_escapes_from_a_trace_is_refused():
    escaped = []

    def fn(x):
        escaped.extend(sw.vjp(sw.relu, x))
        return x.sum()

    sw.grad(fn)(X)
    y, pullback = escaped
    with pytest.raises(sw.TracingError, match="can only be called there"):
        pullback(X)
    with pytest.raises(sw.TracingError, match="another call"):
        sw.grad(dot)(X, y)
