"""A computation as a call from XLA, whose plan reads XLA's buffers and writes into them, with no copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from stridewise.frontend import PlanCache, SizeClasses, Spec, compile_into, tracing
from stridewise.jax._computations import Computation

_plans, _classes = PlanCache[Any](), SizeClasses[Any]()


@functools.partial(jax.jit, static_argnums=0)
def call(computation: Computation, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Bad arguments are found here, while JAX traces."""
    with tracing() as argument:
        traced = computation(*map(argument, arrays))
    # Indices have 32 bits unless JAX has been told to allow 64.
    results = tuple(jax.ShapeDtypeStruct(y.shape, jax.dtypes.canonicalize_dtype(y.dtype)) for y in traced)  # type: ignore[no-untyped-call]
    run = functools.partial(_run_mapped, computation, arrays[0].ndim)
    outputs: tuple[jax.Array, ...] = buffer_callback(run, results, vmap_method="expand_dims")(*arrays)
    return outputs


def _run_mapped(computation: Computation, ndim: int, _: Any, outputs: Sequence[Any], *inputs: Any) -> None:
    """Each `vmap` has put an axis in front of every array, of length 1 where it does not map that array."""
    arguments, results = list(map(np.asarray, inputs)), list(map(np.asarray, outputs))
    depth = arguments[0].ndim - ndim
    mapped = results[0].shape[:depth]
    # Mapped images are just a larger batch, as long as they share their weights and nothing sums over them.
    shared = {i: x for i, x in enumerate(arguments) if not computation.per_image(i)}
    is_batch = all(x.shape[:depth] == (1,) * depth for x in shared.values())
    arguments = [np.broadcast_to(x, mapped + x.shape[depth:]) for x in arguments]
    if is_batch and all(map(computation.gives_per_image, range(len(results)))):
        joined = [
            shared[i][(0,) * depth] if i in shared else _joined(x, depth) for i, x in enumerate(arguments)
        ]
        _run(computation, joined, [_joined(y, depth) for y in results])
    else:
        for index in np.ndindex(mapped):  # The ellipsis keeps a single element an array.
            _run(computation, [x[*index, ...] for x in arguments], [y[*index, ...] for y in results])


def _joined(x: np.ndarray, depth: int) -> np.ndarray:
    return x.reshape(math.prod(x.shape[: depth + 1]), *x.shape[depth + 1 :])


def _run(computation: Computation, arguments: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
    key = computation, *((x.shape, x.strides, x.dtype) for x in (*arguments, *results))

    def plan(specs: Sequence[Spec]) -> Any:
        return compile_into(computation, specs[: len(arguments)], specs[len(arguments) :])

    if (run := _plans.get(key)) is None:
        run = _plans.keep(
            key, _classes.for_arrays(computation, list(map(Spec.of, (*arguments, *results))), plan)
        )
    run(arguments, results)
