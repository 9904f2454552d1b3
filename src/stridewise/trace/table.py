"""The table of NumPy's functions that traced arrays have. Each has a *rule*, with NumPy's signature.

A rule is made of primitives and of other NumPy calls. It sees symbols in shapes (`ir/symbolic.py`).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..ir.node import Array
from ..ir.symbolic import as_size
from ..primitives.sizes import counting

F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    arrays: int  # So many of its first parameters arrive as traced arrays, unless they are None.


FUNCTIONS: dict[Any, Rule] = {}


def implements(*functions: Any, arrays: int = 1) -> Callable[[F], F]:
    def enter(rule: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, Rule(rule, arrays)))
        return rule

    return enter


def is_traced(value: Any) -> bool:
    return hasattr(type(value), "with_node")


def traced(*values: Any) -> list[Array]:
    """All as arrays of one trace, which one of them must belong to."""
    trace = next(filter(is_traced, values)).trace
    return list(map(trace.array, values))


def filled(like: Array, number: Any, shape: Any) -> Array:
    """An array of its type, which takes no memory."""
    return like.constant(like.dtype.type(number)).broadcast(shape).copy()


def positions(like: Array, count: int, axes_after: int = 0, dtype: Any = "int64") -> Array:
    """`numpy.arange`, followed by so many axes of length 1."""
    return like.table(counting, (count,), (count, *(1,) * axes_after), dtype)


def sizes_of(lengths: Any) -> tuple[int, ...]:
    """One length or several."""
    is_many = isinstance(lengths, (tuple, list, range)) or bool(getattr(lengths, "ndim", 0))
    return tuple(map(as_size, lengths if is_many else (lengths,)))
