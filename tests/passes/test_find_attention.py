"""Attention that is spelled out is planned as one step, and means what it meant."""

import numpy as np
import pytest
from common import assert_matches_reference, normal, steps

import stridewise as sw

pytestmark = [pytest.mark.cpu, pytest.mark.kernels]

SEES = np.random.default_rng(0).random((4, 1, 20, 30)) < 0.7
SEES[:, :, 3] = False
BIAS = np.random.default_rng(1).standard_normal((3, 20, 30), np.float32)


def by_hand(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def in_windows(q, k, v):
    """As Swin adds its shifted windows' mask, in a batch of two images."""
    scores = ((q * 0.3) @ k.mT + BIAS).reshape(2, 2, 3, 20, 30) + np.where(SEES[:2], 0, np.float32(-100))
    return sw.softmax(scores.reshape(4, 3, 20, 30)) @ v


def as_exported(q, k, v):
    weights = sw.softmax((q * 0.6) @ (k.mT * 0.6) + np.where(SEES, 0, np.float32(-np.inf)))
    return np.where(np.isnan(weights), 0, weights) @ v


def flattened(q, k, v):
    scores = (q.reshape(12, 20, 8) @ k.reshape(12, 30, 8).mT).reshape(4, 3, 20, 30) - BIAS
    return sw.softmax(scores.reshape(-1, 30)).reshape(12, 20, 30) @ v.reshape(12, 30, 8)


FOUND = {
    "padded": lambda q, k, v: by_hand(BIAS[0, 0] + q @ k.mT / 3) @ v,
    "a row of -inf": lambda q, k, v: sw.softmax(np.where(SEES, q @ k.mT, -np.inf)) @ v,
    "filled": lambda q, k, v: sw.softmax(np.where(~SEES, -1e9, q @ k.mT * BIAS[:, :1, :1])) @ v,
    "in windows": in_windows,
    "two scales": lambda q, k, v: sw.softmax(q @ k.mT * 3 / (4 + v[:, :, :1, :1])) @ v,
    "scaled in windows": lambda q, k, v: (
        sw.softmax((q @ k.mT).reshape(2, 6, 20, 30) * BIAS[0, :6, :1, None]).reshape(4, 3, 20, 30) @ v
    ),
    "as exported": as_exported,
    "flattened": flattened,
    "rows zeroed": lambda q, k, v: np.where(SEES[..., :1], 0, sw.softmax(q @ k.mT)) @ v,
}


def with_weights(q, k, v):
    weights = sw.softmax(q @ k.mT)
    return weights @ v, weights


LEFT = {
    "the weights are used": with_weights,
    "weights zeroed": lambda q, k, v: np.where(SEES, 0, sw.softmax(q @ k.mT)) @ v,
    "over the queries": lambda q, k, v: sw.softmax(q @ k.mT, -2) @ v,
    "the mask is scaled too": lambda q, k, v: sw.softmax((q @ k.mT + BIAS) * 0.3) @ v,
    "a scale for each key": lambda q, k, v: sw.softmax(q @ k.mT * BIAS[0, 0]) @ v,
    "the mask adds heads": lambda q, k, v: sw.softmax(q[:, :1] @ k[:, :1].mT + BIAS) @ v,
}


def inputs(rng):
    return [normal(rng, (4, 3, tokens, 8)) for tokens in (20, 30, 30)]


@pytest.mark.parametrize("name", [*FOUND, *LEFT])
def test_what_is_found(rng, name):
    fn, arrays = (FOUND | LEFT)[name], inputs(rng)
    with np.errstate(invalid="ignore"):
        assert_matches_reference(fn, *arrays)
    names = " ".join(steps(fn, *arrays))
    assert ("attention" in names, "matmul" in names) == (name in FOUND, name in LEFT)


@pytest.mark.parametrize("name", ["a row of -inf", "as exported"])
def test_a_nan_goes_where_it_went(rng, name):
    q, k, v = inputs(rng)
    q[0, 0, 5, 0], k[1, 1, 7, 2] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        y = assert_matches_reference(FOUND[name], q, k, v)
    assert np.isnan(y[0, 0, [3, 5]]).all() == (name == "a row of -inf")


# The sizes of q and k, and the scale. In each, `q * scale` or the keys without their scale leave the range.
EXTREMES = {
    "times": (lambda q, k, s: q @ k.mT * s, 1e30, 1e-30, 1e10),
    "over": (lambda q, k, s: q @ k.mT / s, 1e30, 1e-30, 1e-10),
    "small queries": (lambda q, k, s: q @ k.mT * s, 1e-37, 1e37, 1e-2),
    "a large divisor": (lambda q, k, s: q @ k.mT / s, 1e18, 2e18, 2e38),
    "large keys": (lambda q, k, s: q @ (k.mT * s), 1e30, 1e30, 1e-30),
    "small keys": (lambda q, k, s: q @ (k.mT * s), 1e30, 1e-30, 1e10),
}


@pytest.mark.parametrize("given", ["constant", "argument", "by head"])
@pytest.mark.parametrize("name", EXTREMES)
def test_a_scale_stays_where_it_is(rng, name, given):
    scores, *sizes, scale = EXTREMES[name]
    q, k, v = ((x + np.sign(x)) * np.float32(size) for x, size in zip(inputs(rng), (*sizes, 1)))
    scale = np.full((3, 1, 1) if given == "by head" else (), scale, "f4")

    def fn(q, k, v, s):
        return by_hand(scores(q, k, scale if given == "constant" else s)) @ v

    want = fn(q, k, v, scale)
    assert np.isfinite(want).all()
    np.testing.assert_allclose(sw.compile(fn)(q, k, v, scale), want, rtol=0, atol=1e-5)
    assert "matmul" not in " ".join(steps(fn, q, k, v, scale))


def test_an_exporters_scales_take_no_step(rng):
    assert len(steps(as_exported, *inputs(rng))) == 1
