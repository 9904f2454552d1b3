"""The back end that `torch.compile` calls with each graph that TorchDynamo has captured."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from stridewise.frontend import is_profiling, step_recorder
from stridewise.torch import _examples as examples
from stridewise.torch._aliases import AliasGuard, is_unpacking
from stridewise.torch._partition import partition
from stridewise.torch._rewrite import alias_idle_dropouts, blank, functionalize, loosen
from stridewise.torch._signals import hide_complex
from stridewise.torch._subgraphs import restore_eager_meaning
from stridewise.torch._support import Support

# While it is set, each graph that runs adds itself.
watched: ContextVar[list[CompiledGraph] | None] = ContextVar("watched", default=None)

# For each of torch.compile's modes, whether it tunes. The others are about CUDA graphs or Inductor's passes.
_TUNES = {
    "default": False,
    "lite": False,
    "reduce-overhead": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}


def backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str = "default", options: Any = None
) -> Callable[..., Any]:
    """What `backend="stridewise"` names. It can also be passed to `torch.compile` itself."""
    if mode not in _TUNES:
        raise ValueError(f"mode={mode!r} is unknown: use one of {', '.join(_TUNES)}")
    if options:
        raise ValueError("the stridewise back end takes no `options`: leave them out")
    restore_eager_meaning(module)
    graph = copy.deepcopy(module.graph)
    alias_idle_dropouts(graph, module)
    hide_complex(graph)
    loosen(graph)
    functionalize(graph)
    support = Support(graph)
    reason = getattr(module, "compile_subgraph_reason", None)
    broken_by = reason.reason if reason and reason.graph_break else None
    compiled = CompiledGraph(GraphModule(module, partition(graph, support, _TUNES[mode])), broken_by)

    updated = (x for inputs in support.updates.values() for x in inputs)
    calls = (node for node in support.reasons if _is_work(node) or examples.is_barrier(node))
    given_to_pytorch = (x for node in calls for x in node.all_input_nodes)
    guard = AliasGuard(graph, [*updated, *given_to_pytorch])
    for node in module.graph.nodes:
        if node.op.startswith("call_"):
            node.meta["reason"] = "inputs share memory that did not when they were compiled"
    uncompiled = CompiledGraph(module, broken_by)
    return lambda *inputs: (compiled if guard.holds(inputs) else uncompiled)(*inputs)


class CompiledGraph:
    """A graph of regions and of PyTorch's own calls. `broken_by` is why Dynamo ended it early, if it did."""

    def __init__(self, module: GraphModule, broken_by: str | None) -> None:
        self.module, self.broken_by = module, broken_by
        self.left = [node for node in module.graph.nodes if "reason" in node.meta and _is_work(node)]
        self._recorders: dict[tuple[Node, tuple[int, ...]], Callable[[float, float], None]] = {}

    def __call__(self, *inputs: Any) -> Any:
        if (graphs := watched.get()) is not None:
            graphs.append(self)
        if is_profiling() and self.left:
            return _Timed(self).run(*inputs)
        return self.module.forward(*inputs)

    def record(self, node: Node, result: Any, start: float, end: float) -> None:
        """Adds one of PyTorch's calls to the profile."""
        result = result[0] if isinstance(result, (tuple, list)) and result else result
        shape = tuple(result.shape) if isinstance(result, torch.Tensor) else ()
        if (node, shape) not in self._recorders:
            name = ": ".join(filter(None, (examples.module_name(node), examples.operation_name(node))))
            self._recorders[node, shape] = step_recorder(name, shape, "pytorch")
        self._recorders[node, shape](start, end)


class _Timed(Interpreter):
    def __init__(self, compiled: CompiledGraph) -> None:
        super().__init__(compiled.module)
        self.extra_traceback = False
        self._compiled, self._left = compiled, set(compiled.left)

    def run_node(self, n: Node) -> Any:
        start, result, end = time.perf_counter(), super().run_node(n), time.perf_counter()
        if n in self._left:
            self._compiled.record(n, result, start, end)
        return result


def _is_work(node: Node) -> bool:
    """Whether it computes or writes a tensor, rather than deal with sizes, tuples or modes."""
    if node.target is blank or is_unpacking(node):
        return False
    return bool(examples.tensors(node)) or examples.operation_name(node) == "setitem"
