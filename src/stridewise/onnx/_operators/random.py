"""Operators that draw random numbers, inside the compiled parts, from a counter-based generator."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array, compute_dtype, constant, is_float, is_known, known, uniform
from stridewise.onnx._graph import Node
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Ints, Known, operator
from stridewise.onnx._values import as_scalar

# Of sin(pi * t) / t in powers of t * t. For t within 1/2, the next term is below float32's precision.
_SINE_SERIES = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)]


def _key(seed: float | None, node: Node, random_state: Array) -> Array:
    """It follows from the seed and the call's number. With no seed it is new for each node and call."""
    calls, entropy = random_state[0], random_state[1]
    base, name = (entropy, node.outputs[0]) if seed is None else (calls, repr(seed))
    return base + constant(zlib.crc32(name.encode()) << 32, np.uint64)


def _draw(shape: Sequence[int], dtype: Any, key: Array) -> Array:
    """Uniform in [0, 1), in the type that `dtype` is computed in."""
    if not is_float(dtype := np.dtype(dtype)):
        raise TypeError(f"it draws floats, and not {dtype}")
    check_size(shape, dtype, "its array of random numbers")
    return uniform(tuple(shape), key, constant(0, compute_dtype(dtype)))


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Ints,
    dtype: Any = np.float32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    node: Node,
    random_state: Array,
) -> Array:
    return (_draw(shape, dtype, _key(seed, node, random_state)) * (high - low) + low).astype(dtype)


@operator("RandomNormal")
def random_normal(
    *,
    shape: Ints,
    dtype: Any = np.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node: Node,
    random_state: Array,
) -> Array:
    """The Box-Muller transform. Its sine is a series, since `np.sin` needs a device with float64."""
    key = _key(seed, node, random_state)
    radius = np.sqrt(-2 * np.log(1 - _draw(shape, dtype, key)))
    half_turns = _draw(shape, dtype, ~key) - 0.5
    series: Array = _SINE_SERIES[-1]
    for coefficient in reversed(_SINE_SERIES[:-1]):
        series = series * (half_turns * half_turns) + coefficient
    return (radius * (series * half_turns) * scale + mean).astype(dtype)


@operator("RandomUniformLike", passes_to=random_uniform)
def random_uniform_like(x: Array, *, dtype: Any = None, **options: Any) -> Array:
    return random_uniform(shape=x.shape, dtype=x.dtype if dtype is None else dtype, **options)


@operator("RandomNormalLike", passes_to=random_normal)
def random_normal_like(x: Array, *, dtype: Any = None, **options: Any) -> Array:
    return random_normal(shape=x.shape, dtype=x.dtype if dtype is None else dtype, **options)


@operator("Multinomial", widens=True)
def multinomial(
    logits: Array,
    *,
    dtype: Any = np.int32,
    sample_size: int = 1,
    seed: float | None = None,
    node: Node,
    random_state: Array,
) -> Array:
    """The largest logit after adding Gumbel noise. As in ONNX Runtime, only finite ones count."""
    if logits.ndim != 2 or not logits.shape[1] or sample_size < 1:
        raise ShapeError("it takes a row of classes for each of a batch, and a positive sample_size")
    shape = logits.shape[0], sample_size, logits.shape[1]
    noise = -np.log(-np.log(_draw(shape, logits.dtype, _key(seed, node, random_state))))
    return np.argmax(np.where(np.isfinite(logits), logits, -np.inf)[:, None] + noise, 2).astype(dtype)


@operator("Dropout", draws_if=lambda node: any(node.inputs[2:]))
def dropout(
    x: Array,
    ratio: Array = None,
    training_mode: Known | None = None,
    *,
    seed: int | None = None,
    node: Node,
    random_state: Array,
) -> Array:
    if training_mode is None or not training_mode.any():
        return x, np.broadcast_to(constant(1, bool if node.version >= 10 else x.dtype), x.shape)
    wide = x.astype(compute_dtype(x.dtype))
    ratio = constant(0.5, wide.dtype) if ratio is None else as_scalar(ratio).astype(wide.dtype)
    if is_known(ratio) and not 0 <= known(ratio) < 1:
        raise ValueError(f"its ratio must be at least 0 and below 1, not {known(ratio)}")
    is_kept = _draw(x.shape, x.dtype, _key(seed, node, random_state)) >= ratio
    return (wide * is_kept / (1 - ratio)).astype(x.dtype), is_kept
