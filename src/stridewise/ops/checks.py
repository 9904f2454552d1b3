"""Checks of an operation's floats. Its formula cannot make them: it runs once, for all their values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

import numpy as np

from ..ir.node import Array

P = ParamSpec("P")


def is_number(value: object) -> bool:
    """Whether it has a value now, which a traced float has not."""
    return isinstance(value, (float, int, np.floating, np.integer))


def checked(check: Callable[..., None]) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Calls `check` with the arguments of each call, before the operation."""

    def decorate(operation: Callable[P, Array]) -> Callable[P, Array]:
        @functools.wraps(operation)
        def public(*args: P.args, **kwargs: P.kwargs) -> Array:
            check(*args, **kwargs)
            return operation(*args, **kwargs)

        return public

    return decorate
