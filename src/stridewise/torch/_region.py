"""A part of PyTorch's graph that runs as one plan, or in training as a forward and a backward plan.

In training, and on a GPU, weights are arguments like any other. In inference on the CPU their packed forms
are kept, and checked on every call (`_weights.py`).
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from stridewise.frontend import (
    PlanCache,
    SizeClasses,
    Spec,
    TorchInference,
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
from stridewise.torch._weights import Model, Models


class _Call(NamedTuple):
    """A call's inputs. Tensors and most floats become arrays, and ints are sizes, in a tuple too."""

    arrays: list[np.ndarray]
    tensors: dict[int, int]  # For each tensor's position among the inputs, that among the arrays.
    wanted: tuple[int, ...]  # The positions that get gradients.
    key: tuple[Any, ...]


class _Inference(NamedTuple):
    """What a plan that keeps its packed weights depends on, beside the other inputs."""

    layout: str
    assumes: bool


class Region:
    """`module` is the region in PyTorch's terms. It changes the inputs at the positions `updated`.

    Those at the positions `private` are out of the user's reach, and those at `weights` seldom change.
    """

    __name__ = "stridewise_region"

    def __init__(
        self,
        module: GraphModule,
        updated: Sequence[int],
        private: Collection[int],
        weights: Sequence[int],
        tune: bool,
    ) -> None:
        self.module, self._private, self._tune = module, private, tune
        self._updated = dict.fromkeys(updated)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._fixed = [any(map(needs_fixed_floats, node.users)) for node in self._placeholders]
        self._dynamic_axes = list(map(examples.dynamic_axes, self._placeholders))
        self._weights, self._models = weights, Models(self._placeholders, weights) if weights else None
        self._others = sorted(set(range(len(self._placeholders))).difference(weights))
        self._plans, self._classes = PlanCache[Any](), SizeClasses[Any]()

    def __call__(self, *inputs: Any) -> Any:
        if _is_transformed():
            return self.module(*inputs)

        def update(results: Sequence[torch.Tensor]) -> None:
            new = results[len(results) - len(self._updated) :]
            for dtype in {x.dtype for x in new}:  # On a GPU, tensors of one type are copied in few launches.
                # Through `.data`, since PyTorch's batch norm counts no edit either.
                pairs = [(inputs[i].data, x) for i, x in zip(self._updated, new) if x.dtype is dtype]
                torch._foreach_copy_([old for old, _ in pairs], [x for _, x in pairs])

        if self._models and not _any_tracked(inputs) and (found := self._models.find(inputs)):
            return self._infer(inputs, found[0], update)  # Meanwhile `found` keeps the weights' memory alive.
        call = _read(inputs, self._fixed, range(len(inputs)))
        if (plan := self._planned(inputs, call, None)) is None:
            return self.module(*inputs)
        tracked = call.tensors.items() if call.wanted else ()
        # An updated input goes as a plain array, which is copied if the backward pass needs it.
        tensors = {p: inputs[i] for i, p in tracked if i not in self._updated}
        return plan.run(call.arrays, tensors, {p for i, p in tracked if i in self._private}, update)[0]

    def _infer(self, inputs: Sequence[Any], model: Model, update: Callable[..., None]) -> Any:
        """The faster plan assumes that no scale is extreme. The other serves all weights."""
        call = _read(inputs, self._fixed, self._others)
        for assumes in (True, False):
            if (plan := self._planned(inputs, call, _Inference(model.layout, assumes))) is None:
                break
            if tree := plan.run(model.kept, model.parameters, call.arrays, update):
                return tree[0]
        return self.module(*inputs)

    def _planned(self, inputs: Sequence[Any], call: _Call, inference: _Inference | None) -> Any:
        """A `TorchPlan`, a `TorchInference` or None."""
        if (plan := self._plans.get(key := (call.key, inference), False)) is False:
            whole = _read(inputs, self._fixed, range(len(inputs))) if inference else call
            plan = self._plans.keep(key, self._find(inputs, whole, inference))
        return plan

    def _find(self, inputs: Sequence[Any], call: _Call, inference: _Inference | None) -> Any:
        """The sizes that Dynamo takes to be dynamic are symbols from the first call on."""
        specs = list(map(Spec.of, call.arrays))
        varying: list[Collection[int]] = [() for _ in specs]
        for number, position in call.tensors.items():
            varying[position] = self._dynamic_axes[number]

        def plan(symbolic: Sequence[Spec], *sizes: int) -> Any:
            return self._plan(with_integers(inputs, iter(sizes)), symbolic, call, inference)

        fixed = (x for x, is_fixed in zip(inputs, self._fixed) if is_fixed or not isinstance(x, float))
        kind = with_integers([x for x in fixed if not isinstance(x, torch.Tensor)], itertools.repeat(0))
        devices = (array.device for array in call.arrays)
        return self._classes.for_arrays(
            (kind, call.wanted, inference, *devices), specs, plan, varying, integers_in(inputs)
        )

    def _plan(
        self, inputs: Sequence[Any], specs: Sequence[Spec], call: _Call, inference: _Inference | None
    ) -> TorchPlan | TorchInference | None:
        """None leaves these sizes to PyTorch, which also raises its own error if they make no sense."""
        weights = [call.tensors[number] for number in self._weights] if inference else []
        # The layout is in the plan's key, so a weight's lengths need no symbols.
        plain = {position: Spec.of(call.arrays[position]) for position in weights}
        specs = [plain.get(position, spec) for position, spec in enumerate(specs)]
        try:
            results = self._trace(inputs, specs, call)
        except DECLINED as error:
            warnings.warn(f"Stridewise leaves these sizes to PyTorch: {error}", RuntimeWarning, stacklevel=2)
            return None
        if inference:
            return TorchInference.of(results, specs, weights, self._tune, inference.assumes, taking_turns)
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


def _any_tracked(inputs: Sequence[Any]) -> bool:
    """Dynamo's examples can understate the need for gradients."""
    tensors = (x for x in inputs if isinstance(x, torch.Tensor))
    return torch.is_grad_enabled() and any(map(TorchPlan.is_tracked, tensors))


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


def _read(inputs: Sequence[Any], fixed: Sequence[bool], numbers: Iterable[int]) -> _Call:
    """The inputs at those positions."""
    arrays: list[np.ndarray] = []
    tensors, key = {}, []
    for number in numbers:
        if isinstance(x := inputs[number], torch.Tensor):
            tensors[number] = len(arrays)
            arrays.append(array := TorchPlan.array_of(x))
            key.append((array.shape, array.strides, array.dtype, array.device))
        elif isinstance(x, float) and not fixed[number]:
            arrays.append(np.array(x))
        else:
            key.append(x)
    wanted = tuple(p for i, p in tensors.items() if TorchPlan.is_tracked(inputs[i]))
    return _Call(arrays, tensors, wanted, (*key, wanted))
