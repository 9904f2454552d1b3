"""The rules for every operation, held against a table that has every operation in it."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from common import OPERATIONS, assert_close, assert_gives, laid_out, normal, pick
from oracle import assert_in_order_of, pulled_back
from terms import term_sizes

import stridewise as sw

pytestmark = pytest.mark.kernels

IMAGE = (2, 8, 10, 12)
_rng = np.random.default_rng(0)
# In eighths, which every float type holds exactly.
W, GAINS, GRID = (_rng.integers(1, 9, shape) / 8 for shape in [(8, 8, 3, 3), 8, (2, 7, 9, 2)])


def _columns(x):
    return np.arange(x.shape[-1]) * 3 % 5


def _for_each_image(array, x):
    return np.resize(array, (len(x), *array.shape[1:]))


# Each takes a batch of 8-channel images, and `out`.
CALLS = {
    "conv": partial(sw.conv, weight=W, bias=GAINS, padding=1),
    "conv depthwise": partial(sw.conv, weight=W[:, :1], groups=8, stride=2),
    "conv_transpose": partial(sw.conv_transpose, weight=W, stride=2),
    "max_pool": partial(sw.max_pool, kernel_size=3, stride=2, padding=1),
    "avg_pool": partial(sw.avg_pool, kernel_size=3),
    "lp_pool": partial(sw.lp_pool, norm_type=2, kernel_size=2),
    "adaptive_avg_pool": partial(sw.adaptive_avg_pool, output_size=(3, 5)),
    "adaptive_max_pool": partial(sw.adaptive_max_pool, output_size=(3, 5)),
    "upsample": partial(sw.upsample, scale_factor=2, mode="bilinear"),
    "grid_sample": lambda x, **out: sw.grid_sample(x, _for_each_image(GRID, x), **out),
    "pixel_shuffle": partial(sw.pixel_shuffle, factor=2),
    "pixel_unshuffle": partial(sw.pixel_unshuffle, factor=2),
    "unfold": partial(sw.unfold, kernel_size=2),
    "fold": lambda x, **out: sw.fold(x[:, :, 0], x.shape[-1] + 1, (2,), **out),
    "pad": partial(sw.pad, pad_width=[(0, 0), (0, 0), (1, 2), (2, 0)], mode="reflect"),
    "take": lambda x, **out: sw.take(x, _columns(x), -1, **out),
    "scatter": lambda x, **out: sw.scatter(x, _columns(x), 6, axis=-1, **out),
    "batch_norm": partial(sw.batch_norm, running_mean=GAINS, running_var=GAINS),
    "group_norm": partial(sw.group_norm, num_groups=2, weight=GAINS, bias=GAINS),
    "instance_norm": sw.instance_norm,
    "layer_norm": lambda x, **out: sw.layer_norm(x, x.shape[-1], **out),
    "softmax": partial(sw.softmax, axis=1),
    "scaled_dot_product_attention": lambda x, **out: sw.scaled_dot_product_attention(x, x, x, **out),
    "dropout": partial(sw.dropout, p=0.25, seed=3),
    "rms_norm": lambda x, **out: sw.rms_norm(x, x.shape[-1], **out),
    "rotate": partial(sw.rotate, angle=25.0, interpolation="bilinear"),
}
# Those that are checked for their storage alone, as they share their machinery with one above.
OTHERS = {
    "conv_grad_input": lambda x: sw.conv_grad_input(x, W, x.shape, padding=1),
    "conv_grad_weight": lambda x: sw.conv_grad_weight(x, x, W.shape, padding=1),
    "batch_norm_train": lambda x: sw.batch_norm_train(x, GAINS, GAINS)[0],
    "linear": lambda x: sw.linear(x[..., :8], W[..., 0, 0], GAINS),
    "matmul": lambda x: sw.matmul(x, x.swapaxes(2, 3)),
    "cross_entropy": lambda x: sw.cross_entropy(x[..., 0, 0], np.array([1, 7])),
    "prelu": partial(sw.prelu, weight=GAINS),
    "threshold": partial(sw.threshold, threshold=0.25, value=-2.0),
    "affine_grid": lambda x: sw.affine_grid(x[:, 0, :2, :3], x.shape),
    "stft": partial(sw.stft, n_fft=8, window=GAINS),
    "istft": lambda x: sw.istft(x[..., :5, :2], 14),
    "spectrogram": partial(sw.spectrogram, n_fft=8),
    "ctc_loss": lambda x: sw.ctc_loss(x[:, :, 0].swapaxes(0, 1), [[1, 1, 2], [3, 4, 0]], [8, 5], [3, 2]),
}
# Those that need no argument but x.
PLAIN = [
    *(
        "log_softmax",
        "logsumexp",
        "glu",
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "gelu",
        "silu",
    ),
    *(
        "mish",
        "sigmoid",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "tanh",
        "softplus",
        "softsign",
        "logsigmoid",
    ),
    *("hardshrink", "softshrink", "tanhshrink", "rrelu"),
]
EVERY = CALLS | OTHERS | {name: getattr(sw, name) for name in PLAIN}
# Those in which many values meet in one element of the result or of the gradient.
CROWDED = ["max_pool", "upsample", "grid_sample", "fold", "scatter", "group_norm"]

slow = partial(pytest.param, marks=pytest.mark.slow)


def test_no_operation_is_missing_from_the_tables():
    assert set(OPERATIONS) - EVERY.keys() == set()


def test_every_other_public_function_is_known_to_be_no_operation():
    """So the list of operations cannot shrink unseen, and leave the tests that use it with no cases."""
    assert {name for name in sw.__all__ if name.islower()} - set(OPERATIONS) == {
        *("compile", "grad", "value_and_grad", "vjp", "tree_map", "profile", "conv_algorithms"),
        *("devices", "to_device", "to_numpy", "get_num_threads", "set_num_threads", "__version__"),
        "mel_filterbank",
    }


@pytest.mark.draws(1)
@pytest.mark.parametrize("name", EVERY)
def test_half_floats_are_stored_as_they_are(rng, name):
    """And so are their gradients. The same values in float32 are the answer."""
    half, layout = pick(rng, np.float16, ml_dtypes.bfloat16), pick(rng, "first", "last")
    x, function = normal(rng, IMAGE, half, layout), pulled_back(EVERY[name])
    reference = partial(sw.compile, reference=True)
    dy = normal(rng, reference(EVERY[name])(x).shape, half, layout)
    wanted = reference(function)(dy.astype(np.float32), x.astype(np.float32))
    for got, want, sizes in zip(
        sw.compile(function)(dy, x), wanted, term_sizes(function, dy, x), strict=True
    ):
        assert got.dtype == half
        assert_close(got, want, sizes)


@pytest.mark.parametrize("name", CALLS)
def test_the_result_has_the_memory_order_of_x(rng, name):
    first = normal(rng, IMAGE)
    last = laid_out(rng, first, "last")
    results = [CALLS[name](x) for x in (first, last)]
    assert_close(results[1], results[0], term_sizes(CALLS[name], first))
    assert results[0].flags.c_contiguous
    if results[1].ndim == last.ndim:
        assert_in_order_of(results[1], last)


@pytest.mark.draws(1)
@pytest.mark.parametrize("name", CALLS)
def test_out_at_any_strides(rng, name):
    x = normal(rng, IMAGE)
    want = CALLS[name](x)
    out = laid_out(rng, np.full_like(want, np.nan))
    assert CALLS[name](x, out=out) is out
    assert_close(out, want, term_sizes(CALLS[name], x))


@pytest.mark.parametrize("name", CALLS)
def test_out_may_overlap_x(rng, name):
    x = normal(rng, IMAGE)
    want = CALLS[name](x)
    memory = np.resize(x, max(x.size, want.size))
    got = CALLS[name](memory[: x.size].reshape(IMAGE), out=memory[: want.size].reshape(want.shape))
    assert_close(got, want, term_sizes(CALLS[name], x))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_x_may_be_broadcast_and_read_only(rng, name):
    x = np.broadcast_to(normal(rng, (1, 8, 10, 1)), IMAGE)
    assert_gives(CALLS[name](x.copy()), CALLS[name], x)


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_batch_has_an_empty_result_and_gradient(name):
    x = np.ones(IMAGE, np.float32)
    y, pullback = sw.vjp(CALLS[name], x[:0])
    assert (y.shape, y.dtype) == (CALLS[name](x)[:0].shape, x.dtype)
    assert pullback(y)[0].shape == x[:0].shape


@pytest.mark.cpu
@pytest.mark.draws(1)
@pytest.mark.parametrize("name", [name if name in CROWDED else slow(name) for name in CALLS])
def test_any_number_of_threads_gives_the_same_bits(rng, request, name):
    request.addfinalizer(partial(sw.set_num_threads, sw.get_num_threads()))
    x = normal(rng, (6, 8, 90, 84), layout=pick(rng, "first", "last"))
    dy, function = normal(rng, CALLS[name](x).shape), sw.compile(pulled_back(CALLS[name]))
    outcomes = set()
    for threads in (1, 2, 5):
        sw.set_num_threads(threads)
        outcomes.add(tuple(result.tobytes() for result in function(dy, x)))
    assert len(outcomes) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: sw.upsample(x, 10**9),
        lambda x: sw.upsample(x, scale_factor=1e8, mode="cubic"),
        lambda x: sw.vjp(partial(sw.upsample, size=2**31 - 1), x),
        lambda x: sw.compile(partial(sw.upsample, size=2**31 - 1), reference=True)(x),
        lambda x: sw.adaptive_avg_pool(x, 10**9),
        lambda x: sw.adaptive_max_pool(x, 10**9),
        lambda x: sw.pad(x, [(0, 0), (0, 0), (0, 10**9), (0, 10**9)], "reflect"),
        lambda x: sw.unfold(x, 2, padding=10**8),
        lambda x: sw.fold(x[:, :, 0], 2 * 10**8, 1, stride=10**8),
        lambda x: sw.grid_sample(x, np.broadcast_to(np.float32(0), (1, 10**8, 10**8, 2))),
        lambda x: sw.scatter(np.ones((1, 10**5)), [0], 10**9),
        lambda x: sw.scatter(np.ones((1, 10**5)), [0], 10**9, reduce="mean"),
    ],
)
def test_a_result_that_no_memory_holds_is_refused_at_once(call):
    """Before any table of taps is built, which for these lengths would take minutes or all the memory."""
    with pytest.raises(MemoryError):
        call(np.ones((1, 1, 4, 4), np.float32))
