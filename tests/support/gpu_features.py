"""Runs aligned vectors, shuffles and joined steps under the shim, where a misaligned vector ends the process:

    python gpu_features.py FOLDER cuda 32 vectors shuffles joins

It prints each feature that gave the reference's results.
"""

import sys
from functools import partial

import numpy as np
import shim
from common import assert_is_result

import stridewise as sw

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def check(fn, arrays, given=None):
    """Gives the results. `given` are the same values, on the device."""
    results = sw.compile(fn)(given or [sw.to_device(x, FAMILY) for x in arrays])
    results = sw.tree_map(sw.to_numpy, results)
    assert_is_result(results, fn, arrays)
    return results


def shifted(x, offset, gap):
    """A copy on the device, `offset` elements into its memory, with a `gap` after its innermost axis."""
    cupy, order = sys.modules["cupy"], np.argsort(x.strides, kind="stable")[::-1]
    padded = np.pad(x.transpose(order), [(0, 0)] * (x.ndim - 1) + [(0, gap)], constant_values=np.nan)
    padded = np.ascontiguousarray(padded)
    memory = sw.to_device(np.append(np.full(offset, np.nan, x.dtype), padded), FAMILY)
    strides = padded.transpose(np.argsort(order)).strides
    return cupy.ndarray(x.shape, x.dtype, memory.data + offset * x.itemsize, strides)


def vectors():
    """Whichever body a kernel takes, the bits are the same."""

    def layer(arrays, **options):
        x, w = arrays
        y, pullback = sw.vjp(partial(sw.conv, padding=1, **options), x, w)
        return y, *pullback(y), -x

    for x, w, options in [
        (np.moveaxis(normal(2, 5, 6, 8), -1, 1), normal(8, 1, 3, 3), {"groups": 8, "stride": 2}),
        (np.moveaxis(normal(2, 6, 8), -1, 1), normal(8, 4, 3), {"groups": 2}),
        (normal(2, 3, 5, 8), normal(3, 1, 3, 3), {"groups": 3}),
    ]:
        fn = partial(layer, **options)
        aligned = check(fn, [x, w])
        for offset, gap in [(1, 0), (2, 0), (0, 1), (4, 2), (4, 4)]:
            results = check(fn, [x, w], [shifted(x, offset, gap), sw.to_device(w, FAMILY)])
            assert all(map(np.array_equal, results, aligned))


def shuffles():
    """Teams within a warp, across warps, and with their members apart, for types of each width."""

    def reductions(arrays):
        x, wide, whole, flags = arrays
        return x.sum(1), x[:, :20].max(1), wide.sum(0), whole.max(1), whole.min(0), flags.max(1)

    whole = rng.integers(-(2**62), 2**62, (300, 6))
    check(reductions, [normal(5, 1500), normal(700, 8, dtype=np.float64), whole, normal(7, 90) > 2.3])
    for x in (normal(3, 2, 9, 12), np.moveaxis(normal(3, 9, 12, 8), -1, 1)):
        channels = x.shape[1]

        def weight_gradient(arrays, groups=channels):
            return sw.grad(lambda w: (sw.conv(arrays[0], w, groups=groups) ** 2).sum())(arrays[1])

        check(weight_gradient, [x, normal(channels, 1, 2, 2)])


def joins():
    """Steps that have been moved must find their inputs, and overwrite nothing that is still needed."""

    def chains(arrays):
        results = []
        for x in arrays:
            centred = x - x.mean(0)
            results += [(centred / abs(centred).max(1, keepdims=True)).T.copy() @ x, x.sum()]
        return results

    arrays = [normal(40 + 9 * i, 12 + i) for i in range(3)]
    with sw.profile() as profile:
        check(chains, arrays)
    assert sum(" | " in step.name for step in profile.steps) > 1


if __name__ == "__main__":
    folder, FAMILY, wavefront, *features = sys.argv[1:]
    shim.install(FAMILY, folder)
    shim.machine.wavefront = int(wavefront)
    for feature in features:
        globals()[feature]()
        print(feature)
