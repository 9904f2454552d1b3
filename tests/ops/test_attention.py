"""Attention beside PyTorch's, at sizes on both sides of a vector, a panel, a chunk and a block."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import (
    assert_close,
    assert_gives,
    assert_matches_reference,
    compile_with_symbols,
    laid_out,
    normal,
    pick,
    steps,
    tensor,
)
from oracle import assert_matches_pytorch, pulled_back
from torch.nn.attention import SDPBackend, sdpa_kernel

import stridewise as sw

attention = sw.scaled_dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)


def theirs(q, k, v, mask=None, **options):
    mask = torch.from_numpy(mask.copy()) if isinstance(mask, np.ndarray) else mask
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)


def qkv(rng, leading, queries, keys, channels=8, value_channels=8, dtype="f4", layout="first"):
    shapes = (queries, channels), (keys, channels), (keys, value_channels)
    return [normal(rng, (*leading, *shape), dtype, layout) for shape in shapes]


@pytest.mark.kernels
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 37, 8, 8), (9, 1, 8, 8), (49, 49, 8, 8), (97, 129, 20, 33), (201, 140, 8, 8)], ids=str
)
def test_matches_pytorch(rng, sizes, is_causal):
    ours, other = (partial(function, is_causal=is_causal) for function in (attention, theirs))
    assert_matches_pytorch(rng, ours, other, qkv(rng, (2, 2), *sizes))


@pytest.mark.kernels
@pytest.mark.draws(3)
def test_any_layout_type_and_mask(rng):
    leading = pick(rng, (), (3,), (2, 3), (2, 1, 2))
    queries, keys, *channels = pick(rng, 3, 25, 110), pick(rng, 5, 140), pick(rng, 1, 7, 40), pick(rng, 3, 70)
    arrays = qkv(rng, leading, queries, keys, *channels, pick(rng, "f4", "f8"), layout=None)
    shape = [pick(rng, 1, n) for n in (*leading, queries, keys)]
    options = {"scale": pick(rng, None, 0.3, -1.0)}
    if rng.integers(2):
        arrays.append(normal(rng, shape, arrays[0].dtype, layout=None))  # It gets a gradient too.
        ours, other = partial(attention, **options), partial(theirs, **options)
    else:
        mask = laid_out(rng, rng.random(shape) < 0.7)
        ours, other = partial(attention, attn_mask=mask, **options), partial(theirs, mask=mask, **options)
    assert_matches_pytorch(rng, ours, other, arrays)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_query_that_sees_no_key_gives_zeros(rng, kind):
    sees = rng.random((30, 140)) < 0.5
    sees[3], sees[4, :130], sees[5, 5:] = False, False, False  # No block, only the last, and only the first.
    mask = sees if kind == "boolean" else np.where(sees, 0.0, -np.inf)
    arrays = qkv(rng, (2, 2), 30, 140)
    assert_matches_pytorch(rng, partial(attention, attn_mask=mask), partial(theirs, mask=mask), arrays)
    assert not attention(*arrays, mask)[:, :, 3].any()


def test_a_row_of_the_lowest_float_is_an_even_mean(rng):
    """As Hugging Face's masks make it. The scores vanish beside it in float32, and in the gradient too."""
    (q, k, v), mask = qkv(rng, (2, 2), 5, 140), np.full((5, 140), np.finfo(np.float32).min)
    y, pullback = sw.vjp(lambda v: attention(q, k, v, mask), v)
    assert_close(y, np.broadcast_to(v.mean(2, np.float64, keepdims=True), y.shape), 1)
    assert_close(pullback(np.ones_like(y))[0], np.full(v.shape, 5 / 140))


def test_large_scores_and_a_nan_stay_in_their_rows(rng):
    q, k, v = qkv(rng, (2, 2), 30, 300)
    k *= np.linspace(1, 200, 300, dtype="f4")[:, None]  # Each block raises the peak by far.
    q[0, 0, 7, 0] = np.nan
    assert_gives(theirs(*map(tensor, (q, k, v))), attention, q, k, v)


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [1, 11])
def test_heads_share_keys(rng, queries):
    q, (_, k, v) = normal(rng, (2, 6, queries, 8)), qkv(rng, (2, 2), queries, 13)
    ours, other = (partial(function, enable_gqa=True) for function in (attention, theirs))
    assert_matches_pytorch(rng, ours, other, [q, k, v, normal(rng, (6, queries, 13))])
    assert_matches_pytorch(rng, attention, theirs, [q[:1], k[:, :1], v[0, 0]], ["compiled"])


