"""Arrays are read when the user's code reads them, whatever is done to them afterwards."""

import copy
import sys
import threading
import tracemalloc
import types
from functools import partial

import numpy as np
import pytest

import stridewise as sw

SIZES = pytest.mark.parametrize("size", [3, 1025, 200_000])
CHANGED = partial(pytest.raises, RuntimeError, match="has changed since it was compiled")


@SIZES
@pytest.mark.parametrize("mode", [lambda fn: fn, sw.compile], ids=["eager", "compiled"])
def test_a_loss_may_refill_one_buffer(size, mode):
    buffer = np.empty(size, np.float32)

    def loss(w):
        total = 0
        for value in (1, 2, 3):
            buffer[:] = value
            total += (w * buffer).mean()
        return total

    value, gradient = mode(sw.value_and_grad(loss))(np.ones(size, np.float32))
    assert value == pytest.approx(6)
    np.testing.assert_allclose(gradient, 6 / size, rtol=1e-6)


@SIZES
def test_a_buffer_that_differs_only_in_the_sign_of_a_zero_is_read_again(size):
    buffer = np.zeros(size)

    def loss(w):
        first = (w / buffer).min()
        buffer[-1] = -0.0
        return first + (w / buffer).min()

    assert np.isnan(sw.value_and_grad(loss)(np.ones(size))[0])


@SIZES
@pytest.mark.parametrize("fn", [lambda x, y: x * y, sw.prelu], ids=["function", "operation"])
def test_a_pullback_keeps_the_arguments_as_they_were(size, fn):
    x, y = np.full((1, size), -2.0), np.full(size, 3.0)
    result, pullback = sw.vjp(fn, x, y)
    x[:], y[:], result[:] = 5, 5, 5
    dx, dy = pullback(np.ones_like(x))
    assert (set(dx.flat), set(dy.flat)) == ({3}, {-2})


@SIZES
def test_a_pullback_keeps_what_an_operation_closed_over(size):
    slopes = np.full(size, 3.0)
    _, pullback = sw.vjp(partial(sw.prelu, weight=slopes), -np.ones((1, size)))
    slopes[:] = 5
    assert set(pullback(np.ones((1, size)))[0].flat) == {3}


@SIZES
def test_an_argument_that_is_edited_under_another_name_is_refused(size):
    w = np.full(size, 4.0)

    def loss(params):
        np.clip(w, -1, 1, out=w)
        return (params["w"] ** 2).sum()

    with pytest.raises(RuntimeError, match=r"argument 0\['w'\] was changed in place"):
        sw.grad(loss)({"w": w})


def test_an_inner_gradient_may_have_its_argument_edited_afterwards():
    def loss(x):
        inner = np.ones(2)
        step = sw.grad(lambda v: (v * v * x).sum())(inner)
        inner[:] = 9
        return step.sum()

    assert sw.grad(loss)(1.0) == 4


