"""Rewrites that let regions be large. None of them changes what the graph computes.

A node that stays in PyTorch ends a region only if it needs one of the region's tensors. So those that ask a
tensor for no more than its shape and type are made to do without it.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from stridewise.torch import _examples as examples
from stridewise.torch._aliases import written_through_data
from stridewise.torch._examples import DeclinedError, example
from stridewise.torch._rules import OutOfPlace, arguments, is_in_place, rule_for

# For each dropout, the number of axes of a batched input. None stands for the one that drops single elements.
_DROPOUTS: dict[Any, int | None] = {F.dropout: None, F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
_DROPOUT_NAMES = {f.__name__ for f in _DROPOUTS}
_DROPOUT_NAMES |= {"feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_FACTORIES: set[Any] = {
    *(f"new_{name}" for name in ("empty", "zeros", "ones", "full", "tensor")),
    *(getattr(torch, f"{name}_like") for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
}
_MEASURES: set[Any] = {"size", "numel", torch.numel}


class _Sizes:
    """Makes nodes that work sizes out from those of the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[Any, tuple[Node, int | None]] = {}  # For a symbol, an input and perhaps its axis.
        for node in graph.find_nodes(op="placeholder"):
            value = example(node)
            for axis, size in enumerate(value.shape) if examples.is_ordinary(value) else [(None, value)]:
                if isinstance(size, torch.SymInt):
                    self._sources.setdefault(size.node.expr, (node, axis))

    def __call__(self, size: Any) -> Any:
        """A size, or a tuple of them, as the argument of a node."""
        if isinstance(size, tuple):
            return tuple(map(self, size))
        if isinstance(size, int) or size.node.expr.is_Integer:
            return examples.hint(size)
        symbols = list(size.node.expr.free_symbols)
        if not self._sources.keys() >= set(symbols):
            raise DeclinedError("a size does not follow from the inputs")
        inputs, axes = zip(*map(self._sources.__getitem__, symbols))
        node = self._graph.call_function(_formula(size.node.expr, symbols, axes), inputs)
        node.meta["example_value"] = size
        return node


def _formula(expression: Any, symbols: list[Any], axes: tuple[int | None, ...]) -> Callable[..., int]:
    solve = functools.lru_cache(lambda values: int(expression.subs(zip(symbols, values))))

    def size(*inputs: Any) -> int:
        return solve(tuple(x if axis is None else x.shape[axis] for x, axis in zip(inputs, axes)))

    return size


def blank(
    shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)


def dropout_mask(
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    p: float,
    inplace: bool,
) -> torch.Tensor:
    """PyTorch draws it, so a seed gives the very mask that it gives in eager mode."""
    return F.dropout(blank(shape, order, dtype, device).fill_(1), p, inplace=inplace)


def alias_idle_dropouts(graph: Graph, module: GraphModule) -> None:
    """A dropout that drops nothing returns its input itself. Corrects the examples, which show a copy."""
    true_storages: dict[int, int] = {}
    true_examples: dict[int, tuple[Any, Any]] = {}  # By the id of a wrong one, which is kept alive here.
    gains_gradient = False  # Whether such an input does, by an edit to the copy.
    for node in _in_order_of_running(graph, module):
        node.meta["true_storages"] = true_storages
        if _is_idle_dropout(node):
            source = node.all_input_nodes[0]
            gains_gradient |= example(node).requires_grad and not example(source).requires_grad
            true_storages.update(zip(examples.storages(node), examples.storages(source)))
            if str(example(node).stride()) == str(example(source).stride()):  # Comparing symbols adds guards.
                true_examples[id(example(node))] = example(node), example(source)
        node.meta["may_require_grad"] = gains_gradient
        if id(example(node)) in true_examples:
            _, node.meta["example_value"] = true_examples[id(example(node))]


def _in_order_of_running(graph: Graph, module: GraphModule) -> Iterator[Node]:
    """With the nodes of subgraphs, such as a checkpoint's."""
    for node in graph.nodes:
        if node.op == "get_attr" and isinstance(body := getattr(module, node.target, None), GraphModule):
            yield from _in_order_of_running(body.graph, body)
        yield node


