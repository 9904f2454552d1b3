"""Everyday NumPy code under `compile`, beside NumPy itself and eager PyTorch."""

from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np

from benchmarks.harness import OURS, compare_all
from benchmarks.options import add_comparison_options
from benchmarks.report import Report, report_comparisons
from benchmarks.worker import Call

SIDE = 1024

# Each is a function of a float32 matrix and a vector of indices, in NumPy's words and then in PyTorch's.
IDIOMS = {
    "cumsum along rows": (lambda x, i: x.cumsum(1),) * 2,
    "cumsum along columns": (lambda x, i: x.cumsum(0),) * 2,
    "sort": (lambda x, i: np.sort(x), lambda x, i: x.sort().values),
    "stable argsort": (lambda x, i: x.argsort(stable=True),) * 2,
    "argmax": (lambda x, i: x.argmax(1),) * 2,
    "rows by index": (lambda x, i: x[i],) * 2,
    "columns by index": (lambda x, i: x[:, i],) * 2,
    "mean under a mask": (lambda x, i: x[x > 0].mean(),) * 2,
    "norms of rows": (lambda x, i: np.linalg.norm(x, axis=1), lambda x, i: x.norm(dim=1)),
    "tril": (lambda x, i: np.tril(x), lambda x, i: x.tril()),
    "roll": (lambda x, i: np.roll(x, 3, 1), lambda x, i: x.roll(3, 1)),
    "remainder": (lambda x, i: x % 0.25,) * 2,
    "arctan": (lambda x, i: np.arctan(x), lambda x, i: x.arctan()),
    "logaddexp": (lambda x, i: np.logaddexp(x, -x), lambda x, i: x.logaddexp(-x)),
}


def arguments() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((SIDE, SIDE), np.float32), rng.integers(SIDE, size=SIDE)


def with_stridewise(name: str, threads: int) -> Call:
    import stridewise as sw

    return partial(sw.compile(IDIOMS[name][0]), *arguments())


def with_numpy(name: str, threads: int) -> Call:
    call = partial(IDIOMS[name][0], *arguments())
    return lambda: np.asarray(call())


def with_pytorch(name: str, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    call = partial(IDIOMS[name][1], *map(torch.from_numpy, arguments()))
    return lambda: call().numpy()


CONTENDERS = {OURS: with_stridewise, "numpy": with_numpy, "pytorch": with_pytorch}


def contenders(name: str) -> dict:
    return {key: partial(contender, name) for key, contender in CONTENDERS.items()}


def add_options(parser: ArgumentParser) -> None:
    add_comparison_options(parser, list(CONTENDERS), seconds=0.04)


def run(options: Namespace) -> Report:
    return report_comparisons(compare_all({name: partial(contenders, name) for name in IDIOMS}, options))
