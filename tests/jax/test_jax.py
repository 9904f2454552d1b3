"""`stridewise.jax` against `jax.lax`."""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stridewise as sw
import stridewise.jax as swj

pytestmark = pytest.mark.cpu

partial = functools.partial


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert isinstance(a, jax.Array)
        assert a.dtype == b.dtype
        common.assert_close(np.asarray(a), np.asarray(b))


def whole_numbers(rng, *shape):
    """Their sums are exact in any order, however they cancel."""
    return jnp.asarray(np.rint(2 * rng.standard_normal(shape, np.float32)))


def pooled(x, start, join, size=3, stride=2, padding=1):
    return lax.reduce_window(
        x, start, join, (1, 1, size, size), (1, 1, stride, stride), [(0, 0)] * 2 + [(padding, padding)] * 2
    )


def depthwise(x, w):
    return swj.conv(x, w, stride=2, padding="same", groups=4)


def their_depthwise(x, w):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", feature_group_count=4)


# For each: ours, theirs, and the arguments' shapes.
CASES = {
    "depthwise": (depthwise, their_depthwise, [(2, 4, 8, 7), (4, 1, 3, 3)]),
    "channels-last 1-D with bias and activation": (
        partial(swj.conv, dilation=2, activation="relu", channels_last=True),
        lambda x, w, b: jax.nn.relu(
            lax.conv_general_dilated(x, w, (1,), "VALID", None, (2,), ("NWC", "OIW", "NWC")) + b
        ),
        [(2, 9, 3), (5, 3, 2), (5,)],
    ),
    "transposed": (
        partial(swj.conv_transpose, stride=2, padding="same"),
        lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME", None, ("NCHW", "OIHW", "NCHW"), True),
        [(2, 3, 4, 5), (3, 2, 4, 4)],
    ),
    "max pool": (
        lambda x: swj.max_pool(x, 3, stride=2, padding=1),
        lambda x: pooled(x, -jnp.inf, lax.max),
        [(2, 3, 8, 7)],
    ),
    "average pool": (
        lambda x: swj.avg_pool(x, 4, stride=[2, 2], padding=1),
        lambda x: pooled(x, 0.0, lax.add, size=4) / 16,
        [(2, 3, 8, 7)],
    ),
    "upsample": (
        lambda x: swj.upsample(x, scale_factor=2, mode="bilinear"),
        lambda x: jax.image.resize(x, (2, 3, 8, 10), "bilinear"),
        [(2, 3, 4, 5)],
    ),
}


def gradients(fn, count):
    """The square makes the gradient of the result differ from element to element."""
    return jax.value_and_grad(lambda *args: jnp.square(fn(*args) + 1).sum(), tuple(range(count)))


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_under_jit_vmap_grad(case, rng):
    ours, theirs, shapes = CASES[case]
    args = [whole_numbers(rng, *shape) for shape in shapes]
    assert_close(ours(*args), theirs(*args))

    args[0], axes = whole_numbers(rng, 3, *shapes[0]), (0, *[None] * (len(args) - 1))
    got, want = (jax.jit(jax.vmap(gradients(fn, len(args)), axes))(*args) for fn in (ours, theirs))
    assert_close(got, want)


@pytest.mark.parametrize("axes", [(None, 0), (0, 0), (2, None)])
def test_any_argument_may_be_mapped_along_any_axis(axes, rng):
    shapes = [np.insert(s, a, 3) if a is not None else s for s, a in zip(CASES["depthwise"][2], axes)]
    args = [whole_numbers(rng, *shape) for shape in shapes]
    got, want = (jax.jit(jax.vmap(gradients(fn, 2), axes))(*args) for fn in (depthwise, their_depthwise))
    assert_close(got, want)


def test_maps_nest_and_have_gradients(rng):
    x, w = whole_numbers(rng, 3, 2, 4, 8, 7), whole_numbers(rng, 2, 4, 1, 3, 3)
    got, want = (
        jax.jit(gradients(jax.vmap(jax.vmap(fn, (0, None)), (None, 0)), 2))(x, w)
        for fn in (depthwise, their_depthwise)
    )
    assert_close(got, want)


def test_mapped_images_run_as_one_batch_and_unwanted_gradients_not_at_all(rng):
    x, w = whole_numbers(rng, 5, 2, 4, 8, 7), whole_numbers(rng, 4, 1, 3, 3)
    with sw.profile() as profile:
        jax.jit(jax.vmap(jax.grad(lambda x: depthwise(x, w).sum())))(x).block_until_ready()
    assert {step.calls for step in profile.steps} == {1}
    assert not any("weight" in step.name for step in profile.steps)


