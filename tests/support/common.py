"""What the tests share: arrays in awkward places, and comparisons."""

import ctypes
import inspect
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from terms import allowed_error, term_sizes, unit

import stridewise as sw
from stridewise.graph.compiled import Compiled, Pure

ROOT = Path(__file__).parents[2]
LAYOUTS = ("first", "last", "sliced", "reversed", "shuffled", "cropped")
# The names of the public operations. They are found by where they are defined, since every public function
# gives "stridewise" as its `__module__`.
OPERATIONS = [
    name
    for name in sw.__all__
    if inspect.isfunction(function := inspect.unwrap(getattr(sw, name)))
    and function.__globals__["__name__"].startswith("stridewise.ops.")
    and name not in ("conv_algorithms", "mel_filterbank")
]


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


def assert_close(got, want, sizes=None):
    """Non-finite values must match, and each other be within a few epsilons of the size of its own terms.

    That is at least |want|, which is right for a value in which nothing cancels. See `terms.term_sizes`.
    """
    want = np.asarray(want)
    assert got.shape == want.shape
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    dtype, got, want = got.dtype.newbyteorder("="), np.asarray(got, np.float64), want.astype(np.float64)
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    with np.errstate(all="ignore"):
        error, allowed = (
            abs(got - want),
            allowed_error(np.fmax(abs(want), 0 if sizes is None else sizes), dtype),
        )
        is_wrong = is_finite & ~(error <= allowed)
        if is_wrong.any():
            excess = np.where(is_wrong, error / allowed, 0)
            worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            raise AssertionError(
                f"{is_wrong.sum()} of {got.size} {dtype} values differ: at {worst}, {got[worst]} should be "
                f"{want[worst]}, which is {excess[worst]:.3g} times the error that its terms allow"
            )


def assert_gives(want, fn, /, *args, **kwargs):
    """A plain call of `fn` gives `want`, as nearly as its terms allow."""
    sw.tree_map(assert_close, fn(*args, **kwargs), want, term_sizes(fn, *args, **kwargs))


def assert_is_result(got, fn, /, *args, **kwargs):
    """`got` is what the NumPy reference makes of that call, as nearly as its terms allow."""
    want = sw.compile(fn, reference=True)(*args, **kwargs)
    sw.tree_map(assert_close, got, want, term_sizes(fn, *args, **kwargs))


def assert_matches_reference(fn, *args, want=None):
    """Compiled, `fn` gives the values, types and memory order of the NumPy reference, and any `want` too.

    Returns its results.
    """
    got, sizes = sw.compile(fn)(*args), term_sizes(fn, *args)

    def compare(a, b, sizes):
        assert (a.dtype, a.strides) == (b.dtype, b.strides)
        assert_close(a, b, sizes)

    sw.tree_map(compare, got, sw.compile(fn, reference=True)(*args), sizes)
    if want is not None:
        sw.tree_map(assert_close, got, want, sizes)
    return got


def assert_agrees_with_reference(rng, results, fn, arguments, title):
    """For the list of results of a random function, which may have ties and kinks."""
    reference = sw.compile(fn, reference=True)

    def nudged():
        shakes = (1 + rng.uniform(-1, 1, x.shape) * unit(x.dtype) for x in arguments)
        return reference(*((x * shake).astype(x.dtype) for x, shake in zip(arguments, shakes)))

    results = zip(results, reference(*arguments), term_sizes(fn, *arguments), strict=True)
    for number, (got, want, sizes) in enumerate(results):
        place = f"result {number} of\n{title}"
        assert (got.dtype, got.shape, got.strides) == (want.dtype, want.shape, want.strides), place
        if (abs(got - want) > allowed_error(sizes, got.dtype)).any():
            # At a tie or a kink, the last bits move that element of the reference beyond its bound too.
            moves = np.max([abs(nudged()[number] - want) for _ in range(20)], 0) / unit(got.dtype)
            sizes = np.where(moves > 4 * sizes, 4 * moves, sizes)
        try:
            assert_close(got, want, sizes)
        except AssertionError as error:
            raise AssertionError(f"{place}\n{error}") from None


def compile_with_symbols(fn, varying):
    """Each array's `varying` axes are symbols from the first call, and stay so where `fn` reads them."""
    return Compiled(fn, tune=False, reference=False, pure=Pure(varying))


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
