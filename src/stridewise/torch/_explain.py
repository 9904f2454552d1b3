"""`explain`: what runs where under `torch.compile`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stridewise.frontend import table
from stridewise.torch import _examples as examples
from stridewise.torch._aliases import is_unpacking
from stridewise.torch._backend import CompiledGraph, backend, watched
from stridewise.torch._region import Region


class Operation(NamedTuple):
    module: str  # As `named_modules` spells it.
    name: str
    reason: str = ""  # Why it stays in PyTorch, if it does.


class Report(str):
    """The text, with its facts as attributes."""

    stridewise: list[Operation]
    pytorch: list[Operation]
    regions: int
    graph_breaks: list[str]
    __repr__ = str.__str__  # So it shows as it is at the interactive prompt too.


def explain(module: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Prints which operations of `module(*args, **kwargs)` run in Stridewise, and which stay in PyTorch.

    It compiles and makes that call. The module's buffers and the random generator are left as they were.
    """
    if not callable(module):
        raise TypeError(f"explain takes a module or a function, not {type(module).__name__}")
    module = getattr(module, "_orig_mod", module)
    graphs: list[CompiledGraph] = []
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    token = watched.set(graphs)
    try:
        with _restoring(module), torch.random.fork_rng(devices=gpus):
            torch.compile(module, backend=backend)(*args, **kwargs)
    finally:
        watched.reset(token)
    report = _report(graphs)
    print(report)
    return report


@contextmanager
def _restoring(module: Callable[..., Any]) -> Iterator[None]:
    buffers = list(module.buffers()) if isinstance(module, torch.nn.Module) else []
    values = [buffer.detach().clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, values):
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


def _operation(node: Node) -> Operation:
    return Operation(examples.module_name(node), examples.operation_name(node), node.meta.get("reason", ""))


def _report(graphs: list[CompiledGraph]) -> Report:
    regions = [n.target for graph in graphs for n in graph.module.graph.nodes if isinstance(n.target, Region)]
    nodes = (node for region in regions for node in region.module.graph.nodes if node.op.startswith("call_"))
    ours = [_operation(node) for node in nodes if not is_unpacking(node)]
    theirs = [_operation(node) for graph in graphs for node in graph.left]
    breaks = [graph.broken_by.strip().splitlines()[0] for graph in graphs if graph.broken_by]

    counts = ", ".join(f"{count} {name}" for name, count in Counter(x.name for x in ours).most_common())
    summary = f", as {_counted(len(regions), 'region')}: {counts}" if ours else ": nothing"
    parts = [f"In Stridewise{summary}"]
    if not graphs:
        parts.append("In PyTorch: everything, since TorchDynamo captured no graph")
    elif theirs:
        rows = [(module or "(top level)", name, reason) for module, name, reason in theirs]
        heading = f"In PyTorch: {_counted(len(theirs), 'operation')}"
        parts.append(f"{heading}\n{table(('module', 'operation', 'why'), rows, '<<<')}")
    else:
        parts.append("In PyTorch: nothing" + (" but the code between the graphs" if breaks else ""))
    if breaks:
        parts.append("\n  ".join([f"TorchDynamo made {_counted(len(breaks), 'graph break')}:", *breaks]))
    report = Report("\n\n".join(parts))
    report.stridewise, report.pytorch = ours, theirs
    report.regions, report.graph_breaks = len(regions), breaks
    return report


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
