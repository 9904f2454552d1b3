"""The table of operators. Each has a *rule*: a function on traced arrays that gives its result or results.

A rule takes the operator's inputs by position and its attributes by name, so one parameter serves an
attribute that a later opset made an input. Its annotations say the rest:

- An input marked `Known`, `Ints` or `Sizes` decides a shape, so the graph is cut before it if it is computed.
  It arrives as a NumPy array, a list or a traced array for `sizes_in`. The last two keep sizes as symbols, so
  that one plan serves them all.
- An attribute marked `Literal[...]` is supported with those values only.
- A default that is a float is rounded to float32, as ONNX stores it. That shows in a float64 result.
- A parameter named `node` gets the node, for its version and its number of outputs.
- One named `random_state` gets two uint64s: how many calls have come before, and fresh entropy.

A rule that runs `on_host` works on NumPy arrays, between the compiled parts. That is for control flow and for
results whose shape depends on values. It gets a list for a sequence and None for an empty optional, writes
into nothing that it is given, and calls `reserve` before it makes an array that is larger than those. It
gives no view of a piece of an array, which would hold more memory than is counted for it.

ONNX has no schemas for ONNX Runtime's *contrib* operators, so there the signature stands for one. Its inputs
share a float type unless they are marked `Integers` or `AnyType`, and one marked `Refused` must be left out.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from stridewise.frontend import Array, axes_of, compute_dtype, is_float, known, sizes_in
from stridewise.onnx._graph import Node

Known: TypeAlias = Annotated[np.ndarray, "known"]
Ints: TypeAlias = Annotated[Sequence[int], "known"]
Sizes: TypeAlias = Annotated[Any, "known"]
Integers: TypeAlias = Annotated[Any, "integers"]
AnyType: TypeAlias = Annotated[Any, "any type"]
Refused: TypeAlias = Annotated[None, "refused"]
Flag: TypeAlias = Literal[0, 1]  # Runtimes disagree on what other numbers mean.
F = TypeVar("F", bound=Callable[..., Any])


class Operator:
    def __init__(
        self,
        rule: Callable[..., Any],
        ignores: Sequence[str] = (),
        widens: bool = False,
        on_host: bool = False,
        gives_tensors: bool = True,
        passes_to: Callable[..., Any] | None = None,
        draws_if: Callable[[Node], bool] = lambda _: True,
        contrib_outputs: int = 0,
    ) -> None:
        """`ignores` names attributes that cannot change its result on the types that we have.

        A rule that `widens` gets 16-bit floats as float32, and its float results take the first input's type.
        Unless it `gives_tensors`, a result may be a sequence or an optional, and so it always gives a list.
        A rule with `**options` also takes the attributes of the rule that it `passes_to`.
        `draws_if` says of which nodes it may use its `random_state`.
        With `contrib_outputs`, the most that it gives, it is also read where ONNX does not define it.
        """
        self._rule, self._ignores, self._widens = rule, ignores, widens
        self.on_host, self.gives_tensors = on_host, gives_tensors
        parameters = [p for p in inspect.signature(rule).parameters.values() if p.kind is not p.VAR_KEYWORD]
        if passes_to:
            parameters += [
                p for p in inspect.signature(passes_to).parameters.values() if p.kind is p.KEYWORD_ONLY
            ]
        self.parameters, self.contrib_outputs = parameters, contrib_outputs
        self._marks = {p.name: p.annotation for p in parameters}
        self._draws_if = draws_if
        positional = (p.annotation for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        self._known = {  # A mark may be optional.
            position: mark
            for position, annotation in enumerate(positional)
            for mark in (Known, Ints, Sizes)
            if mark in (annotation, *get_args(annotation))
        }
        floats = (p for p in parameters if type(p.default) is float)
        self._defaults = {p.name: float(np.float32(p.default)) for p in floats}
        self.choices = {name: get_args(m) for name, m in self._marks.items() if get_origin(m) is Literal}

    def takes(self, attribute: str) -> bool:
        return attribute in self._marks or attribute in self._ignores

    def draws(self, node: Node) -> bool:
        return "random_state" in self._marks and self._draws_if(node)

    def needs(self, node: Node) -> list[str]:
        """The inputs whose values it must know while it is traced."""
        return [name for position, name in enumerate(node.inputs) if name and position in self._known]

    def apply(
        self, node: Node, inputs: Sequence[Array], attributes: dict[str, Any], random_state: Array | None
    ) -> list[Array]:
        if "random_state" in self._marks:
            attributes = attributes | {"random_state": random_state}
        return self._applied(node, inputs, attributes, {Known: known, Ints: sizes_in})

    def apply_on_host(self, node: Node, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        results = self._applied(node, inputs, attributes, {Ints: lambda x: x.ravel().tolist()})
        return [np.asarray(y) if isinstance(y, np.generic) else y for y in results]

    def _applied(
        self, node: Node, inputs: Sequence[Any], attributes: dict[str, Any], readers: dict[Any, Any]
    ) -> list[Any]:
        def argument(position: int, x: Any) -> Any:
            if x is not None and (read := readers.get(self._known.get(position))):
                return read(x)
            return x.astype(compute_dtype(x.dtype), copy=False) if x is not None and self._widens else x

        given = {key: value for key, value in attributes.items() if key not in self._ignores}
        options: dict[str, Any] = self._defaults | given
        if "node" in self._marks:
            options["node"] = node
        result = self._rule(*map(argument, range(len(inputs)), inputs), **options)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if self._widens:
            results = [y.astype(inputs[0].dtype, copy=False) if is_float(y.dtype) else y for y in results]
        return results


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **options: Any) -> Callable[[F], F]:
    """Registers a rule, with the options of `Operator`."""

    def enter(rule: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(rule, **options)))
        return rule

    return enter


def contrib(name: str, outputs: int = 1, widens: bool = True, **options: Any) -> Callable[[F], F]:
    """Registers a rule in ONNX Runtime's own domain."""
    return operator(f"com.microsoft.{name}", contrib_outputs=outputs, widens=widens, **options)


def single_axis(axis: int, ndim: int) -> int:
    return axes_of(axis, ndim)[0]