def test_a_mask_joins_the_causal_one(rng):
    arrays, mask = qkv(rng, (2, 2), 30, 30), rng.random((30, 30)) < 0.8
    want = theirs(*map(tensor, arrays), np.tril(mask))
    assert_gives(want, attention, *arrays, mask, is_causal=True)


@pytest.mark.cpu
@pytest.mark.kernels
@pytest.mark.parametrize("is_causal", [False, slow(True)])
def test_more_keys_than_the_gradient_keeps_scores_for(rng, is_causal):
    arrays = qkv(rng, (1, 1), 4200 if is_causal else 30, 4200)
    ours, other = (partial(function, is_causal=is_causal) for function in (attention, theirs))
    assert_matches_pytorch(rng, ours, other, arrays, ["compiled"])


@pytest.mark.parametrize(
    "sizes", [(0, 3, 4, 4), (3, 0, 4, 4), (3, 5, 0, 4), (3, 5, 4, 0), (3, 5, 1100, 2)], ids=str
)
def test_empty_and_very_wide_arrays(rng, sizes):
    ours, other = (partial(function, scale=0.1) for function in (attention, theirs))
    assert_matches_pytorch(rng, ours, other, qkv(rng, (2,), *sizes))


@pytest.mark.kernels
def test_dropout_drops_the_same_weights_in_both_passes(rng):
    """With the identity for values, the result is the weights, and shows which were dropped."""
    (q, k, v), dropping = qkv(rng, (2, 2), 110, 140), partial(attention, dropout_p=0.25, seed=7)
    weights = partial(sw.compile(dropping, reference=True), q, k, np.eye(140, dtype="f4"))
    kept = weights() != 0
    assert abs(kept.mean() - 0.75) < 0.01
    for a, b in ((kept[0], kept[1]), (kept[:, 0], kept[:, 1]), (kept, weights(seed=8) != 0)):
        assert abs((a == b).mean() - 0.625) < 0.02

    def other(q, k, v):
        return ((q @ k.mT / 8**0.5).softmax(-1) * torch.from_numpy(kept) / 0.75) @ v

    assert_matches_pytorch(rng, dropping, other, [q, k, v])
    assert not attention(q, k, v, dropout_p=1.0, seed=7).any()


def test_the_scale_and_the_seed_may_be_arguments(rng):
    q, k, v = qkv(rng, (2, 2), 9, 11)
    f = sw.compile(lambda q, seed: attention(q, k, v, dropout_p=0.5, seed=seed))
    np.testing.assert_array_equal(f(q, np.array(3)), attention(q, k, v, dropout_p=0.5, seed=3))

    def other(q, k, v, scale):
        return theirs(q * scale, k, v, scale=1.0)

    for scale in (0.7, 0.0):
        arrays = [q, k, v, np.array(scale, "f4")]
        assert_matches_pytorch(rng, lambda *a: attention(*a[:3], scale=a[3]), other, arrays)


@pytest.mark.parametrize("scale", [0.6, 0.0])
@pytest.mark.parametrize("mode", ["reference", slow("compiled")])
def test_second_derivatives(rng, mode, scale):
    """Of each gradient, by each input and by dy."""
    arrays = [normal(rng, (2, 5, 3), "f8"), *qkv(rng, (2,), 5, 6, 4, 3, "f8"), normal(rng, (5, 6), "f8")]
    options = {"is_causal": True, "dropout_p": 0.25, "seed": 1}
    kept = sw.compile(attention, reference=True)(*arrays[1:3], np.eye(6), **options) != 0
    arrays.append(np.array(scale))
    directions = [np.asarray(rng.standard_normal(x.shape)) for x in arrays[1:]]

    def ours(dy, *inputs):
        gradients = sw.vjp(lambda *a: attention(*a[:4], scale=a[4], **options), *inputs)[1](dy)
        return sum((gradient * direction).sum() for gradient, direction in zip(gradients, directions))

    def other(dy, q, k, v, mask, scale):
        scores = (q @ k.mT * scale + mask).masked_fill(~torch.ones(5, 6).tril().bool(), -np.inf)
        y = (scores.softmax(-1) * torch.from_numpy(kept) / 0.75) @ v
        gradients = torch.autograd.grad(y, (q, k, v, mask, scale), dy, create_graph=True)
        return sum((gradient * tensor(direction)).sum() for gradient, direction in zip(gradients, directions))

    assert_matches_pytorch(rng, ours, other, arrays, [mode])


