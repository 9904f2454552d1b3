"""The table of PyTorch's functions that Stridewise has, and how one node goes through it.

A *rule* is a function of traced arrays with the signature of PyTorch's. It declines a call by raising, which
it does by itself for an argument that it does not list.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stridewise.frontend import Traced, compute_dtype, in_precision, is_float
from stridewise.torch import _examples as examples
from stridewise.torch._examples import DeclinedError

F = TypeVar("F", bound=Callable[..., Any])

# Which operands are converted to the type that a float result is computed in. All but "none" need one.
Promotes = Literal["none", "floats", "all"]


class Rule(NamedTuple):
    function: Callable[..., Any]
    promotes: Promotes


class Updating(NamedTuple):
    """A rule's result, with new values for the parameters, by name, that PyTorch changes in place."""

    result: Any
    updates: dict[str, Any]


class OutOfPlace:
    """An in-place function or method that leaves its first argument alone."""

    def __init__(self, target: Any) -> None:
        self.target, self.__name__ = target, getattr(target, "__name__", target)

    def __call__(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        function = getattr(torch.Tensor, self.target) if isinstance(self.target, str) else self.target
        return function(x.clone(), *args, **kwargs)


_RULES: dict[Any, Rule] = {}  # By a node's target, which for a method is its name.
_IN_PLACE_OPERATORS = {vars(operator)[f"i{name}"] for name in vars(operator) if f"i{name}" in vars(operator)}
_IN_PLACE_METHODS = {"setitem", "__setitem__", *(f"__{f.__name__}__" for f in _IN_PLACE_OPERATORS)}


def translates(
    *names: str,
    promotes: Promotes = "floats",
    only: Literal["functional", "method"] | None = None,
    also: Any = None,
) -> Callable[[F], F]:
    """Registers a rule for each function, method and operator with such a name, in place or not.

    With `only` it is for `torch.nn.functional` or for methods alone, whose namesakes take other arguments.
    `also` is a function under another name, which Dynamo finds inside such a one.
    """

    def enter(function: F) -> F:
        for name in names:
            spellings = name, f"{name}_"
            functional = [getattr(torch.nn.functional, spelling, None) for spelling in spellings]
            others = [getattr(torch, spelling, None) for spelling in spellings]
            others += getattr(operator, name, None), getattr(operator, f"i{name}", None)
            everything = [*functional, *spellings, *others]
            targets = [also, *{"functional": functional, "method": spellings, None: everything}[only]]
            _RULES.update(dict.fromkeys(filter(None, targets), Rule(function, promotes)))
        return function

    return enter


def rule_for(node: Node) -> Rule | None:
    target = node.target.target if isinstance(node.target, OutOfPlace) else node.target
    return _RULES.get(target) if node.op in ("call_function", "call_method") else None


def needs_fixed_floats(node: Node) -> bool:
    """Whether its floats decide shapes or formulas. Any other float may change with no new plan."""
    return examples.operation_name(node).startswith(("interpolate", "lp_pool"))


def _bound(rule: Rule, node: Node) -> dict[str, Any]:
    """The node's arguments, by the rule's names for them."""
    try:
        return inspect.signature(rule.function).bind(*node.args, **node.kwargs).arguments
    except TypeError as error:
        raise DeclinedError(f"Stridewise lacks this form of it ({error})") from None


def arguments(node: Node) -> dict[str, Any]:
    """Those of a call's arguments whose names are known, from its rule or from its Python function."""
    function = rule.function if (rule := rule_for(node)) else node.target
    names = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    return dict(zip(names, node.args)) | dict(node.kwargs)


def is_in_place(node: Node) -> bool:
    """Whether it writes into its first argument."""
    if isinstance(node.target, OutOfPlace) or node.op not in ("call_function", "call_method"):
        return False
    name = examples.operation_name(node).partition(".")[0]  # ATen's are such as "add_.Tensor".
    if node.target in _IN_PLACE_OPERATORS or name in _IN_PLACE_METHODS:
        return True
    if name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_):
        return True
    return bool(arguments(node).get("inplace"))


def translate(node: Node, value_of: Callable[[Node], Any]) -> tuple[Any, dict[Node, Traced]]:
    """The node's value on traced arrays, and new values for the nodes that it changes in place."""
    if (rule := rule_for(node)) is None:
        raise DeclinedError("Stridewise has no such operation")
    if examples.is_barrier(node) or not examples.tensors(node):
        raise DeclinedError("its result is not a plain tensor")
    dtypes = list(map(examples.dtype, examples.tensors(node)))
    if rule.promotes != "none" and not is_float(dtypes[0]):
        raise DeclinedError(f"its result holds {dtypes[0]}")

    def promoted(x: Any) -> Any:
        converts = isinstance(x, Traced) and not x.weak and rule.promotes != "none"
        converts = converts and (rule.promotes == "all" or is_float(x.dtype))
        return x.astype(compute_dtype(dtypes[0])) if converts else x

    named = _bound(rule, node)
    if "inplace" in named and examples.operation_name(node).endswith("_"):  # There `elu_` has a scale.
        raise DeclinedError("Stridewise lacks this form of it (too many positional arguments)")
    args, kwargs = map_aggregate(map_arg((node.args, node.kwargs), value_of), promoted)
    precision = "bfloat16" if dtypes[0].name == "bfloat16" else "float32"  # As under `autocast`.
    result = in_precision(precision, rule.function, *args, **kwargs)
    result, updates = result if isinstance(result, Updating) else (result, {})
    if isinstance(result, Sequence):
        result = tuple(x.astype(dtype) for x, dtype in zip(result, dtypes))
    else:
        result = result.astype(dtypes[0])
    return result, {named[name]: new.astype(value_of(named[name]).dtype) for name, new in updates.items()}
