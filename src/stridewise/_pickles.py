"""How pickles find their way back, wherever the code has moved.

A compiled function, gradient, model or session pickles as a call of `restore`, with plain data. So this
module and that function keep their names for good.
"""

from __future__ import annotations

import importlib
import pickle
import sys
import types
from typing import Any

VERSION = 2

_MAKERS = {
    "compiled": "graph.compiled:Compiled",
    "gradient": "graph.gradients:Gradient",
    "model": "models._model:restored",
    "session": "onnx._session:restored",
}

# Version 1 named each class and function where it lay. These have moved since, and all others are in place.
_MOVED: dict[str, dict[str, tuple[str, ...]]] = {
    "graph.autodiff": {
        "graph.gradients": ("grad", "value_and_grad", "_differentiated=Gradient"),
        "graph.pullbacks": ("vjp",),
    },
    "graph.profiling": {"runtime.profiling": ("profile", "StepProfile")},
    "graph.trees": {"trace.trees": ("tree_map",)},
    "backends.cpu.threads": {"backends.cpu.runtime.threads": ("get_num_threads", "set_num_threads")},
}


def reduced(kind: str, *data: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns."""
    return restore, (VERSION, kind, *data)


def restore(version: int, kind: str, *data: Any) -> Any:
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"this {kind} was pickled by a newer Stridewise, in format {version}: upgrade"
        )
    return _find(*_MAKERS[kind].split(":"))(*data)


def migrate_version_1() -> None:
    """`pickle` looks a name up in `sys.modules`, so the moved ones are put there."""
    for old, places in _MOVED.items():
        module = sys.modules[f"{__package__}.{old}"] = types.ModuleType(f"{__package__}.{old}")
        for new, names in places.items():
            vars(module).update({name.split("=")[0]: _find(new, name.split("=")[-1]) for name in names})


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)
