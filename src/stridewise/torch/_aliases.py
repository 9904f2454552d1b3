"""Which of a graph's tensors share memory, which are written, and which its caller can see."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from stridewise.torch import _examples as examples
from stridewise.torch._examples import example
from stridewise.torch._rules import OutOfPlace, arguments, is_in_place


def is_count(node: Node) -> bool:
    """Whether it adds 1 to an otherwise unused integer, as batch norms do to `num_batches_tracked`."""
    if node.target != "add_" or node.args[1:] != (1,) or node.kwargs or node.users:
        return False
    x = example(node)
    is_integer = examples.is_ordinary(x) and x.device.type in ("cpu", "cuda") and x.dtype is torch.int64
    return is_integer and x.ndim == 0 and len(node.all_input_nodes[0].users) == 1


def is_view(node: Node) -> bool:
    """Whether its result is memory of one of its inputs."""
    return bool(viewed(node))


def viewed(node: Node) -> list[Node]:
    """The inputs whose memory its result is."""
    if isinstance(node.target, OutOfPlace) or is_count(node):
        return []
    return [x for x in node.all_input_nodes if examples.storages(x) & examples.storages(node)]


def is_unpacking(node: Node) -> bool:
    """Whether it takes an item out of a tuple."""
    return node.target is operator.getitem and isinstance(example(node.all_input_nodes[0]), (tuple, list))


def written(node: Node) -> list[Node]:
    """The inputs that it is known to change. A custom operator or a checkpoint may change others."""
    targets: list[Node] = []
    given = arguments(node)
    if is_in_place(node):
        map_arg((*node.args, *node.kwargs.values())[:1], targets.append)
    if given.get("training") or given.get("use_input_stats"):
        map_arg((given.get("running_mean"), given.get("running_var")), targets.append)
    map_arg(node.kwargs.get("out"), targets.append)
    return targets


def written_through_data(graph: Graph) -> set[int]:
    """The storages that are changed as by `x.data.mul_(2)`, which autograd does not notice."""
    untracked: set[Node] = set()
    for node in graph.nodes:
        if examples.operation_name(node) == "_get_data_attr" or not untracked.isdisjoint(viewed(node)):
            untracked.add(node)
    return examples.storages(*(x for node in graph.nodes for x in written(node) if x in untracked))


def visible(graph: Graph) -> set[int]:
    """The storages that outlive a call, so that the caller may change them before the backward pass."""
    inputs = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    return examples.storages(*inputs, *graph.find_nodes(op="output")[0].all_input_nodes)


def observed(graph: Graph) -> set[Node]:
    """The nodes whose own gradient may be asked for: results of the graph, and tensors that get a hook."""
    asking = ("output", "register_hook", "retain_grad", "grad", "backward")
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if examples.operation_name(node) in asking:
            found.update(filter(examples.requires_grad, node.all_input_nodes))
        elif node in found:
            found.update(filter(examples.requires_grad, viewed(node)))
    return found


class AliasGuard:
    """Notices inputs that share memory in a call, and did not when the graph was compiled.

    TorchDynamo does not compile again for that. It matters only for inputs whose memory is `writable`.
    """

    def __init__(self, graph: Graph, writable: Iterable[Node]) -> None:
        self._written = examples.storages(*writable)
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        self._storages = {position: storage for position, x in inputs for storage in examples.storages(x)}
        if self._written.isdisjoint(self._storages.values()):
            self._storages = {}

    def holds(self, inputs: Sequence[Any]) -> bool:
        spans = []
        for position, compiled_as in self._storages.items():
            try:
                storage = inputs[position].untyped_storage()
                spans.append((start := storage.data_ptr(), start + storage.nbytes(), compiled_as))
            except RuntimeError:  # A torch.func transform hides its memory.
                return False
        reach, overlapping = 0, set[int]()
        for start, end, compiled_as in sorted(spans):
            if start >= reach:
                overlapping = {compiled_as}
            else:
                overlapping.add(compiled_as)
                if len(overlapping) > 1 and not self._written.isdisjoint(overlapping):
                    return False
            reach = max(reach, end)
        return True
