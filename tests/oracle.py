"""Holds an operation and its gradients against PyTorch's."""

import numpy as np
import torch
from support import assert_close, normal, pick, tensor

import stridewise as sw

TOLERANCES = {"float32": 3e-5, "float64": 1e-11}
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


def assert_matches_pytorch(rng, ours, theirs, args, modes=("compiled", "reference"), slack=1):
    """The values, and the gradients of all `args` for a random dy. `slack` multiplies the tolerance."""
    tensors = [tensor(x).requires_grad_() for x in args]
    y, dtype = theirs(*tensors), args[0].dtype
    dy = normal(rng, tuple(y.shape), dtype, pick(rng, "first", "last"))
    wanted = y.detach(), *torch.autograd.grad(y, tensors, tensor(dy))
    for mode in modes:
        results = MODES[mode](pulled_back(ours))(dy, *args)
        for got, want in zip(results, wanted, strict=True):
            assert got.dtype == dtype
            cancellation = 1 if got.size > 4 else 30  # A few sums may all be small beside their terms.
            assert_close(got, want, TOLERANCES[dtype.name] * slack * cancellation)
        for gradient, x in zip(results[1:], args):
            assert_in_order_of(gradient, x)
