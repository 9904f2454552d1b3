"""`stridewise cache warm`: compiles a model's kernels ahead of time, by running it once for each shape."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from stridewise import models, onnx
from stridewise.cli._arguments import is_onnx
from stridewise.cli._onnx import NamedShape, random_inputs
from stridewise.cli._terminal import count, printable
from stridewise.frontend import cache_state, compile_for


def warm(name: str, weights: str, shapes: Sequence[NamedShape], target: str | None) -> str:
    target = compile_for(target)
    with warnings.catch_warnings():
        # Filling the cache is the whole job here, and many shapes are no mistake.
        warnings.filterwarnings("error", "Stridewise cannot cache")
        warnings.filterwarnings("ignore", ".* has been traced for")
        try:
            if is_onnx(name):
                _run_session(onnx.load(name), shapes)
            else:
                _run_classifier(models.load(name, weights), shapes)
        except RuntimeWarning as complaint:
            raise OSError(str(complaint)) from None
    state = cache_state()
    kernels, folder = count(state.compiled, "kernel"), printable(state.folder)
    return f"Compiled {kernels} for {target} into {folder}, and found {state.loaded}"


def _run_classifier(model: models.Model, shapes: Sequence[NamedShape]) -> None:
    """Channels-first and channels-last."""
    for shape in [shape for _, shape in shapes] or [(1, *model.input_shape)]:
        images = np.zeros(shape, np.float32)
        model(images)
        model(np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))


def _run_session(session: onnx.Session, shapes: Sequence[NamedShape]) -> None:
    for run in _runs(shapes):
        session.run(None, random_inputs(session, run))


def _runs(shapes: Sequence[NamedShape]) -> Iterator[list[NamedShape]]:
    """The first shape of each input, then the second of each, and so on. One that runs out keeps its last."""
    by_input = defaultdict(list)
    for name, shape in shapes:
        by_input[name].append(shape)
    for number in range(max(map(len, by_input.values()), default=1)):
        yield [(name, given[min(number, len(given) - 1)]) for name, given in by_input.items()]
