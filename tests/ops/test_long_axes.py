"""Axes so long that kernels compute their taps. The reference always reads tables."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_matches_reference, normal, pick, tensor

import stridewise as sw
from stridewise.backends.cpu.resample import direct_schedule
from stridewise.primitives import taps


def with_gradient(fn):
    def both(x, dy):
        y, pull = sw.vjp(fn, x)
        return y, *pull(dy)

    return both


def draw_resizing(rng, length):
    mode = pick(rng, "nearest", "nearest-exact", "linear", "cubic")
    aligns = mode in ("linear", "cubic") and pick(rng, False, True)
    size = pick(rng, {"size": int(rng.integers(1, 3 * length))}, {"size": pick(rng, 1, 2, length // 9 + 1)})
    size = pick(rng, size, size, {"scale_factor": pick(rng, 2, 3, 1.7, 20)})
    return partial(sw.upsample, mode=mode, align_corners=aligns, **size)


def draw_window(rng, length):
    size, dilation = pick(rng, 1, 2, 3, 5, 17, 40, 150), pick(rng, 1, 1, 1, 2, 7)
    least = max(0, -((length - (size - 1) * dilation - 1) // 2))
    padding = max(least, pick(rng, 0, size // 2))
    return size, {"stride": pick(rng, 1, 2, 3, 4, 7, size), "padding": padding, "dilation": dilation}


def draw_pool(rng, length):
    size, options = draw_window(rng, length)
    return partial(
        pick(rng, sw.max_pool, sw.avg_pool), kernel_size=size, ceil_mode=pick(rng, False, True), **options
    )


def draw_adaptive_pool(rng, length):
    size = pick(rng, 2, 3, int(rng.integers(2, 2 * length + 2)))
    return partial(pick(rng, sw.adaptive_max_pool, sw.adaptive_avg_pool), output_size=size)


def draw_folding(rng, length):
    size, options = draw_window(rng, length)
    size = min(size, 17)
    return lambda x: sw.fold(sw.unfold(x, size, **options), x.shape[2:], size, **options)


def draw_border(rng, length):
    width, mode = rng.integers(length + 1, size=2).tolist(), pick(rng, "reflect", "symmetric", "wrap")
    return lambda x: sw.pad(x, [(0, 0), (0, 0), *[width] * (x.ndim - 2)], mode)


@pytest.mark.kernels
@pytest.mark.draws(3)
@pytest.mark.parametrize(
    "draw_function", [draw_resizing, draw_pool, draw_adaptive_pool, draw_folding, draw_border]
)
def test_computed_taps_are_those_of_the_tables(rng, monkeypatch, draw_function):
    monkeypatch.setattr(taps, "_MOST_LISTED", 0)
    if not rng.integers(4):  # As for an axis of billions.
        monkeypatch.setattr(direct_schedule, "index_type", lambda *_: "int64")
    lengths = pick(rng, [int(rng.integers(1, 9))], *[[int(rng.integers(9, 400))]] * 3, [5, 23])
    x = normal(
        rng, (pick(rng, 1, 2), pick(rng, 1, 2, 3, 5, 9), *lengths), pick(rng, "f4", "f4", "f8"), layout=None
    )
    fn = draw_function(rng, min(lengths))
    x[...] = np.round(x * 4)  # Many windows hold a tie.
    dy = normal(rng, sw.compile(fn, reference=True)(x).shape, x.dtype, layout=None)
    for array in (x, dy):
        array[tuple(rng.integers(array.shape))] = np.nan
    assert_matches_reference(with_gradient(fn), x, dy)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_long_axis_has_pytorchs_nearest_elements(mode):
    x = np.arange(1_000_003, dtype=np.float32)[None, None]
    want = F.interpolate(torch.from_numpy(x), 3_100_007, mode=mode).numpy()
    y, pull = sw.vjp(lambda x: sw.upsample(x, 3_100_007, mode=mode), x)
    np.testing.assert_array_equal(y, want)
    np.testing.assert_array_equal(pull(np.ones_like(y))[0].ravel(), np.bincount(want.ravel().astype(int)))


@pytest.mark.parametrize(
    "fn",
    [
        partial(sw.upsample, size=7, mode="linear"),
        partial(sw.upsample, scale_factor=3000, mode="cubic"),
        partial(sw.avg_pool, kernel_size=1500, stride=700, padding=300),
    ],
)
def test_long_sums_of_computed_taps_go_in_stages(rng, fn):
    x = normal(rng, (1, 2, 12 if "scale_factor" in fn.keywords else 40_000))
    assert_matches_reference(with_gradient(fn), x, normal(rng, fn(x).shape))


@pytest.mark.parametrize("counts_padding", [False, True])
def test_the_means_of_a_long_axis_divide_as_pytorchs_do(rng, counts_padding):
    x = normal(rng, (1, 2, 3, 100_000))
    x[0, 0, 0, [0, 500]] = np.nan, np.inf
    options = {"stride": (1, 2), "padding": (0, 2), "ceil_mode": True, "count_include_pad": counts_padding}
    want = F.avg_pool2d(tensor(x), (1, 5), **options), F.adaptive_avg_pool2d(tensor(x), (2, 40_001))
    assert_matches_reference(
        lambda x: (sw.avg_pool(x, (1, 5), **options), sw.adaptive_avg_pool(x, (2, 40_001))), x, want=want
    )


LONG = {
    "linear": partial(sw.upsample, scale_factor=3, mode="linear"),
    "cubic": partial(sw.upsample, scale_factor=0.7, mode="cubic"),
    "nearest": partial(sw.upsample, scale_factor=3),
    "adaptive": lambda x: sw.adaptive_max_pool(x, x.size * 3 // 10 + 7),
    "dilated": partial(sw.max_pool, kernel_size=5, stride=2, dilation=64),
    "mean": partial(sw.avg_pool, kernel_size=400, stride=160),
    "reflect": lambda x: sw.pad(x, [(0, 0), (0, 0), (200, 200)], "reflect"),
    "fold": lambda x: sw.fold(x.reshape(1, 4, -1), (x.size // 2 + 2,), 4, stride=2),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", LONG)
def test_a_long_signal_takes_little_memory_beside_its_results(name):
    """Planning included. The shorter signal's call has compiled the kernels."""
    fn, short, x = LONG[name], np.ones((1, 1, 100_000), np.float32), np.ones((1, 1, 1_000_000), np.float32)
    sw.compile(with_gradient(fn))(short, fn(short))
    tracemalloc.start()
    try:
        dy = fn(x)
        sw.compile(with_gradient(fn))(x, dy)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * (x.nbytes + dy.nbytes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("x", "size"), [((2, 3, 40_001), 37), ((1, 1, 5, 40_001), (3, 150))])
def test_the_gradient_of_a_deep_shrink_is_mostly_zeros(rng, mode, x, size):
    shrink = partial(
        sw.upsample, size=size, mode=mode, align_corners=mode != "nearest" and pick(rng, False, True)
    )
    x = normal(rng, x, layout=pick(rng, "first", "last"))
    assert_matches_reference(
        with_gradient(shrink), x, normal(rng, shrink(x).shape, layout=pick(rng, "first", "last"))
    )


@pytest.mark.cpu
def test_the_plan_for_a_deep_shrink_is_not_used_for_a_slight_one(monkeypatch):
    """Its kernel would take eight times as long there."""
    has_gaps, choices = direct_schedule._has_gaps, []
    monkeypatch.setattr(
        direct_schedule, "_has_gaps", lambda taps: choices.append(has_gaps(taps)) or choices[-1]
    )
    shrink = partial(sw.upsample, size=16_000, mode="cubic")
    gradient = sw.compile(sw.grad(lambda x: shrink(x).sum()))
    for length in (1_100_001, 1_100_003, 1_100_005, 80_001):
        gradient(np.zeros((1, 1, length), np.float32))
        assert choices[-1] == (length > 1_000_000)
