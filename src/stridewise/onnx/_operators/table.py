"""The table of operators. Each has a *rule*: a function on traced arrays that gives its result or results.

A rule takes the operator's inputs by position and its attributes by name, so one parameter serves an
attribute that a later opset made an input. Its annotations say the rest:

- An input marked `Known` or `Ints` decides a shape, and arrives as a NumPy array or as a list. Only
  a list keeps sizes as symbols, so that one plan serves them all.
- An attribute marked `Literal[...]` is supported with those values only.
- A default that is a float is rounded to float32, as ONNX stores it. That shows in a float64 result.
- A parameter named `node` gets the node, for its version and its number of outputs.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from stridewise.frontend import Array, axes_of, compute_dtype, is_float, known, sizes_in
from stridewise.onnx._graph import Node

Known: TypeAlias = Annotated[np.ndarray, "known"]
Ints: TypeAlias = Annotated[Sequence[int], "known"]
Flag: TypeAlias = Literal[0, 1]  # Runtimes disagree on what other numbers mean.
F = TypeVar("F", bound=Callable[..., Any])


class Operator:
    def __init__(self, rule: Callable[..., Any], ignores: Sequence[str], widens: bool) -> None:
        self._rule, self._ignores, self._widens = rule, ignores, widens
        parameters = inspect.signature(rule).parameters.values()
        self._marks = {p.name: p.annotation for p in parameters}
        floats = (p for p in parameters if type(p.default) is float)
        self._defaults = {p.name: float(np.float32(p.default)) for p in floats}
        self.choices = {name: get_args(m) for name, m in self._marks.items() if get_origin(m) is Literal}

    def takes(self, attribute: str) -> bool:
        return attribute in self._marks or attribute in self._ignores

    def apply(self, node: Node, inputs: Sequence[Array], attributes: dict[str, Any]) -> list[Array]:
        given = {key: value for key, value in attributes.items() if key not in self._ignores}
        options: dict[str, Any] = self._defaults | given
        if "node" in self._marks:
            options["node"] = node
        marks = [*self._marks.values(), *[None] * len(inputs)]
        result = self._rule(*map(self._argument, inputs, marks), **options)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if self._widens:
            results = [y.astype(inputs[0].dtype) if is_float(y.dtype) else y for y in results]
        return results

    def _argument(self, x: Array, mark: Any) -> Any:
        marks = (mark, *get_args(mark))  # It may be optional.
        if x is not None and Ints in marks:
            return sizes_in(x)
        if x is not None and Known in marks:
            return known(x)
        return x.astype(compute_dtype(x.dtype)) if x is not None and self._widens else x


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, ignores: Sequence[str] = (), widens: bool = False) -> Callable[[F], F]:
    """Registers a rule. `ignores` names attributes that cannot change its result on the types that we have.

    A rule that `widens` gets 16-bit floats as float32, and its float results take the first input's type.
    """

    def enter(rule: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(rule, ignores, widens)))
        return rule

    return enter


def single_axis(axis: int, ndim: int) -> int:
    return axes_of(axis, ndim)[0]
