"""What the commands that take an ONNX file share: inputs to run it on."""

from collections.abc import Sequence

import numpy as np

from stridewise.frontend import is_float
from stridewise.onnx import Session

NamedShape = tuple[str, tuple[int, ...]]  # The name may be empty, for a model's first input.


def random_inputs(session: Session, shapes: Sequence[NamedShape]) -> dict[str, np.ndarray]:
    """Floats are noise. Integers may be indices, so they are zeros. An open first axis has one element."""
    ports, rng, inputs = session.get_inputs(), np.random.default_rng(0), {}
    names = [port.name for port in ports]
    given = {name or next(iter(names), ""): shape for name, shape in shapes}
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"the model has no input {unknown[0]!r}: it takes {names}")
    for port in ports:
        name, declared = port.name, [None, None] if port.shape is None else port.shape
        if name not in given and not all(isinstance(length, int) for length in declared[1:]):
            raise ValueError(f"input {name!r} has the open shape {port.shape}: pass --shape {name}=N,...")
        shape = given.get(name) or tuple(n if isinstance(n, int) else 1 for n in declared)
        assert port.dtype is not None, "only an output may have no type"
        values = rng.standard_normal(shape, np.float32) if is_float(port.dtype) else np.zeros(shape, bool)
        inputs[name] = np.asarray(values, port.dtype)
    return inputs


def describe(inputs: dict[str, np.ndarray]) -> str:
    """Such as "x 1×3×224×224"."""
    return ", ".join(f"{name} {'×'.join(map(str, x.shape)) or 'scalar'}" for name, x in inputs.items())
