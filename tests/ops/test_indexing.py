"""Operations that move elements, against NumPy: `pad`, `take`, joining and splitting."""

from functools import partial

import numpy as np
import pytest
from common import assert_close, assert_gives, assert_matches_reference, laid_out, normal, pick, steps
from oracle import pulled_back

import stridewise as sw

pytestmark = pytest.mark.kernels


def draw_array(rng):
    shape = [pick(rng, 1, 2, 5, 19) for _ in range(pick(rng, 1, 2, 3, 4))]
    return laid_out(rng, rng.uniform(0, 99, shape).astype(pick(rng, "f4", "f4", "f8", "f2", "u1", "i8")))


def assert_moves_as_numpy(rng, ours, theirs, x):
    """Moving the elements' numbers tells where each gradient must return to."""
    want = theirs(x)
    np.testing.assert_array_equal(ours(x), want, strict=True)
    np.testing.assert_array_equal(assert_matches_reference(ours, x), want, strict=True)
    if x.dtype.kind == "f":
        dy, numbers = normal(rng, want.shape, x.dtype, None), np.arange(1, x.size + 1).reshape(x.shape)
        sums = np.bincount(np.ravel(theirs(numbers)), dy.ravel(), x.size + 1)
        assert_gives((want, sums[1:].reshape(x.shape)), pulled_back(ours), dy, x)


@pytest.mark.draws(6)
@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric"])
def test_pad_matches_numpy(rng, mode):
    x = draw_array(rng)
    widths = [(pick(rng, 0, 0, 1, 7), pick(rng, 0, 2, 6)) for _ in x.shape]
    assert_moves_as_numpy(rng, lambda x: sw.pad(x, widths, mode), lambda x: np.pad(x, widths, mode), x)


def test_pad_fills_with_any_value():
    assert sw.pad(np.ones(1), [(1, 2)], constant_values=-np.inf).tolist() == [-np.inf, 1, -np.inf, -np.inf]
    assert sw.pad(np.ones(1, np.uint8), [(0, 1)], "zeros", 255).tolist() == [1, 255]
    assert sw.pad(np.ones((0, 2)), [(1, 0), (0, 0)], constant_values=3).tolist() == [[3, 3]]


def test_padding_with_zeros_is_not_folded_into_a_maximum():
    fn = sw.compile(lambda x: sw.max_pool(sw.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, stride=2))
    assert fn(-np.ones((1, 1, 4, 4))).tolist() == [[[[0, 0], [0, -1]]]]


AFTER_PADDING = {
    "conv": (0, lambda x: sw.conv(x, np.arange(72.0).reshape(2, 4, 3, 3), stride=2, padding=(0, 1))),
    "depthwise conv": (0, lambda x: sw.conv(x, np.arange(36.0).reshape(4, 1, 3, 3), groups=4)),
    "avg_pool": (0, lambda x: sw.avg_pool(x, 3, stride=2)),
    "max_pool": (-np.inf, lambda x: sw.max_pool(x, 3, stride=2)),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", AFTER_PADDING)
def test_padding_folds_into_the_next_window(rng, name):
    (fill, operation), x = AFTER_PADDING[name], normal(rng, (2, 4, 9, 11), layout="last")
    widths = [(0, 0), (0, 0), (0, 1), (2, 1)]

    def fn(x):
        return operation(sw.pad(x, widths, constant_values=fill))

    assert_gives(fn(x), sw.compile(fn), x)
    assert len(steps(fn, x)) == len(steps(lambda x: operation(x), x))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "mode"), [("avg_pool", "reflect"), ("avg_pool", "wrap"), ("max_pool", "edge")]
)
def test_a_border_that_repeats_elements_folds_into_pooling(rng, name, mode):
    def fn(x):
        return AFTER_PADDING[name][1](sw.pad(x, [(0, 0), (0, 0), (4, 1), (2, 1)], mode))

    x = normal(rng, (2, 4, 9, 11), layout="last")
    assert_gives(fn(x), sw.compile(fn), x)
    assert len(steps(fn, x)) == 1


@pytest.mark.draws(8)
def test_folding_changes_no_value_and_no_gradient(rng):
    """Many of these must not fold: the fill, the mode or the axis is wrong, or the window would notice."""
    widths = [(0, 0), (0, 0), *((pick(rng, 0, 1, 4), pick(rng, 0, 2)) for _ in "hw")]
    widths[0] = pick(rng, *[(0, 0)] * 5, (1, 0))
    window = {
        "kernel_size": 3,
        "stride": 2,
        "padding": pick(rng, 0, 1, "same"),
        "ceil_mode": pick(rng, False, True),
    }
    exact, operation = pick(
        rng,
        AFTER_PADDING["conv"],
        (-np.inf, partial(sw.max_pool, **window)),
        (0, partial(sw.avg_pool, **window)),
        (0, partial(sw.avg_pool, **window, count_include_pad=False)),
    )
    border = pick(
        rng, *[("constant", exact)] * 4, ("constant", 2), ("constant", 0), ("edge", 0), ("reflect", 0)
    )

    def pad(x):
        return sw.pad(x, widths, *border)

    x = normal(rng, (2, 4, 9, 8), "f8")
    (padded, unpad), dy = sw.vjp(pad, x), normal(rng, operation(pad(x)).shape, "f8")
    y, gradient = pulled_back(operation)(dy, padded)
    assert_gives((y, *unpad(gradient)), sw.compile(pulled_back(lambda x: operation(pad(x)))), dy, x)


