"""Everyday NumPy code means the same on traced arrays, and has gradients."""

import numpy as np
import pytest
from common import assert_matches_reference
from idioms import IDIOMS, arguments, function

import stridewise as sw
from stridewise.trace import trees

EVERY_IDIOM = pytest.mark.parametrize("idiom", IDIOMS)


def leaves(tree):
    trees.flatten(tree, found := [])
    return found


def assert_same(got, want, tolerance=1e-12):
    for a, b in zip(leaves(got), leaves(want), strict=True):
        np.testing.assert_allclose(a, np.asarray(b), rtol=tolerance, atol=tolerance, strict=True)


def as_loss(fn, rng, given):
    """A random sum of its float64 results."""
    weights = [rng.standard_normal(np.shape(y)) for y in leaves(fn(*given))]

    def loss(floats, labels):
        pairs = zip(leaves(fn(floats, labels)), weights)
        terms = (
            np.where(np.isfinite(y), y * w, 0).sum() for y, w in pairs if np.result_type(y) == np.float64
        )
        return sum(terms, floats["v"][0])

    return loss


@EVERY_IDIOM
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_the_graph_has_numpys_values_and_types(rng, idiom, dtype, tolerance):
    fn, given = function(idiom), arguments(rng, dtype)
    assert_same(sw.compile(fn, reference=True)(*given), fn(*given), tolerance)


@EVERY_IDIOM
def test_the_gradient_is_numpys_slope(rng, idiom):
    floats, labels = given = arguments(rng)
    loss, direction, step = as_loss(function(idiom), rng, given), arguments(rng)[0], 1e-7
    above, below = (sw.tree_map(lambda x, d, by=by: x + by * d, floats, direction) for by in (step, -step))
    gradients = sw.compile(sw.grad(loss), reference=True)(*given)
    slope = sum((gradients[name] * direction[name]).sum() for name in floats)
    assert slope == pytest.approx((loss(above, labels) - loss(below, labels)) / (2 * step), 1e-5, 1e-5)


def check_kernels(rng, idiom):
    """Compiled with its gradient, outside `compile`, and by one function at changing sizes."""
    fn, given = function(idiom), arguments(rng)
    assert_matches_reference(fn, *arguments(rng, np.float32))
    gradient = sw.grad(as_loss(fn, rng, given))
    assert_same(gradient(*given), sw.compile(gradient, reference=True)(*given), 1e-9)
    compiled = sw.compile(fn)
    for rows in (5, 6, 9):
        given = arguments(rng, rows=rows)
        assert_same(compiled(*given), fn(*given), 1e-10)


@pytest.mark.draws(3)
def test_the_kernels_of_a_random_idiom(rng):
    check_kernels(rng, IDIOMS[rng.integers(len(IDIOMS))])


@pytest.mark.slow
@EVERY_IDIOM
def test_the_kernels_of_every_idiom(rng, idiom):
    check_kernels(rng, idiom)


def transformer_loss(p, tokens, targets):
    """A decoder with rotary positions, written with no thought of tracing."""

    def normed(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def rotated(x):
        angles = np.outer(np.arange(length), 100.0 ** -np.linspace(0, 1, x.shape[-1] // 2))
        y = np.empty_like(x)
        y[..., 0::2] = x[..., 0::2] * np.cos(angles) - x[..., 1::2] * np.sin(angles)
        y[..., 1::2] = x[..., 0::2] * np.sin(angles) + x[..., 1::2] * np.cos(angles)
        return y

    (batch, length), h = tokens.shape, p["embedding"][tokens]
    q, k, v = (
        np.moveaxis(x.reshape(batch, length, 2, -1), 2, 1) for x in np.split(normed(h) @ p["qkv"], 3, -1)
    )
    scores = np.einsum("bhqd,bhkd->bhqk", rotated(q), rotated(k)) / np.sqrt(q.shape[-1])
    scores[..., np.triu(np.ones((length, length), bool), 1)] = -np.inf
    weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
    h += np.einsum("bhqk,bhkd->bqhd", weights, v).reshape(h.shape)
    h += np.tensordot(np.maximum(np.dot(normed(h), p["qkv"]), 0), p["qkv"], (2, 1))
    logits = (normed(h) @ p["embedding"].T).reshape(batch * length, -1)
    losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), targets.ravel()]
    return losses[targets.ravel() != 0].mean() + 1e-2 * np.linalg.norm(p["qkv"])


def test_a_transformer_and_its_gradient(rng):
    p, direction = (
        {"embedding": rng.normal(size=(11, 8)), "qkv": rng.normal(size=(8, 24)) / 3} for _ in "ab"
    )
    data, step = tuple(rng.integers(11, size=(2, 3, 6))), 1e-6
    value, gradients = sw.compile(sw.value_and_grad(transformer_loss))(p, *data)
    above, below = (sw.tree_map(lambda x, d, by=by: x + by * d, p, direction) for by in (step, -step))
    assert value == pytest.approx(transformer_loss(p, *data), 1e-12)
    assert sum((gradients[name] * direction[name]).sum() for name in p) == pytest.approx(
        (transformer_loss(above, *data) - transformer_loss(below, *data)) / (2 * step), 1e-6
    )