def _is_idle_dropout(node: Node) -> bool:
    name = examples.operation_name(node).partition(".")[0]
    if name not in _DROPOUT_NAMES or not examples.is_ordinary(example(node)):
        return False
    given = dict(zip(("input", "p", "training"), node.args)) | arguments(node)
    p, training = given.get("p", 0.5), given.get("training", given.get("train", "alpha" not in name))
    return not training or examples.hint(example(p) if isinstance(p, Node) else p) == 0


def loosen(graph: Graph) -> None:
    """Frees sizes, new tensors and dropout's masks from the tensors that they are modelled on."""
    sizes = _Sizes(graph)
    for node in list(graph.nodes):
        if not (node.args and isinstance(node.args[0], Node) and examples.is_ordinary(example(node.args[0]))):
            continue
        x = example(node.args[0])
        with graph.inserting_before(node):
            try:
                examples.dtype(x)
                if node.target in _MEASURES:
                    _measure(node, sizes)
                elif node.target in _FACTORIES:
                    node.update_arg(
                        0, _like(node, x, blank, sizes(x.shape), examples.order(x), x.dtype, x.device)
                    )
                elif node.target in _DROPOUTS:
                    _mask(node, x, sizes)
            except DeclinedError:
                continue


def _measure(node: Node, sizes: _Sizes) -> None:
    answer = sizes(example(node))
    node.op, node.kwargs = "call_function", {}
    node.target, node.args = torch.Size if isinstance(answer, tuple) else int, (answer,)


def _like(node: Node, x: Any, function: Callable[..., Any], *args: Any) -> Node:
    """A new node, for a function that makes a tensor of the type of `x` from a shape."""
    made = node.graph.call_function(function, args)
    shape = [example(n) if isinstance(n, Node) else n for n in args[0]]
    with x.fake_mode:
        made.meta = node.meta | {"example_value": blank(tuple(shape), args[1], x.dtype, x.device)}
    return made


def _mask(node: Node, x: torch.Tensor, sizes: _Sizes) -> None:
    call = inspect.signature(F.dropout).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    source, p, _, inplace = call.args
    shape, order = tuple(x.shape), examples.order(x)
    if _is_idle_dropout(node) or _DROPOUTS[node.target] not in (None, x.ndim):
        return
    if node.target is not F.dropout:
        shape, order = shape[:2] + (1,) * (x.ndim - 2), tuple(range(x.ndim))
    # On a GPU, plain dropout that is not in place has a kernel of its own, which draws other numbers.
    is_fused = x.device.type == "cuda" and node.target is F.dropout and not inplace
    mask = _like(node, x, dropout_mask, sizes(shape), order, x.dtype, x.device, p, not is_fused)
    node.meta["operation"] = examples.operation_name(node)
    node.target, node.args, node.kwargs = operator.imul if inplace else operator.mul, (source, mask), {}


def functionalize(graph: Graph) -> None:
    """Makes in-place nodes give a new tensor, wherever nothing could tell the difference.

    That is when the graph made the tensor, and whatever looks at its memory later is that very tensor. Such
    later uses are pointed at the new one.
    """
    position = {node: number for number, node in enumerate(graph.nodes)}
    aliases: dict[int, list[Node]] = defaultdict(list)  # By storage, the nodes so far.
    pinned = written_through_data(graph)
    for node in graph.nodes:
        now = position[node]
        if node.op in ("placeholder", "get_attr"):
            pinned |= examples.storages(node)
        elif examples.is_barrier(node):  # Under another grad mode, a new tensor would have another history.
            pinned |= aliases.keys()
        elif rule_for(node) and _overwrites(node):
            (storage,) = examples.storages(node)
            live = [alias for alias in aliases[storage] if any(position[user] > now for user in alias.users)]
            if storage not in pinned and all(example(alias) is example(node) for alias in live):
                for alias in live:
                    for user in [user for user in alias.users if position[user] > now]:
                        user.replace_input_with(alias, node)
                node.op, node.target = "call_function", OutOfPlace(node.target)
        for storage in examples.storages(node):
            aliases[storage].append(node)


def _overwrites(node: Node) -> bool:
    """Whether it changes its first argument's values in place, and nothing else."""
    is_plain = is_in_place(node) and examples.is_ordinary(example(node)) and not changes_metadata(node)
    return is_plain and isinstance(node.args[0], Node) and example(node.args[0]) is example(node)


def changes_metadata(node: Node) -> bool:
    """Such a node leaves the examples of the earlier nodes for its tensor out of date."""
    return examples.operation_name(node) in (
        *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
        *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
    )
