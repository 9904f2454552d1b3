"""The back end that `torch.compile` calls with each graph that TorchDynamo has captured."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from stridewise.graph import profiling
from stridewise.ir.plan import Expression, Formula, Step
from stridewise.torch import _examples as examples
from stridewise.torch._partition import partition
from stridewise.torch._rewrite import blank, functionalize, loosen
from stridewise.torch._support import Support, is_unpacking

# While it is set, each graph that runs adds itself.
watched: ContextVar[list[CompiledGraph] | None] = ContextVar("watched", default=None)


def backend(module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> CompiledGraph:
    """What `backend="stridewise"` names. It can also be passed to `torch.compile` itself."""
    if settings:
        raise ValueError(f"the stridewise back end takes no `{next(iter(settings))}`: leave it out")
    graph = copy.deepcopy(module.graph)
    loosen(graph)
    functionalize(graph)
    reason = getattr(module, "compile_subgraph_reason", None)
    broken_by = reason.reason if reason and reason.graph_break else None
    return CompiledGraph(GraphModule(module, partition(graph, Support(graph))), broken_by)


class CompiledGraph:
    """A graph of regions and of PyTorch's own calls. `broken_by` is why Dynamo ended it early, if it did."""

    def __init__(self, module: GraphModule, broken_by: str | None) -> None:
        self.module, self.broken_by = module, broken_by
        self.left = [node for node in module.graph.nodes if "reason" in node.meta and _is_work(node)]
        self._steps: dict[tuple[Node, tuple[int, ...]], Step] = {}

    def __call__(self, *inputs: Any) -> Any:
        if (graphs := watched.get()) is not None:
            graphs.append(self)
        if profiling.active and self.left:
            return _Timed(self).run(*inputs)
        return self.module.forward(*inputs)

    def step(self, node: Node, result: Any) -> Step:
        """What a profile shows for one of PyTorch's calls."""
        result = result[0] if isinstance(result, (tuple, list)) and result else result
        shape = tuple(result.shape) if isinstance(result, torch.Tensor) else ()
        if (node, shape) not in self._steps:
            name = ": ".join(filter(None, (examples.module_name(node), examples.operation_name(node))))
            nothing = Expression(Formula((), ()), ())
            self._steps[node, shape] = Step(None, None, (), nothing, shape, name, "pytorch", 0)
        return self._steps[node, shape]


class _Timed(Interpreter):
    def __init__(self, compiled: CompiledGraph) -> None:
        super().__init__(compiled.module)
        self.extra_traceback = False
        self._compiled, self._left = compiled, set(compiled.left)

    def run_node(self, n: Node) -> Any:
        start, result, end = time.perf_counter(), super().run_node(n), time.perf_counter()
        if n in self._left:
            profiling.recorder([self._compiled.step(n, result)])(0, start, end)
        return result


def _is_work(node: Node) -> bool:
    """Whether it computes or writes a tensor, rather than deal with sizes, tuples or modes."""
    if node.target is blank or is_unpacking(node):
        return False
    return bool(examples.tensors(node)) or examples.operation_name(node) == "setitem"
