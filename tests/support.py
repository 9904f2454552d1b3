"""What the tests share: arrays in awkward places, and comparisons."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import numpy as np

import stridewise as sw

LAYOUTS = ("first", "last", "sliced", "reversed", "shuffled", "cropped")
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def pick(rng, *options):
    return options[rng.integers(len(options))]


def guarded(shape, dtype, at_end):
    """A row-major array that touches a page which faults, so that a stray access kills the test."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for start in (0, page + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + (inside - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def laid_out(rng, values, layout=None):
    """The same values at other strides, beside a guard page."""
    layout, ndim = layout or pick(rng, *LAYOUTS), values.ndim
    order = list(range(ndim))
    if layout == "last" and ndim > 2:
        order = [0, *range(2, ndim), 1]
    elif layout == "shuffled":
        order = list(rng.permutation(ndim))
    steps = [
        pick(rng, 1, 2, 3, 4) if layout == "sliced" else pick(rng, 1, -1) if layout == "reversed" else 1
        for _ in order
    ]
    shape = [max(0, (values.shape[axis] - 1) * abs(step) + 1) for axis, step in zip(order, steps)]
    margins = [int(rng.integers(3)) * (layout == "cropped") for _ in shape]
    array = guarded(np.add(shape, margins).astype(int), values.dtype, at_end=rng.integers(4) > 0)
    array = array[(*(slice(margin, None) for margin in margins), ...)]
    array = array[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    array[...] = values
    return array


def normal(rng, shape, dtype=np.float32, layout="first"):
    return laid_out(rng, rng.standard_normal(shape).astype(dtype), layout)


def tensor(array):
    """For PyTorch, in float64, so that its own rounding takes none of the tolerance."""
    import torch

    return None if array is None else torch.from_numpy(np.array(array, np.float64))


def assert_close(got, want, tolerance=None):
    """Non-finite values must match, and the rest be within a tolerance of the largest."""
    want = np.asarray(want)
    assert got.shape == want.shape
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    want = want.astype(np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    bound = (tolerance or TOLERANCES[got.dtype.name]) * largest
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=bound)


def assert_matches_reference(fn, *args, tolerance=None):
    """Compiled, `fn` gives the values, types and memory order of the NumPy reference. Returns its results."""
    got, want = sw.compile(fn)(*args), sw.compile(fn, reference=True)(*args)

    def compare(a, b):
        assert (a.dtype, a.strides) == (b.dtype, b.strides)
        assert_close(a, b, tolerance)

    sw.tree_map(compare, got, want)
    return got


def steps(fn, *args):
    """The names of the steps that `fn` compiles to."""
    with sw.profile() as profile:
        sw.compile(fn)(*args)
    return [step.name for step in profile.steps]


def run_python(code, check=True, **environment):
    """Runs code in a new process, after `import numpy as np, stridewise as sw`."""
    source = "import numpy as np, stridewise as sw\n" + textwrap.dedent(code)
    env = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, "-c", source], env=env, capture_output=True, text=True, timeout=300
    )
    assert not check or done.returncode == 0, done.stderr
    return done
