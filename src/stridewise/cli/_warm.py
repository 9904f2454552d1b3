"""`stridewise cache warm`: plans a model and compiles its kernels ahead of time, for ranges of sizes."""

import contextlib
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

import stridewise as sw
from stridewise import models, onnx
from stridewise.cli._arguments import NamedRanges, is_onnx
from stridewise.cli._onnx import NamedShape, input_shapes
from stridewise.cli._terminal import count, printable
from stridewise.frontend import cache_state, compile_for

# Each shape is held against the plans' guards, which takes a few milliseconds.
_MOST_SHAPES = 100_000


def warm(name: str, weights: str, precision: str, shapes: Sequence[NamedRanges], target: str | None) -> str:
    target, calls = compile_for(target), [call for ranges in _turns(shapes) for call in _combinations(ranges)]
    plans, state = _plans_made(name, weights, precision, calls), cache_state()
    if plans and (lost := _plans_made(name, weights, precision, calls)):
        raise OSError(
            f"the kernels are stored, but the cache had no room for {count(lost, 'plan')}, which each "
            "process will make again: warm fewer or smaller shapes"
        )
    made = f"{count(state.compiled, 'kernel')} and {count(plans, 'plan')}"
    return f"Compiled {made} for {target} into {printable(state.folder)}, and found {state.loaded} kernels"


def _plans_made(name: str, weights: str, precision: str, calls: Sequence[list[NamedShape]]) -> int:
    """By the model, newly loaded. `explain` plans a call and does not run it. Its text is not wanted."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(None), sw.profile() as profile:
        warnings.filterwarnings("error", "Stridewise cannot cache")  # Filling the cache is the whole job.
        try:
            if is_onnx(name):
                _plan_session(onnx.load(name, precision=precision), calls)
            else:
                _plan_classifier(models.load(name, weights, precision=precision), calls)
        except RuntimeWarning as complaint:
            raise OSError(str(complaint)) from None
    return profile.plans


def _plan_classifier(model: models.Model, calls: Sequence[list[NamedShape]]) -> None:
    """Channels-first and channels-last."""
    for shape in [shape for call in calls for _, shape in call] or [(1, *model.input_shape)]:
        model.explain(images := np.zeros(shape, np.float32))
        model.explain(np.zeros(images.transpose(0, 2, 3, 1).shape, np.float32).transpose(0, 3, 1, 2))


def _plan_session(session: onnx.Session, calls: Sequence[list[NamedShape]]) -> None:
    for call in calls:
        shapes = input_shapes(session, call)
        session.explain({port.name: np.zeros(shapes[port.name], port.dtype) for port in session.get_inputs()})


def _turns(shapes: Sequence[NamedRanges]) -> Iterator[list[NamedRanges]]:
    """The first shape of each input, then the second of each, and so on. One that runs out keeps its last."""
    by_input = defaultdict(list)
    for name, shape in shapes:
        by_input[name].append(shape)
    for number in range(max(map(len, by_input.values()), default=1)):
        yield [(name, given[min(number, len(given) - 1)]) for name, given in by_input.items()]


def _combinations(shapes: list[NamedRanges]) -> Iterator[list[NamedShape]]:
    """Inputs with the same range on the same axis have the same length there, as tokens and their mask."""
    axes = list(dict.fromkeys(axis for _, shape in shapes for axis in enumerate(shape)))
    if (total := math.prod((x[-1] - x[0]) // x.step + 1 for _, x in axes)) > _MOST_SHAPES:
        raise ValueError(
            f"those ranges hold {total:,} shapes, and the limit is {_MOST_SHAPES:,}: give them a step"
        )
    for lengths in itertools.product(*(lengths for _, lengths in axes)):
        length_of = dict(zip(axes, lengths))
        yield [(name, tuple(length_of[axis] for axis in enumerate(shape))) for name, shape in shapes]
