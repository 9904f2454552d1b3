"""What the commands that take an ONNX file share: inputs to run it on."""

from collections.abc import Sequence

import numpy as np

from stridewise.frontend import is_float
from stridewise.onnx import Session

NamedShape = tuple[str, tuple[int, ...]]  # The name may be empty, for a model's first input.


def input_shapes(session: Session, shapes: Sequence[NamedShape]) -> dict[str, tuple[int, ...]]:
    """An input that is not given takes the lengths of others' axes of the same names, or 1 for its first."""
    ports = {port.name: [None, None] if port.shape is None else port.shape for port in session.get_inputs()}
    given = {name or next(iter(ports), ""): shape for name, shape in shapes}
    if unknown := [name for name in given if name not in ports]:
        raise ValueError(f"the model has no input {unknown[0]!r}: it takes {list(ports)}")
    named = {axis: n for name in given for axis, n in zip(ports[name], given[name]) if isinstance(axis, str)}
    for name in [name for name in ports if name not in given]:
        lengths = [named.get(axis, axis) if isinstance(axis, str) else axis for axis in ports[name]]
        if not all(isinstance(length, int) for length in lengths[1:]):
            raise ValueError(f"input {name!r} has the open shape {ports[name]}: pass --shape {name}=N,...")
        given[name] = tuple(n if isinstance(n, int) else 1 for n in lengths)
    return given


def random_inputs(session: Session, shapes: Sequence[NamedShape]) -> dict[str, np.ndarray]:
    """Floats are noise. Integers may be indices, so they are zeros."""
    given, rng, inputs = input_shapes(session, shapes), np.random.default_rng(0), {}
    for name, _, dtype in session.get_inputs():
        assert dtype is not None, "only an output may have no type"
        values = rng.standard_normal(given[name], np.float32) if is_float(dtype) else np.zeros(given[name])
        inputs[name] = np.asarray(values, dtype)
    return inputs


def describe(inputs: dict[str, np.ndarray]) -> str:
    """Such as "x 1×3×224×224"."""
    return ", ".join(f"{name} {'×'.join(map(str, x.shape)) or 'scalar'}" for name, x in inputs.items())
