"""A region's *weights*: its parameters and buffers, whose packed forms it keeps between calls of inference.

TorchDynamo passes them as inputs, and runs one graph for all the modules of a class. So a region may serve
several models, and tells them apart by the memory of the largest weight. What it keeps goes with that memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.fx import Node

from stridewise.frontend import Kept, Parameters, PlanCache, TorchPlan
from stridewise.torch import _examples as examples


class Model(NamedTuple):
    guards: TensorGuards  # Of the weights' shapes, strides, types and devices. Dynamo's own may skip them.
    layout: str  # The same as a key. A string is hashed only once.
    parameters: Parameters
    kept: Kept


class Models:
    """Those that a region has run for. `numbers` has the weights' positions among its inputs."""

    def __init__(self, placeholders: Sequence[Node], numbers: Sequence[int]) -> None:
        sizes = [examples.example(placeholders[number]).numel() for number in numbers]
        self._numbers, self._largest = numbers, sizes.index(max(sizes))
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, PlanCache[Model]]()

    def find(self, inputs: Sequence[Any]) -> tuple[Model, object] | None:
        """With the weights' storages, to hold during the call. None if a weight cannot be read as it lies.

        There are hundreds, so unless one has moved, all the loops over them run in C.
        """
        tensors = list(map(inputs.__getitem__, self._numbers))
        # No other thread runs within one such loop, so the addresses are those of these storages.
        both: list[Any] = list(chain(map(Tensor.untyped_storage, tensors), map(Tensor.data_ptr, tensors)))
        storages, addresses = both[: len(tensors)], both[len(tensors) :]
        if (models := self._by_storage.get(storages[self._largest])) is None:
            models = self._by_storage.setdefault(storages[self._largest], PlanCache())
        model = models.get(offset := tensors[self._largest].storage_offset())
        if model is None or model.parameters.addresses != addresses or not model.guards.check(*tensors):
            model = _model(tensors, model.kept if model else Kept())
            # An array that is elsewhere is a copy, or else another thread has moved the weight.
            if model is None or model.parameters.addresses != addresses:
                return None
            models.keep(offset, model)
        return model, storages


def _model(tensors: Sequence[Tensor], kept: Kept) -> Model | None:
    arrays = list(map(TorchPlan.array_of, tensors))
    if not all(isinstance(array, np.ndarray) and examples.is_dense(x) for array, x in zip(arrays, tensors)):
        return None
    shapes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    return Model(guards, repr((shapes, strides, [x.dtype for x in tensors])), Parameters(arrays), kept)
