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
    name: str, weights: str, device: str, shapes: Sequence[NamedShape], calls: int, trace: str | None
) -> int:
    place = find_device(device) or count(sw.get_num_threads(), "thread")
    call, inputs = (
        _session(name, device, shapes) if is_onnx(name) else _classifier(name, weights, device, shapes)
    )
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


def _classifier(name: str, weights: str, device: str, shapes: Sequence[NamedShape]) -> _Work:
    model = models.load(name, weights, device=device)
    shape = shapes[-1][1] if shapes else (1, *model.input_shape)
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    placed = sw.to_device(images, device)
    return lambda: model(placed), {"input": images}


def _session(path: str, device: str, shapes: Sequence[NamedShape]) -> _Work:
    session = onnx.load(path, device)
    inputs = random_inputs(session, shapes)
    return lambda: session.run(None, inputs), inputs