def test_heads_need_no_transposing_step(rng, on_cpu):
    def layer(x):
        q, k, v = x.reshape(2, 20, 3, 4, 8).transpose(2, 0, 3, 1, 4)
        return attention(q, k, v, scale=0.3).swapaxes(1, 2).reshape(2, 20, 32)

    x = normal(rng, (2, 20, 96))
    assert_matches_reference(layer, x)
    assert steps(layer, x) == (["attention"] if on_cpu else ["softmax statistics", "attention"])


@pytest.mark.cpu
def test_the_gradients_of_split_heads_are_joined_and_not_padded_and_added(rng):
    def loss(x):
        return (attention(*x.reshape(2, 20, 3, 4, 8).transpose(2, 0, 3, 1, 4)) ** 2).sum()

    x = normal(rng, (2, 20, 96))
    assert_matches_reference(sw.grad(loss), x)
    names = steps(sw.grad(loss), x)
    assert set(names[names.index("attention gradient") + 1 :]) <= {"multiply", "copy"}


@pytest.mark.parametrize("is_causal", [False, slow(True)])
def test_one_plan_serves_every_length_with_the_same_bits(rng, is_causal):
    plain = pulled_back(partial(attention, is_causal=is_causal))
    fn, plans = compile_with_symbols(plain, [[2]] * 4), []
    for tokens in (40, 3, 8, 97, 400):
        arrays = normal(rng, (2, 2, tokens, 8)), *qkv(rng, (2, 2), tokens, tokens)
        with sw.profile() as profile:
            results = fn(*arrays)
        plans.append((profile.plans, profile.kernels_compiled + profile.kernels_loaded))
    assert plans[1:] == [(0, 0)] * 4
    assert [y.tobytes() for y in results] == [y.tobytes() for y in sw.compile(plain)(*arrays)]


@pytest.mark.cpu
def test_memory_grows_with_the_tokens_and_not_their_square(rng):
    fn = sw.compile(pulled_back(attention))
    fn(normal(rng, (1, 1, 9, 8)), *qkv(rng, (1, 1), 9, 9))
    arrays = normal(rng, (1, 1, 6000, 8)), *qkv(rng, (1, 1), 6000, 6000)
    tracemalloc.start()
    fn(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 3 * arrays[0].nbytes < peak < 6000**2 * 4 / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.ones(8)}, sw.ShapeError, "at least the axes"),
        ({"key": np.ones((2, 4, 5, 7))}, sw.ShapeError, "same number of channels"),
        ({"value": np.ones((2, 4, 6, 8))}, sw.ShapeError, "same number of tokens"),
        ({"query": np.ones((2, 8, 3, 8))}, sw.ShapeError, "enable_gqa"),
        ({"query": np.ones((2, 6, 3, 8)), "enable_gqa": True}, sw.ShapeError, "divides"),
        ({"attn_mask": np.ones((5, 3))}, sw.ShapeError, "must broadcast"),
        ({"attn_mask": np.ones((3, 5), int)}, sw.DTypeError, "attn_mask != 0"),
        ({"dropout_p": 0.5}, TypeError, "needs a `seed`"),
        ({"dropout_p": 1.5, "seed": 0}, ValueError, "from 0 to 1"),
        ({"dropout_p": 0.5, "seed": 0.5}, sw.DTypeError, "one integer"),
        ({"scale": "large"}, TypeError, "must be a number"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arrays = {"query": np.ones((2, 4, 3, 8)), "key": np.ones((2, 4, 5, 8)), "value": np.ones((2, 4, 5, 8))}
    with pytest.raises(error, match=message):
        attention(**arrays | change)


@pytest.mark.parametrize(
    "sizes", [(1e10, 1e-37, 1e29), (1e-37, 1e10, 1e29), (1e-36, 1e37, 1e-3), (1e37, 1e-36, 1e-3)], ids=str
)
def test_a_scale_takes_no_query_or_key_out_of_range(rng, sizes):
    """The scores and the gradients are in range, and `q * scale` or `k * scale` is not."""
    q, k, v, dy = (np.float32(x) * (1 + rng.random((2, 9, 8), "f4")) for x in (*sizes[:2], 1, 1))
    scale = sizes[2]
    dy *= np.float32(1e-8 if scale > 1 else 1e3)

    def results(fn, dtype):
        y, pullback = sw.vjp(fn, *(x.astype(dtype) for x in (q, k, v)))
        return y, *pullback(dy.astype(dtype))

    wanted = results(lambda q, k, v: sw.softmax(q @ k.mT * scale) @ v, "f8")
    for got, want in zip(results(partial(attention, scale=scale), "f4"), wanted):
        np.testing.assert_allclose(got, want, rtol=0, atol=max(1e-4 * abs(want).max(), 1e-37))
