"""`stridewise cache warm`: compiles a model's kernels ahead of time, by running it once on zeros."""

import warnings
from collections.abc import Sequence

import numpy as np

from stridewise import models
from stridewise.backends import cache
from stridewise.backends.cpu import isa
from stridewise.cli._terminal import count, printable

Shapes = Sequence[tuple[int, ...]]  # One for each input.


def warm(name: str, weights: str, runs: Sequence[Shapes] | None, target: str | None) -> str:
    isa.assume(target or isa.current().name)
    with warnings.catch_warnings():
        # Filling the cache is the whole job here, and many shapes are no mistake.
        warnings.filterwarnings("error", "Stridewise cannot cache")
        warnings.filterwarnings("ignore", ".* has been traced for")
        try:
            _run_model(name, weights, runs or [()])
        except RuntimeWarning as complaint:
            raise OSError(str(complaint)) from None
    compiled, loaded = cache.counts()
    folder = printable(str(cache.folder()))
    return f"Compiled {count(compiled, 'kernel')} for {isa.current().name} into {folder}, and found {loaded}"


def _run_model(name: str, weights: str, runs: Sequence[Shapes]) -> None:
    model = models.load(name, weights)
    for shapes in runs:
        if len(shapes) > 1:
            raise ValueError(f"{name} has one input, not {len(shapes)}: repeat --shape for several sizes")
        images = np.zeros(shapes[0] if shapes else (1, *model.input_shape), np.float32)
        model(images)
        model(np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
