"""One plan serves a layer on both sides of its schedule's edges, with the bits of a plan for each size."""

import numpy as np
import pytest
from common import assert_is_result, normal

import stridewise as sw
from stridewise.backends.cpu.gemm import weight_gradient
from stridewise.primitives.geometry import Window
from stridewise.primitives.taps import repeating_taps, window_taps

pytestmark = [pytest.mark.cpu, pytest.mark.kernels]


def assert_one_plan_serves(fn, calls):
    """The first two calls differ in every size that varies, so the second is planned with symbols."""
    compiled = sw.compile(fn)
    results = [compiled(*arguments) for arguments in calls[:2]]
    with sw.profile() as profile:
        results += [compiled(*arguments) for arguments in calls[2:]]
    assert profile.plans == 0
    for arguments, result in zip(calls, results):
        sw.tree_map(np.testing.assert_array_equal, result, sw.compile(fn)(*arguments))
        assert_is_result(result, fn, *arguments)


def images(rng, channels, *sizes):
    return [normal(rng, (batch, channels, *sides), layout="last") for batch, *sides in sizes]


def test_a_mean_over_few_pixels_or_many(rng):
    xs = images(rng, 20, (2, 5, 6), (3, 9, 7), (2, 4, 4), (2, 16, 17), (2, 150, 201))
    assert_one_plan_serves(lambda x: x.mean((2, 3)), [(x,) for x in xs])


@pytest.mark.parametrize("planned", [(3, 6, 7), (3, 30, 31)])
def test_a_gate_before_weights_that_outweigh_only_a_small_input(rng, planned):
    def block(x, first, second):
        y = sw.conv(x, first)
        return sw.conv(y * y.mean((2, 3), keepdims=True), second)

    weights = normal(rng, (256, 16, 1, 1)), normal(rng, (160, 256, 1, 1))
    xs = images(rng, 16, (2, 5, 5), planned, (2, 4, 5), (4, 24, 25))
    assert_one_plan_serves(block, [(x, *weights) for x in xs])


def test_winograd_with_few_blocks_of_tiles_or_many(rng):
    w = normal(rng, (48, 32, 3, 3))
    xs = images(rng, 32, (2, 12, 16), (3, 16, 20), (2, 12, 12), (4, 40, 44))
    assert_one_plan_serves(lambda x: sw.conv(x, w, padding=1, algorithm="winograd"), [(x,) for x in xs])


def test_a_product_with_one_panel_or_several(rng):
    calls = [(normal(rng, (3, n, 16)), normal(rng, (3, 16, n))) for n in (9, 10, 2, 16, 17, 100)]
    assert_one_plan_serves(lambda a, b: a @ b, calls)


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 32)])
def test_a_strided_weight_gradient_with_one_split_or_a_short_last_one(rng, size, groups):
    def loss(w, x):
        return np.sin(sw.conv(x, w, stride=2, padding=size // 2, groups=groups)).sum((0, 2, 3))[0]

    w = normal(rng, (32, 32 // groups, size, size)) / 16
    xs = images(rng, 32, (2, 18, 19), (3, 17, 20), (2, 16, 16), (5, 61, 47))
    assert_one_plan_serves(sw.grad(loss), [(w, x) for x in xs])


def test_fused_sums_keep_their_bits_when_the_channels_vary(rng):
    def pooled(x, w):
        return sw.conv(x, w).mean((2, 3))

    (x,) = images(rng, 16, (2, 30, 31))
    compiled = sw.compile(pooled)
    for w in (normal(rng, (n, 16, 1, 1)) for n in (16, 24, 72, 120)):
        np.testing.assert_array_equal(compiled(x, w), sw.compile(pooled)(x, w))


def test_a_weight_gradient_whose_pixels_are_halved(rng, monkeypatch):
    monkeypatch.setattr(weight_gradient, "_MOST_PANEL_BYTES", 4096)
    x, dy, w = normal(rng, (3, 8, 13, 11)), normal(rng, (3, 16, 11, 9)), normal(rng, (16, 8, 3, 3))

    def gradient(w, x, dy):
        return sw.vjp(lambda w: sw.conv(x, w), w)[1](dy)

    with sw.profile() as profile:
        dw = sw.compile(gradient)(w, x, dy)
    assert sum(step.algorithm == "direct" for step in profile.steps) > 2
    assert_is_result(dw, gradient, w, x, dy)


@pytest.mark.draws(20)
def test_sliding_taps_count_what_their_table_holds(rng):
    length, size, stride, before, after = rng.integers((5, 1, 1, 0, 0), (12, 6, 4, 7, 7)).tolist()
    for taps in window_taps(Window(length, size, stride, 1, before, after)), repeating_taps(length, size):
        counts = taps.table.counts
        assert taps.fewest == counts.min()
        assert counts.max() <= taps.most <= size
        assert taps.total >= counts.sum()
