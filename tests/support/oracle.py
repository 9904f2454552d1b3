"""Holds an operation and its gradients against PyTorch's."""

import numpy as np
import torch
from common import assert_close, normal, pick, tensor
from terms import term_sizes

import stridewise as sw

MODES = {"eager": lambda fn: fn, "compiled": sw.compile, "reference": sw.compile(reference=True)}


def draw_image(rng, rank, channels=None, least=1, dtype=None):
    """In any layout, with lengths and channels on both sides of a vector's."""
    lengths = least + rng.integers((45, 19, 6)[rank - 1], size=rank)
    shape = pick(rng, 1, 2), channels or pick(rng, 1, 3, 8, 19), *map(int, lengths)
    return normal(rng, shape, dtype or pick(rng, "f4", "f8"), layout=None)


def pulled_back(fn):
    def value_and_gradients(dy, *args):
        y, pullback = sw.vjp(fn, *args)
        return y, *pullback(dy)

    return value_and_gradients


def assert_in_order_of(result, x):
    """It has no gaps, and the axes that are long in both lie in the same order."""
    axes = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and result.shape[axis] > 1]
    ours, wanted = (sorted(axes, key=lambda axis: abs(array.strides[axis])) for array in (result, x))
    assert ours == wanted or not result.size
    assert result.transpose(np.argsort(result.strides)).flags.f_contiguous


def assert_matches_pytorch(rng, ours, theirs, args, modes=("compiled", "reference")):
    """The values, and the gradients of all `args` for a random dy."""
    tensors = [tensor(x).requires_grad_() for x in args]
    y, dtype = theirs(*tensors), args[0].dtype
    dy = normal(rng, tuple(y.shape), dtype, pick(rng, "first", "last"))
    wanted = y.detach(), *torch.autograd.grad(y, tensors, tensor(dy))
    sizes = term_sizes(pulled_back(ours), dy, *args)
    for mode in modes:
        results = MODES[mode](pulled_back(ours))(dy, *args)
        for got, want, size in zip(results, wanted, sizes, strict=True):
            assert got.dtype == dtype
            assert_close(got, want, size)
        for gradient, x in zip(results[1:], args):
            assert_in_order_of(gradient, x)
