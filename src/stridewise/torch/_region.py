"""A part of PyTorch's graph that runs as one plan, or in training as a forward and a backward plan.

Weights are arguments like any other, read in place on every call, so no edit to them can be missed.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from stridewise.frontend import (
    PlanCache,
    SizeClasses,
    Spec,
    TorchPlan,
    Traced,
    integers_in,
    tracing,
    with_integers,
)
from stridewise.torch import _examples as examples
from stridewise.torch._aliases import is_count
from stridewise.torch._rules import needs_fixed_floats, translate
from stridewise.torch._support import DECLINED
from stridewise.torch._threads import taking_turns


class _Call(NamedTuple):
    """A call's inputs. Tensors and most floats become arrays, and ints are sizes, in a tuple too."""

    arrays: list[np.ndarray]
    tensors: dict[int, int]  # For each tensor's position among the inputs, that among the arrays.
    wanted: tuple[int, ...]  # The positions that get gradients.
    key: tuple[Any, ...]


class Region:
    """`module` is the region in PyTorch's terms. It changes the inputs at the positions `updated`.

    Those at the positions `private` are out of the user's reach.
    """

    __name__ = "stridewise_region"

    def __init__(
        self, module: GraphModule, updated: Sequence[int], private: Collection[int], tune: bool
    ) -> None:
        self.module, self._private, self._tune = module, private, tune
        self._updated = dict.fromkeys(updated)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._fixed = [any(map(needs_fixed_floats, node.users)) for node in self._placeholders]
        self._dynamic_axes = list(map(examples.dynamic_axes, self._placeholders))
        self._plans, self._classes = PlanCache[TorchPlan | None](), SizeClasses[TorchPlan | None]()

    def __call__(self, *inputs: Any) -> Any:
        if _is_transformed():
            return self.module(*inputs)
        call = _read(inputs, self._fixed)
        if (plan := self._plans.get(call.key, False)) is False:
            plan = self._plans.keep(call.key, self._find(inputs, call))
        if not isinstance(plan, TorchPlan):
            return self.module(*inputs)

        def update(results: Sequence[torch.Tensor]) -> None:
            new = results[len(results) - len(self._updated) :]
            for dtype in {x.dtype for x in new}:  # On a GPU, tensors of one type are copied in few launches.
                # Through `.data`, since PyTorch's batch norm counts no edit either.
                pairs = [(inputs[i].data, x) for i, x in zip(self._updated, new) if x.dtype is dtype]
                torch._foreach_copy_([old for old, _ in pairs], [x for _, x in pairs])

        tracked = call.tensors.items() if call.wanted else ()
        # An updated input goes as a plain array, which is copied if the backward pass needs it.
        tensors = {p: inputs[i] for i, p in tracked if i not in self._updated}
        return plan.run(call.arrays, tensors, {p for i, p in tracked if i in self._private}, update)[0]

    def _find(self, inputs: Sequence[Any], call: _Call) -> TorchPlan | None:
        """The sizes that Dynamo takes to be dynamic are symbols from the first call on."""
        specs = list(map(Spec.of, call.arrays))
        varying: list[Collection[int]] = [() for _ in specs]
        for number, position in call.tensors.items():
            varying[position] = self._dynamic_axes[number]

        def plan(symbolic: Sequence[Spec], *sizes: int) -> TorchPlan | None:
            return self._plan(with_integers(inputs, iter(sizes)), symbolic, call)

        fixed = (x for x, is_fixed in zip(inputs, self._fixed) if is_fixed or not isinstance(x, float))
        kind = with_integers([x for x in fixed if not isinstance(x, torch.Tensor)], itertools.repeat(0))
        devices = (array.device for array in call.arrays)
        return self._classes.for_arrays(
            (kind, call.wanted, *devices), specs, plan, varying, integers_in(inputs)
        )

    def _plan(self, inputs: Sequence[Any], specs: Sequence[Spec], call: _Call) -> TorchPlan | None:
        """None leaves these sizes to PyTorch, which also raises its own error if they make no sense."""
        try:
            results = self._trace(inputs, specs, call)
        except DECLINED as error:
            warnings.warn(f"Stridewise leaves these sizes to PyTorch: {error}", RuntimeWarning, stacklevel=2)
            return None
        return TorchPlan.of(results, specs, call.arrays, call.wanted, self._tune, taking_turns)

    def _trace(
        self, inputs: Sequence[Any], specs: Sequence[Spec], call: _Call
    ) -> tuple[list[Any], list[Traced]]:
        """The outputs, and the new values of the updated inputs."""
        values: dict[Node, Any] = dict(zip(self._placeholders, inputs))
        *calls, output = list(self.module.graph.nodes)[len(inputs) :]
        with tracing() as argument:
            for number, (node, x, is_fixed) in enumerate(zip(self._placeholders, inputs, self._fixed)):
                if number in call.tensors:
                    values[node] = argument(specs[call.tensors[number]])
                elif isinstance(x, float) and not is_fixed:
                    values[node] = argument(x)
            for node in calls:
                if is_count(node):
                    values[node.args[0]] += 1
                else:
                    values[node], updates = translate(node, values.__getitem__)
                    values |= {source: new.detach() for source, new in updates.items()}
        outputs = [_laid_out(values[node], examples.example(node)) for node in output.args[0]]
        return outputs, [values[self._placeholders[position]] for position in self._updated]


def _is_transformed() -> bool:
    """Whether forward mode or a torch.func transform is at work. PyTorch has no public way to ask."""
    try:
        return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    except AttributeError as error:
        lack = f"a private name that torch {torch.__version__} lacks ({error})"
        raise RuntimeError(f"the stridewise back end needs {lack}: install torch 2.13") from None


def _laid_out(value: Any, example: Any) -> Any:
    """In the memory order that PyTorch gives it, on which a later `view` may count."""
    if isinstance(value, tuple):
        return tuple(map(_laid_out, value, example))
    return value.in_order(examples.order(example))


def _read(inputs: Sequence[Any], fixed: Sequence[bool]) -> _Call:
    arrays: list[np.ndarray] = []
    tensors, key = {}, []
    for number, (x, is_fixed) in enumerate(zip(inputs, fixed)):
        if isinstance(x, torch.Tensor):
            tensors[number] = len(arrays)
            arrays.append(array := TorchPlan.array_of(x))
            key.append((array.shape, array.strides, array.dtype, array.device))
        elif isinstance(x, float) and not is_fixed:
            arrays.append(np.array(x))
        else:
            key.append(x)
    wanted = tuple(p for i, p in tensors.items() if TorchPlan.is_tracked(inputs[i]))
    return _Call(arrays, tensors, wanted, (*key, wanted))