def test_the_indices_of_a_maximum_count_the_elements_that_pad_added():
    def fn(x):
        return sw.max_pool(
            sw.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=-np.inf), 2, return_indices=True
        )

    assert sw.compile(fn)(np.array([[[1.0, 2, 3, 4]]]))[1].tolist() == [[[1, 3, 4]]]


def test_bad_arguments_of_pad_name_their_cause():
    for args, message in (
        (([(1, 1)],), "each of x's 2 axes"),
        (([(0, 0), (-1, 0)],), "at least 0, not -1"),
        (([(0, 0), (1, 1)], "mirror"), "'mirror' is unknown"),
        (([(1, 0), (0, 0)], "edge"), "empty axis"),
    ):
        with pytest.raises(ValueError, match=message):
            sw.pad(np.ones((0, 3)), *args)


@pytest.mark.draws(25)
def test_take_matches_numpy(rng):
    x = draw_array(rng)
    axis = pick(rng, None, -1, *range(x.ndim))
    length, shape = x.size if axis is None else x.shape[axis], pick(rng, (), (0,), (1,), (23,), (3, 4))
    indices = laid_out(rng, np.array(rng.integers(-length, length, shape), pick(rng, "i4", "i8")))
    assert_moves_as_numpy(rng, lambda x: sw.take(x, indices, axis), lambda x: np.take(x, indices, axis), x)


@pytest.mark.parametrize("axis", [0, 1])
def test_take_in_many_tasks(rng, axis):
    x, indices = normal(rng, (300, 700)), rng.integers(300, size=900)
    assert_moves_as_numpy(rng, lambda x: sw.take(x, indices, axis), lambda x: np.take(x, indices, axis), x)


@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63), np.uint64(2**64 - 1)])
def test_a_bad_index_is_an_index_error_and_nothing_is_written(rng, index):
    x, indices, out = normal(rng, (4, 3)), np.array([0, index], type(index)), np.zeros((2, 3), np.float32)
    for call in (
        lambda: sw.take(x, indices, 0, out=out),
        lambda: sw.compile(sw.take)(x, indices, 0),
        lambda: sw.compile(sw.take, reference=True)(x, indices, 0),
        lambda: sw.grad(lambda x: sw.take(x, indices, 0).sum())(x),
    ):
        with pytest.raises(IndexError, match="out of range: use -4 to 3"):
            call()
    assert not out.any()
    np.testing.assert_array_equal(sw.take(x, np.array([0, 1]), 0, out=out), x[:2])


def test_take_refuses_floats_and_an_empty_axis():
    with pytest.raises(sw.DTypeError, match="must hold integers, not float64"):
        sw.take(np.ones(3), [0.0])
    with pytest.raises(IndexError, match="empty"):
        sw.take(np.ones((0, 2)), [0], 0)


JOINS = {
    "repeated": lambda x, c, axis: np.concatenate([x, x * 2, x, x * 2], axis),
    "constant": lambda x, c, axis: np.concatenate([c, x + 1, c * 2], axis) + 1,
    "nested": lambda x, c, axis: np.concatenate([np.concatenate([x + 1, c], axis), np.flip(x + 1)], axis),
    "used twice": lambda x, c, axis: np.stack([x + 1, c], axis) * np.stack([c, x + 1], axis),
    "flattened": lambda x, c, axis: np.concatenate([x, c[:0], x.T + 1], None),
    "split": lambda x, c, axis: np.concatenate(np.split(x + 1, [1, 1, 3], axis)[::-1], axis),
    "reduced": lambda x, c, axis: np.stack([x.max(axis), (x + c).min(axis)], -1).max(0),
    "diff": lambda x, c, axis: np.diff(np.concatenate([x, c, x], axis), 2, axis),
}


@pytest.mark.draws(3)
@pytest.mark.parametrize("name", JOINS)
def test_joining_and_splitting_match_numpy(rng, name):
    x = draw_array(rng)
    constant, axis = rng.integers(9, size=x.shape).astype(x.dtype), int(rng.integers(-x.ndim, x.ndim))
    got, want = (
        assert_matches_reference(lambda x: JOINS[name](x, constant, axis), x),
        JOINS[name](x, constant, axis),
    )
    assert got.dtype == want.dtype
    assert_close(got, want)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_producers_write_straight_into_a_concatenation(rng, layout):
    x, a, b = normal(rng, (2, 16, 9, 9), layout=layout), *normal(rng, (2, 16, 16, 1, 1))

    def fn(x):
        return np.concatenate([sw.relu(sw.conv(x, a)), sw.conv(x, b)], 1)

    assert_matches_reference(fn, x, want=fn(x))
    assert len(steps(fn, x)) == 2


def test_parts_must_match():
    with pytest.raises(sw.ShapeError, match=r"cannot join \(2, 3\) and \(3, 2\)"):
        sw.compile(lambda x: np.concatenate([x, x.T]))(np.ones((2, 3)))
    with pytest.raises(ValueError, match="length 3 into 2 equal parts"):
        sw.compile(lambda x: np.split(x, 2))(np.ones(3))
