"""A compiled function pickles as the function that it was made from. Its plans are made again where it lands.

`pickle` finds a function by its name, which a decorator has given to something else. cloudpickle does the
same, but sends the code of a function in `__main__`, which another machine could not import.
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """Unpickles as `maker(*arguments)`."""

    maker: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.maker, self.arguments


# For the functions that `grad` and its like make, which have no name of their own.
recipes: weakref.WeakKeyDictionary[Callable[..., Any], Recipe] = weakref.WeakKeyDictionary()


def portable(fn: Any) -> Any:
    """What to pickle in a function's place."""
    if not isinstance(fn, types.FunctionType) or fn not in recipes:
        return fn
    return Recipe(recipes[fn].maker, tuple(map(portable, recipes[fn].arguments)))


def has_own_name(wrapper: Any) -> bool:
    """Whether the name that it took from its function leads to it, as it does after a decorator."""
    try:
        path = wrapper.__qualname__.split(".")
        return functools.reduce(getattr, path, sys.modules.get(wrapper.__module__)) is wrapper
    except AttributeError:
        return False


def renamed(fn: Any, qualified_name: str) -> Any:
    """A copy of a function that pickle looks for under another name."""
    if not isinstance(fn, types.FunctionType):
        return fn
    twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    functools.update_wrapper(twin, fn)
    twin.__kwdefaults__, twin.__qualname__ = fn.__kwdefaults__, qualified_name
    return twin
