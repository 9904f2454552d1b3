"""`stridewise profile`: where a model's time goes."""

from collections.abc import Callable, Sequence

import numpy as np

import stridewise as sw
from stridewise import models, onnx
from stridewise.cli._arguments import is_onnx
from stridewise.cli._onnx import NamedShape, describe, random_inputs
from stridewise.cli._terminal import count, printable
from stridewise.frontend import find_device


def run(
    name: str,
    weights: str,
    device: str,
    precision: str,
    shapes: Sequence[NamedShape],
    calls: int,
    trace: str | None,
) -> int:
    place = find_device(device) or count(sw.get_num_threads(), "thread")
    if is_onnx(name):
        call, inputs = _session(onnx.load(name, device, precision=precision), shapes)
    else:
        call, inputs = _classifier(models.load(name, weights, device=device, precision=precision), shapes)
    with sw.profile() as timings:
        for _ in range(calls):
            call()

    heading = f"{name}, {describe(inputs)}, {count(calls, 'call')} on {place}"
    print(f"{printable(heading)}\n\n{timings}")
    if trace is not None:
        timings.save(trace)
        print(f"\nWrote a Chrome trace to {printable(trace)}")
    return 0


_Work = tuple[Callable[[], object], dict[str, np.ndarray]]  # A call, and the inputs that it passes.


def _classifier(model: models.Model, shapes: Sequence[NamedShape]) -> _Work:
    shape = shapes[-1][1] if shapes else (1, *model.input_shape)
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    placed = sw.to_device(images, model.device)
    return lambda: model(placed), {"input": images}


def _session(session: onnx.Session, shapes: Sequence[NamedShape]) -> _Work:
    inputs = random_inputs(session, shapes)
    return lambda: session.run(None, inputs), inputs
