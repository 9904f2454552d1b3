"""Gathers the nodes that Stridewise can run into as few *regions* as it can, each one call in a new graph.

PyTorch's nodes keep their order, so its generator draws what it draws in eager mode. One that touches none
of the open region's memory runs ahead of that region, and any other closes it.

A region runs on one device, and returns new tensors only. A view that is needed outside is taken again there,
by PyTorch, so whatever shares memory in eager mode shares it here too.

A region is one node of the autograd graph. So it ends before it would use a result whose gradient may be
asked for: in `h = x * x; return h, h * 3`, the gradient of the second result has to pass through `h`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, GraphModule, Node

from stridewise.torch import _aliases as aliases
from stridewise.torch import _examples as examples
from stridewise.torch._aliases import is_unpacking, is_view
from stridewise.torch._region import Region
from stridewise.torch._support import Support


def partition(graph: Graph, support: Support, tune: bool) -> Graph:
    builder = _Builder(graph, support, tune)
    for node in graph.nodes:
        builder.add(node)
    return builder.graph


class _Builder:
    def __init__(self, graph: Graph, support: Support, tune: bool) -> None:
        self.graph, self._support, self._tune = Graph(), support, tune
        self._copies: dict[Node, Node] = {}
        self._members: dict[Node, None] = {}  # Of the open region, in order.
        self._touched: set[int] = set()
        self._devices: set[torch.device] = set()
        self._visible, self._observed = aliases.visible(graph), aliases.observed(graph)
        self._later_writes = {node: targets for node in graph.nodes if (targets := aliases.written(node))}
        # The next call writes these again, perhaps before this one's backward pass.
        buffers = (node for node in graph.find_nodes(op="placeholder") if not examples.requires_grad(node))
        self._rewritten = examples.storages(*buffers) & self._written_later()
        changed = self._written_later() | examples.storages(
            *(x for xs in support.updates.values() for x in xs)
        )
        self._weights = {
            x for x in graph.nodes if examples.is_weight(x) and not examples.storages(x) & changed
        }

    def add(self, node: Node) -> None:
        memory = examples.storages(node, *node.all_input_nodes)
        if node in self._support.updates and self._views_indices(node):
            self._copy(node)
            return
        if node in self._support.updates and (devices := examples.devices(node)) - self._devices:
            self._close()
            self._devices = devices
        if node in self._support.updates and not (is_unpacking(node) and node.args[0] not in self._members):
            self._join(node)
            self._touched |= memory
            return
        is_call = node.op.startswith("call_")
        if node.op == "output" or (is_call and (examples.is_barrier(node) or memory & self._touched)):
            self._close()
        self._later_writes.pop(node, None)
        self._copy(node)

    def _views_indices(self, node: Node) -> bool:
        """Whether it is a view of integers or booleans from outside, which PyTorch may well work on next."""
        is_outside = self._members.keys().isdisjoint(node.all_input_nodes)
        return is_view(node) and is_outside and not any(x.is_floating_point() for x in examples.tensors(node))

    def _join(self, node: Node) -> None:
        reads_observed = any(x in self._observed and x in self._members for x in node.all_input_nodes)
        if reads_observed and examples.requires_grad(node):
            if is_view(node):
                self._observed.add(node)
            else:
                self._close()
        self._members[node] = None
        self._later_writes.pop(node, None)

    def _written_later(self) -> set[int]:
        return examples.storages(*(x for targets in self._later_writes.values() for x in targets))

    def _copy(self, node: Node) -> None:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)
        if node in self._support.reasons:
            self._copies[node].meta["reason"] = self._support.reasons[node]

    def _close(self) -> None:
        members, self._members, self._touched = self._members, {}, set()
        outside: dict[Node, None] = {}  # The members that exist outside the region too, last first.
        for node in reversed(members):
            if any(user not in members or (user in outside and is_view(user)) for user in node.users):
                outside[node] = None
        self._call(members, [node for node in reversed(outside) if not is_view(node)])
        for node in filter(is_view, reversed(outside)):
            self._copy(node)

    def _call(self, members: dict[Node, None], outputs: list[Node]) -> None:
        updated = list(dict.fromkeys(source for node in members for source in self._support.updates[node]))
        if not (outputs or updated):
            return
        inputs = list(dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in members))
        is_training = any(map(examples.requires_grad, outputs))
        cloned = self._at_risk(members, inputs) - set(updated) if is_training else set()
        private = {i for i, x in enumerate(inputs) if x in cloned or not examples.storages(x) & self._visible}
        module = _extracted(inputs, members, outputs)
        weights = [] if is_training else [i for i, x in enumerate(inputs) if x in self._weights]
        region = Region(module, list(map(inputs.index, updated)), private, weights, self._tune)
        copies = {x: self._copies[x] for x in inputs}
        copies |= {x: self.graph.call_function(_clone, (copies[x],)) for x in inputs if x in cloned}
        call = self.graph.call_function(region, tuple(copies.values()))
        for number, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, number))

    def _at_risk(self, members: Iterable[Node], inputs: list[Node]) -> set[Node]:
        """The inputs that its backward pass may read after an edit that is harmless in eager mode."""
        copying = self._support.copies.intersection(members)
        copied = examples.storages(*(x for node in copying for x in node.all_input_nodes))
        memory = self._written_later() | self._rewritten | (copied & self._visible)
        tensors = (x for x in inputs if examples.is_ordinary(examples.example(x)))
        return {x for x in tensors if examples.storages(x) & memory}


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if torch.is_grad_enabled() else tensor


def _extracted(inputs: list[Node], members: Iterable[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in inputs:
        copies[node].meta["example_value"] = examples.example(node)
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(torch.nn.Module(), graph)
