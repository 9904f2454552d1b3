"""Makes an operation into a JAX function. Its gradient is another such function, so gradients nest."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from stridewise.jax._callback import call
from stridewise.jax._computations import Backward, Computation, Forward

_ARRAYS = ("x", "weight", "bias")
_LAYOUT = inspect.Parameter("channels_last", inspect.Parameter.KEYWORD_ONLY, default=False)


def for_jax(
    function: Callable[..., Any],
    names: Sequence[str] = _ARRAYS,
    has_layout: bool = True,
    batch_ndim: float = 0,
) -> Callable[..., Any]:
    """`names` are its arrays. If the first has `batch_ndim` axes or more, it and the result are per image."""
    given = inspect.signature(function).parameters
    signature = inspect.Signature([*(p for p in given.values() if p.name != "out"), *[_LAYOUT] * has_layout])

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            values = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        channels_last = bool(values.pop(_LAYOUT.name, False))
        values = {key: x for key, x in values.items() if x is not None or given[key].default is not None}
        arrays = {name: jnp.asarray(values.pop(name)) for name in names if name in values}
        options = tuple((key, _fixed(x, f"{function.__name__}'s `{key}`")) for key, x in values.items())
        operation = Forward(
            function, tuple(arrays), options, channels_last, arrays[names[0]].ndim >= batch_ndim
        )
        results = _differentiable(operation, *arrays.values())
        return results[0] if len(results) == 1 else results

    public.__module__ = __package__
    public.__signature__ = signature  # type: ignore[attr-defined]
    return public


def _fixed(value: Any, what: str) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_fixed(item, what) for item in value)
    if isinstance(value, (jax.Array, np.ndarray)):
        raise TypeError(
            f"{what} decides shapes, so it cannot be an array: under jit, make it a static argument"
        )
    return value


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(computation: Computation, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    results: tuple[jax.Array, ...] = call(computation, *arrays)
    return results


def _forward(computation: Computation, *primals: CustomVJPPrimal) -> tuple[Any, Any]:
    """The keys of a dict reach the backward pass as they are, and say which gradients are wanted."""
    arrays = [primal.value for primal in primals]
    wanted = dict.fromkeys(i for i, x in enumerate(primals) if x.perturbed and _is_float(x.value))
    return _differentiable(computation, *arrays), (arrays, wanted)


def _backward(
    computation: Computation, saved: Any, cotangents: Sequence[Any]
) -> tuple[jax.Array | None, ...]:
    arrays, wanted = saved
    given = {i: dy for i, dy in enumerate(cotangents) if not isinstance(dy, SymbolicZero) and _is_float(dy)}
    gradients = {}
    if given and wanted:
        gradient = Backward(computation, len(arrays), tuple(wanted), tuple(given))
        gradients = dict(zip(wanted, _differentiable(gradient, *arrays, *given.values())))
    return tuple(map(gradients.get, range(len(arrays))))


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