def test_gradients_nest(rng):
    def penalty_gradients(fn):
        return jax.jit(jax.grad(lambda x, w: jnp.square(gradients(fn, 1)(x, w)[1][0]).sum(), (0, 1)))

    args = [whole_numbers(rng, *shape) for shape in CASES["depthwise"][2]]
    assert_close(penalty_gradients(depthwise)(*args), penalty_gradients(their_depthwise)(*args))


def test_the_other_pools_are_those_of_stridewise(rng):
    x = abs(whole_numbers(rng, 2, 3, 6, 5))
    for name, args in [("lp_pool", (2, 2)), ("adaptive_avg_pool", (2,)), ("adaptive_max_pool", (2,))]:
        np.testing.assert_array_equal(getattr(swj, name)(x, *args), getattr(sw, name)(np.asarray(x), *args))


def test_indices_are_integers_with_no_gradient(rng):
    def loss(x):
        y, indices = swj.max_pool(x, 2, return_indices=True)
        return y.sum(), indices

    dx, indices = jax.grad(loss, has_aux=True)(whole_numbers(rng, 1, 1, 4, 4))
    assert indices.dtype == jnp.int32
    assert sorted(indices.ravel()) == list(np.flatnonzero(dx))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_float_types(dtype, rng):
    with jax.enable_x64(True):
        args = [whole_numbers(rng, *shape).astype(dtype) for shape in CASES["depthwise"][2]]
        assert_close(depthwise(*args), their_depthwise(*args))


def test_an_empty_batch(rng):
    _, (dx, dw) = gradients(depthwise, 2)(whole_numbers(rng, 0, 4, 8, 7), whole_numbers(rng, 4, 1, 3, 3))
    assert (dx.shape, dw.any()) == ((0, 4, 8, 7), False)


def test_bad_arguments_are_refused_while_jax_traces(rng):
    x, w = whole_numbers(rng, 1, 4, 8, 8), whole_numbers(rng, 4, 1, 3, 3)
    with pytest.raises(sw.ShapeError, match="pass groups=4"):
        jax.eval_shape(swj.conv, x, w)
    with pytest.raises(TypeError, match=r"conv's `stride` .* static argument"):
        jax.jit(lambda stride: swj.conv(x, w, stride=stride))(2)
    with pytest.raises(TypeError, match=r"conv\(\) got an unexpected keyword argument 'out'"):
        swj.conv(x, w, out=x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: swj.avg_pool(x, 2), (x,), (x,))
    with pytest.raises(sw.DTypeError, match="complex"):
        swj.avg_pool(x.astype(jnp.complex64), 2)


def test_new_lengths_share_a_plan(rng):
    w, count = whole_numbers(rng, 4, 3, 3), 0
    for length in range(100, 112):
        x = whole_numbers(rng, 2, 3, length)
        with sw.profile() as profile:
            y = swj.conv(x, w).block_until_ready()
        count += profile.plans
        assert_close(y, lax.conv(x, w, (1,), "VALID"))
    assert count <= 3


@pytest.mark.parametrize("shape", [(3, 40), (3, 2, 40)])
def test_spectra_of_mapped_signals_with_a_batch_axis_or_none(rng, shape):
    x, window = rng.standard_normal(shape, np.float32), rng.uniform(0.5, 1, 8).astype(np.float32)

    def loss(library, x):
        y = library.istft(library.stft(x, 8, window=window) ** 2, 8, window=window)
        return library.spectrogram(y, 8).sum()

    got = jax.jit(jax.vmap(jax.grad(partial(loss, swj))))(x)
    want = sw.grad(partial(loss, sw))(x)
    common.assert_close(np.asarray(got), want, abs(want).max())


def test_mapped_ctc_losses_and_rotations(rng):
    x, others = (
        rng.standard_normal((2, 6, 3, 4), np.float32),
        (np.array([[1, 1], [2, 3], [3, 0]]), [6, 5, 4], [2, 2, 1]),
    )
    got = jax.vmap(jax.grad(lambda x: swj.ctc_loss(x, *others)))(x)
    common.assert_close(np.asarray(got), [sw.grad(sw.ctc_loss)(part, *others) for part in x], 1)
    got = jax.vmap(lambda image: swj.rotate(image[None], jnp.array([180.0]), channels_last=True)[0])(x)
    assert (np.asarray(got) == x[:, ::-1, ::-1]).all()
