"""The tensors among a call's arguments, for when PyTorch's autograd *tracks* some of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.node import Host
from .arrays import as_argument
from .torch import TORCH, is_tracked


class Tensors(dict[int, Any]):
    """By position among the call's arrays."""

    wanted: tuple[int, ...] = ()  # The positions of those that are tracked.

    def note(self, position: int, value: Any) -> Any:
        """Returns the value in a form that can be read. If `wanted` is then set, the call must use `run`."""
        if TORCH.matches(value):
            self[position] = value
            if is_tracked(value):
                self.wanted += (position,)
                return value.detach()
        return value

    def add(self, position: int, tensor: Any) -> Host:
        """Takes a result as a further argument."""
        self[position] = tensor
        return as_argument(tensor.detach(), "a result")

    def run(self, plans: Any, arrays: Sequence[Host]) -> list[Any]:
        from . import torch_autograd

        return torch_autograd.run(plans, arrays, self)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where torch.compile is tracing, a call of the result breaks the graph and is not looked into.

    The break must not come in here: Dynamo would run this function again untraced, and get the plain answer.
    """
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return functools.partial(_untraced, function) if compiler and compiler.is_dynamo_compiling() else function


def _untraced(function: Callable[..., Any], *args: Any) -> Any:
    return sys.modules["torch"].compiler.disable(function)(*args)
