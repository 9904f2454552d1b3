"""Functions from traced arrays to a tuple of them, which compare by value so that JAX can cache.

An array is *per image* if its first axis is the batch, and each image of it has to do with that image alone.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import stridewise as sw
from stridewise.frontend import Array


class Computation(Hashable, Protocol):
    def __call__(self, *arrays: Array) -> tuple[Array, ...]: ...

    def per_image(self, position: int) -> bool:
        """Whether that argument is per image."""

    def gives_per_image(self, number: int) -> bool:
        """Whether that result is."""


@dataclass(frozen=True)
class Forward:
    """One of Stridewise's functions with its options fixed. It takes the arrays `names`."""

    function: Callable[..., Any]
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    channels_last: bool
    has_batch: bool  # Whether the first array and the results are per image.

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        x, *others = arrays
        transposes = self.channels_last and x.ndim > 2
        x = x.transpose(0, -1, *range(1, x.ndim - 1)) if transposes else x
        result = self.function(**dict(zip(self.names, (x, *others))), **dict(self.options))
        results = result if isinstance(result, tuple) else (result,)
        return tuple(y.transpose(0, *range(2, y.ndim), 1) if transposes else y for y in results)

    def per_image(self, position: int) -> bool:
        return self.has_batch and position == 0

    def gives_per_image(self, number: int) -> bool:
        return self.has_batch


@dataclass(frozen=True)
class Backward:
    """The gradients of a computation's arguments at the positions `wanted`.

    It takes those `count` arguments, and then the gradients of the results with the numbers `given`.
    """

    computation: Computation
    count: int
    wanted: tuple[int, ...]
    given: tuple[int, ...]

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        arguments, cotangents = arrays[: self.count], arrays[self.count :]

        def of_wanted(*variables: Array) -> tuple[Array, ...]:
            results = self.computation(
                *(dict(enumerate(arguments)) | dict(zip(self.wanted, variables))).values()
            )
            return tuple(results[number] for number in self.given)

        _, pullback = sw.vjp(of_wanted, *(arguments[position] for position in self.wanted))
        return pullback(cotangents)

    def per_image(self, position: int) -> bool:
        if position < self.count:
            return self.computation.per_image(position)
        return self.computation.gives_per_image(self.given[position - self.count])

    def gives_per_image(self, number: int) -> bool:
        return self.computation.per_image(self.wanted[number])
