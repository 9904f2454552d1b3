"""A formula as a call from XLA, whose plan reads XLA's buffers and writes into them, with no copy."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from stridewise.ir.dtypes import check_dtype
from stridewise.ir.node import Argument, Host, Spec, apply
from stridewise.jax._formulas import Formula
from stridewise.runtime.program import NativeProgram, PlanCache
from stridewise.trace.capture import Captures
from stridewise.trace.tracing import Trace, Traced

_programs = PlanCache[NativeProgram]()


@functools.partial(jax.jit, static_argnums=0)
def call(formula: Formula, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Bad arguments are found here, while JAX traces."""
    specs = [Spec.dense(x.shape, check_dtype(np.dtype(x.dtype), "an argument")) for x in arrays]
    results = tuple(jax.ShapeDtypeStruct(y.shape, _stored(y).dtype) for y in _traced(formula, specs))  # type: ignore[no-untyped-call]
    run = functools.partial(_run_mapped, formula, arrays[0].ndim)
    outputs: tuple[jax.Array, ...] = buffer_callback(run, results, vmap_method="expand_dims")(*arrays)
    return outputs


def _traced(formula: Formula, specs: Sequence[Spec]) -> tuple[Traced, ...]:
    trace = Trace(Captures())
    with trace.running():
        return formula(*(Traced(trace, apply(Argument(i, spec))) for i, spec in enumerate(specs)))


def _stored(y: Traced) -> Traced:
    """Indices have 32 bits unless JAX has been told to allow 64."""
    return y.astype(jax.dtypes.canonicalize_dtype(y.dtype))


def _run_mapped(formula: Formula, ndim: int, _: Any, outputs: Sequence[Any], *inputs: Any) -> None:
    """Each `vmap` has put an axis in front of every array, of length 1 where it does not map that array."""
    arguments, results = list(map(np.asarray, inputs)), list(map(np.asarray, outputs))
    depth = arguments[0].ndim - ndim
    mapped = results[0].shape[:depth]
    # Mapped images are just a larger batch, as long as they share their weights and nothing sums over them.
    shared = {i: x for i, x in enumerate(arguments) if not formula.per_image(i)}
    is_batch = all(x.shape[:depth] == (1,) * depth for x in shared.values())
    arguments = [np.broadcast_to(x, mapped + x.shape[depth:]) for x in arguments]
    if is_batch and all(map(formula.gives_per_image, range(len(results)))):
        joined = [
            shared[i][(0,) * depth] if i in shared else _joined(x, depth) for i, x in enumerate(arguments)
        ]
        _run(formula, joined, [_joined(y, depth) for y in results])
    else:
        for index in np.ndindex(mapped):
            _run(formula, [x[index] for x in arguments], [y[index] for y in results])


def _joined(x: Host, depth: int) -> Host:
    return x.reshape(math.prod(x.shape[: depth + 1]), *x.shape[depth + 1 :])


def _run(formula: Formula, arguments: Sequence[Host], results: Sequence[Host]) -> None:
    key = formula, *((x.shape, x.strides, x.dtype) for x in (*arguments, *results))
    if (program := _programs.get(key)) is None:
        started, traced = time.perf_counter(), _traced(formula, list(map(Spec.of, arguments)))
        nodes = [y.astype(result.dtype).node for y, result in zip(traced, results)]
        program = _programs.keep(
            key, NativeProgram(nodes, list(map(Spec.of, results)), len(arguments), started)
        )
    program.run(arguments, results)
