"""Gathers the nodes that Stridewise can run into as few *regions* as it can, each one call in a new graph.

PyTorch's nodes keep their order, so its generator draws what it draws in eager mode. One that touches none
of the open region's memory runs ahead of that region, and any other closes it.

A region returns new tensors only. A view that is needed outside is taken again there, by PyTorch, so whatever
shares memory in eager mode shares it here too.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from stridewise.torch import _examples as examples
from stridewise.torch._region import Region
from stridewise.torch._rules import is_in_place
from stridewise.torch._support import Support, is_unpacking, is_view


def partition(graph: Graph, support: Support) -> Graph:
    builder = _Builder(graph, support)
    for node in graph.nodes:
        builder.add(node)
    return builder.graph


class _Builder:
    def __init__(self, graph: Graph, support: Support) -> None:
        self.graph, self._support = Graph(), support
        self._copies: dict[Node, Node] = {}
        self._members: dict[Node, None] = {}  # Of the open region, in order.
        self._touched: set[int] = set()
        self._later_writes = {node: targets for node in support.reasons if (targets := _written(node))}

    def add(self, node: Node) -> None:
        memory = examples.storages(node, *node.all_input_nodes)
        if node in self._support.updates and not (is_unpacking(node) and node.args[0] not in self._members):
            self._members[node] = None
            self._touched |= memory
            return
        is_call = node.op.startswith("call_")
        if node.op == "output" or (is_call and (examples.is_barrier(node) or memory & self._touched)):
            self._close()
        self._later_writes.pop(node, None)
        self._copy(node)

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
        outputs = [node for node in reversed(outside) if not is_view(node)]
        updated = list(dict.fromkeys(source for node in members for source in self._support.updates[node]))
        if outputs or updated:
            inputs = list(
                dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in members)
            )
            region = Region(_extracted(inputs, members, outputs), list(map(inputs.index, updated)))
            overwritten = examples.storages(*(x for targets in self._later_writes.values() for x in targets))
            arguments = [self._copies[x] if x in updated else self._argument(x, overwritten) for x in inputs]
            call = self.graph.call_function(region, tuple(arguments))
            for number, node in enumerate(outputs):
                self._copies[node] = self.graph.call_function(operator.getitem, (call, number))
        for node in filter(is_view, reversed(outside)):
            self._copy(node)

    def _argument(self, node: Node, overwritten: set[int]) -> Node:
        """A region's backward pass may read an input that PyTorch's would not, and that is written before."""
        if isinstance(examples.example(node), torch.Tensor) and examples.storages(node) & overwritten:
            return self.graph.call_function(_safe_from_writes, (self._copies[node],))
        return self._copies[node]


def _written(node: Node) -> list[Node]:
    targets = node.all_input_nodes[:1] if is_in_place(node) else []
    map_arg(node.kwargs.get("out"), targets.append)
    return targets


def _safe_from_writes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if torch.is_grad_enabled() else tensor


def _extracted(inputs: list[Node], members: Iterable[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(torch.nn.Module(), graph)
