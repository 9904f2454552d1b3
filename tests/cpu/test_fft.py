import tracemalloc

import numpy as np
import pytest
from common import assert_close, assert_gives, normal, pick
from terms import term_sizes

import stridewise as sw
from stridewise.backends.cpu import fft

pytestmark = pytest.mark.cpu


@pytest.fixture
def scratch(rng, monkeypatch):
    """Often so small that a small case is cut into pieces and blocks."""
    monkeypatch.setattr(fft, "_MOST_ELEMENTS", pick(rng, 64, 256, fft._MOST_ELEMENTS))
    monkeypatch.setattr(fft, "_BATCH_ELEMENTS", min(fft._BATCH_ELEMENTS, fft._MOST_ELEMENTS))


def draw_case(rng):
    rank, dtype = pick(rng, 1, 1, 2, 3), pick(rng, np.float32, np.float64)
    groups, inputs, outputs = rng.integers(1, 4, 3).tolist()
    window = rng.integers(1, (50, 7, 4)[rank - 1], rank).tolist()
    window[rng.integers(rank)] += 1
    stride, dilation = ([pick(rng, 1, 1, 2, 3) for _ in window] for _ in range(2))
    padding = [tuple(rng.integers(0, k + 3, 2).tolist()) for k in window]
    least = [max(1, (k - 1) * d + 1 - sum(p)) for k, d, p in zip(window, dilation, padding)]
    lengths = [n + int(rng.integers((200, 16, 5)[rank - 1])) for n in least]
    x = normal(rng, (pick(rng, 1, 3), groups * inputs, *lengths), dtype, layout=None)
    w = normal(rng, (groups * outputs, inputs, *window), dtype, layout=None)
    return x, w, {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}


def check(x, w, **options):
    y = sw.conv(x, w, algorithm="fft", **options)
    assert y.dtype == x.dtype
    want = sw.conv(x.astype(np.float64), w.astype(np.float64), algorithm="reference", **options)
    assert_close(y, want, term_sizes(sw.conv, x, w, algorithm="fft", **options))


def chosen(x, w, **options):
    with sw.profile() as profile:
        sw.conv(np.zeros(x, np.float32), np.zeros(w, np.float32), **options)
    return {step.algorithm for step in profile.steps}


@pytest.mark.draws(40)
def test_matches_the_plain_formula(rng, scratch):
    x, w, options = draw_case(rng)
    check(x, w, **options)


@pytest.mark.draws(40)
def test_non_finite_values_spoil_just_what_they_spoil_in_the_plain_formula(rng, scratch):
    x, w, options = draw_case(rng)
    w[rng.random(w.shape) < 0.1] = 0  # An infinity times these is NaN.
    for array in pick(rng, [x], [x], [w], [x, w]):
        for _ in range(pick(rng, 1, 2, 6)):
            array[tuple(rng.integers(array.shape))] = pick(rng, np.nan, np.inf, np.inf, -np.inf)
    check(x, w, **options)


@pytest.mark.parametrize("stride", [1, 2])
def test_input_gradient(rng, stride):
    dy, w = normal(rng, (2, 4, 50)), normal(rng, (4, 3, 21))
    want = sw.conv_transpose(dy, w, stride=stride, groups=2, algorithm="reference")
    assert_gives(want, sw.conv_transpose, dy, w, stride=stride, groups=2, algorithm="fft")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_huge_values_do_not_overflow(rng, dtype):
    huge = (rng.uniform(0.5, 1, (1, 1, 500)) * np.finfo(dtype).max).astype(dtype)
    small = rng.uniform(0, 1e-3, (1, 1, 500)).astype(dtype)
    check(huge, small[..., :40])
    check(small, huge[..., :40])


def test_a_huge_image_leaves_the_others_exact(rng):
    x, w = normal(rng, (2, 1, 300), np.float64), normal(rng, (1, 1, 40), np.float64)
    x *= np.reshape([1e305, 1e-100], (2, 1, 1))
    check(x, w)


def test_a_huge_value_that_no_window_reads_costs_no_accuracy(rng):
    x = normal(rng, (1, 1, 300))
    x[..., 1::2] = 1e30
    check(x, normal(rng, (1, 1, 40)), stride=2, dilation=2)


def test_a_large_offset_that_the_window_cancels_costs_no_accuracy(rng):
    check(normal(rng, (1, 1, 2000)) + 1e5, np.tile(np.float32([1, -1]), (1, 1, 100)))


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((1, 1, 3_000_000), (1, 1, 500)),
        ((1, 48, 4000), (48, 48, 2000)),
        ((1, 1, 1_500_100), (1, 1, 1_500_000)),
    ],
    ids=["long signal", "many channels", "long window"],
)
def test_scratch_is_bounded(x, w):
    x, w = np.ones(x, np.float32), np.ones(w, np.float32)
    x[0, 0, -1] = np.inf
    y = sw.conv(x, w, algorithm="fft")
    tracemalloc.start()
    try:
        sw.conv(x, w, algorithm="fft", out=y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64e6
    assert (y[..., :-1] == w[0].size).all()
    assert np.isposinf(y[..., -1]).all()


def test_it_is_offered_for_any_window_but_one_tap_or_a_huge_dilation():
    x = np.zeros((1, 1, 8), np.float32)
    assert "fft" in sw.conv_algorithms(x, x[..., :2])
    assert "fft" not in sw.conv_algorithms(x, x[..., :1])
    assert "fft" not in sw.conv_algorithms(x, x[..., :2], dilation=10**8, padding="same")


def test_auto_takes_it_for_long_windows_only():
    assert "fft" in chosen((1, 1, 100_000), (1, 1, 16_000))
    assert "fft" not in chosen((1, 16, 1000), (16, 1, 31), groups=16)
