"""Calls and checks for the tests that pass real device arrays."""

from functools import partial

import numpy as np
from common import assert_close
from terms import term_sizes

import stridewise as sw
from stridewise.graph.devices import find, place_of

device = "opencl"  # The `each_device` fixture sets it.
reference = sw.compile(reference=True)

_rng = np.random.default_rng(0)
X, W, GRID = (_rng.standard_normal(s, np.float32) for s in [(2, 8, 6, 10), (8, 8, 3, 3), (2, 3, 5, 2)])
GAINS, COLUMNS = _rng.random(8, np.float32) + 0.5, np.arange(10) * 3 % 5
ROWS = X[:, :, 0, 0].copy()

# An operation's positional arguments, and then its keywords. Any other takes X alone.
CALLS = {
    "conv": (X, W, GAINS, {"padding": 1, "activation": "silu"}),
    "conv_transpose": (X, W, {"stride": 2}),
    "conv_grad_input": (X, W, X.shape, {"padding": 1}),
    "conv_grad_weight": (X, X, W.shape, {"padding": 1}),
    "max_pool": (X, 2, {"return_indices": True}),
    "avg_pool": (X, 3, {}),
    "lp_pool": (X, 2, 2, {}),
    "adaptive_avg_pool": (X, (4, 3), {}),
    "adaptive_max_pool": (X, (4, 3), {}),
    "upsample": (X, {"scale_factor": 1.5, "mode": "bilinear"}),
    "grid_sample": (X, GRID, {}),
    "pixel_shuffle": (X, 2, {}),
    "pixel_unshuffle": (X, 2, {}),
    "unfold": (X, 2, {}),
    "fold": (X[:, :, 0], 11, (2,), {}),
    "pad": (X, [(0, 0), (0, 0), (1, 2), (2, 0)], {"constant_values": 0.3}),
    "take": (X, COLUMNS, -1, {}),
    "scatter": (X, COLUMNS, 6, {"axis": -1, "reduce": "mean"}),
    "batch_norm": (X, GAINS, GAINS, GAINS, {"eps": 0.1}),
    "batch_norm_train": (X, GAINS, GAINS, {"momentum": 0.3}),
    "group_norm": (X, 2, GAINS, GAINS, {}),
    "layer_norm": (X, 10, {}),
    "dropout": (X, 0.25, {"seed": 3}),
    "linear": (ROWS, W[..., 0, 0], GAINS, {}),
    "matmul": (X, X.swapaxes(2, 3), {}),
    "cross_entropy": (ROWS, np.array([1, 7]), {"label_smoothing": 0.1}),
    "prelu": (X, GAINS, {}),
    "threshold": (X, 0.25, -1.0, {}),
    "rms_norm": (X, 10, {}),
    "affine_grid": (X[:, :2, 0, :3].copy(), (2, 1, 4, 5), {}),
    "rotate": (X, 30.0, {"interpolation": "bilinear"}),
    "stft": (X.reshape(2, -1), 16, {}),
    "istft": (X.reshape(2, 5, -1, 2), 8, {}),
    "ctc_loss": (X[0], np.tile([1, 2, 2], (6, 1)), np.full(6, 8), np.arange(6) % 4, {}),
    "scaled_dot_product_attention": (X, X[:, :, ::-1].copy(), X, {"is_causal": True}),
}


def there(tree):
    return sw.to_device(tree, device)


def on(queue, tree):
    """With no queue, on the default one."""
    move = there(tree)
    return sw.tree_map(lambda x: x.with_queue(queue) if queue and hasattr(x, "queue") else x, move)


def fetched(tree, queue=None):
    """The host's copy of a tree of arrays, which must be on the device, and on OpenCL on that queue."""

    def fetch(array):
        assert place_of(array) == device
        assert device != "opencl" or array.queue == (queue or find(device).commands)
        return sw.to_numpy(array)

    return sw.tree_map(fetch, tree)


def assert_same(got, want, queue=None, sizes=None):
    """A tree of arrays on that queue has the values and types of one on the host."""

    def compare(a, b, sizes):
        assert a.dtype == b.dtype
        assert_close(a, b, sizes)

    sw.tree_map(compare, fetched(got, queue), want, want if sizes is None else sizes)


def assert_same_as(got, fn, *args, queue=None, **options):
    """It is what the reference makes of that call on the host."""
    assert_same(got, reference(fn)(*args, **options), queue, term_sizes(fn, *args, **options))


def check_operation(name, queue=None):
    *args, keywords = CALLS.get(name, (X, {}))
    function = partial(getattr(sw, name), **keywords)
    assert_same_as(function(*on(queue, args)), function, *args, queue=queue)


def view_like(x):
    """A device array with the very strides of x, at an offset in its memory."""
    return (driver := find(device)).wrap(driver.upload(x))


def block(x, w):
    return sw.silu(sw.conv(x, w, padding=1)).mean(axis=(2, 3))


def loss(w, x):
    return (block(x, w) ** 2).sum()
