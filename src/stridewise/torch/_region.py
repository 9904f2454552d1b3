"""A part of PyTorch's graph that runs as one plan, or in training as a forward and a backward plan.

Weights are arguments like any other, read in place on every call, so no edit to them can be missed.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from stridewise.autodiff.forward_backward import ForwardBackward, Planner
from stridewise.interop import torch_autograd
from stridewise.interop.arrays import as_argument, is_plain
from stridewise.interop.torch import TORCH, is_tracked, view_tensor
from stridewise.ir.node import Argument, Host, Spec, apply
from stridewise.primitives.elementwise import in_order
from stridewise.primitives.views import Detach
from stridewise.runtime.program import PlanCache
from stridewise.torch import _examples as examples
from stridewise.torch._aliases import is_count
from stridewise.torch._rules import needs_fixed_floats, translate
from stridewise.torch._support import DECLINED
from stridewise.trace import trees
from stridewise.trace.capture import Captures
from stridewise.trace.tracing import Trace, Traced


class _Call(NamedTuple):
    """A call's inputs. Tensors and most floats become arrays, and sizes are fixed in the plan."""

    arrays: list[Host]
    tensors: dict[int, int]  # For each tensor's position among the inputs, that among the arrays.
    wanted: tuple[int, ...]  # The positions that get gradients.
    key: tuple[Any, ...]


class _Entry(NamedTuple):
    split: ForwardBackward
    structure: trees.Structure  # Of (outputs, new values of the updated inputs).


class Region:
    """`module` is the region in PyTorch's terms. It changes the inputs at the positions `updated`.

    Those at the positions `private` are out of the user's reach.
    """

    __name__ = "stridewise_region"

    def __init__(
        self, module: GraphModule, updated: Sequence[int], private: Collection[int], plan: Planner
    ) -> None:
        self.module, self._private, self._planner = module, private, plan
        self._updated = dict.fromkeys(updated)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._fixed = [any(map(needs_fixed_floats, node.users)) for node in self._placeholders]
        self._entries = PlanCache[_Entry | None]()

    def __call__(self, *inputs: Any) -> Any:
        if _is_transformed():
            return self.module(*inputs)
        call = _read(inputs, self._fixed)
        if (entry := self._entries.get(call.key, False)) is False:
            entry = self._entries.keep(call.key, self._plan(inputs, call))
        if not isinstance(entry, _Entry):
            return self.module(*inputs)

        def update(results: Sequence[torch.Tensor]) -> None:
            for position, new in zip(self._updated, results[len(results) - len(self._updated) :]):
                inputs[position].data.copy_(
                    new
                )  # PyTorch's batch norm does not count this as an edit either.

        if call.wanted:
            # An updated input goes as a plain array, which is copied if the backward pass needs it.
            tensors = {p: inputs[i] for i, p in call.tensors.items() if i not in self._updated}
            private = {p for i, p in call.tensors.items() if i in self._private}
            results = torch_autograd.run(entry.split, call.arrays, tensors, private, update)
        else:
            update(results := list(map(TORCH.wrap, entry.split.forward(call.arrays, TORCH)[0])))
        return trees.unflatten(entry.structure, iter(results))[0]

    def _plan(self, inputs: Sequence[Any], call: _Call) -> _Entry | None:
        """None leaves these sizes to PyTorch, which also raises its own error if they make no sense."""
        results: list[Traced] = []
        try:
            structure = trees.flatten(self._trace(inputs, call.arrays), results)
        except DECLINED as error:
            warnings.warn(f"Stridewise leaves these sizes to PyTorch: {error}", RuntimeWarning, stacklevel=2)
            return None
        return _Entry(
            ForwardBackward([x.node for x in results], call.arrays, call.wanted, self._planner), structure
        )

    def _trace(self, inputs: Sequence[Any], arrays: Sequence[Host]) -> tuple[list[Any], list[Traced]]:
        trace = Trace(Captures())
        nodes = (apply(Argument(position, Spec.of(array))) for position, array in enumerate(arrays))
        values: dict[Node, Any] = dict(zip(self._placeholders, inputs))
        for node, x, is_fixed in zip(self._placeholders, inputs, self._fixed):
            if isinstance(x, torch.Tensor) or (isinstance(x, float) and not is_fixed):
                values[node] = Traced(trace, next(nodes), weak=isinstance(x, float))
        *calls, output = list(self.module.graph.nodes)[len(inputs) :]
        with trace.running():
            for node in calls:
                if is_count(node):
                    values[node.args[0]] += 1
                else:
                    values[node], updates = translate(node, values.__getitem__)
                    values |= {source: new.apply(Detach()) for source, new in updates.items()}
        outputs = [_laid_out(values[node], examples.example(node)) for node in output.args[0]]
        return outputs, [values[self._placeholders[position]] for position in self._updated]


def _is_transformed() -> bool:
    """Whether forward mode or a torch.func transform is at work. PyTorch has no public way to ask."""
    try:
        return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    except AttributeError as error:
        message = (
            f"the stridewise back end needs a private name that torch {torch.__version__} lacks ({error})"
        )
        raise RuntimeError(f"{message}: install torch 2.13") from None


def _laid_out(value: Any, example: Any) -> Any:
    """In the memory order that PyTorch gives it, on which a later `view` may count."""
    if isinstance(value, tuple):
        return tuple(map(_laid_out, value, example))
    return value.with_node(in_order(value.node, examples.order(example)))


def _read(inputs: Sequence[Any], fixed: Sequence[bool]) -> _Call:
    """A network brings hundreds of tensors to each call, so the usual kind takes a short cut."""
    arrays: list[Host] = []
    tensors, key = {}, []
    for number, (x, is_fixed) in enumerate(zip(inputs, fixed)):
        if isinstance(x, torch.Tensor):
            tensors[number] = len(arrays)
            if x.is_neg() or not is_plain(array := view_tensor(x)):
                array = as_argument(x.detach().resolve_neg(), "a tensor")
            arrays.append(array)
            key.append((array.shape, array.strides, array.dtype))
        elif isinstance(x, float) and not is_fixed:
            arrays.append(np.array(x))
        else:
            key.append(x)
    wanted = tuple(p for i, p in tensors.items() if is_tracked(inputs[i]))
    return _Call(arrays, tensors, wanted, (*key, wanted))
