"""`dropout`: its mask is random, and depends on nothing but the seed, the shape and the index."""

import ml_dtypes
import numpy as np
import pytest
from common import LAYOUTS, assert_close, laid_out, normal

import stridewise as sw
from stridewise.ir.random import threefry

pytestmark = pytest.mark.kernels

ONES = np.ones((4, 19, 30, 45), np.float32)
NOISE = 5 / np.sqrt(ONES.size)  # Five standard deviations of a correlation, and ten of a share.


def mask(x=ONES, p=0.5, seed=0):
    return sw.dropout(x, p, seed=seed) != 0


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.mark.parametrize("p", [0.0, 0.01, 0.3, 0.9])
def test_a_share_p_is_dropped_and_the_rest_is_scaled(rng, p):
    x, kept = normal(rng, ONES.shape), mask(p=p)
    assert kept.mean() == pytest.approx(1 - p, abs=NOISE / 2)
    y, pullback = sw.vjp(lambda x: sw.dropout(x, p, seed=0), x)
    assert_close(y, x * kept / (1 - p))
    dy = normal(rng, ONES.shape)
    assert_close(pullback(dy)[0], dy * kept / (1 - p))


def test_p_of_0_keeps_all_and_p_of_1_keeps_nothing():
    assert (sw.dropout(ONES, 0, seed=1) == 1).all()
    y, pullback = sw.vjp(lambda x: sw.dropout(x, 1.0, seed=1), ONES)
    assert not y.any()
    assert not pullback(ONES)[0].any()


def test_the_generator_gives_threefrys_published_answers():
    """Random123's known answers for 13 rounds: all zeros, all ones, and the digits of pi."""
    inputs = np.uint32([[0] * 4, [0xFFFFFFFF] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]])
    assert threefry(*inputs.T).tolist() == [0x9D1C5EC6, 0xFD36D048, 0xBA3E4725]


def test_neighbours_and_seeds_are_unrelated():
    first = mask()
    for axis in range(ONES.ndim):
        assert correlation(first, np.roll(first, 1, axis)) < NOISE
    for seed in (1, 2, 2**32, 2**63 - 1):
        other = mask(seed=seed)
        assert max(correlation(first, np.roll(other, shift)) for shift in (-1, 0, 1)) < NOISE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_mask_is_the_same_in_every_layout(rng, layout):
    np.testing.assert_array_equal(mask(laid_out(rng, ONES, layout)), mask())


def test_the_mask_is_the_same_for_every_type_and_in_the_reference():
    want = mask()
    for dtype in (np.float64, np.float16, ml_dtypes.bfloat16):
        np.testing.assert_array_equal(mask(ONES.astype(dtype)), want)
    np.testing.assert_array_equal(sw.compile(mask, reference=True)(ONES), want)


def test_a_p_that_float32_rounds_onto_a_draw_gives_every_type_one_mask():
    low, high = 0.0, 1.0
    for _ in range(40):  # Closes in on the first element's draw.
        middle = (low + high) / 2
        low, high = (middle, high) if mask(np.ones(1), middle).item() else (low, middle)
    for p in (low, high):
        assert mask(np.ones(1, np.float32), p) == mask(np.ones(1), p)


def test_a_new_seed_or_share_plans_nothing():
    compiled = sw.compile(mask)
    mask(), compiled(ONES, 0.5, np.array(0))
    with sw.profile() as profile:
        for seed in range(1, 12):
            p = seed / 20
            np.testing.assert_array_equal(compiled(ONES, p, np.array(seed)), mask(ONES, p, seed))
    assert profile.plans == 0


def test_a_seed_may_be_any_kind_of_integer():
    for seed in (np.uint8(7), np.array(7, np.int32), np.array(7, np.uint64)):
        np.testing.assert_array_equal(mask(seed=seed), mask(seed=7))


@pytest.mark.parametrize(
    ("p", "seed", "message"),
    [
        *((p, 0, rf"\bp\b.*{p}") for p in (-0.1, 1.5, np.nan)),
        *((0.5, seed, "seed") for seed in (0.5, None, "1", np.array([1, 2]), True)),
    ],
)
def test_bad_arguments_name_their_cause(p, seed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.dropout(ONES, p, seed=seed)
