"""Gives checkpoints and custom `autograd.Function`s the meaning that they have in eager mode.

TorchDynamo turns each into an operator on subgraphs, which is meant to be traced again by AOTAutograd. Run as
it is, the first forgets the random generator's state, and the second its saved tensors' history and versions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from stridewise.torch import _examples as examples
from stridewise.torch._aliases import written


def restore_eager_meaning(module: GraphModule) -> None:
    """Changes the module and its subgraphs in place."""
    for child in module.children():
        if isinstance(child, GraphModule):
            restore_eager_meaning(child)
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
            node.target, node.meta["operation"] = _checkpoint, "checkpoint"
            node.update_kwarg("changed", _changed_inputs(getattr(module, node.args[0].target)))
        elif name == "autograd_function_apply":
            node.target, node.meta["operation"] = _custom_function, "autograd.Function"
    module.recompile()


def _changed_inputs(body: GraphModule) -> tuple[int, ...]:
    """The positions of the buffers that it changes in place, itself or in a checkpoint of its own."""
    targets = [x for node in body.graph.nodes for x in written(node)]
    for node in body.graph.find_nodes(op="call_function", target=_checkpoint):
        targets += (node.args[1 + position] for position in node.kwargs["changed"])
    inputs, memory = body.graph.find_nodes(op="placeholder"), examples.storages(*targets)
    buffers = ((i, x) for i, x in enumerate(inputs) if not examples.requires_grad(x))
    return tuple(i for i, x in buffers if examples.storages(x) & memory)


def _checkpoint(body: GraphModule, *args: Any, changed: tuple[int, ...], **options: Any) -> Any:
    """Dynamo makes arguments of a module's buffers. As such they would be saved, and must not change."""
    buffers = {position: args[position] for position in changed}

    def run(*saved: Any) -> Any:
        return body(*(buffers.get(position, x) for position, x in enumerate(saved)))

    if context_fn := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context_fn
    return checkpoint(run, *(None if i in buffers else x for i, x in enumerate(args)), **options)


def _custom_function(forward: GraphModule, backward: GraphModule, *args: Any, **options: Any) -> Any:
    result = torch.ops.higher_order.autograd_function_apply(forward, backward, *args, **options)
    outputs = result if isinstance(result, (tuple, list)) else [result]
    if node := next((y.grad_fn for y in _tracked(outputs) if y.grad_fn), None):
        checks = _BackwardChecks(args, _saved(forward, args, outputs, options))
        node.register_prehook(checks.before)
        node.register_hook(checks.after)
    return result


def _saved(forward: GraphModule, args: Sequence[Any], outputs: Sequence[Any], options: Any) -> list[Any]:
    """The inputs and outputs that the function gave to `save_for_backward`."""
    results, kept = forward.graph.find_nodes(op="output")[0].args[0]
    values = dict(zip(forward.graph.find_nodes(op="placeholder"), args))
    values |= zip(results if isinstance(results, (tuple, list)) else [results], outputs)
    return [values[kept[i]] for i in options.get("saved_for_backward_idx", ()) if kept[i] in values]


def _tracked(values: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]


class _BackwardChecks:
    """Hooks on one call's autograd node, which raise where its traced backward pass would be wrong."""

    def __init__(self, inputs: Sequence[Any], saved: Sequence[torch.Tensor]) -> None:
        self._zero = _RefusesGradient.apply(*_tracked(inputs))  # type: ignore[no-untyped-call]
        # A detached tensor shares the version, and does not keep the node alive in a cycle.
        self._versions = [(x.detach(), x._version) for x in saved if not x.is_inference()]

    def before(self, cotangents: Any) -> None:
        self._creates_graph = torch.is_grad_enabled()
        if any(x._version != version for x, version in self._versions):
            raise RuntimeError(
                "a tensor that a custom autograd.Function saved has been modified by an inplace operation"
            )

    def after(self, gradients: Any, cotangents: Any) -> Any:
        torch.set_grad_enabled(self._creates_graph)  # The traced backward pass ends by enabling it.
        if not self._creates_graph:
            return None
        zero = _RefusesGradient.apply(self._zero, *_tracked(cotangents))  # type: ignore[no-untyped-call]
        return tuple(None if dx is None else dx + zero for dx in gradients)


class _RefusesGradient(torch.autograd.Function):
    """A zero that depends on the tensors, so that any derivative with respect to them comes here."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        raise RuntimeError(
            "torch.compile traces a custom autograd.Function for its first derivative only: "
            "decorate its class with torch.compiler.allow_in_graph to take a second"
        )
