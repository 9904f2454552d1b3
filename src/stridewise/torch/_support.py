"""Decides which nodes Stridewise can run, by trying their rules on arrays with no values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise.frontend import Traced, is_argument_view, placeholder, tracing
from stridewise.torch import _arithmetic, _attention, _layers, _shapes  # noqa: F401  # They register their rules.
from stridewise.torch import _examples as examples
from stridewise.torch._aliases import is_count, is_view, written_through_data
from stridewise.torch._examples import DeclinedError, example
from stridewise.torch._rewrite import changes_metadata, dropout_mask
from stridewise.torch._rules import is_in_place, needs_fixed_floats, translate

# What a rule raises to decline. Stridewise's own errors are among them.
DECLINED = (TypeError, ValueError, IndexError)

_RANDOM = ("bernoulli", "rand", "normal", "uniform", dropout_mask.__name__)


class Support:
    """`reasons` holds the calls that stay in PyTorch. `updates` has the inputs that the others change.

    `copies` are calls such as `clone`, which copy in PyTorch and are views in Stridewise.
    """

    def __init__(self, graph: Graph) -> None:
        self.reasons: dict[Node, str] = {}
        self.updates: dict[Node, list[Node]] = {}
        self.copies: set[Node] = set()
        is_training = any(examples.requires_grad(node) for node in graph.nodes if node.op.startswith("call_"))
        self._untracked = written_through_data(graph) if is_training else set()
        self._reshaped = examples.storages(*filter(changes_metadata, graph.nodes))
        self._aliases = Counter(storage for node in graph.nodes for storage in examples.storages(node))
        for node in graph.nodes:
            if node.op.startswith("call_"):
                try:
                    self.updates[node] = self._try(node)
                except DECLINED as error:
                    is_random = examples.operation_name(node).startswith(_RANDOM)
                    self.reasons[node] = "it draws from PyTorch's generator" if is_random else str(error)

    def _try(self, node: Node) -> list[Node]:
        if is_count(node) and self._can_update(node.all_input_nodes[0], aliases=2):
            return node.all_input_nodes
        fixes_floats = needs_fixed_floats(node)
        with tracing() as argument:
            result, updates = translate(node, lambda x: _stand_in(example(x), argument, fixes_floats))
        if len(examples.devices(node)) > 1:
            raise DeclinedError("its tensors are on different devices")
        if is_in_place(node):
            raise DeclinedError("it changes in place a tensor that is visible elsewhere")
        if self._reshaped & examples.storages(node, *node.all_input_nodes):
            raise DeclinedError("a tensor's shape or history is changed in place")
        if self._untracked & examples.storages(node, *node.all_input_nodes):
            raise DeclinedError("a tensor is changed through .data, and only PyTorch knows what it saves")
        if not all(map(self._can_update, updates)):
            raise DeclinedError("its running statistics are views, or are made in the graph")
        shapes = [x.shape for x in result] if isinstance(result, tuple) else [result.shape]
        if shapes != list(map(examples.shape, examples.tensors(node))):
            raise DeclinedError("Stridewise's result would have another shape")
        if isinstance(result, Traced) and is_argument_view(result) and not is_view(node):
            self.copies.add(node)
        return list(updates)

    def _can_update(self, node: Node, aliases: int = 1) -> bool:
        return node.op == "placeholder" and all(self._aliases[s] == aliases for s in examples.storages(node))


def _stand_in(value: Any, argument: Callable[[Any], Traced], fixes_floats: bool) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_stand_in(item, argument, fixes_floats) for item in value if item is not None)
    if isinstance(value, torch.Tensor):
        return argument(placeholder(dtype=examples.dtype(value), shape=examples.shape(value)))
    number = examples.hint(value)
    return argument(number) if isinstance(number, float) and not fixes_floats else number