@pytest.mark.cpu
def test_an_array_is_copied_once_however_often_it_is_used_and_never_expanded():
    table, broadcast = np.ones(100_000), np.broadcast_to(np.arange(100.0)[::-1], (10_000, 100))
    gradient = sw.grad(lambda s: sum((s * table).sum() for _ in range(20)) + (s * broadcast).sum())
    gradient(1.0)
    tracemalloc.start()
    result = gradient(2.0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == 20 * 100_000 + 10_000 * 4950
    assert peak < 2 * table.nbytes


def test_a_result_keeps_its_memory_for_as_long_as_any_view_of_it():
    x, gradient = np.ones(1 << 19, np.float32), sw.grad(lambda x, scale: (x * x).sum() * scale)
    views = [gradient(x, float(scale))[-2:] for scale in range(5)]
    assert [view.tolist() for view in views] == [[2 * scale] * 2 for scale in range(5)]


def test_a_padded_buffer_that_is_refilled_before_a_backward_pass_is_noticed():
    torch = pytest.importorskip("torch")
    buffer, w = np.ones((1, 1, 1), np.float32), torch.ones(1, 1, 3, requires_grad=True)
    y = sw.compile(lambda x, w: sw.conv(sw.pad(x, [(0, 0), (0, 0), (2, 0)]), w))(torch.from_numpy(buffer), w)
    buffer[:] = 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def edit(state):
    state.w[:] = 5


def rebind(state):
    state.w = np.full(4, 5.0)


@pytest.mark.parametrize(
    ("formula", "change"),
    [
        (lambda x, state: x * (state.w * 1), edit),
        (lambda x, state: x * state.w, rebind),
        (lambda x, state: x * float(state.w.sum()), edit),
        (lambda x, state: x * state.w[: len(x)].reshape(-1, 1), edit),
        (lambda x, state: x * state.w.tolist(), edit),
        (lambda x, state: x + np.tile(state.w, (len(x), 1)), edit),
        (lambda x, state: (x + 1) * (1.0 if state.w[0] > 1 else 0.5), edit),
        (lambda x, state: x[:, int(state.w[0] > 1)], edit),
        (lambda x, state: -x if state.w[0] > 1 else x * x, edit),
    ],
    ids=["derived", "rebound", "number", "slice", "list", "tiled", "known number", "index", "branch"],
)
def test_a_compiled_function_refuses_a_second_set_of_constants(formula, change):
    state = types.SimpleNamespace(w=np.ones(4))
    fn = sw.compile(lambda x: formula(x, state))
    before = [fn(np.ones((rows, 4))) for rows in (2, 3)]
    change(state)
    row = np.ones((1, 4))  # A length of 1 is never a symbol, so it needs a trace of its own.
    for _ in range(2):
        with CHANGED():
            fn(row)
    np.testing.assert_equal([fn(np.ones((rows, 4))) for rows in (2, 3)], before)
    state.w[:] = 1
    np.testing.assert_equal(fn(row), formula(row, state))


def test_a_change_is_found_in_the_part_of_a_table_that_only_some_shapes_read():
    table = np.ones(8)
    fn = sw.compile(lambda x: x * table[: len(x)])
    for length in (3, 8, 2):
        fn(np.ones(length))
    table[4:] = 5
    with CHANGED():
        fn(np.ones(6))


def test_a_compiled_function_may_refill_its_own_buffer_at_every_shape():
    buffer = np.empty(1)

    def fn(x):
        buffer[:] = 1 / len(x)
        y = x * buffer
        buffer[:] = 3
        return y + buffer

    compiled = sw.compile(fn)
    assert [compiled(np.ones(n))[0] for n in (2, 4, 1)] == [3.5, 3.25, 4]


def test_checking_nested_functions_does_not_double_with_each_level():
    calls = []
    fn = sw.compile(lambda x: calls.append(1) or x + 1)
    for _ in range(10):
        fn(np.ones(1))
        fn = sw.compile(lambda x, inner=fn: inner(x) + 1)
    calls.clear()
    assert sw.grad(lambda x: fn(x).sum())(np.ones(1)) == 1
    assert len(calls) <= 11


def test_a_change_is_found_behind_a_fixed_argument():
    w = {"a": np.ones(2), "b": np.ones(2)}
    fn = sw.compile(lambda x, name: x * (w[name] * 2))
    for name in "ba":
        fn(np.ones(2), name)
    w["b"][:] = 5
    assert fn(np.ones((1, 2)), "a").tolist() == [[2, 2]]
    with CHANGED():
        fn(np.ones((1, 2)), "b")


def test_an_array_that_is_used_as_it_is_keeps_its_first_values_at_every_shape():
    w = np.ones(2)
    fn = sw.compile(lambda x: (x * w + np.arange(len(x))[:, None]).mean())
    assert fn(np.ones((1, 2))) == 1
    w[:] = 5
    assert (fn(np.ones((1, 2))), fn(np.ones((3, 2)))) == (1, 2)


def test_a_changed_function_is_neither_differentiated_nor_copied():
    w = np.ones(2)
    fn = sw.compile(lambda x: (x * w).sum())
    assert (fn(np.ones(2)), sw.grad(fn)(np.ones(2)).tolist()) == (2, [1, 1])
    w[:] = 5
    for use in (lambda: sw.grad(fn)(np.ones(2)), lambda: copy.deepcopy(fn)):
        with CHANGED():
            use()


def test_a_compiled_method_may_close_over_the_arrays_of_a_gradient():
    class Layer:
        w = np.ones(2)

        @sw.compile
        def __call__(self, x):
            return (x * self.w).sum()

    def loss(w, x):
        layer.w = w
        return layer(x)

    layer = Layer()
    assert layer(np.ones(2)) == 2
    assert sw.grad(loss, (0, 1))(np.ones(2), np.arange(2.0))[0].tolist() == [0, 1]
    assert sw.grad(loss)(np.ones(2), np.arange(2.0)).tolist() == [0, 1]


def test_threads_that_trace_at_once_see_no_change():
    w, results = np.ones(4), {}
    fn = sw.compile(lambda x: (x * (w * 2) + np.arange(len(x))[:, None]).sum(), reference=True)

    def work(first):
        results.update({rows: fn(np.ones((rows, 4))) for rows in range(first, 30, 6)})

    threads, interval = (
        [threading.Thread(target=work, args=[i]) for i in range(1, 7)],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert results == {rows: 8 * rows + 2 * rows * (rows - 1) for rows in range(1, 30)}


def residual(x):
    h = x * 2
    shortcut = h
    h += 1
    return h + shortcut


def through_a_helper(x):
    def halve(y):
        y /= 2

    halve(h := x + 1)
    return h


def copies(x):
    h = x + 1
    others = h.copy(), h.astype(h.dtype), h.flatten(), sw.pad(h, [(0, 0), (0, 0)]), h[0, 0], h.sum()
    h *= 3
    return sum(other.sum() for other in others) + h


def rows(x):
    h = x + 1
    total = h[0]
    for i in range(1, h.shape[0]):
        total += h[i]
    return total


def nested(x):
    @sw.compile
    def shifted(y):
        y += 1
        return y

    same = sw.compile(lambda y: y)(x)
    same *= 2
    return shifted(x) * x + same


def raveled(x):
    column = x[:, 0].ravel()
    column *= 2
    return column.sum() + x


def numbers(x):
    first = total = x.sum()
    total += 1
    return first * total


@pytest.mark.parametrize("fn", [residual, through_a_helper, copies, rows, nested, raveled, numbers])
def test_in_place_operators_mean_what_they_do_in_numpy(fn):
    x = np.arange(6.0).reshape(3, 2)
    np.testing.assert_array_equal(sw.compile(fn)(x), fn(x))
    np.testing.assert_array_equal(sw.vjp(fn, x)[0], fn(x))


@pytest.mark.parametrize("view", [lambda h: h[1], lambda h: h.T, lambda h: h.reshape(-1), np.flip])
@pytest.mark.parametrize("order", [1, -1])
def test_an_array_and_its_view_see_each_others_changes(view, order):
    def fn(x):
        h = x + 1
        written, read = (h, view(h))[::order]
        written += 1
        return read

    x = np.arange(6.0).reshape(3, 2)
    np.testing.assert_array_equal(sw.compile(fn)(x), fn(x))
    np.testing.assert_array_equal(sw.vjp(fn, x)[0], fn(x))
