"""Runs each kind of GPU kernel on small arrays with awkward sizes. It is meant for a checker:

    oclgrind --data-races --uniform-writes --build-options -cl-opt-disable \\
        python tests/support/oclgrind_set.py h100

It prints the kernels that ran. Arrays have their exact sizes, so the checker sees each stray access.
"""

import sys
from functools import partial

import devices
import numpy as np
import pytest
from common import assert_is_result
from recurrent_layers import CELLS, layer

import stridewise as sw
from stridewise import frontend
from stridewise.backends.gpu import launch
from stridewise.backends.gpu.drivers import opencl

rng = np.random.default_rng(0)


def first(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def last(*shape):
    return np.moveaxis(first(shape[0], *shape[2:], shape[1]), -1, 1)


def with_gradients(fn, **options):
    return sw.value_and_grad(lambda args: (fn(*args, **options) ** 2).sum())


def bad_indices(x):
    """Many items find one at once."""
    return sw.take(x, np.arange(8) + 5, 1)


def integer_product(x):
    return frontend.integer_matmul(x, x.T, [frontend.constant(3)] * 3)


INDICES = np.array([4, 0, -1, 2, 2])
CASES = {
    "elementwise": (sw.relu, first(3, 101)),
    "half elementwise": (lambda x: np.where(x > 0, x, 2 * x), first(3, 16, dtype=np.float16)),
    "transposing": (lambda xs: xs[0] + xs[1], [first(33, 9), first(9, 33).T]),
    "inner reduction": (sw.softmax, first(3, 80)),
    "outer reduction": (lambda x: x.max(0), first(70, 48)),
    "split reduction": (lambda x: abs(x).sum(), first(9000)),
    "pad": (partial(sw.pad, pad_width=[(2, 1), (0, 0)]), first(3, 16)),
    "reflection": (partial(sw.pad, pad_width=[(0, 0), (5, 4)], mode="reflect"), first(2, 3)),
    "matmul": (lambda xs: sw.matmul(*xs), [first(9, 17), first(17, 16)]),
    "few rows": (lambda xs: sw.matmul(*xs), [first(3, 17), first(17, 6)]),
    "joined": (
        lambda xs: (xs[0] + xs[1], xs[2].sum(0), -xs[1]),
        [first(33, 9), first(9, 33).T, first(40, 8)],
    ),
    "dense": (with_gradients(sw.conv, padding=1), [last(1, 16, 5), first(16, 16, 2)]),
    "depthwise": (
        with_gradients(sw.conv, padding=1, groups=16, stride=2),
        [last(2, 16, 3, 9), first(16, 1, 3, 3)],
    ),
    "narrow groups": (
        with_gradients(sw.conv, padding=2, groups=2, dilation=2),
        [first(1, 4, 5, 6), first(6, 2, 3, 2)],
    ),
    "rows of vectors": (with_gradients(sw.conv, padding=1, groups=2), [first(1, 2, 3, 8), first(2, 1, 3, 3)]),
    "max_pool": (with_gradients(sw.max_pool, kernel_size=3, stride=2, padding=1), [last(1, 8, 5, 4)]),
    "upsample": (with_gradients(sw.upsample, size=(5, 7), mode="bilinear"), [last(1, 4, 3, 4)]),
    "take": (with_gradients(lambda x: sw.take(x, INDICES, 0)), [first(6, 8)]),
    "scatter": (partial(sw.scatter, indices=np.arange(150) % 7, size=7, reduce="max"), first(150, 4)),
    "grid_sample": (lambda xs: sw.grid_sample(*xs), [last(1, 4, 3, 4), first(1, 2, 3, 2)]),
    "ctc": (
        with_gradients(lambda x: sw.ctc_loss(x, [[1, 1, 2], [2, 0, 0]], [5, 3], [3, 1])),
        [first(5, 2, 3)],
    ),
    "attention": (
        with_gradients(sw.scaled_dot_product_attention, is_causal=True),
        [first(1, 2, 5, 3), first(1, 2, 7, 3), first(1, 2, 7, 4)],
    ),
    "cumsum": (lambda x: x.cumsum(1), first(2, 70)),
    "sort": (lambda x: np.sort(x, 1), first(2, 11)),
    "int8": (integer_product, rng.integers(-128, 128, (9, 301), np.int8)),
    "lstm": (layer(CELLS["lstm"], 12, lengths=[3, 1]), first(3, 2, 4)),
    "gru": (layer(CELLS["gru in two stages"], 5), first(2, 1, 4)),
}


def main(schedules, *names):
    if schedules == "vectors":  # PoCL's, with AVX-512.
        driver = opencl.default()
        driver.properties = driver.properties._replace(
            group_size=32, vector_bytes=64, items_to_fill=1024, has_shared_memory=False
        )
    devices.install("opencl", like_h100=schedules == "h100")
    kernels, source = set(), launch.Launch.source
    launch.Launch.source = lambda step, dialect: kernels.add(step.kernel.__name__) or source(step, dialect)
    for name in names or CASES:
        fn, argument = CASES[name]
        assert_is_result(sw.compile(fn)(argument), fn, argument)
    if not names:
        with pytest.raises(IndexError):
            sw.compile(bad_indices)(first(3, 6))
    print(*kernels)


if __name__ == "__main__":
    main(*sys.argv[1:])
