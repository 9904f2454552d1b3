"""Measures the error of the kernel language's vector functions, and prints the table in docs/performance.md.

    python tools/measure_error.py [--samples N]
    STRIDEWISE_ISA=generic python tools/measure_error.py    # without fused multiply-add

The exact values are NumPy's in `longdouble`, so this needs a platform where that is wider than float64,
such as Linux. The tests hold the same measure under 4 ulp, on fewer samples.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.primitives.elementwise import Elementwise

DTYPES = [np.float32, np.float64]


def erf(x: Any) -> Any:
    """Ours on a traced array. On NumPy's, which has no erf, a series whose terms never cancel."""
    if not isinstance(x, np.ndarray):
        return x.apply(Elementwise("erf"))
    x = np.clip(x, -6.5, 6.5)  # Beyond that, it is 1 to 64 bits.
    term = total = x
    for odd in range(3, 260, 2):
        term = term * (2 * x * x) / odd
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


FUNCTIONS = [np.exp, np.expm1, np.log, np.log1p, np.tanh, erf, np.sqrt, np.power, np.sin, np.cos]
FUNCTIONS += np.tan, np.arcsin, np.arccos, np.arctan, np.arctan2, np.hypot, np.cbrt
FUNCTIONS += np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh, np.exp2, np.log2, np.log10


def every_magnitude(rng: np.random.Generator, dtype: type, samples: int) -> np.ndarray:
    """Random bits, the edges of the type, and the ranges in which exp neither vanishes nor overflows."""
    info = np.finfo(dtype)
    anything = np.frombuffer(rng.bytes(samples // 4 * info.bits // 8), dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    edges += [math.log(info.max), math.log(info.tiny)]
    ranges = [rng.uniform(-limit, limit, samples // 4) for limit in (1, 8, 1.2 * math.log(info.max))]
    return np.concatenate([anything, *(np.array(x, dtype) for x in (edges, np.negative(edges), *ranges))])


def arguments(function: Callable[..., Any], rng: np.random.Generator, dtype: type, samples: int) -> list:
    """Exponents are chosen to spread the powers over the whole type, as the error grows towards its ends."""
    x = every_magnitude(rng, dtype, samples)
    if function in (np.arctan2, np.hypot):
        return [x, np.where(rng.integers(2, size=x.size), rng.permutation(x), np.roll(x, 1))]
    if function is not np.power:
        return [x]
    with np.errstate(all="ignore"):
        y = rng.uniform(-1.2, 1.05, x.size) * math.log(np.finfo(dtype).max) / np.log(abs(x))
        return [x, np.where(x < 0, np.rint(y), y).astype(dtype)]


def ulp_errors(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Each result's distance from the exact one. A wrong sign, infinity or NaN is infinitely far."""
    with np.errstate(all="ignore"):
        got = sw.compile(function)(*arrays)
        exact = function(*(array.astype(np.longdouble) for array in arrays))
        want = exact.astype(got.dtype)
        spacing = np.spacing(np.minimum(abs(want), np.nextafter(np.finfo(got.dtype).max, 0)))
        errors = np.where(np.isfinite(want), abs(got - exact) / spacing, np.where(got == want, 0, np.inf))
        errors[np.isnan(got) | (np.signbit(got) != np.signbit(want))] = np.inf
        return np.where(np.isnan(want) & np.isnan(got), 0, errors)


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the largest error of each vector function, in ulp.")
    parser.add_argument("--samples", type=int, default=2_000_000, help="for each cell (%(default)s)")
    samples, rng = parser.parse_args().samples, np.random.default_rng(0)
    for functions in (FUNCTIONS[:10], FUNCTIONS[10:17], FUNCTIONS[17:]):  # Tables that fit a page.
        print("| Type |", " | ".join(f"`{function.__name__}`" for function in functions), "|")
        print("|---|" + "--:|" * len(functions))
        for dtype in DTYPES:
            errors = (ulp_errors(f, *arguments(f, rng, dtype, samples)).max() for f in functions)
            print(f"| {dtype.__name__} |", " | ".join(f"{error:.1f}" for error in errors), "|", flush=True)
        print()


if __name__ == "__main__":
    main()
