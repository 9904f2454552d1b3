"""What TorchDynamo knows of each node of its graph.

A node's *example* is its value as Dynamo traced it: fake tensors, which have no data but do have a type,
strides and a storage that their views share. A size that may change between calls is a symbol with a *hint*,
its value in that first call.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.fx import Node

from stridewise.frontend import order_of

DTYPES: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}
with contextlib.suppress(ImportError):
    import ml_dtypes

    DTYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)

_DEVICES = ("cpu", "cuda")  # A ROCm build of PyTorch calls its GPUs "cuda" too.
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class DeclinedError(ValueError):
    """A rule declines a node. The message says why it stays in PyTorch."""


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def leaves(node: Node) -> list[Any]:
    value = example(node)
    return list(value) if isinstance(value, (tuple, list)) else [value]


def tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, torch.Tensor)]


def is_ordinary(value: Any) -> bool:
    """Whether it is a dense tensor, and not a subclass or one that `torch.func` has wrapped."""
    return isinstance(value, FakeTensor) and value.layout is torch.strided and not value.is_nested


def storages(*nodes: Node) -> set[int]:
    """Identifies the memory that their tensors look at."""
    shown = ((node, id(t.untyped_storage())) for node in nodes for t in tensors(node) if is_ordinary(t))
    return {node.meta.get("true_storages", {}).get(storage, storage) for node, storage in shown}


def devices(node: Node) -> set[torch.device]:
    """Of the tensors that it takes and gives."""
    return {tensor.device for x in (node, *node.all_input_nodes) for tensor in tensors(x)}


def requires_grad(node: Node) -> bool:
    """Whether it may. An example can understate that, if Dynamo missed an alias of it."""
    return any(tensor.requires_grad or node.meta.get("may_require_grad") for tensor in tensors(node))


def is_weight(node: Node) -> bool:
    """Whether it is a parameter or a module's buffer, of a fixed shape and with no gaps, on the CPU."""
    x = example(node)
    is_static = node.op == "placeholder" and node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    if not (is_static and is_ordinary(x) and x.device.type == "cpu"):
        return False
    return all(isinstance(n, int) for n in (*x.shape, *x.stride())) and is_dense(x)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has elements, and they fill their memory in some order."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(order(tensor))
    return tensor.is_contiguous() and tensor.numel() > 0


def is_barrier(node: Node) -> bool:
    """Whether nothing may move past it: with no plain result it acts on something else, such as grad mode."""
    results = [leaf for leaf in leaves(node) if leaf is not None] if tensors(node) else leaves(node)
    return not all(is_ordinary(leaf) or isinstance(leaf, (int, float, *_SYMBOLS)) for leaf in results)


def hint(number: Any) -> Any:
    """`int(number)` would make Dynamo compile again for every other value."""
    if isinstance(number, (int, float)):
        return number
    if not isinstance(number, _SYMBOLS):
        raise DeclinedError(f"it takes or gives a {type(number).__name__}")
    if number.node.hint is None and not isinstance(number, torch.SymFloat):
        raise DeclinedError("a size depends on the data")
    return 1.0 if number.node.hint is None else number.node.hint


def shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(hint, tensor.shape))


def dynamic_axes(node: Node) -> list[int]:
    """Of its tensor: those whose length Dynamo has not specialised."""
    lengths = (n for tensor in tensors(node) for n in tensor.shape)
    return [
        axis for axis, n in enumerate(lengths) if isinstance(n, torch.SymInt) and not n.node.expr.is_number
    ]


def order(tensor: torch.Tensor) -> tuple[int, ...]:
    return order_of(shape(tensor), tuple(map(hint, tensor.stride())))


def dtype(tensor: torch.Tensor) -> np.dtype:
    """Its type in NumPy's terms, if Stridewise can read such a tensor."""
    if not is_ordinary(tensor):
        raise DeclinedError("a tensor is sparse, nested, wrapped or of a subclass")
    if tensor.device.type not in _DEVICES:
        raise DeclinedError(f"a tensor is on {tensor.device}")
    if tensor.dtype not in DTYPES:
        raise DeclinedError(f"a tensor holds {tensor.dtype}")
    return DTYPES[tensor.dtype]


def operation_name(node: Node) -> str:
    return str(node.meta.get("operation") or getattr(node.target, "__name__", node.target))


def module_name(node: Node) -> str:
    """The innermost module that calls it, as `named_modules` spells it. The root's name is empty."""
    path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    # Dynamo writes an expression, such as getattr(L['self'].blocks, '0')._modules['conv'].
    words = re.findall(r"\w+", re.sub(r"getattr\(|\b[LG]\['\w+'\](\[0\])?|\._modules|\._orig_mod", "", path))
    return ".".join(words)
