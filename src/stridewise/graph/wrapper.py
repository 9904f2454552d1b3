"""What a compiled function and a gradient share: they take a function's name, and pickle as that function."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from .. import _pickles


class Wrapper:
    __name__: str
    __qualname__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self._fn = fn

    def _reduced(self, kind: str, *settings: Any) -> str | tuple[Any, ...]:
        """`pickle` finds a function by its name, which a decorator has given to this wrapper instead.

        cloudpickle sends the code of a function in `__main__`, which another machine could not import.
        """
        if not self._has_own_name():
            return _pickles.reduced(kind, self._fn, *settings)
        if self.__module__ == "__main__":
            return _pickles.reduced(kind, self._undecorated, *settings)
        return self.__qualname__

    def _has_own_name(self) -> bool:
        """Whether the name that it took from its function leads to it, as it does after a decorator."""
        try:
            path = self.__qualname__.split(".")
            return functools.reduce(getattr, path, sys.modules.get(self.__module__)) is self  # type: ignore[comparison-overlap]
        except AttributeError:
            return False

    @functools.cached_property
    def _undecorated(self) -> Any:
        """A copy of the function, which pickle looks for under this attribute's name."""
        if not isinstance(fn := self._fn, types.FunctionType):
            return fn
        twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        functools.update_wrapper(twin, fn)
        twin.__kwdefaults__, twin.__qualname__ = fn.__kwdefaults__, f"{self.__qualname__}._undecorated"
        return twin
